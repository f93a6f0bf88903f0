//! The probes that belong to no file: those of the `dtrace`, `profile`, `syscall` and `proc` providers.

use std::time::Duration;

use super::description::Glob;
use super::{Description, Name};
use crate::arch::code;

/// DTrace's limit, which is 5,000 firings a second.
pub(super) const SHORTEST_PERIOD: Duration = Duration::from_micros(200);

/// The timers that exist without being named, as in DTrace. Any other is made when a description spells it out.
const STANDING_TIMERS: [&str; 13] = [
    "profile-97",
    "profile-199",
    "profile-499",
    "profile-997",
    "profile-1999",
    "profile-4001",
    "profile-4999",
    "tick-1",
    "tick-10",
    "tick-100",
    "tick-500",
    "tick-1000",
    "tick-5000",
];

const FIXED: [(&str, &str, Kind); 11] = [
    ("dtrace", "BEGIN", Kind::Begin),
    ("dtrace", "END", Kind::End),
    ("dtrace", "ERROR", Kind::Error),
    ("proc", "create", Kind::Proc(Proc::Create)),
    ("proc", "start", Kind::Proc(Proc::Start)),
    ("proc", "exec", Kind::Proc(Proc::Exec)),
    ("proc", "exec-success", Kind::Proc(Proc::ExecSuccess)),
    ("proc", "exit", Kind::Proc(Proc::Exit)),
    ("proc", "lwp-start", Kind::Proc(Proc::LwpStart)),
    ("proc", "lwp-exit", Kind::Proc(Proc::LwpExit)),
    ("proc", "signal-send", Kind::Proc(Proc::SignalSend)),
];

/// A probe that the tracer itself fires.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Builtin {
    pub name: Name,
    pub kind: Kind,
}

/// What makes a built-in probe fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Begin,
    End,
    Error,
    /// Once in each period.
    Tick(Duration),
    /// Once in each period, in each traced thread that is on a CPU.
    Profile(Duration),
    Syscall {
        number: u32,
        entry: bool,
    },
    Proc(Proc),
}

/// The events of the `proc` provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Proc {
    Create,
    Start,
    Exec,
    ExecSuccess,
    Exit,
    LwpStart,
    LwpExit,
    SignalSend,
}

impl Kind {
    /// The probe id that DTrace always gives this probe.
    pub fn fixed_id(self) -> Option<u32> {
        [Self::Begin, Self::End, Self::Error].iter().zip(1..).find_map(|(kind, id)| (*kind == self).then_some(id))
    }
}

/// The built-in probes that `description` matches.
pub fn builtins(description: &Description) -> Vec<Builtin> {
    let (provider, module) = (Glob::new(&description.provider), Glob::new(&description.module));
    let (function, name) = (Glob::new(&description.function), description.name_glob());
    let mut found = Vec::new();
    let mut offer = |its_provider: &str, its_function: &str, its_name: &str, kind| {
        if provider.matches(its_provider) && function.matches(its_function) && name.matches(its_name) {
            let (provider, function, name) = (its_provider.into(), its_function.into(), its_name.into());
            found.push(Builtin { name: Name { provider, module: String::new(), function, name }, kind });
        }
    };
    if module.matches("") {
        for (provider, name, kind) in FIXED {
            offer(provider, "", name, kind);
        }
        let spelt = Some(description.name.as_str()).filter(|name| !STANDING_TIMERS.contains(name));
        for name in STANDING_TIMERS.into_iter().chain(spelt) {
            if let Some((kind, period)) = timer(name).filter(|&(_, period)| period >= SHORTEST_PERIOD) {
                offer("profile", "", name, kind(period));
            }
        }
    }
    // Oracle's DTrace puts system calls in the module `vmlinux`.
    let syscalls = provider.matches("syscall") && (name.matches("entry") || name.matches("return"));
    if syscalls && (module.matches("") || description.module == "vmlinux") {
        for (number, call) in code::syscalls() {
            offer("syscall", call, "entry", Kind::Syscall { number, entry: true });
            offer("syscall", call, "return", Kind::Syscall { number, entry: false });
        }
    }
    found
}

/// Whether `name` can only be meant as a timer's. A program may well have a probe called `tick-done`.
pub(super) fn is_timer_name(name: &str) -> bool {
    let rate = name.strip_prefix("tick-").or(name.strip_prefix("profile-"));
    rate.is_some_and(|rate| rate.starts_with(|c: char| c.is_ascii_digit()))
}

type TimerKind = fn(Duration) -> Kind;

/// Reads `tick-N` or `profile-N`, where N is a rate in hertz or has a unit.
pub(super) fn timer(name: &str) -> Option<(TimerKind, Duration)> {
    const SECOND: u64 = 1_000_000_000;
    let (kind, rate): (TimerKind, _) = match name.split_once('-')? {
        ("tick", rate) => (Kind::Tick, rate),
        ("profile", rate) => (Kind::Profile, rate),
        _ => return None,
    };
    let unit = rate.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = rate[..rate.len() - unit.len()].parse::<u64>().ok().filter(|&number| number > 0)?;
    let nanoseconds = match unit.to_ascii_lowercase().as_str() {
        "" | "hz" => Some(SECOND / number),
        "ns" | "nsec" => Some(number),
        "us" | "usec" => number.checked_mul(1_000),
        "ms" | "msec" => number.checked_mul(1_000_000),
        "s" | "sec" => number.checked_mul(SECOND),
        "m" | "min" => number.checked_mul(60 * SECOND),
        "h" | "hour" => number.checked_mul(3_600 * SECOND),
        "d" | "day" => number.checked_mul(86_400 * SECOND),
        _ => None,
    };
    Some((kind, Duration::from_nanos(nanoseconds.filter(|&period| i64::try_from(period).is_ok())?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(provider: &str, function: &str, name: &str) -> Vec<Kind> {
        builtins(&Description::new(provider, "", function, name)).iter().map(|probe| probe.kind).collect()
    }

    #[test]
    fn timers_take_a_rate_or_a_period_of_200_microseconds_or_more() {
        let good = [("5000", 200), ("10hz", 100_000), ("200us", 200), ("3MSEC", 3_000), ("2min", 120_000_000)];
        for (rate, period) in good {
            assert_eq!(kinds("", "", &format!("tick-{rate}")), [Kind::Tick(Duration::from_micros(period))]);
        }
        for rate in ["5001", "199us", "1ns", "0", "0s", "n", "", "1x", "1.5s", "-1", "99999999999day"] {
            assert_eq!(kinds("profile", "", &format!("profile-{rate}")), [], "{rate}");
        }
        assert_eq!(kinds("", "profile", "tick-1sec"), []);
    }

    #[test]
    fn fixed_probes_and_system_calls() {
        let ids: Vec<_> = kinds("dtrace", "", "").into_iter().map(Kind::fixed_id).collect();
        assert_eq!(ids, [Some(1), Some(2), Some(3)]);
        assert_eq!(kinds("proc", "", "exec__success"), [Kind::Proc(Proc::ExecSuccess)]);
        assert_eq!(kinds("syscall", "openat", "return"), [Kind::Syscall { number: 257, entry: false }]);
        assert_eq!(kinds("syscall", "read?", "").len(), 2);
    }
}
