//! `flowindent`: how deep each thread's records stand, and which get an arrow.
//!
//! When a firing has several records, the first gets the arrow of an entry and the last gets the arrow of a return.

use super::{Firing, Mark};

const STEP: usize = 2;

/// Where one thread stands.
#[derive(Default)]
pub(super) struct Flow {
    depth: usize,
    last: Mark,
    /// Whether a return is waiting for its firing's last record, which may turn out to show nothing.
    is_leaving: bool,
}

impl Flow {
    /// The indentation and the arrow of a record.
    pub fn next(&mut self, firing: &Firing) -> (usize, Option<&'static str>) {
        let is_new = !std::mem::replace(&mut self.last, firing.mark()).goes_on_with(firing.mark());
        if is_new && self.is_leaving {
            self.leave();
        }
        let is_syscall = firing.probe.provider == "syscall";
        match firing.probe.name.rsplit('-').next() {
            Some("entry") if is_new => {
                self.depth += STEP;
                return (self.depth - STEP, Some(if is_syscall { " => " } else { " -> " }));
            }
            Some("return") => self.is_leaving |= is_new,
            _ => {}
        }
        if self.is_leaving && !firing.goes_on {
            self.leave();
            return (self.depth, Some(if is_syscall { " <= " } else { " <- " }));
        }
        (self.depth, None)
    }

    fn leave(&mut self) {
        (self.depth, self.is_leaving) = (self.depth.saturating_sub(STEP), false);
    }
}
