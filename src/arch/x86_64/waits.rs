//! The system calls that fail with EINTR whenever their thread is stopped, and how each is given its timeout.
//!
//! The kernel restarts every other call by itself, with the time that remains (see signal(7)).

use std::io;
use std::time::Duration;

use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, OpAccess, Register};
use nix::sys::socket::{GetSockOpt, getsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::inject::Injector;
use super::registers::{RED_ZONE, Registers};
use crate::os::borrow_descriptor;
use crate::os::memory::Memory;
use crate::procfs;

#[derive(Clone, Copy)]
enum Timeout {
    None,
    /// In this argument.
    Milliseconds(usize),
    /// Behind this argument.
    Timespec(usize),
    /// Behind `io_uring_enter`'s extended argument.
    Ring,
    /// An option of the socket.
    Receive,
    Send,
    /// An option of whichever of its two descriptors is a socket.
    Splice,
}

/// How long a call may wait in all.
pub enum Limit {
    /// `None` if it may wait for ever.
    Known(Option<Duration>),
    /// The helper cannot borrow the socket, so only the thread itself can tell.
    Hidden(SocketOption),
}

/// The timeout of one of a thread's sockets, in one direction.
#[derive(Clone, Copy)]
pub struct SocketOption {
    descriptor: u32,
    name: i32,
}

impl SocketOption {
    pub fn ask(self, injector: &mut Injector) -> io::Result<Option<Duration>> {
        // A `timeval`, and then its size.
        let time = injector.scratch(object::pod::bytes_of_slice(&[0u64, 0, 16]))?;
        let arguments = [self.descriptor.into(), libc::SOL_SOCKET as u64, self.name as u64, time, time + 16];
        injector.call(libc::SYS_getsockopt, &arguments)?;
        let [seconds, microseconds] = Memory(injector.tid()).words(time, 2)[..] else { return Ok(None) };
        Ok(unless_zero(Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds))))
    }

    /// `None` if the descriptor is not a socket.
    fn limit(self, pid: i32, tid: i32, option: impl GetSockOpt<Val = TimeVal>) -> Option<Limit> {
        let Some(socket) = borrow_descriptor(pid, self.descriptor.into()) else {
            return procfs::is_socket(tid, self.descriptor).then_some(Limit::Hidden(self));
        };
        let time = getsockopt(&socket, option).ok()?;
        Some(Limit::Known(unless_zero(Duration::from_micros(time.num_microseconds() as u64))))
    }
}

fn unless_zero(time: Duration) -> Option<Duration> {
    Some(time).filter(|time| !time.is_zero())
}

/// One of those calls.
#[derive(Clone, Copy)]
pub struct Wait {
    timeout: Timeout,
    /// What it returns when its time is up.
    pub timed_out: i64,
}

impl Wait {
    pub fn of(registers: &Registers) -> Option<Wait> {
        Wait::of_call(registers.syscall()?)
    }

    #[expect(non_upper_case_globals, reason = "these are the C library's names")]
    pub fn of_call(number: i64) -> Option<Wait> {
        use libc::*;
        let (timeout, error) = match number {
            SYS_epoll_wait | SYS_epoll_pwait => (Timeout::Milliseconds(3), 0),
            SYS_epoll_pwait2 => (Timeout::Timespec(3), 0),
            SYS_io_getevents => (Timeout::Timespec(4), 0),
            SYS_io_uring_enter => (Timeout::Ring, ETIME),
            SYS_rt_sigtimedwait => (Timeout::Timespec(2), EAGAIN),
            SYS_semtimedop => (Timeout::Timespec(3), EAGAIN),
            SYS_semop => (Timeout::None, EAGAIN),
            SYS_splice => (Timeout::Splice, EAGAIN),
            SYS_read | SYS_readv | SYS_preadv2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_accept
            | SYS_accept4 => (Timeout::Receive, EAGAIN),
            SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile => {
                (Timeout::Send, EAGAIN)
            }
            SYS_connect => (Timeout::Send, EINPROGRESS),
            _ => return None,
        };
        Some(Wait { timeout, timed_out: -i64::from(error) })
    }

    /// The whole timeout of the call. `None` if its EINTR is not a stop's doing.
    pub fn timeout(self, mut registers: Registers, pid: i32, memory: Memory) -> Option<Limit> {
        let mut argument = |index| *registers.syscall_argument(index);
        let timespec = |address| match memory.words(address, 2)[..] {
            [seconds, nanoseconds] => Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds)),
            _ => None,
        };
        let socket = |descriptor: u64, name| SocketOption { descriptor: descriptor as u32, name };
        let receive = |descriptor| socket(descriptor, libc::SO_RCVTIMEO).limit(pid, memory.0, sockopt::ReceiveTimeout);
        let send = |descriptor| socket(descriptor, libc::SO_SNDTIMEO).limit(pid, memory.0, sockopt::SendTimeout);
        Some(Limit::Known(match self.timeout {
            Timeout::None => None,
            Timeout::Milliseconds(index) => u64::try_from(argument(index) as i32).ok().map(Duration::from_millis),
            Timeout::Timespec(index) => timespec(argument(index)),
            Timeout::Ring => {
                const EXTENDED: u64 = 1 << 3;
                const ABSOLUTE_OR_REGISTERED: u64 = 3 << 5;
                let relative = argument(3) & (EXTENDED | ABSOLUTE_OR_REGISTERED) == EXTENDED;
                memory.word(argument(4).wrapping_add(16)).filter(|_| relative).and_then(timespec)
            }
            Timeout::Receive => return receive(argument(0)),
            Timeout::Send => return send(argument(0)),
            Timeout::Splice => return receive(argument(0)).or_else(|| send(argument(2))),
        }))
    }

    /// Gives the call, which is about to restart, a timeout of `remaining`. Returns whether it could.
    ///
    /// Nothing puts the argument's register back, so this is done only where the program is finished with it, as it
    /// is in every C library's wrapper.
    pub fn shorten(self, registers: &mut Registers, remaining: Duration, memory: Memory) -> bool {
        let (index, value) = match self.timeout {
            Timeout::Milliseconds(index) => (index, remaining.as_nanos().div_ceil(1_000_000) as u64),
            Timeout::Timespec(index) => {
                let address = registers.rsp.wrapping_sub(RED_ZONE + 16);
                let timespec = [remaining.as_secs(), remaining.subsec_nanos().into()];
                if !memory.write(address, object::pod::bytes_of_slice(&timespec)) {
                    return false;
                }
                (index, address)
            }
            _ => return false,
        };
        let register = [Register::RDI, Register::RSI, Register::RDX, Register::R10, Register::R8][index];
        let is_free = is_dead(register, registers.rip, memory, &mut 200);
        if is_free {
            *registers.syscall_argument(index) = value;
        }
        is_free
    }
}

/// Whether every path from `pc` overwrites a scratch register, calls or returns before it reads it.
fn is_dead(register: Register, mut pc: u64, memory: Memory, budget: &mut u32) -> bool {
    let mut factory = InstructionInfoFactory::new();
    while let Some(left) = budget.checked_sub(1) {
        *budget = left;
        let Some(bytes) = memory.bytes::<15>(pc) else { break };
        let instruction = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
        let uses = factory.info(&instruction).used_registers().iter();
        let mut uses = uses.filter(|used| used.register().full_register() == register).peekable();
        if uses.peek().is_some() {
            return uses.all(|used| used.access() == OpAccess::Write && used.register().size() >= 4);
        }
        pc = match instruction.flow_control() {
            FlowControl::Next => instruction.next_ip(),
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            FlowControl::ConditionalBranch if is_dead(register, instruction.near_branch_target(), memory, budget) => {
                instruction.next_ip()
            }
            FlowControl::Return => return true,
            FlowControl::Call => return instruction.is_call_near(),
            _ => break,
        };
    }
    false
}
