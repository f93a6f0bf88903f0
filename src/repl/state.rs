//! The state of a prompt, and the steps that all of its inputs share.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rdtrace::format::terminal;
use rdtrace::{Added, Consumer, Error, Options, Result, Session, Stopper};

use super::printer::{self, Printer};
use super::screen::Screen;
use super::{editor, relay, words};

/// A session that takes its clauses from standard input.
pub struct Repl {
    pub(super) session: Session,
    pub(super) printer: Printer,
    pub(super) screen: Screen,
    /// Whether a person is typing.
    pub(super) is_interactive: bool,
    /// The id of each clause that has been added, in the order of the numbers that the user knows them by.
    pub(super) numbered: Vec<u32>,
    /// The processes that were spawned or attached, and not detached.
    pub(super) named: Vec<i32>,
    /// Whether a process has ever been named. From then on, clauses no longer match every process.
    pub(super) has_named: bool,
    /// The commands that wait for `:run`.
    pub(super) held: Vec<i32>,
    pub(super) interrupted: Arc<AtomicBool>,
    /// Set when the results so far are to be written out.
    checkpoints: Arc<AtomicBool>,
    pub(super) has_failed: bool,
    pub(super) is_quitting: bool,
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
        // `:write` may ask for any format later.
        (options.histogram_sums, options.keep_records) = (true, true);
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
            checkpoints: Arc::default(),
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

    /// Writes out the results so far whenever this flag is set.
    pub fn checkpoint_on(&mut self, flag: Arc<AtomicBool>) {
        self.checkpoints = flag;
    }

    /// A handle that ends the session from another thread.
    pub fn stopper(&self) -> Stopper {
        self.session.stopper()
    }

    /// The clauses that are running, by number.
    pub(super) fn running(&self) -> impl Iterator<Item = (usize, &rdtrace::Clause)> {
        self.session.clauses().filter_map(|clause| Some((self.numbered.binary_search(&clause.id).ok()? + 1, clause)))
    }

    pub(super) fn aggregation_names(&self) -> Vec<String> {
        self.session.names().into_iter().filter(|name| name.starts_with('@')).collect()
    }

    /// `word` with its `@`, if there is such an aggregation.
    pub(super) fn aggregation(&self, word: &str) -> Result<String> {
        let (name, known) = (format!("@{}", word.strip_prefix('@').unwrap_or(word)), self.aggregation_names());
        let remedy =
            if known.is_empty() { "add a clause that makes one".into() } else { format!("try {}", known.join(", ")) };
        if known.contains(&name) { Ok(name) } else { Err(Error::Input(format!("there is no `{name}`; {remedy}"))) }
    }

    /// Delivers output for up to `time`, and says whether tracing has ended.
    pub(super) fn poll(&mut self, time: Duration) -> Result<bool> {
        let is_asked = self.checkpoints.swap(false, SeqCst);
        let written = if is_asked { self.session.checkpoint(&mut self.printer) } else { Ok(()) };
        match written.and_then(|()| self.session.poll(&mut self.printer, time)) {
            Ok(ended) => Ok(ended.is_some()),
            Err(error) => {
                self.has_failed = true;
                self.report(Err(error)).map(|()| true)
            }
        }
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        self.session.sync(&mut self.printer)
    }

    /// Shows an error. Only one that stops the output ends the session.
    pub(super) fn report(&mut self, result: Result<()>) -> Result<()> {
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
    pub(super) fn confirm(&mut self, text: &str) -> Result<()> {
        if self.is_interactive || !self.session.options().is_quiet() {
            self.printer.note(text)?;
        }
        Ok(())
    }

    /// Numbers new clauses, and says what they have matched.
    pub(super) fn announce(&mut self, added: Added) -> Result<()> {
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
        let mut text = format!("{clauses}: {}{more}", words::count(added.probes, "probe"));
        for clause in self.session.clauses().filter(|clause| added.clauses.contains(&clause.id)) {
            text.extend(clause.hint.iter().map(|hint| format!("\n  {hint}")));
            text.extend(self.session.options().is_verbose().then(|| format!("\n{}", clause.bytecode())));
        }
        self.confirm(&text)
    }
}
