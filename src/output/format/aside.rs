//! Shows on standard error what a format has no place for, so that nothing a script prints is lost.

use std::io::{self, IsTerminal, Write};

use crate::lang::tree::Aggregation;
use crate::output::{Action, Consumer, Firing, Message, Output, Snapshot, Style, Text, Value};

pub(super) struct Aside {
    text: Text,
    /// Whether the record has traced a value that no `printf` has followed.
    is_mid_line: bool,
}

impl Aside {
    pub fn new() -> Aside {
        Aside { text: Text::new(Output::writer(io::stderr(), io::stderr().is_terminal())), is_mid_line: false }
    }

    /// Prints an action as `-q` would, but with a space between traced values.
    pub fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let is_bare = matches!(action, Action::Trace(value) if !matches!(value, Value::Stack(_)));
        if std::mem::replace(&mut self.is_mid_line, is_bare) {
            self.text.output().write_all(b" ")?;
        }
        self.text.action(&Firing { style: &Style { quiet: true, ..*firing.style }, ..*firing }, action)
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.text.output().write_all(if std::mem::take(&mut self.is_mid_line) { b"\n" } else { b"" })
    }

    pub fn message(&mut self, message: Message) -> io::Result<()> {
        self.text.message(message)
    }

    pub fn idle(&mut self) -> io::Result<()> {
        self.text.idle()
    }

    /// Prints the aggregations that neither a `printa` nor the format has shown.
    pub fn finish(&mut self, results: Snapshot, is_shown: impl Fn(&Aggregation) -> bool) -> io::Result<()> {
        let left = results.aggregations.iter().filter(|it| results.is_due(it));
        for aggregation in left.filter(|it| !is_shown(&it.description)) {
            writeln!(self.text.output(), "\n@{}", aggregation.description.name)?;
            self.text.table(&results.join(vec![aggregation]))?;
        }
        self.idle()
    }
}
