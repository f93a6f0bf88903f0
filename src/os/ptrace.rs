//! Seizing threads, learning why they stopped, and acting on stopped ones.
//!
//! A stop is peeked at, not taken: the kernel forgets a signal once `waitpid` has reported it, so one that was only
//! peeked at is still delivered if the helper is killed. Signals are plain numbers, since nix's and pete's types have
//! no real-time ones.

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use libc::{c_int, c_long, c_uint};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::parallel;
use crate::procfs::{self, Fields};

const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;
/// For how many nanoseconds a stop is looked for before the helper sleeps, which would take as long again.
const SPIN: u64 = 25_000;

/// Starts tracing a thread without stopping it.
pub fn seize(tid: i32) -> nix::Result<()> {
    let options = Options::PTRACE_O_TRACESYSGOOD
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT;
    ptrace::seize(Pid::from_raw(tid), options)
}

/// Like [`seize`], but the threads and processes that it makes are not traced.
pub fn seize_alone(tid: i32) -> nix::Result<()> {
    ptrace::seize(Pid::from_raw(tid), Options::empty())
}

/// Makes a thread report [`Cause::Trap`] or another stop before it runs any more of its own code.
pub fn interrupt(tid: i32) {
    // The only failure is a thread that has ended, which is reported by itself.
    let _ = ptrace::interrupt(Pid::from_raw(tid));
}

/// Why a thread stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is about to receive this signal.
    Signal(c_int),
    /// It was interrupted, is newly born, or job control has stopped or continued it.
    Trap {
        group_stop: bool,
    },
    Syscall,
    /// It has made a thread or a process.
    Birth,
    Exec,
    Exiting,
}

/// What happened to a thread.
pub enum Report {
    Stopped(Stopped, Cause),
    /// It has ended, with this `waitpid` status, and stays a zombie until [`reap`].
    Ended {
        tid: i32,
        status: i32,
    },
}

fn wait(tid: Option<i32>, flags: c_int) -> Option<libc::siginfo_t> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid as libc::id_t));
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: `info` is a valid, zeroed siginfo, which the call either fills or leaves.
    unsafe {
        libc::waitid(kind, id, info.as_mut_ptr(), flags | libc::__WALL);
        let info = info.assume_init();
        (info.si_pid() != 0).then_some(info)
    }
}

fn report(info: libc::siginfo_t) -> Report {
    // SAFETY: `waitid` fills the SIGCHLD member of the union.
    let (tid, status) = unsafe { (info.si_pid(), info.si_status()) };
    let cause = match (info.si_code, status >> 8) {
        (libc::CLD_EXITED, _) => return Report::Ended { tid, status: status << 8 },
        (libc::CLD_KILLED | libc::CLD_DUMPED, _) => return Report::Ended { tid, status },
        (_, libc::PTRACE_EVENT_STOP) => Cause::Trap { group_stop: status & 0xff != libc::SIGTRAP },
        (_, libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK) => Cause::Birth,
        (_, libc::PTRACE_EVENT_EXEC) => Cause::Exec,
        (_, libc::PTRACE_EVENT_EXIT) => Cause::Exiting,
        _ if status == SYSCALL_STOP => Cause::Syscall,
        _ => Cause::Signal(status),
    };
    Report::Stopped(Stopped { tid, confinement: OnceLock::new() }, cause)
}

/// The next report from any thread. It is given again until the thread is resumed, acknowledged or reaped.
pub fn peek() -> Option<Report> {
    wait(None, libc::WEXITED | libc::WNOWAIT | libc::WNOHANG).map(report)
}

/// Like [`peek`], for one thread.
pub fn peek_thread(tid: i32) -> Option<Report> {
    wait(Some(tid), libc::WEXITED | libc::WNOWAIT | libc::WNOHANG).map(report)
}

/// Waits for the next report of a thread that is about to stop. `None` if it has died unreported, as a process's first
/// thread does while others remain. One that turns out to be frozen is brought to a trap.
pub fn await_thread(tid: i32) -> Option<Report> {
    // A blocking `waitid` could never see that death, so this waits for SIGCHLD, which the helper keeps blocked.
    let (child, patience) = (SigSet::from(Signal::SIGCHLD), libc::timespec { tv_sec: 0, tv_nsec: 5_000_000 });
    let spin_until = super::now() + SPIN;
    loop {
        if let Some(report) = peek_thread(tid) {
            return Some(report);
        } else if super::now() < spin_until && parallel::has_spare_core() {
            continue;
        }
        // SAFETY: both pointers are valid, and no `siginfo` is asked for.
        let timed_out = unsafe { libc::sigtimedwait(child.as_ref(), std::ptr::null_mut(), &patience) } < 0;
        if timed_out && procfs::has_ended(tid) {
            return None;
        } else if timed_out && procfs::is_frozen(tid) {
            interrupt(tid);
        }
    }
}

/// Hands a zombie on to its parent.
pub fn reap(tid: i32) {
    wait(Some(tid), libc::WEXITED | libc::WNOHANG);
}

/// A thread in a ptrace stop. Only this type reads or writes registers, and resuming consumes it.
#[derive(Debug)]
pub struct Stopped {
    tid: i32,
    confinement: OnceLock<Option<Confinement>>,
}

/// What `/proc` says of a thread's seccomp filters.
#[derive(Clone, Copy, Debug)]
pub struct Confinement {
    pub mode: u32,
    /// `None` before Linux 5.9.
    pub filters: Option<usize>,
}

impl Confinement {
    pub fn of(tid: i32) -> Option<Confinement> {
        let status = Fields::status(tid).ok()?;
        Some(Confinement { mode: status.get("Seccomp").unwrap_or(0), filters: status.get("Seccomp_filters") })
    }

    /// Reads that of many threads at once. It is the slowest thing that a halt does for each.
    pub fn read_ahead(threads: &[&Stopped]) {
        parallel::in_parts(threads, 32, |part| part.iter().map(|thread| _ = thread.confinement()).collect());
    }
}

impl Stopped {
    pub fn tid(&self) -> i32 {
        self.tid
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.tid)
    }

    pub fn confinement(&self) -> Option<Confinement> {
        *self.confinement.get_or_init(|| Confinement::of(self.tid))
    }

    /// A request whose arguments are plain numbers.
    fn request(&self, request: c_uint, data: c_int) -> nix::Result<()> {
        // SAFETY: the requests passed here take no pointers.
        Errno::result(unsafe { libc::ptrace(request, self.tid, 0usize, c_long::from(data)) }).map(drop)
    }

    /// A request that reads or writes `size_of::<T>()` bytes of plain data.
    fn transfer<T: Copy>(&self, request: c_uint, value: &mut T) -> nix::Result<()> {
        // SAFETY: each request passed here is told the buffer's size, or has a fixed one that `T` matches.
        Errno::result(unsafe { libc::ptrace(request, self.tid, size_of::<T>(), std::ptr::from_mut(value)) }).map(drop)
    }

    /// Keeps this stop from being reported again, for a thread that stays stopped.
    pub fn acknowledge(&self) {
        wait(Some(self.tid), libc::WSTOPPED | libc::WNOHANG);
    }

    /// The blocked signals; signal `n` is bit `n - 1`.
    pub fn signal_mask(&self) -> nix::Result<u64> {
        let mut mask = 0;
        self.transfer(libc::PTRACE_GETSIGMASK, &mut mask).map(|()| mask)
    }

    pub fn set_signal_mask(&self, mut mask: u64) -> nix::Result<()> {
        self.transfer(libc::PTRACE_SETSIGMASK, &mut mask)
    }

    pub fn signal(&self) -> nix::Result<SignalInfo> {
        ptrace::getsiginfo(self.pid()).map(SignalInfo::from)
    }

    /// The signals that are queued for this thread alone.
    pub fn pending(&self) -> Vec<SignalInfo> {
        let peek = |off| {
            let (which, mut info) = (libc::ptrace_peeksiginfo_args { off, flags: 0, nr: 1 }, MaybeUninit::uninit());
            // SAFETY: there is room for the one `siginfo` that is asked for, and it is read only if it was written.
            unsafe {
                let count = libc::ptrace(libc::PTRACE_PEEKSIGINFO, self.tid, &raw const which, info.as_mut_ptr());
                (count == 1).then(|| info.assume_init())
            }
        };
        (0..).map_while(peek).map(|info: libc::siginfo_t| info.into()).collect()
    }

    pub fn signal_contents(&self) -> nix::Result<Contents> {
        let mut contents = Contents(Default::default());
        self.transfer(libc::PTRACE_GETSIGINFO, &mut contents.0).map(|()| contents)
    }

    pub fn set_signal_contents(&self, mut contents: Contents) -> nix::Result<()> {
        self.transfer(libc::PTRACE_SETSIGINFO, &mut contents.0)
    }

    /// The child's id at a birth, the thread's former id at an exec, the status when exiting.
    pub fn message(&self) -> nix::Result<i32> {
        ptrace::getevent(self.pid()).map(|message| message as i32)
    }

    /// Whether a syscall stop is at the call's entry. This fails before Linux 5.3.
    pub fn is_entering(&self) -> nix::Result<bool> {
        let mut operation = 0u8;
        self.transfer(libc::PTRACE_GET_SYSCALL_INFO, &mut operation)?;
        Ok(operation == libc::PTRACE_SYSCALL_INFO_ENTRY)
    }

    /// The address of the thread's `struct rseq`, if it has one. This fails before Linux 5.13.
    pub fn rseq(&self) -> nix::Result<Option<u64>> {
        let mut configuration = [0u64; 3];
        self.transfer(libc::PTRACE_GET_RSEQ_CONFIGURATION, &mut configuration)?;
        Ok(Some(configuration[0]).filter(|&address| address != 0))
    }

    /// The thread's `index`th seccomp filter, as the words of its instructions. Needs CAP_SYS_ADMIN.
    pub fn seccomp_filter(&self, index: usize) -> nix::Result<Vec<libc::sock_filter>> {
        const GET_FILTER: c_uint = 0x420c;
        let mut filter = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: the buffer holds the longest filter that the kernel accepts.
        let length = Errno::result(unsafe { libc::ptrace(GET_FILTER, self.tid, index, filter.as_mut_ptr()) })?;
        filter.truncate(length as usize);
        Ok(filter)
    }

    /// Runs on with `signal` (or 0), stopping at system calls if `syscalls`.
    pub fn resume(self, signal: c_int, syscalls: bool) {
        // Here and below, the only failure is a thread killed meanwhile, which is reported by itself.
        let _ = self.request(if syscalls { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT }, signal);
    }

    /// Stays stopped for job control, and reports when continued.
    pub fn listen(self) {
        let _ = self.request(libc::PTRACE_LISTEN, 0);
    }

    pub fn detach(self, signal: c_int) {
        let _ = self.request(libc::PTRACE_DETACH, signal);
    }
}

/// All that a signal carries: its `siginfo_t`, as plain words that can be compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contents([u64; size_of::<libc::siginfo_t>() / 8]);

/// The lowest signal that programs can queue. The C libraries keep the two before it for themselves.
pub const FIRST_REAL_TIME: c_int = 34;

/// The parts of `siginfo_t` that the tracer reads.
pub struct SignalInfo {
    pub signal: c_int,
    pub code: c_int,
    /// As the receiver numbers it: 0 if it is outside the receiver's pid namespace.
    pub sender: Option<i32>,
    pub timer: Option<Expiry>,
}

/// What a POSIX timer sends with its signal.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub id: i32,
    pub overruns: u32,
    pub value: u64,
}

impl From<libc::siginfo_t> for SignalInfo {
    fn from(info: libc::siginfo_t) -> SignalInfo {
        // SAFETY: plain numbers, whichever member of the union the kernel filled.
        let (id, overruns, value) = unsafe { (info.si_pid(), info.si_uid(), info.si_value().sival_ptr as u64) };
        // A timer has its id and its overruns where a sender has its pid and its uid.
        let timer = (info.si_code == libc::SI_TIMER).then_some(Expiry { id, overruns, value });
        let was_sent = [libc::SI_USER, libc::SI_TKILL, libc::SI_QUEUE, libc::SI_MESGQ].contains(&info.si_code);
        let sender = (was_sent || info.si_signo == libc::SIGCHLD).then_some(id);
        SignalInfo { signal: info.si_signo, code: info.si_code, sender, timer }
    }
}

impl SignalInfo {
    /// Whether the kernel raised the signal, rather than a process sending it.
    pub fn is_from_kernel(&self) -> bool {
        self.code > 0
    }
}

/// The bit of `signal` in a mask.
pub fn signal_bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Sends a signal to one thread.
pub fn signal_thread(pid: i32, tid: i32, signal: c_int) -> nix::Result<()> {
    // SAFETY: takes plain numbers.
    Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, signal) }).map(drop)
}

/// Whether two processes have one address space, if the kernel has `kcmp` and no seccomp filter forbids it.
pub fn compare_memory(one: i32, other: i32) -> nix::Result<bool> {
    const KCMP_VM: c_int = 1;
    // SAFETY: takes plain numbers.
    Errno::result(unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) }).map(|order| order == 0)
}

/// Whether a parked thread is still so, rather than being killed. A failure in one that is killed is no one's concern.
pub fn is_alive(tid: i32) -> bool {
    let status = match Fields::status(tid) {
        Ok(status) => status,
        Err(error) => return !procfs::is_gone(&error),
    };
    let killed = (status.mask("SigPnd") | status.mask("ShdPnd")) & signal_bit(libc::SIGKILL) != 0;
    let exiting = matches!(peek_thread(tid), Some(Report::Stopped(_, Cause::Exiting)));
    status.get::<char>("State").is_some_and(|state| state == 't') && !killed && !exiting
}

/// Whether the thread is ours to wait for.
pub fn is_traced(tid: i32) -> bool {
    Errno::clear();
    peek_thread(tid).is_some() || Errno::last() != Errno::ECHILD
}
