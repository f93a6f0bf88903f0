//! Plans of patches, kept for the next process that loads a file, and made ahead on spare cores.
//!
//! A plan is only ever given out for exactly the points that it was made for.

mod forecast;
mod study;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use self::forecast::{Forecaster, Guess};
use self::study::Study;
use crate::address::Point;
use crate::arch::code;
use crate::elf::{Elf, Module};
use crate::tracer::jump::bell::keep_listener_ready;

/// A server's workers and a build's commands keep loading the same files.
const KEPT_FILES: usize = 256;
/// With more points than this, a wrong guess would keep every core busy for long.
const MOST_EXPECTED: usize = 2_000;

#[derive(Default)]
pub struct Plans {
    /// The one that was last used comes first.
    studies: VecDeque<Arc<Study>>,
    /// The files that commands are likely to load, each with the points of the script's probes.
    expected: Vec<(Module, BTreeSet<Point>)>,
    forecaster: Forecaster,
}

impl Plans {
    pub(super) fn study(&mut self, elf: &Arc<Elf>) -> Arc<Study> {
        let known = self.studies.iter().position(|study| study.is_of(elf));
        let study = known.and_then(|index| self.studies.remove(index)).unwrap_or_else(|| Arc::new(Study::of(elf)));
        self.studies.truncate(KEPT_FILES);
        self.studies.push_front(study.clone());
        study
    }

    fn foresee(&mut self, module: &Module, points: &BTreeSet<Point>, is_threaded: bool) {
        let study = self.study(&module.elf);
        let guess = Guess { study, module: module.clone(), points: points.clone(), is_threaded };
        self.forecaster.add(|| guess.plan());
    }

    /// Starts on what the first change of any process needs, before it is known which files that has.
    pub fn warm_up(&self) {
        self.forecaster.add(|| {
            code::build_decoder();
            keep_listener_ready();
        });
    }

    /// Starts to plan the hooks that a process with these `modules` needs whatever the script is.
    pub fn foresee_guards(&mut self, modules: &[Module], is_threaded: bool) {
        // A large program's turn comes with its probes, since each plan takes a pass over all its code.
        let due = modules.iter().filter(|module| !super::syscalls::is_large(module));
        due.for_each(|module| self.foresee(module, &BTreeSet::new(), is_threaded));
    }

    /// Notes a file that a command which has not started is likely to load, and points that are wanted in it.
    pub fn expect(&mut self, module: &Module, points: impl Iterator<Item = Point>) {
        let known = self.expected.iter().position(|(file, _)| Arc::ptr_eq(&file.elf, &module.elf));
        let index = known.unwrap_or_else(|| {
            self.expected.push((module.clone(), BTreeSet::new()));
            self.expected.len() - 1
        });
        self.expected[index].1.extend(points);
    }

    /// Starts to plan what is expected, while the commands start. They would otherwise wait for it.
    pub fn foresee_expected(&mut self) {
        let mut expected = std::mem::take(&mut self.expected);
        expected.retain(|(_, points)| points.len() <= MOST_EXPECTED);
        expected.sort_by_key(|(_, points)| points.is_empty());
        for is_threaded in [false, true] {
            // The helper needs these two at once, so it would only wait for another thread to plan the script's probes there.
            let comes_first = |module: &Module| module.is_main || module.elf.is_dynamic_linker();
            let due = expected.iter().filter(|(module, _)| is_threaded || !comes_first(module));
            due.for_each(|(module, points)| self.foresee(module, points, is_threaded));
        }
    }
}
