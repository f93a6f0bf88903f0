//! The futexes between the helper and one target.
//!
//! A thread of the helper owns the region's robust futex, so the kernel clears the owner however the helper ends, and
//! the target's trampolines then fall through. The same thread turns the target's doorbell into an event that the
//! helper's main loop can poll.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, mpsc};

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

/// The kernel's `robust_list_head` and the list's one entry, in memory that the target cannot reach.
#[repr(C)]
struct RobustList {
    first: *const *const RobustList,
    futex_offset: isize,
    pending: usize,
    entry: *const RobustList,
}

fn set_robust_list(list: *const RobustList) {
    // SAFETY: the kernel only stores the pointer; `own` keeps the list alive for as long as it is set.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, 3 * size_of::<usize>()) };
}

/// Holds `owner` while `body` runs.
fn own(owner: &AtomicU32, body: impl FnOnce()) {
    let mut list =
        Box::new(RobustList { first: std::ptr::null(), futex_offset: 0, pending: 0, entry: std::ptr::null() });
    list.first = &raw const list.entry;
    list.entry = &raw const *list;
    list.futex_offset = (owner.as_ptr() as isize).wrapping_sub(list.first as isize);
    set_robust_list(&raw const *list);
    owner.store(nix::unistd::gettid().as_raw() as u32, SeqCst);
    body();
    set_robust_list(std::ptr::null());
}

/// While this lives, the region's header says that its tracer does.
pub struct Watch {
    region: Arc<Pages>,
    ended: Arc<AtomicBool>,
}

impl Watch {
    pub fn start(region: Arc<Pages>, ring: Arc<EventFd>) -> io::Result<Watch> {
        let watch = Watch { region: region.clone(), ended: Arc::default() };
        let ended = watch.ended.clone();
        let (started, has_started) = mpsc::channel();
        std::thread::Builder::new().stack_size(64 << 10).spawn(move || {
            let header: &Header = region.get(HEADER);
            own(&header.owner, || {
                let _ = started.send(());
                let mut heard = 0;
                while !ended.load(SeqCst) {
                    // The timeout ends this thread even if the target keeps undoing the last ring.
                    futex(&header.bell, libc::FUTEX_WAIT, heard, Some(&libc::timespec { tv_sec: 5, tv_nsec: 0 }));
                    let bell = header.bell.load(SeqCst);
                    if std::mem::replace(&mut heard, bell) != bell {
                        let _ = ring.write(1);
                    }
                }
            });
        })?;
        has_started.recv().map_err(io::Error::other)?;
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
