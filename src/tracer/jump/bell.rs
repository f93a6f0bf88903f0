//! The futexes between the helper and one target.
//!
//! A thread of the helper owns the region's robust futex, so the kernel clears the owner however the helper ends, and
//! the target's trampolines then fall through. The same thread turns the target's doorbell into an event that the
//! helper's main loop can poll.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use nix::sys::eventfd::EventFd;

use crate::agent::layout::{HEADER, Header};
use crate::tracer::pages::Pages;

fn futex(word: &AtomicU32, operation: i32, value: u32, timeout: Option<&libc::timespec>) {
    // SAFETY: both pointers are valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) };
}

pub fn wake(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32, None);
}

/// The kernel's `robust_list_head` and the list's one entry, in memory that the target cannot reach. When the thread that
/// has set it ends, the kernel marks the futex at `futex_offset` from the entry, if that holds the thread's id.
#[derive(Default)]
#[repr(C)]
struct RobustList {
    first: AtomicUsize,
    futex_offset: AtomicUsize,
    pending: usize,
    entry: AtomicUsize,
}

/// A thread that listens to one bell after another. Starting one for each fork would make the child wait for it.
#[derive(Clone)]
struct Listener {
    tid: u32,
    list: &'static RobustList,
    jobs: mpsc::Sender<Job>,
}

struct Job {
    region: Arc<Pages>,
    ring: Arc<EventFd>,
    ended: Arc<AtomicBool>,
    listener: Listener,
}

static IDLE: Mutex<Vec<Listener>> = Mutex::new(Vec::new());

fn idle() -> MutexGuard<'static, Vec<Listener>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Listener {
    fn start() -> io::Result<Listener> {
        let list: &RobustList = Box::leak(Box::default());
        list.first.store(list.entry.as_ptr().addr(), SeqCst);
        list.entry.store(list.first.as_ptr().addr(), SeqCst);
        let ((jobs, queue), (started, has_started)) = (mpsc::channel::<Job>(), mpsc::channel());
        std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
            // SAFETY: the kernel only stores the pointer, and the list is never freed.
            unsafe { libc::syscall(libc::SYS_set_robust_list, list.first.as_ptr(), 3 * size_of::<usize>()) };
            let _ = started.send(nix::unistd::gettid().as_raw() as u32);
            queue.into_iter().for_each(Job::run);
        })?;
        Ok(Listener { tid: has_started.recv().map_err(io::Error::other)?, list, jobs })
    }
}

/// Starts a thread for the next [`Watch`], if there is none. A target would otherwise stay parked until it had a core.
pub fn keep_listener_ready() {
    if idle().is_empty() {
        // If it cannot be started, the watch tries again and reports that.
        Listener::start().into_iter().for_each(|listener| idle().push(listener));
    }
}

impl Job {
    fn run(self) {
        let (header, mut heard): (&Header, _) = (self.region.get(HEADER), 0);
        while !self.ended.load(SeqCst) {
            // The timeout ends this job even if the target keeps undoing the last ring.
            futex(&header.bell, libc::FUTEX_WAIT, heard, Some(&libc::timespec { tv_sec: 5, tv_nsec: 0 }));
            let bell = header.bell.load(SeqCst);
            if std::mem::replace(&mut heard, bell) != bell {
                let _ = self.ring.write(1);
            }
        }
        self.listener.list.futex_offset.store(0, SeqCst);
        idle().push(self.listener);
    }
}

/// While this lives, the region's header says that its tracer does.
pub struct Watch {
    region: Arc<Pages>,
    ended: Arc<AtomicBool>,
}

impl Watch {
    pub fn start(region: Arc<Pages>, ring: Arc<EventFd>) -> io::Result<Watch> {
        let spare = idle().pop();
        let listener = spare.map_or_else(Listener::start, Ok)?;
        let (owner, list) = (&region.get::<Header>(HEADER).owner, listener.list);
        list.futex_offset.store(owner.as_ptr().addr().wrapping_sub(list.entry.as_ptr().addr()), SeqCst);
        owner.store(listener.tid, SeqCst);
        let watch = Watch { region: region.clone(), ended: Arc::default() };
        let job = Job { region, ring, ended: watch.ended.clone(), listener: listener.clone() };
        listener.jobs.send(job).map_err(|_| io::Error::other("a thread of the helper has ended"))?;
        Ok(watch)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let header: &Header = self.region.get(HEADER);
        header.owner.store(0, SeqCst);
        self.ended.store(true, SeqCst);
        header.bell.fetch_add(1, SeqCst);
        wake(&header.bell);
    }
}
