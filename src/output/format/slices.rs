//! Pairs the firings of one thread into slices of time.
//!
//! A slice is made only from two firings that were both seen. Any other firing is an instant, so none is lost and no
//! duration is guessed.

use std::collections::VecDeque;

/// When a thread has this many open slices, its oldest is given up and becomes an instant.
const DEEPEST: usize = 4096;

/// What a probe does to slices. `pair` is the same for the two ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Opens { pair: u32, is_call: bool },
    Closes { pair: u32 },
    Marks,
}

/// One firing, with what all its clauses recorded.
pub(super) struct Moment<T> {
    pub probe: u32,
    pub role: Role,
    pub timestamp: u64,
    pub recorded: T,
}

pub(super) enum Event<T> {
    Instant(Moment<T>),
    /// Lies wholly inside or wholly outside each other one.
    Nested(Moment<T>, Moment<T>),
    /// Began inside a slice that ended before it.
    Overlapping(Moment<T>, Moment<T>),
}

#[derive(Default)]
pub(super) struct Thread<T> {
    /// Oldest first, each with whether it has outlived a slice that it began in.
    open: VecDeque<(Moment<T>, bool)>,
}

impl<T> Thread<T> {
    pub fn take(&mut self, moment: Moment<T>, emit: &mut impl FnMut(Event<T>)) {
        let pair = match moment.role {
            Role::Marks => return emit(Event::Instant(moment)),
            Role::Closes { pair } => pair,
            Role::Opens { .. } => {
                if self.open.len() == DEEPEST {
                    self.open.pop_front().into_iter().for_each(|(oldest, _)| emit(Event::Instant(oldest)));
                }
                return self.open.push_back((moment, false));
            }
        };
        let opens =
            |(open, _): &(Moment<T>, bool)| matches!(open.role, Role::Opens { pair: other, .. } if other == pair);
        let Some(at) = self.open.iter().rposition(opens) else { return emit(Event::Instant(moment)) };
        let is_call = |moment: &Moment<T>| matches!(moment.role, Role::Opens { is_call: true, .. });
        let later = self.open.split_off(at + 1);
        let (start, overlaps) = self.open.pop_back().expect("it was just found");
        for (inner, inner_overlaps) in later {
            // A call cannot outlive its caller: it was left by `longjmp` or an exception.
            match is_call(&start) && is_call(&inner) {
                true => emit(Event::Instant(inner)),
                false => self.open.push_back((inner, inner_overlaps || !overlaps)),
            }
        }
        emit(if overlaps { Event::Overlapping(start, moment) } else { Event::Nested(start, moment) });
    }

    pub fn has_open_slices(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn finish(self, emit: &mut impl FnMut(Event<T>)) {
        self.open.into_iter().for_each(|(moment, _)| emit(Event::Instant(moment)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A capital opens and a small letter closes; `a` to `m` are calls.
    fn events(firings: &str) -> String {
        let (mut thread, mut seen) = (Thread::default(), Vec::new());
        let mut emit = |event| {
            seen.push(match event {
                Event::Instant(at) => at.timestamp.to_string(),
                Event::Nested(start, end) => format!("{}-{}", start.timestamp, end.timestamp),
                Event::Overlapping(start, end) => format!("{}~{}", start.timestamp, end.timestamp),
            })
        };
        for (timestamp, letter) in (0..).zip(firings.chars()) {
            let pair = u32::from(letter.to_ascii_lowercase());
            let role = if letter.is_uppercase() {
                Role::Opens { pair, is_call: letter <= 'M' }
            } else {
                Role::Closes { pair }
            };
            thread.take(Moment { probe: 0, role, timestamp, recorded: () }, &mut emit);
        }
        thread.finish(&mut emit);
        seen.join(" ")
    }

    #[test]
    fn only_firings_that_belong_together_make_a_slice() {
        assert_eq!(events("AAaa"), "1-2 0-3");
        assert_eq!(events("aABaA"), "0 2 1-3 4");
        assert_eq!(events("XYxy"), "0-2 1~3");
        assert_eq!(events(&"A".repeat(DEEPEST + 1)).split(' ').count(), DEEPEST + 1);
    }
}
