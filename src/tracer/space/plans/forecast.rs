//! Planning on spare threads what a process is likely to need. A wrong guess only wastes a spare thread's time.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use super::study::{Study, lock};
use crate::address::Point;
use crate::elf::Module;
use crate::os::parallel::CORES;
use crate::tracer::space::syscalls::Syscalls;

/// The helper has files of its own to plan, and must not have to share a core. Of two threads, one can take the file with
/// the script's probes, which may need longer than all the others.
fn most_threads() -> usize {
    (*CORES - 1).min(2)
}

/// What is expected to be wanted of one file, by a script that has no probes on system calls.
pub struct Guess {
    pub study: Arc<Study>,
    pub module: Module,
    /// Those of the script's probes.
    pub points: BTreeSet<Point>,
    pub is_threaded: bool,
}

impl Guess {
    pub fn plan(self) {
        let (syscalls, in_go) = (Syscalls::without_probes(self.is_threaded), self.module.elf.is_go());
        let sites = if syscalls.concern(&self.module) { self.study.syscall_sites() } else { &[] };
        let at_calls = sites.iter().flat_map(|site| syscalls.wanted_at(site, in_go)).map(|(point, ..)| point);
        let mut points = self.points;
        points.extend(at_calls.chain(self.module.linker_hook()));
        self.study.plan(points.into_iter().collect(), false);
    }
}

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
}

/// Does jobs in the order that they come.
#[derive(Clone, Default)]
pub struct Forecaster(Arc<Mutex<Queue>>);

impl Forecaster {
    /// The job that is next in turn. If there is none, the thread that asks must end.
    fn next(&self) -> Option<Job> {
        let mut queue = lock(&self.0);
        queue.threads -= usize::from(queue.jobs.is_empty());
        queue.jobs.pop_front()
    }

    /// If there is no thread for it, the helper does the work when it needs the result.
    pub fn add(&self, job: impl FnOnce() + Send + 'static) {
        let (mut queue, this) = (lock(&self.0), self.clone());
        let work = move || std::iter::from_fn(|| this.next()).for_each(|job| job());
        if queue.threads < most_threads() && std::thread::Builder::new().spawn(work).is_ok() {
            queue.threads += 1;
        }
        if queue.threads > 0 {
            queue.jobs.push_back(Box::new(job));
        }
    }
}
