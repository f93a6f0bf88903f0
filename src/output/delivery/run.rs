//! The little that delivery needs from whatever produces the events.

use crate::events::Frame;
use crate::output::Style;

/// When records are delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Policy {
    /// As they come.
    #[default]
    Switch,
    /// At the end, which comes when `bufsize` is full.
    Fill,
    /// At the end, and only the last `bufsize` of them.
    Ring,
}

/// The options that say which records are kept back, and how many.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Buffers {
    pub policy: Policy,
    pub bufsize: Option<u64>,
    pub specsize: Option<u64>,
}

/// The run that events come from. A live session is one, but there need be no process behind it.
pub(crate) trait Run {
    /// The options that bear on output, as they stand now.
    fn style(&self) -> &Style;

    fn buffers(&self) -> Buffers;

    /// Carries out `setopt`, or says why it cannot.
    fn set_option(&mut self, name: &str, value: Option<&str>) -> Result<(), String>;

    /// Asks for the end of the run, because the buffer of `bufpolicy=fill` is full.
    fn stop(&mut self);

    /// Names an address that a `printa` shows with `%A`.
    fn symbolize(&mut self, address: u64) -> Option<Frame>;
}
