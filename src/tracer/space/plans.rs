//! Plans of patches, kept for the next process that loads a file, or made ahead for a command that is about to.
//!
//! A plan is only ever given out for exactly the points that it was made for.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::address::Point;
use crate::arch::code::{Code, SyscallSite};
use crate::arch::patch::{self, Plan};
use crate::elf::Elf;

const KEPT_PLANS: usize = 64;
const KEPT_SEARCHES: usize = 256;
/// With less code than this, a file is planned before a thread would have started.
const LARGE: u64 = 1 << 20;
const MOST_THREADS: usize = 4;

/// The points, and whether the file is Go code that has run.
type Request = (Vec<Point>, bool);

#[derive(Default)]
pub struct Plans {
    /// A server's workers and a build's commands keep loading the same files.
    recent: VecDeque<(Arc<Elf>, Request, Rc<Plan>)>,
    /// The `syscall` instructions of the files that have been searched for them.
    searched: VecDeque<(Arc<Elf>, Rc<[SyscallSite]>)>,
    expected: Vec<(Arc<Elf>, BTreeSet<Point>)>,
    ahead: Vec<(Arc<Elf>, Request, JoinHandle<Plan>)>,
}

impl Plans {
    /// Notes points that a command which has not started is likely to want.
    pub fn expect(&mut self, elf: &Arc<Elf>, points: impl Iterator<Item = Point>) {
        let mut points = points.peekable();
        let is_large = elf.segments().iter().any(|segment| segment.executable && segment.file_size > LARGE);
        match self.expected.iter_mut().find(|(file, _)| Arc::ptr_eq(file, elf)) {
            Some((_, known)) => known.extend(points),
            None if is_large && points.peek().is_some() => self.expected.push((elf.clone(), points.collect())),
            None => {}
        }
    }

    /// Starts to plan what is expected, while the commands start. They would otherwise wait for it.
    pub fn work_ahead(&mut self) {
        self.ahead.clear();
        for (elf, points) in self.expected.drain(..).take(MOST_THREADS) {
            let (file, points) = (elf.clone(), Vec::from_iter(points));
            let request = (points.clone(), false);
            let thread = std::thread::Builder::new().spawn(move || patch::plan(&file, &points, false));
            self.ahead.extend(thread.map(|thread| (elf, request, thread)));
        }
    }

    pub(super) fn syscall_sites(&mut self, elf: &Arc<Elf>) -> Rc<[SyscallSite]> {
        let known = self.searched.iter().position(|(file, _)| Arc::ptr_eq(file, elf));
        let search = || (elf.clone(), Code::new(elf).syscall_sites().into());
        let (file, sites) = known.and_then(|index| self.searched.remove(index)).unwrap_or_else(search);
        self.searched.truncate(KEPT_SEARCHES);
        self.searched.push_front((file, sites.clone()));
        sites
    }

    pub(super) fn get(&mut self, elf: &Arc<Elf>, points: Vec<Point>, has_run: bool) -> Rc<Plan> {
        let request = (points, has_run && elf.is_go());
        let is_it = |file: &Arc<Elf>, planned: &Request| Arc::ptr_eq(file, elf) && *planned == request;
        let known = self.recent.iter().position(|(file, planned, _)| is_it(file, planned));
        let entry = known.and_then(|index| self.recent.remove(index)).unwrap_or_else(|| {
            let ahead = self.ahead.extract_if(.., |(file, planned, _)| is_it(file, planned)).next();
            let plan = ahead.and_then(|(.., thread)| thread.join().ok());
            (elf.clone(), request.clone(), Rc::new(plan.unwrap_or_else(|| patch::plan(elf, &request.0, has_run))))
        });
        self.recent.truncate(KEPT_PLANS);
        self.recent.push_front(entry);
        self.recent[0].2.clone()
    }
}
