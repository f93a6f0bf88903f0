//! The `rdtrace` command: DTrace's flags, messages and exit statuses over a [`Session`].
//!
//! Results go to standard output or `-o`, and everything else to standard error. The status is 0, or the argument of
//! `exit()`; 1 for a failure; and 2 for a malformed command line.

mod arguments;
mod http;
mod listing;
mod live;
mod presentation;
#[allow(unsafe_code)]
mod process;
mod prompt;
mod replay;
mod screen;
mod server;
mod signals;

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;

use clap::CommandFactory;
use rdtrace::format::{Output, say, terminal};
use rdtrace::provider::{self, Product};
use rdtrace::{Clause, Error, Options, Result, Script, Session, tools};

use self::arguments::{Arguments, Target};
use self::presentation::Presentation;
use self::server::Server;

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    match run(&Arguments::read()) {
        Ok(status) => ExitCode::from(status as u8),
        // The reader has left, as `| head` does. That needs no message, but results were lost.
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::FAILURE,
        Err(error) => {
            let color = terminal::has_color(io::stderr().is_terminal());
            let _ = io::stderr().write_all(error.render(color).as_bytes());
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result<i32> {
    if arguments.tools || arguments.man || arguments.completions.is_some() {
        return describe(arguments).map(|()| 0).map_err(Error::Output);
    }
    let (options, scripts, targets) = (arguments.options()?, arguments.scripts()?, arguments.targets()?);
    if arguments.header || arguments.object {
        return generate(arguments, &options, &scripts).map(|()| 0);
    }
    if !arguments.replay.is_empty() {
        return replay::run(arguments, options).map(|()| 0);
    }
    if scripts.is_empty() && !arguments.list {
        return prompt::run(arguments, options, targets);
    }

    let presentation = Presentation::new(arguments, &options)?;
    let mut session = Session::new(options)?;
    process::volunteer_for_oom_killer();
    let checkpoints = signals::checkpoint_requests(session.stopper())?;
    // A command that lacks its -c must not be taken as leave to trace every process.
    if targets.is_empty()
        && !arguments.operands.is_empty()
        && let Err(error @ Error::Input(_)) = session.preview(std::iter::empty(), scripts.iter().map(|(_, it)| it))
    {
        return Err(error);
    }
    presentation.check_early(&mut session, &targets, &scripts)?;
    let server = presentation.server()?;
    for target in targets {
        match target {
            Target::Command(words) => _ = session.spawn(words)?,
            Target::Pid(pid) => session.attach(pid)?,
        }
    }
    if arguments.list || arguments.check {
        return inspect(arguments, &mut session, &scripts, &presentation).map(|()| 0);
    }
    trace(&mut session, &scripts, presentation, server, &checkpoints)
}

fn output(arguments: &Arguments) -> Result<Output> {
    Ok(arguments.output.as_deref().map_or_else(Output::stdout, Output::append)?)
}

/// `--tools`, `--man` and `--completions`.
fn describe(arguments: &Arguments) -> io::Result<()> {
    let mut text = Vec::new();
    if let Some(shell) = arguments.completions {
        clap_complete::generate(shell, &mut Arguments::command(), "rdtrace", &mut text);
    } else if arguments.man {
        clap_mangen::Man::new(Arguments::command().mut_args(|arg| arg.hide_short_help(false))).render(&mut text)?;
    } else {
        let width = tools::all().iter().map(|tool| tool.name.len()).max().unwrap_or(0);
        tools::all().iter().try_for_each(|tool| writeln!(text, "{:width$}  {}", tool.name, tool.summary()))?;
    }
    let mut out = Output::stdout()?;
    out.write_all(&text).and_then(|()| out.flush())
}

/// `-h` and `-G`.
fn generate(arguments: &Arguments, options: &Options, scripts: &[(String, Script)]) -> Result<()> {
    let scripts = scripts.iter().map(|(_, script)| script);
    let objects: Vec<PathBuf> = arguments.operands.iter().map(PathBuf::from).collect();
    let product = if arguments.header { Product::Header } else { Product::Object };
    provider::generate(product, scripts, options, &objects, arguments.output.as_deref())
}

/// `-l` and `-e`.
fn inspect(
    arguments: &Arguments,
    session: &mut Session,
    scripts: &[(String, Script)],
    presentation: &Presentation,
) -> Result<()> {
    let mut probes = if scripts.is_empty() { session.probes()? } else { Vec::new() };
    let mut compiled = Vec::new();
    for (_, script) in scripts {
        let (clauses, matched) = session.inspect(script)?;
        show_bytecode(session.options(), &clauses);
        probes.extend(matched);
        compiled.extend(clauses);
    }
    session.check_arguments()?;
    if arguments.list {
        listing::write(&mut output(arguments)?, &probes, arguments.verbose)?;
    } else {
        presentation.check(session.options(), &session.outline(&compiled))?;
    }
    Ok(())
}

fn show_bytecode<'a>(options: &Options, clauses: impl IntoIterator<Item = &'a Clause>) {
    for clause in clauses.into_iter().filter(|_| options.is_verbose()) {
        let _ = writeln!(io::stderr(), "{}", clause.bytecode());
    }
}

fn trace(
    session: &mut Session,
    scripts: &[(String, Script)],
    presentation: Presentation,
    server: Option<Server>,
    checkpoints: &AtomicBool,
) -> Result<i32> {
    let added = scripts.iter().map(|(_, script)| session.add(script)).collect::<Result<Vec<_>>>()?;
    session.check_arguments()?;
    show_bytecode(session.options(), session.clauses());
    if session.clauses().next().is_none() {
        return Err(Error::Input("no probes matched, as the script has no clause".into()));
    }
    let live = presentation.open(session.options(), &session.outline(session.clauses()), server)?;
    signals::stop_on_signals(session.stopper(), true)?;

    // People and scripts take the count of probes as the sign that firings are being seen.
    session.start()?;
    for ((title, _), added) in scripts.iter().zip(added).filter(|_| !session.options().is_quiet()) {
        let (plural, more) = (if added.probes == 1 { "" } else { "s" }, if added.pending { " so far" } else { "" });
        say(format_args!("{title} matched {} probe{plural}{more}", added.probes));
    }
    Ok(live.run(session, checkpoints)?.exit.unwrap_or(0))
}
