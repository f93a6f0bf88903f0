//! With no program, `rdtrace` takes its clauses at a prompt.

use std::path::Path;

use rdtrace::format::{Outline, Output};
use rdtrace::{Consumer, Error, Options, Result};

use super::arguments::{Arguments, Target};
use super::presentation::Presentation;
use super::{process, signals};
use crate::repl::Repl;

pub(super) fn run(arguments: &Arguments, options: Options, targets: Vec<Target>) -> Result<i32> {
    let flags = [("-e", arguments.check), ("--top", arguments.top), ("--listen", arguments.listen.is_some())];
    if let Some((flag, _)) = flags.into_iter().find(|flag| flag.1) {
        return Err(Error::Input(format!("{flag} needs a program; give one with -n or -s")));
    }
    let file = arguments.output.as_deref().map(|path| file(arguments, &options, path)).transpose()?;
    let mut repl = Repl::new(options, file)?;
    process::volunteer_for_oom_killer();
    repl.checkpoint_on(signals::checkpoint_requests(repl.stopper())?);
    for target in targets {
        match target {
            Target::Command(words) => repl.spawn(words)?,
            Target::Pid(pid) => repl.attach(pid)?,
        }
    }
    signals::stop_on_signals(repl.stopper(), false)?;
    repl.run()
}

/// A format that makes one document has to know the whole script first.
fn file(arguments: &Arguments, options: &Options, path: &Path) -> Result<Box<dyn Consumer>> {
    let format = Presentation::new(arguments, options)?.format(options)?;
    if format.is_document() {
        let name = options.format().unwrap_or_default();
        return Err(Error::Input(format!("the format `{name}` needs a program; give one with -n or -s")));
    }
    Ok(format.consumer(Output::append(path)?, &Outline::default()))
}
