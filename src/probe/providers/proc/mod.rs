//! The `proc` provider: processes and threads as they come and go, and signals.

use std::borrow::Cow;

use super::Provider;
use crate::agent::calls::GIVEN_ERROR;
use crate::probe::{self, Description, Matcher, Probe, Trigger, catalogue};
use crate::vm::Location::{self, Given, Structure};

/// Each probe with its event, and where the tracer puts its arguments.
const PROBES: [(&str, probe::Proc, &[Location]); 10] = {
    use probe::Proc::*;
    [
        ("create", Create, &[Structure(0)]),
        ("start", Start, &[]),
        ("exec", Exec, &[Given(0)]),
        ("exec-success", ExecSuccess, &[]),
        ("exec-failure", ExecFailure, &[Given(GIVEN_ERROR)]),
        ("exit", Exit, &[Given(0), Given(1)]),
        ("lwp-create", LwpCreate, &[Structure(0), Structure(0)]),
        ("lwp-start", LwpStart, &[]),
        ("lwp-exit", LwpExit, &[]),
        // An `lwpsinfo_t` is the start of a `psinfo_t`.
        ("signal-send", SignalSend, &[Structure(0), Structure(0), Given(0)]),
    ]
};

pub struct Proc;

impl Provider for Proc {
    fn names(&self) -> &'static [&'static str] {
        &["proc"]
    }

    fn standing(&self, description: &Description) -> Vec<Probe> {
        let Some(matcher) = Matcher::new(description, "proc") else { return Vec::new() };
        let probe = |(name, event, arguments)| {
            let probe = matcher.probe("", name, Trigger::Proc(event), arguments)?;
            Some(Probe { signature: catalogue::lookup("proc", name, 0).map(Cow::Borrowed), ..probe })
        };
        PROBES.into_iter().filter_map(probe).collect()
    }
}
