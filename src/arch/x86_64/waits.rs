//! The system calls that fail with EINTR whenever their thread is stopped, and how each is given its timeout.
//!
//! The kernel restarts every other call by itself, with the time that remains (see signal(7)).

use std::time::Duration;

use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, OpAccess, Register};
use nix::sys::socket::{GetSockOpt, getsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::registers::{RED_ZONE, Registers};
use crate::os::borrow_descriptor;
use crate::os::memory::Memory;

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

    /// The whole timeout of the call. `Some(None)` if it has none, and `None` if its EINTR is not a stop's doing.
    pub fn timeout(self, mut registers: Registers, pid: i32, memory: Memory) -> Option<Option<Duration>> {
        let mut argument = |index| *registers.syscall_argument(index);
        let timespec = |address| match memory.words(address, 2)[..] {
            [seconds, nanoseconds] => Duration::from_secs(seconds).checked_add(Duration::from_nanos(nanoseconds)),
            _ => None,
        };
        Some(match self.timeout {
            Timeout::None => None,
            Timeout::Milliseconds(index) => u64::try_from(argument(index) as i32).ok().map(Duration::from_millis),
            Timeout::Timespec(index) => timespec(argument(index)),
            Timeout::Ring => {
                const EXTENDED: u64 = 1 << 3;
                const ABSOLUTE_OR_REGISTERED: u64 = 3 << 5;
                let relative = argument(3) & (EXTENDED | ABSOLUTE_OR_REGISTERED) == EXTENDED;
                memory.word(argument(4).wrapping_add(16)).filter(|_| relative).and_then(timespec)
            }
            Timeout::Receive => socket_timeout(pid, argument(0), sockopt::ReceiveTimeout)?,
            Timeout::Send => socket_timeout(pid, argument(0), sockopt::SendTimeout)?,
            Timeout::Splice => socket_timeout(pid, argument(0), sockopt::ReceiveTimeout)
                .or_else(|| socket_timeout(pid, argument(2), sockopt::SendTimeout))?,
        })
    }

    /// Gives the call, which is about to restart, a timeout of `remaining`.
    ///
    /// Nothing puts the argument's register back, so this is done only where the program is finished with it, as it
    /// is in every C library's wrapper.
    pub fn shorten(self, registers: &mut Registers, remaining: Duration, memory: Memory) {
        let (index, value) = match self.timeout {
            Timeout::Milliseconds(index) => (index, remaining.as_nanos().div_ceil(1_000_000) as u64),
            Timeout::Timespec(index) => {
                let address = registers.rsp.wrapping_sub(RED_ZONE + 16);
                let timespec = [remaining.as_secs(), remaining.subsec_nanos().into()];
                if !memory.write(address, object::pod::bytes_of_slice(&timespec)) {
                    return;
                }
                (index, address)
            }
            _ => return,
        };
        let register = [Register::RDI, Register::RSI, Register::RDX, Register::R10, Register::R8][index];
        if is_dead(register, registers.rip, memory, &mut 200) {
            *registers.syscall_argument(index) = value;
        }
    }
}

/// The timeout `option` of a descriptor, if it is a socket.
fn socket_timeout(pid: i32, descriptor: u64, option: impl GetSockOpt<Val = TimeVal>) -> Option<Option<Duration>> {
    let time = getsockopt(&borrow_descriptor(pid, descriptor)?, option).ok()?;
    Some(Some(Duration::from_micros(time.num_microseconds() as u64)).filter(|time| !time.is_zero()))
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
