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
mod printer;
mod relay;
mod screen;
mod waiting;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rdtrace::format::terminal;
use rdtrace::{Added, Consumer, Entered, Error, Options, Result, Script, Session, Stopper};

use self::input::{Input, Reader};
use self::printer::Printer;
use self::screen::Screen;

/// How long an idle prompt takes to notice a signal. Input and output wake it at once.
const IDLE: Duration = Duration::from_millis(250);

/// A session that takes its clauses from standard input.
pub struct Repl {
    session: Session,
    printer: Printer,
    screen: Screen,
    /// Whether a person is typing.
    is_interactive: bool,
    /// The id of each clause that has been added, in the order of the numbers that the user knows them by.
    numbered: Vec<u32>,
    /// The processes that were spawned or attached, and not detached.
    named: Vec<i32>,
    /// Whether there has been any, after which clauses no longer match every process.
    has_named: bool,
    /// The commands that wait for `:run`.
    held: Vec<i32>,
    interrupted: Arc<AtomicBool>,
    has_failed: bool,
    is_quitting: bool,
}

impl Repl {
    /// Records and the final aggregations go to `file` if there is one, and otherwise among the answers.
    pub fn new(mut options: Options, file: Option<Box<dyn Consumer>>) -> Result<Repl> {
        if file.is_none() {
            printer::check_format(options.format())?;
        }
        let is_interactive = io::stdin().is_terminal();
        let screen = Screen::new(is_interactive && io::stdout().is_terminal() && editor::is_supported());
        let relay = screen.is_shared().then(relay::Relay::open).transpose()?;
        options.outlive_targets = true;
        options.background_commands = true;
        options.command_output = relay.as_ref().map(relay::Relay::path);
        // The helper is forked before any thread starts.
        let session = Session::new(options)?;
        relay.into_iter().for_each(|relay| relay.start(screen.clone()));
        let interrupted = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
        Ok(Repl {
            printer: Printer::new(screen.clone(), file)?,
            session,
            screen,
            is_interactive,
            numbered: Vec::new(),
            named: Vec::new(),
            has_named: false,
            held: Vec::new(),
            interrupted,
            has_failed: false,
            is_quitting: false,
        })
    }

    /// Starts a command, which waits for `:run`.
    pub fn spawn(&mut self, command: Vec<OsString>) -> Result<()> {
        let pid = self.session.spawn(command)?;
        self.name(pid);
        self.held.push(pid);
        Ok(())
    }

    /// Traces a running process.
    pub fn attach(&mut self, pid: i32) -> Result<()> {
        self.session.attach(pid)?;
        self.name(pid);
        Ok(())
    }

    fn name(&mut self, pid: i32) {
        self.named.push(pid);
        self.has_named = true;
    }

    /// A handle that ends the session from another thread.
    pub fn stopper(&self) -> Stopper {
        self.session.stopper()
    }

    /// Serves inputs until they or tracing end, shows the results, and gives the exit status.
    pub fn run(mut self) -> Result<i32> {
        self.session.start()?;
        self.printer.use_format(self.session.options().format());
        self.greet()?;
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

    fn greet(&mut self) -> Result<()> {
        if !self.is_interactive {
            return Ok(());
        }
        let state = match (self.held.is_empty(), self.named.is_empty()) {
            (false, _) => format!("{} will start at :run", listing::processes(&self.held, false)),
            (_, false) => format!("Attached to {}", listing::processes(&self.named, true)),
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

    /// Delivers output for up to `time`, and says whether tracing has ended.
    fn poll(&mut self, time: Duration) -> Result<bool> {
        match self.session.poll(&mut self.printer, time) {
            Ok(ended) => Ok(ended.is_some()),
            Err(error) => {
                self.has_failed = true;
                self.report(Err(error)).map(|()| true)
            }
        }
    }

    fn sync(&mut self) -> Result<()> {
        self.session.sync(&mut self.printer)
    }

    /// Shows an error. Only one that stops the output ends the session.
    fn report(&mut self, result: Result<()>) -> Result<()> {
        let error = match result {
            Ok(()) | Err(Error::Output(_)) => return result,
            Err(error) => error,
        };
        self.has_failed |= !self.is_interactive;
        self.printer.report(&error.render(terminal::has_color(io::stderr().is_terminal())))?;
        let Error::Script { diagnostics, .. } = &error else { return Ok(()) };
        let has = |tag| diagnostics.tags().any(|found| found.starts_with(tag));
        if has("D_AGG_REDEF") || has("D_KEY_") {
            self.printer.note("To use an aggregation's name anew, :delete its clauses and :clear it.")?;
        } else if has("D_PDESC_ZERO") && self.has_named && self.session.targets()?.is_empty() {
            self.printer.note("No process is being traced now; :attach one.")?;
        }
        Ok(())
    }

    /// Says what an input has done.
    fn confirm(&mut self, text: &str) -> Result<()> {
        if self.is_interactive || !self.session.options().is_quiet() {
            self.printer.note(text)?;
        }
        Ok(())
    }

    fn execute(&mut self, text: &[u8]) -> Result<()> {
        if let Some((name, argument)) = commands::split(&String::from_utf8_lossy(text)) {
            return (commands::find(name)?.run)(self, argument.trim());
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

    /// Numbers new clauses, and says what they have matched.
    fn announce(&mut self, added: Added) -> Result<()> {
        let first = self.numbered.len() + 1;
        self.numbered.extend(added.clauses.clone());
        self.printer.use_format(self.session.options().format());
        self.printer.number(&self.numbered);
        let clauses = match added.clauses.len() {
            0 => return Ok(()),
            1 => format!("clause {first}"),
            _ => format!("clauses {first} to {}", self.numbered.len()),
        };
        let more = if added.pending { " so far" } else { "" };
        let mut text = format!("{clauses}: {}{more}", listing::count(added.probes, "probe"));
        for clause in self.session.clauses().filter(|clause| added.clauses.contains(&clause.id)) {
            text.extend(clause.hint.iter().map(|hint| format!("\n  {hint}")));
            text.extend(self.session.options().is_verbose().then(|| format!("\n{}", clause.bytecode())));
        }
        self.confirm(&text)
    }
}
