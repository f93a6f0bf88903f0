//! The prompt: clauses, expressions and commands, given one at a time to a running [`Session`].
//!
//! One thread owns the session and delivers its output. Another reads an input, and only when it is asked to, so each
//! input has had its whole effect before the next is read.

#![forbid(unsafe_code)]

mod commands;
mod complete;
mod editor;
mod input;
mod lines;
mod listing;
mod obey;
mod printer;
mod reader;
mod relay;
mod screen;
mod state;
mod waiting;
mod words;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rdtrace::{Entered, Error, Result, Script};

use self::input::Input;
use self::reader::Reader;
pub use self::state::Repl;

/// How long an idle prompt takes to notice a signal. Input and output wake it at once.
const IDLE: Duration = Duration::from_millis(250);

impl Repl {
    /// Serves inputs until they or tracing end, shows the results, and gives the exit status.
    pub fn run(mut self) -> Result<i32> {
        self.session.start()?;
        self.printer.use_format(self.session.options().format());
        self.say_what_is_traced()?;
        let reader = Reader::start(&self.screen, self.is_interactive, self.stopper())?;
        let served = self.serve(&reader);
        reader.close();
        served?;
        if !self.held.is_empty() && !self.is_interactive {
            self.printer.note("rdtrace: the command never ran; put `:run` after the clauses")?;
        }
        let stopped = self.session.stop(&mut self.printer).map(drop);
        self.report(stopped)?;
        self.printer.conclude(self.session.aggregations())?;
        let exit = self.session.stop(&mut self.printer)?.exit;
        let has_failed = self.has_failed || self.printer.has_failed_expression && !self.is_interactive;
        Ok(exit.filter(|&status| status != 0).unwrap_or(has_failed.into()))
    }

    fn say_what_is_traced(&mut self) -> Result<()> {
        if !self.is_interactive {
            return Ok(());
        }
        let state = match (self.held.is_empty(), self.named.is_empty()) {
            (false, _) => format!("{} will start at :run", words::processes(&self.held, false)),
            (_, false) => format!("Attached to {}", words::processes(&self.named, true)),
            _ => "Clauses match every process that you may trace".into(),
        };
        Ok(self.printer.note(&format!("{state}. Type a clause, or :help."))?)
    }

    fn serve(&mut self, reader: &Reader) -> Result<()> {
        while !self.is_quitting && !self.poll(Duration::ZERO)? {
            self.interrupted.fetch_and(!self.is_interactive, SeqCst);
            reader.ask();
            match self.next_input(reader)? {
                Some(text) => {
                    self.screen.shed(false);
                    self.printer.use_format(self.session.options().format());
                    let done = self.execute(&text).and_then(|()| self.sync());
                    self.report(done)?;
                }
                None => break,
            }
        }
        Ok(())
    }

    /// Delivers output until an input is complete. `None` if there will be no more.
    fn next_input(&mut self, reader: &Reader) -> Result<Option<Vec<u8>>> {
        self.screen.shed(true);
        loop {
            match reader.take() {
                Some(Input::Text(text)) => return Ok(Some(text)),
                Some(Input::Complete(before, reply)) => _ = reply.send(self.complete(&before)?),
                Some(Input::End) => return Ok(None),
                Some(Input::Failed(why)) => {
                    return self.report(Err(Error::Input(format!("cannot read the input: {why}")))).map(|()| None);
                }
                None if self.poll(IDLE)? => return Ok(None),
                None => {}
            }
            // The editor reads Ctrl-C as a key, so a signal is meant for the input that is on its way.
            if !self.screen.is_shared() && self.interrupted.swap(false, SeqCst) {
                if !self.is_interactive {
                    return Ok(None);
                }
                reader.start_over();
            }
        }
    }

    fn execute(&mut self, text: &[u8]) -> Result<()> {
        if let Some((name, argument)) = commands::split(&String::from_utf8_lossy(text)) {
            return self.obey(commands::find(name)?.verb, argument.trim());
        }
        if text.trim_ascii().is_empty() {
            return Ok(());
        }
        let entered = self.session.enter(&Script::new("input", text));
        match entered.map_err(|error| commands::lacking_colon(&String::from_utf8_lossy(text)).unwrap_or(error))? {
            Entered::Script(added) => self.announce(added),
            Entered::Expression => Ok(()),
            Entered::Aggregation(name) => {
                self.sync()?;
                match self.session.aggregations().get(&name).filter(|table| table.rows().len() > 0) {
                    Some(table) => Ok(self.printer.show(&table)?),
                    None => Ok(self.printer.note(&format!("@{name} is empty"))?),
                }
            }
        }
    }
}
