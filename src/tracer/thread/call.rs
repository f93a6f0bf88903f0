//! Where a thread stands in a system call, as far as its stops have shown.
//!
//! A call that the kernel restarts without having run a handler is one call to the program, so it begins once and
//! returns once however often it stops.

/// Each state holds the number of the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Call {
    /// The thread is in no call, or is not stopping at them.
    #[default]
    Outside,
    /// The kernel is carrying the call out.
    Inside(i64),
    /// The kernel has left the call, and will either return its result or run it again.
    Unsettled(i64),
}

impl Call {
    /// The thread has stopped at the entry of call `number`. Returns whether that is a new call, and not a restart.
    pub fn enter(&mut self, number: i64) -> bool {
        let restarted = if let Call::Unsettled(earlier) = *self { Some(earlier) } else { None };
        *self = Call::Inside(restarted.unwrap_or(number));
        restarted.is_none()
    }

    /// The thread has stopped at the exit of a call.
    pub fn exit(&mut self) {
        *self = if let Call::Inside(number) = *self { Call::Unsettled(number) } else { Call::Outside };
    }

    /// The kernel is going to run call `number` again. Its entry may not have been seen, as for one that was under way
    /// when tracing began.
    pub fn restart(&mut self, number: i64) {
        if let Call::Outside = self {
            *self = Call::Unsettled(number);
        }
    }

    /// The program is about to get a result, or to run a handler. Gives the number of the call that thereby returns.
    pub fn finish(&mut self) -> Option<i64> {
        let Call::Unsettled(number) = *self else { return None };
        *self = Call::Outside;
        Some(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restarted_call_begins_once_and_returns_once_under_its_first_number() {
        let mut call = Call::Outside;
        assert!(call.enter(libc::SYS_nanosleep));
        assert_eq!(call.finish(), None);
        call.exit();
        call.restart(libc::SYS_nanosleep);
        assert!(!call.enter(libc::SYS_restart_syscall));
        call.exit();
        assert_eq!([call.finish(), call.finish()], [Some(libc::SYS_nanosleep), None]);
    }

    #[test]
    fn a_call_that_a_handler_ends_is_new_when_it_is_made_again() {
        let mut call = Call::Inside(0);
        call.exit();
        assert_eq!(call.finish(), Some(0));
        assert!(call.enter(0));
    }

    #[test]
    fn a_call_under_way_at_attach_returns_without_having_begun() {
        let mut call = Call::Outside;
        call.restart(7);
        assert!(!call.enter(7));
        call.exit();
        assert_eq!(call.finish(), Some(7));
    }

    #[test]
    fn an_exit_with_no_entry_gives_nothing() {
        let mut call = Call::Outside;
        call.exit();
        assert_eq!(call.finish(), None);
    }
}
