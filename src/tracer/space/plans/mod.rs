//! Plans of patches, kept for the next process that loads a file, or made ahead for a command that is about to.
//!
//! A plan is only ever given out for exactly the points that it was made for.

mod forecast;

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use self::forecast::Expected;
use crate::address::Point;
use crate::arch::code::{Code, SyscallSite};
use crate::arch::patch::{self, Memo, Plan};
use crate::elf::{Elf, Module};

const KEPT_PLANS: usize = 64;
/// With more points than this, a wrong guess would keep every core busy for long.
const MOST_EXPECTED: usize = 2_000;
const KEPT_MEMOS: usize = 8;
const KEPT_SEARCHES: usize = 256;

/// The points, and whether the file is Go code that has run.
type Request = (Vec<Point>, bool);

#[derive(Default)]
pub struct Plans {
    /// A server's workers and a build's commands keep loading the same files.
    recent: VecDeque<(Arc<Elf>, Request, Rc<Plan>)>,
    /// The `syscall` instructions of the files that have been searched for them.
    searched: VecDeque<(Arc<Elf>, Rc<[SyscallSite]>)>,
    /// The parts of recent plans. Following a tail call adds a few points to a file that may have very many.
    memos: VecDeque<(Arc<Elf>, Memo)>,
    expected: Vec<Expected>,
    /// The expected files, once work on them has begun.
    ahead: Vec<Arc<Expected>>,
}

impl Plans {
    /// Notes a file that a command which has not started is likely to load, and points that are wanted in it.
    pub fn expect(&mut self, module: &Module, points: impl Iterator<Item = Point>) {
        let index = self.expected.iter().position(|file| file.is(&module.elf)).unwrap_or_else(|| {
            self.expected.push(Expected::new(module.clone()));
            self.expected.len() - 1
        });
        self.expected[index].points.extend(points);
    }

    /// Starts to plan what is expected, while the commands start. They would otherwise wait for it.
    pub fn work_ahead(&mut self) {
        self.ahead = self.expected.drain(..).filter(|file| file.points.len() <= MOST_EXPECTED).map(Arc::new).collect();
        forecast::work_ahead(&self.ahead);
    }

    fn foreseen(&self, elf: &Arc<Elf>) -> Option<Arc<Expected>> {
        self.ahead.iter().find(|file| file.is(elf)).cloned()
    }

    pub(super) fn syscall_sites(&mut self, elf: &Arc<Elf>) -> Rc<[SyscallSite]> {
        let known = self.searched.iter().position(|(file, _)| Arc::ptr_eq(file, elf));
        let foreseen = self.foreseen(elf);
        let sites = || foreseen.map_or_else(|| Code::new(elf).syscall_sites(), |file| file.sites().to_vec());
        let search = || (elf.clone(), sites().into());
        let (file, sites) = known.and_then(|index| self.searched.remove(index)).unwrap_or_else(search);
        self.searched.truncate(KEPT_SEARCHES);
        self.searched.push_front((file, sites.clone()));
        sites
    }

    fn make(&mut self, elf: &Arc<Elf>, points: &[Point], has_run: bool) -> Plan {
        let known = self.memos.iter().position(|(file, _)| Arc::ptr_eq(file, elf));
        let (file, mut memo) =
            known.and_then(|index| self.memos.remove(index)).unwrap_or((elf.clone(), Memo::default()));
        let plan = patch::replan(elf, points, has_run, &mut memo);
        self.memos.truncate(KEPT_MEMOS);
        self.memos.push_front((file, memo));
        plan
    }

    pub(super) fn get(&mut self, elf: &Arc<Elf>, points: Vec<Point>, has_run: bool) -> Rc<Plan> {
        let request = (points, has_run && elf.is_go());
        let is_it = |file: &Arc<Elf>, planned: &Request| Arc::ptr_eq(file, elf) && *planned == request;
        let known = self.recent.iter().position(|(file, planned, _)| is_it(file, planned));
        let entry = known.and_then(|index| self.recent.remove(index)).unwrap_or_else(|| {
            let plan = self.foreseen(elf).filter(|_| !request.1).and_then(|file| file.plan(&request.0).cloned());
            (elf.clone(), request.clone(), Rc::new(plan.unwrap_or_else(|| self.make(elf, &request.0, has_run))))
        });
        self.recent.truncate(KEPT_PLANS);
        self.recent.push_front(entry);
        self.recent[0].2.clone()
    }
}
