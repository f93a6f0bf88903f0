//! Searching and planning the files of a command on spare threads, while the command starts.
//!
//! Each result is worked out once, by whichever thread wants it first. A wrong guess only wastes a spare thread's time.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};

use crate::address::Point;
use crate::arch::code::{Code, SyscallSite};
use crate::arch::patch::{self, Plan};
use crate::elf::{Elf, Module};
use crate::tracer::space::syscalls::Syscalls;

/// One is for the file with the script's probes, which can take longer than all the others.
const THREADS: usize = 2;

/// A file that a command is expected to load.
pub struct Expected {
    module: Module,
    /// Those of the script's probes.
    pub points: BTreeSet<Point>,
    sites: OnceLock<Vec<SyscallSite>>,
    /// For while the process has one thread, and for when it has more.
    plans: [OnceLock<Plan>; 2],
}

impl Expected {
    pub fn new(module: Module) -> Expected {
        Expected { module, points: BTreeSet::new(), sites: OnceLock::new(), plans: Default::default() }
    }

    pub fn is(&self, elf: &Arc<Elf>) -> bool {
        Arc::ptr_eq(&self.module.elf, elf)
    }

    pub fn sites(&self) -> &[SyscallSite] {
        self.sites.get_or_init(|| Code::new(&self.module.elf).syscall_sites())
    }

    /// All that will be wanted of the file, if the script has no probes on system calls.
    fn wanted(&self, is_threaded: bool) -> Vec<Point> {
        let (syscalls, in_go) = (Syscalls::without_probes(is_threaded), self.module.elf.is_go());
        let sites = if syscalls.concern(&self.module) { self.sites() } else { &[] };
        let at_calls = sites.iter().flat_map(|site| syscalls.wanted_at(site, in_go)).map(|(point, ..)| point);
        let all = self.points.iter().copied().chain(self.module.linker_hook()).chain(at_calls);
        BTreeSet::from_iter(all).into_iter().collect()
    }

    /// The plan for `points` in code that has not run, if they are what was expected.
    pub fn plan(&self, points: &[Point]) -> Option<&Plan> {
        let is_threaded = [false, true].into_iter().find(|&is_threaded| self.wanted(is_threaded) == points)?;
        Some(self.plans[usize::from(is_threaded)].get_or_init(|| patch::plan(&self.module.elf, points, false)))
    }
}

/// Starts on the plans of `files`, which are in the order of loading.
pub fn work_ahead(files: &[Arc<Expected>]) {
    // The dynamic linker is wanted at once, so the helper would only wait for another thread to plan it.
    let mut files = Vec::from_iter(files.iter().filter(|file| !file.module.elf.is_dynamic_linker()));
    files.sort_by_key(|file| file.points.is_empty());
    let jobs = [false, true].map(|is_threaded| files.iter().map(move |&file| (file.clone(), is_threaded)));
    let jobs = Arc::new(Mutex::new(Vec::from_iter(jobs.into_iter().flatten()).into_iter()));
    // The helper has files of its own to plan, and must not have to share a core.
    let spare_cores = std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
    for _ in 0..THREADS.min(spare_cores).min(files.len()) {
        let jobs = jobs.clone();
        let next = move || jobs.lock().ok()?.next();
        let work = || std::iter::from_fn(next).for_each(|(file, is_threaded)| _ = file.plan(&file.wanted(is_threaded)));
        // Without the thread, the helper does the work when it needs it.
        let _ = std::thread::Builder::new().spawn(work);
    }
}
