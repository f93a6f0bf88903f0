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

/// A tail call that has made its jump, and has yet to enter the function that it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flight {
    /// The stack pointer under which its notes are kept.
    pub frame: u64,
    pub return_address: u64,
}

/// A flight that may go on only if a handler returns to this `pc` and `sp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Withheld {
    pub flight: Flight,
    pub pc: u64,
    pub sp: u64,
}

#[derive(Clone)]
struct Handler {
    /// The stack pointer of the code that it has interrupted.
    sp: u64,
    restart: Option<Restart>,
    withheld: Vec<Withheld>,
    stops: u32,
}

/// The innermost comes last.
#[derive(Default)]
pub struct Handlers(Vec<Handler>);

impl Handlers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The thread has a signal at this stack pointer, so any handler that interrupted it there has jumped out.
    pub fn forget_at(&mut self, sp: u64) {
        self.0.retain(|handler| handler.sp != sp);
    }

    fn at(&mut self, sp: u64) -> &mut Handler {
        let latest = self.0.pop_if(|handler| handler.sp == sp);
        self.0.push_mut(latest.unwrap_or(Handler { sp, restart: None, withheld: Vec::new(), stops: 0 }))
    }

    /// A handler is about to interrupt code that has this stack pointer.
    pub fn enter(&mut self, sp: u64, restart: Option<Restart>) {
        self.at(sp).restart = restart;
    }

    /// A handler is about to interrupt the code at `pc` and `sp`, and with it these `flights`.
    pub fn withhold(&mut self, pc: u64, sp: u64, flights: &[Flight]) {
        // Any earlier flight of the same frame has been abandoned.
        let is_replaced = |earlier: &Withheld| flights.iter().any(|flight| flight.frame == earlier.flight.frame);
        self.0.iter_mut().for_each(|handler| handler.withheld.retain(|earlier| !is_replaced(earlier)));
        self.at(sp).withheld.extend(flights.iter().map(|&flight| Withheld { flight, pc, sp }));
    }

    /// Copies of those that withhold a flight.
    pub fn withholding(&self) -> Handlers {
        Handlers(self.0.iter().filter(|handler| !handler.withheld.is_empty()).cloned().collect())
    }

    /// Takes from the innermost the flights that are `chosen`.
    pub fn take_flights(&mut self, chosen: impl Fn(Flight) -> bool) -> Vec<Flight> {
        let Some(Handler { withheld, .. }) = self.0.last_mut() else { return Vec::new() };
        withheld.extract_if(.., |it| chosen(it.flight)).map(|it| it.flight).collect()
    }

    /// The thread has stopped at some other call, with this stack pointer. Gives the flights of the handlers that are given up.
    pub fn pass(&mut self, sp: u64) -> Vec<Withheld> {
        let given_up = self.0.extract_if(.., |handler| {
            handler.stops += 1;
            let seems_busy = (1..DEEPEST).contains(&handler.sp.wrapping_sub(sp));
            handler.stops >= if seems_busy { LONGEST } else { PATIENCE }
        });
        given_up.flat_map(|handler| handler.withheld).collect()
    }

    /// A handler has returned to `pc`, with this stack pointer. Gives the number of the call that it thereby restarts, and
    /// the flights of the handlers that are over.
    pub fn leave(&mut self, pc: u64, sp: u64) -> (Option<i64>, Vec<Withheld>) {
        // A handler may change the stack pointer that it returns with, as Go's does to preempt a goroutine.
        let index = self.0.iter().rposition(|handler| handler.sp == sp).unwrap_or(self.0.len().saturating_sub(1));
        let restart = self.0.get(index).and_then(|handler| handler.restart).filter(|restart| restart.pc == pc);
        (restart.map(|restart| restart.number), self.0.drain(index..).flat_map(|handler| handler.withheld).collect())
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
            assert_eq!([handlers.leave(0x100, 0x8000).0, handlers.leave(pc, 0x9000).0], [None, restarted]);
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
