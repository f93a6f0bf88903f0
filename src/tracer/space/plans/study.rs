//! What has been worked out about the code of one file. Each result is worked out once, by whichever thread wants it first.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::address::Point;
use crate::arch::code::{Code, SyscallSite};
use crate::arch::patch::{self, Memo, Plan};
use crate::elf::Elf;

/// A file has other points in a process with threads, and before the C library is loaded.
const KEPT_PLANS: usize = 4;

/// The points, and whether the file is Go code that has run.
type Request = (Vec<Point>, bool);

pub struct Study {
    elf: Arc<Elf>,
    sites: OnceLock<Vec<SyscallSite>>,
    /// The parts of earlier plans. Following a tail call adds a few points to a file that may have very many.
    memo: Mutex<Memo>,
    /// These can be had while another thread plans.
    recent: Mutex<VecDeque<(Request, Arc<Plan>)>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Study {
    pub fn of(elf: &Arc<Elf>) -> Study {
        Study { elf: elf.clone(), sites: OnceLock::new(), memo: Mutex::default(), recent: Mutex::default() }
    }

    pub fn is_of(&self, elf: &Arc<Elf>) -> bool {
        Arc::ptr_eq(&self.elf, elf)
    }

    pub fn syscall_sites(&self) -> &[SyscallSite] {
        self.sites.get_or_init(|| Code::new(&self.elf).syscall_sites())
    }

    pub fn plan(&self, points: Vec<Point>, has_run: bool) -> Arc<Plan> {
        let request = (points, has_run && self.elf.is_go());
        let known = || lock(&self.recent).iter().find(|(it, _)| *it == request).map(|(_, plan)| plan.clone());
        if let Some(plan) = known() {
            return plan;
        }
        let mut memo = lock(&self.memo);
        known().unwrap_or_else(|| {
            let plan = Arc::new(patch::plan(&self.elf, &request.0, request.1, &mut memo));
            let mut recent = lock(&self.recent);
            recent.truncate(KEPT_PLANS - 1);
            recent.push_front((request, plan.clone()));
            plan
        })
    }
}
