//! The `dtrace` provider: the start of tracing, its end, and run-time errors.

use super::Provider;
use crate::probe::{Description, Matcher, Probe, Trigger};

const PROBES: [(&str, Trigger); 3] = [("BEGIN", Trigger::Begin), ("END", Trigger::End), ("ERROR", Trigger::Error)];

pub struct Dtrace;

impl Provider for Dtrace {
    fn names(&self) -> &'static [&'static str] {
        &["dtrace"]
    }

    fn is_meant(&self, Description { provider, name, .. }: &Description) -> bool {
        provider == "dtrace" || provider.is_empty() && PROBES.iter().any(|(known, _)| known == name)
    }

    fn standing(&self, description: &Description) -> Vec<Probe> {
        let Some(matcher) = Matcher::new(description, "dtrace") else { return Vec::new() };
        PROBES.into_iter().filter_map(|(name, trigger)| matcher.probe("", name, trigger, &[])).collect()
    }
}
