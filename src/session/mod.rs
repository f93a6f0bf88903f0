//! One run of tracing: compile scripts, attach or spawn, receive records, read aggregations, stop.
//!
//! It knows nothing of the terminal. A call that fails changes nothing, so tracing can go on after it.

mod adding;
mod arguments;
mod clause;
mod draft;
mod error;
mod listing;
mod options;
mod outline;
mod preprocess;
mod running;
mod saving;
mod script;
mod targets;
mod variables;

use std::ffi::{OsStr, OsString};

pub use self::adding::{Added, Entered};
pub use self::clause::Clause;
pub use self::error::{Error, Result};
pub use self::listing::Listed;
pub use self::options::Options;
pub use self::running::Ended;
pub use self::saving::Saved;
pub use self::script::Script;
use crate::compile::Compiler;
use crate::output::Snapshot;
use crate::output::delivery::Results;
use crate::tracer::{Config, Tracer};

/// One run of tracing. Dropping it releases every attached process and ends every spawned one.
///
/// Name the processes first, since `$target` is the first of them; with none, scripts match every process that the user
/// may trace.
pub struct Session {
    tracer: Tracer,
    options: Options,
    declared: draft::Declared,
    compiler: Compiler,
    /// A clause's id is its index, so deleted clauses stay.
    clauses: Vec<Clause>,
    inputs: Vec<saving::Input>,
    targets: targets::Targets,
    results: Results,
    progress: running::Progress,
}

impl Session {
    /// Forks the helper process that will hold ptrace. Nothing is traced yet.
    pub fn new(options: Options) -> Result<Session> {
        Ok(Session {
            tracer: Tracer::start(config(&options, false))?,
            options,
            declared: Default::default(),
            compiler: Compiler::default(),
            clauses: Vec::new(),
            inputs: Vec::new(),
            targets: Default::default(),
            results: Default::default(),
            progress: Default::default(),
        })
    }

    /// The options as they stand, after any pragma or `setopt`.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Sets an option. One that bears on compiling applies to the scripts added from now on.
    pub fn set_option(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        self.options.set(name, value)
    }

    /// Starts a command, which is held before its first instruction until
    /// [`start_commands`](Self::start_commands). Gives its pid.
    pub fn spawn(&mut self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<i32> {
        let command: Vec<OsString> = command.into_iter().map(|word| word.as_ref().into()).collect();
        let program = command.first().ok_or_else(|| Error::Input("the command is empty; name a program".into()))?;
        let (set, unset): (Vec<_>, Vec<_>) = self.options.setenv.iter().partition(|setting| setting.contains('='));
        let mut words: Vec<OsString> = Vec::from_iter((!self.options.setenv.is_empty()).then(|| "env".into()));
        words.extend(unset.into_iter().map(|name| format!("-u{name}").into()));
        words.extend(set.into_iter().map(OsString::from).chain(command.iter().cloned()));
        self.tracer.configure(config(&self.options, false))?;
        let pid = self.tracer.spawn(&words).inspect_err(|_| self.restore_tracer())?;
        self.targets.name(pid, Some(crate::elf::program_behind_linker(&command).unwrap_or(program)));
        Ok(pid)
    }

    /// Traces a running process and its descendants.
    pub fn attach(&mut self, pid: i32) -> Result<()> {
        self.tracer.configure(config(&self.options, false))?;
        self.tracer.attach(pid).inspect_err(|_| self.restore_tracer())?;
        self.targets.name(pid, None);
        Ok(())
    }

    /// Lets go of a process and its descendants.
    pub fn detach(&mut self, pid: i32) -> Result<()> {
        self.tracer.detach(pid)?;
        self.targets.forget(pid);
        Ok(())
    }

    /// The processes being traced now.
    pub fn targets(&mut self) -> Result<Vec<i32>> {
        Ok(self.tracer.targets()?)
    }

    /// The names of the named processes' modules, with `a.out` for a program. No process is stopped.
    pub fn modules(&mut self) -> Result<Vec<String>> {
        self.targets.modules()
    }

    /// The aggregations as delivered so far; [`sync`](Self::sync) brings them up to date.
    pub fn aggregations(&self) -> Snapshot<'_> {
        self.results.snapshot(&self.options.style)
    }

    /// Forgets every key of an aggregation, or of all of them.
    pub fn truncate(&mut self, name: Option<&str>) {
        self.results.truncate(name.map(|name| name.strip_prefix('@').unwrap_or(name)));
    }

    /// Drops an aggregation, unless an enabled clause names it, so that its name can take other keys or another function.
    pub fn forget(&mut self, name: &str) {
        let name = name.strip_prefix('@').unwrap_or(name);
        let declared = self.declared.environment.aggregations();
        if !self.clauses().flat_map(|clause| &clause.aggregations).any(|&id| declared[id as usize].name == name) {
            self.truncate(Some(name));
            self.declared.environment.forget_aggregation(name);
        }
    }

    /// Gives the helper the session's own settings and declarations again, after a call that changed them has failed.
    /// This can fail only if the helper has gone, which the next call reports.
    fn restore_tracer(&mut self) {
        let _ = self.tracer.configure(config(&self.options, self.targets.is_system_wide()));
        let _ = self.tracer.declare(self.declared.signatures.clone());
    }
}

fn config(options: &Options, all_processes: bool) -> Config {
    Config {
        engine: options.engine,
        allow_unmatched: options.zdefs,
        all_processes,
        end_with_targets: !options.outlive_targets,
        waits_for_consumer: !options.never_wait,
        dynvarsize: options.dynvarsize,
        background: options.background_commands,
        command_output: options.command_output.clone(),
    }
}
