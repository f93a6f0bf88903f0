//! How far a thread is on its way from running freely to being parked.
//!
//! ```text
//! Free --want--> Wanted --trap outside a firing--> Parked --unpark--> Free
//!                 |  ^
//!  trap in a firing  the firing has ended
//!                 v  |
//!                Leaving
//! ```

/// `P` is the handle on a parked thread. A thread that has `missed` a halt has had its time to stop, and is not waited for.
#[derive(Debug, Default, PartialEq, Eq)]
pub enum Hold<P> {
    #[default]
    Free,
    /// It is to be brought to a trap outside any firing.
    Wanted { missed: bool },
    /// It is wanted, but is in a firing. It will make a system call as it leaves, and stop there.
    Leaving { missed: bool },
    /// It is stopped, and not in a firing.
    Parked(P),
}

impl<P> Hold<P> {
    /// Asks for a trap. Returns false if the thread is parked already.
    pub fn want(&mut self) -> bool {
        if let Hold::Free = self {
            *self = Hold::Wanted { missed: false };
        }
        self.parked().is_none()
    }

    /// Asks for a trap again, and notes whether the halt is going ahead without the thread.
    pub fn want_again(&mut self, is_late: bool) {
        self.want();
        if let Hold::Wanted { missed } | Hold::Leaving { missed } = self {
            *missed = is_late;
        }
    }

    /// Notes where a stop has found the thread. Only one that is wanted is then leaving its firing.
    pub fn seen(&mut self, in_firing: bool) {
        if let Hold::Wanted { missed } | Hold::Leaving { missed } = *self {
            *self = if in_firing { Hold::Leaving { missed } } else { Hold::Wanted { missed } };
        }
    }

    pub fn park(&mut self, handle: P) {
        debug_assert!(self.parked().is_none(), "a parked thread reports no trap");
        *self = Hold::Parked(handle);
    }

    /// Gives the handle of a parked thread back. Any other thread stays as it is.
    pub fn unpark(&mut self) -> Option<P> {
        self.parked()?;
        let Hold::Parked(handle) = std::mem::take(self) else { return None };
        Some(handle)
    }

    /// Lends the handle to `body`, which empties it if the thread is killed meanwhile.
    pub fn lend<T>(&mut self, body: impl FnOnce(&mut Option<P>) -> T) -> T {
        let mut handle = self.unpark();
        let result = body(&mut handle);
        handle.into_iter().for_each(|handle| self.park(handle));
        result
    }

    pub fn parked(&self) -> Option<&P> {
        if let Hold::Parked(handle) = self { Some(handle) } else { None }
    }

    pub fn is_wanted(&self) -> bool {
        matches!(self, Hold::Wanted { .. } | Hold::Leaving { .. })
    }

    pub fn is_leaving(&self) -> bool {
        matches!(self, Hold::Leaving { .. })
    }

    pub fn has_missed(&self) -> bool {
        matches!(self, Hold::Wanted { missed: true } | Hold::Leaving { missed: true })
    }
}

#[cfg(test)]
mod tests {
    use super::Hold::{self, *};

    #[test]
    fn a_wanted_thread_finishes_its_firing_before_it_is_parked() {
        let mut hold = Free;
        assert!(hold.want());
        hold.seen(true);
        assert_eq!(hold, Leaving { missed: false });
        assert!(hold.want() && hold.is_leaving());
        hold.seen(false);
        assert_eq!(hold, Wanted { missed: false });
        hold.park(7);
        assert!(!hold.want() && !hold.is_wanted());
        assert_eq!((hold.unpark(), hold), (Some(7), Free));
    }

    #[test]
    fn a_thread_that_nobody_wants_is_not_followed_out_of_its_firing() {
        let mut hold = Hold::<()>::Free;
        hold.seen(true);
        assert_eq!(hold, Free);
    }

    #[test]
    fn a_missed_halt_is_remembered_until_the_thread_is_parked() {
        let mut hold = Free;
        hold.want_again(true);
        hold.seen(true);
        hold.seen(false);
        assert!(hold.want() && hold.has_missed());
        assert_eq!((hold.unpark(), hold.has_missed()), (None, true));
        hold.park(());
        hold.want_again(true);
        assert_eq!(hold, Parked(()));
    }

    #[test]
    fn a_thread_that_is_killed_while_it_is_lent_is_no_longer_parked() {
        let mut hold = Parked(1);
        hold.lend(|handle| *handle = Some(2));
        assert_eq!(hold, Parked(2));
        assert_eq!((hold.lend(Option::take), hold), (Some(2), Free));
    }
}
