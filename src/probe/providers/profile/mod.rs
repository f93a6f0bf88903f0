//! The `profile` provider: `tick-N`, `profile-N` and `wall-N`, which fire by the clock, and `wall-once`.

use std::time::Duration;

use super::{Provider, Searched, misplaced};
use crate::probe::{Description, Matcher, Probe, Trigger};
use crate::vm::Location;

/// DTrace's limit, which is 5,000 firings a second.
const SHORTEST_PERIOD: Duration = Duration::from_micros(200);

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

const ONCE: &str = "wall-once";

/// `arg0` is where the kernel was, which is not known. `arg1` is where the program was.
const SAMPLE_ARGUMENTS: [Location; 2] = [Location::Constant(0), Location::Given(0)];

pub struct Profile;

impl Provider for Profile {
    fn names(&self) -> &'static [&'static str] {
        &["profile"]
    }

    fn is_meant(&self, Description { provider, name, .. }: &Description) -> bool {
        provider == "profile" || provider.is_empty() && is_timer_name(name)
    }

    fn standing(&self, description: &Description) -> Vec<Probe> {
        let Some(matcher) = Matcher::new(description, "profile") else { return Vec::new() };
        let spelt = Some(description.name.as_str()).filter(|name| !STANDING_TIMERS.contains(name));
        let probe = |name| {
            if name == ONCE {
                return matcher.probe("", name, Trigger::WallOnce, &SAMPLE_ARGUMENTS);
            }
            let (trigger, period) = timer(name).filter(|&(_, period)| period >= SHORTEST_PERIOD)?;
            matcher.probe("", name, trigger(period), &SAMPLE_ARGUMENTS)
        };
        STANDING_TIMERS.into_iter().chain(spelt).filter_map(probe).collect()
    }

    fn explain(&self, description: &Description, _: &Searched) -> String {
        misplaced(description).unwrap_or_else(|| match timer(&description.name) {
            Some(_) => {
                format!("a timer's period must be at least {SHORTEST_PERIOD:?}, which is a rate of 5000 a second")
            }
            None => {
                "a timer is `tick-N`, `profile-N` or `wall-N`, where N is a rate a second or a period such as `10ms`"
                    .into()
            }
        })
    }
}

/// Whether `name` can only be meant as a timer's. A program may well have a probe called `tick-done`.
fn is_timer_name(name: &str) -> bool {
    let rate = ["tick-", "profile-", "wall-"].iter().find_map(|kind| name.strip_prefix(kind));
    name == ONCE || rate.is_some_and(|rate| rate.starts_with(|c: char| c.is_ascii_digit()))
}

type Timer = fn(Duration) -> Trigger;

/// Reads `tick-N`, `profile-N` or `wall-N`, where N is a rate in hertz or has a unit.
fn timer(name: &str) -> Option<(Timer, Duration)> {
    const SECOND: u64 = 1_000_000_000;
    let (trigger, rate): (Timer, _) = match name.split_once('-')? {
        ("tick", rate) => (Trigger::Tick, rate),
        ("profile", rate) => (Trigger::Profile, rate),
        ("wall", rate) => (Trigger::Wall, rate),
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
    Some((trigger, Duration::from_nanos(nanoseconds.filter(|&period| i64::try_from(period).is_ok())?)))
}
