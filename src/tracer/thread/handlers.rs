//! The signal handlers that a thread is running, for as long as the helper follows them to their `rt_sigreturn`.
//!
//! A handler may jump out and never return. Nothing tells of that, so one is given up once the thread has made many
//! calls and its stack no longer looks like that of a handler.

/// How many stops a handler is always followed for, and how many at most.
const PATIENCE: u32 = 256;
const LONGEST: u32 = 4096;
/// How far below the interrupted frame a handler's own are believed to lie.
const DEEPEST: u64 = 1 << 20;

/// A system call that the kernel may run again once a handler has returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    /// The address of its instruction.
    pub pc: u64,
    pub number: i64,
}

struct Handler {
    /// The stack pointer of the code that it has interrupted.
    sp: u64,
    restart: Option<Restart>,
    stops: u32,
}

/// The innermost comes last.
#[derive(Default)]
pub struct Handlers(Vec<Handler>);

impl Handlers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A handler is about to interrupt code that has this stack pointer.
    pub fn enter(&mut self, sp: u64, restart: Option<Restart>) {
        self.0.retain(|handler| handler.sp != sp);
        self.0.push(Handler { sp, restart, stops: 0 });
    }

    /// The thread has stopped at some other call, with this stack pointer.
    pub fn pass(&mut self, sp: u64) {
        self.0.retain_mut(|handler| {
            handler.stops += 1;
            handler.stops < PATIENCE || handler.stops < LONGEST && (1..DEEPEST).contains(&handler.sp.wrapping_sub(sp))
        });
    }

    /// A handler has returned to `pc`, with this stack pointer. Gives the number of the call that it thereby restarts.
    pub fn leave(&mut self, pc: u64, sp: u64) -> Option<i64> {
        // A handler may change the stack pointer that it returns with, as Go's does to preempt a goroutine.
        let index = self.0.iter().rposition(|handler| handler.sp == sp).or(self.0.len().checked_sub(1))?;
        self.0.drain(index..).next()?.restart.filter(|restart| restart.pc == pc).map(|restart| restart.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ: Option<Restart> = Some(Restart { pc: 0x100, number: 0 });

    #[test]
    fn a_call_is_restarted_only_if_its_handler_returns_to_it() {
        let mut handlers = Handlers::default();
        for (pc, restarted) in [(0x100, Some(0)), (0x102, None)] {
            handlers.enter(0x9000, READ);
            handlers.enter(0x8000, None);
            assert_eq!([handlers.leave(0x100, 0x8000), handlers.leave(pc, 0x9000)], [None, restarted]);
            assert!(handlers.is_empty());
        }
    }

    #[test]
    fn a_handler_that_has_jumped_out_is_given_up_sooner_than_one_that_is_busy() {
        let stops_until_given_up = |sp| {
            let mut handlers = Handlers::default();
            handlers.enter(0x9000, READ);
            (1..).find(|_| (handlers.pass(sp), handlers.is_empty()).1)
        };
        assert_eq!([0x9100, 0x8000].map(stops_until_given_up), [Some(PATIENCE), Some(LONGEST)]);
    }
}
