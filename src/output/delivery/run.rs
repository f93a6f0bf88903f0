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

/// The options that say what is kept in memory, and how much of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Buffers {
    pub policy: Policy,
    pub bufsize: Option<u64>,
    pub specsize: Option<u64>,
    /// The most memory that the aggregations may take together.
    pub aggsize: Option<u64>,
    /// Whether the last `bufsize` bytes of records are kept after they have been delivered.
    pub keeps_history: bool,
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

    /// The name of a thread, if it is still running.
    fn thread_name(&mut self, tid: i32) -> Option<String>;

    /// Names an address that a `printa` shows with `%A`.
    fn symbolize(&mut self, address: u64) -> Option<Frame>;
}
