//! The commands that start with a colon, in one table that serves running them, `:help` and completion.

use std::fs;
use std::path::PathBuf;

use rdtrace::{Error, Result, Script};

use super::{Repl, listing, printer};

/// What a command's argument is completed from.
#[derive(Clone, Copy)]
pub enum Takes {
    Nothing,
    Description,
    Clause,
    Aggregation,
    Process,
    File,
    Option,
}

pub struct Command {
    pub name: &'static str,
    usage: &'static str,
    about: &'static str,
    pub takes: Takes,
    pub run: Run,
}

type Run = fn(&mut Repl, &str) -> Result<()>;

const fn command(name: &'static str, usage: &'static str, takes: Takes, run: Run, about: &'static str) -> Command {
    Command { name, usage, about, takes, run }
}

pub const COMMANDS: &[Command] = &[
    command(
        "list",
        "[DESCRIPTION]",
        Takes::Description,
        Repl::list,
        "List the providers, or probes and their arguments",
    ),
    command("clauses", "", Takes::Nothing, Repl::clauses, "List the clauses that are running"),
    command("delete", "NUMBER...|all", Takes::Clause, Repl::delete, "Stop clauses; what they gathered stays"),
    command("clear", "[@NAME...]", Takes::Aggregation, Repl::clear, "Empty aggregations, or all of them"),
    command("watch", "[@NAME] [TIME]", Takes::Aggregation, Repl::watch, "Show aggregations live, until Ctrl-C"),
    command("run", "[&]", Takes::Nothing, Repl::release, "Start the -c commands"),
    command("wait", "[TIME]", Takes::Nothing, Repl::wait, "Wait so long, or until the processes end"),
    command("attach", "[PID...]", Takes::Nothing, Repl::attach_all, "Trace more processes, or list those traced"),
    command("detach", "[PID...]", Takes::Process, Repl::detach, "Let go of processes, or of all of them"),
    command("load", "FILE", Takes::File, Repl::load, "Add a script's clauses"),
    command("save", "FILE", Takes::File, Repl::save, "Write the session as a script for -s"),
    command("set", "[OPTION[=VALUE]]", Takes::Option, Repl::set, "Set an option as -x does, or list those set"),
    command("help", "", Takes::Nothing, Repl::help, "Show this"),
    command("quit", "", Takes::Nothing, Repl::quit, "Run END, show the results and leave; also Ctrl-D"),
];

const INPUTS: [(&str, &str); 3] = [
    ("PROBE /TEST/ { ... }", "Enable a clause, beside those that are running"),
    ("@NAME", "Show an aggregation as it stands"),
    ("EXPRESSION", "Print its value, or assign a variable"),
];

/// A command's name, and all that follows it. A description such as `:::entry` is no command.
pub fn split(text: &str) -> Option<(&str, &str)> {
    let rest = text.trim_start().strip_prefix(':')?;
    let (name, argument) = rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
    (!name.contains(':')).then_some((name, argument))
}

/// Whether `line` starts with a command's whole name.
pub fn is_command(line: &str) -> bool {
    split(line).is_some_and(|(name, _)| COMMANDS.iter().any(|command| command.name == name))
}

/// The command that `name` is, or is the start of.
pub fn find(name: &str) -> Result<&'static Command> {
    let fitting: Vec<_> = COMMANDS.iter().filter(|command| command.name.starts_with(name)).collect();
    let is_near = |command: &&Command| strsim::osa_distance(command.name, name) <= 1 + name.len() / 6;
    let meant = match fitting[..] {
        [command] => return Ok(command),
        [] => COMMANDS.iter().filter(is_near).collect(),
        _ if name.is_empty() => Vec::new(),
        _ => fitting,
    };
    let meant: Vec<_> = meant.iter().map(|command| format!("`:{}`", command.name)).collect();
    let remedy =
        if meant.is_empty() { "`:help` lists them".into() } else { format!("did you mean {}?", meant.join(" or ")) };
    Err(Error::Input(format!("there is no command `:{name}`; {remedy}")))
}

/// The error for an input that is no D, if it reads as a command without its colon.
pub fn lacking_colon(text: &str) -> Option<Error> {
    let word = text.split_whitespace().next().filter(|_| !text.contains(['=', '(', '{']))?;
    let command = COMMANDS.iter().find(|command| command.name == if word == "exit" { "quit" } else { word })?;
    Some(Error::Input(format!("commands start with a colon; write `:{}`", command.name)))
}

/// The error for an argument that a command cannot take.
pub fn misuse(name: &str) -> Error {
    let usage = COMMANDS.iter().find(|command| command.name == name).map_or("", |command| command.usage);
    Error::Input(if usage.is_empty() {
        format!("`:{name}` takes no argument")
    } else {
        format!("write `:{name} {usage}`")
    })
}

fn no_argument(command: &str, argument: &str) -> Result<()> {
    if argument.is_empty() { Ok(()) } else { Err(misuse(command)) }
}

/// Positive numbers, each once.
fn numbers(command: &str, argument: &str) -> Result<Vec<i32>> {
    let words = argument.split([' ', '\t', ',']).filter(|word| !word.is_empty());
    let numbers: Option<Vec<i32>> = words.map(|word| word.parse().ok().filter(|&number| number > 0)).collect();
    let mut numbers = numbers.ok_or_else(|| misuse(command))?;
    let mut seen = hashbrown::HashSet::new();
    numbers.retain(|&number| seen.insert(number));
    Ok(numbers)
}

/// A file's name, which may be quoted as for a shell but need not be.
fn path(command: &str, argument: &str) -> Result<PathBuf> {
    let name = match shlex::split(argument).as_deref() {
        _ if argument.is_empty() => return Err(misuse(command)),
        Some([name]) => name.clone(),
        _ => argument.into(),
    };
    let at_home = name.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Ok(at_home.unwrap_or_else(|| name.into()))
}

impl Repl {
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

    fn clauses(&mut self, argument: &str) -> Result<()> {
        no_argument("clauses", argument)?;
        let line = |(number, clause): (usize, &rdtrace::Clause)| {
            format!("{number:>3}  {}\n", clause.text().replace("\r\n", "\n").replace('\n', "\n     "))
        };
        let text: String = self.running().map(line).collect();
        Ok(if text.is_empty() { self.printer.note("no clause is running") } else { self.printer.answer(&text) }?)
    }

    fn delete(&mut self, argument: &str) -> Result<()> {
        let running: Vec<usize> = self.running().map(|(number, _)| number).collect();
        let wanted = match argument {
            "" => return Err(misuse("delete")),
            "all" => running.clone(),
            _ => numbers("delete", argument)?.into_iter().map(|number| number as usize).collect(),
        };
        if let Some(number) = wanted.iter().find(|number| running.binary_search(number).is_err()) {
            return Err(Error::Input(format!("no clause {number} is running; `:clauses` lists those that are")));
        }
        self.session.delete_all(&wanted.iter().map(|number| self.numbered[number - 1]).collect::<Vec<_>>())?;
        // What they printed comes before the word that they have stopped.
        self.sync()?;
        self.confirm(&match wanted[..] {
            [number] => format!("clause {number} deleted"),
            _ => format!("{} clauses deleted", wanted.len()),
        })
    }

    fn clear(&mut self, argument: &str) -> Result<()> {
        let named = argument.split_whitespace().map(|word| self.aggregation(word)).collect::<Result<Vec<_>>>()?;
        self.sync()?;
        for name in if named.is_empty() { self.aggregation_names() } else { named } {
            self.session.truncate(Some(&name));
            self.session.forget(&name);
        }
        Ok(())
    }

    fn release(&mut self, argument: &str) -> Result<()> {
        if !["", "&"].contains(&argument) {
            return Err(misuse("run"));
        } else if self.held.is_empty() {
            return Err(Error::Input("no command is waiting to run; start rdtrace with `-c COMMAND`".into()));
        }
        self.session.release()?;
        let started = std::mem::take(&mut self.held);
        // The rest of a piped input has been written already, and would race the commands.
        if self.is_interactive || argument == "&" { Ok(()) } else { self.wait_for(&started, None) }
    }

    fn attach_all(&mut self, argument: &str) -> Result<()> {
        let (pids, before) = (numbers("attach", argument)?, self.session.targets()?);
        if pids.is_empty() && before.is_empty() {
            return Ok(self.printer.note("no process is being traced")?);
        } else if pids.is_empty() {
            return Ok(self
                .printer
                .answer(&before.iter().map(|&pid| listing::processes(&[pid], true) + "\n").collect::<String>())?);
        }
        for (index, &pid) in pids.iter().enumerate() {
            if let Err(error) = self.attach(pid) {
                let new: Vec<i32> = pids[..index].iter().copied().filter(|pid| !before.contains(pid)).collect();
                return self.let_go(&new).and(Err(error));
            }
        }
        self.confirm(&format!("attached to {}", listing::processes(&pids, true)))
    }

    fn detach(&mut self, argument: &str) -> Result<()> {
        let (pids, traced) = (numbers("detach", argument)?, self.session.targets()?);
        if let Some(pid) = pids.iter().find(|pid| !traced.contains(pid)) {
            return Err(Error::Input(format!("process {pid} is not being traced; `:attach` lists those that are")));
        }
        let pids = if pids.is_empty() { traced } else { pids };
        if pids.is_empty() {
            return Err(Error::Input("no process is being traced".into()));
        } else if let Some(pid) = pids.iter().find(|pid| self.held.contains(pid)) {
            return Err(Error::Input(format!("process {pid} has not started; `:run` it first, or `:quit`")));
        }
        let text = format!("detached from {}", listing::processes(&pids, true));
        self.let_go(&pids)?;
        self.sync()?;
        self.confirm(&text)
    }

    fn let_go(&mut self, pids: &[i32]) -> Result<()> {
        for &pid in pids {
            // It may have gone with its parent.
            if self.session.targets()?.contains(&pid) {
                self.session.detach(pid)?;
            }
            self.named.retain(|&named| named != pid);
        }
        Ok(())
    }

    fn load(&mut self, argument: &str) -> Result<()> {
        let added = self.session.add(&Script::read(path("load", argument)?)?)?;
        self.announce(added)
    }

    fn save(&mut self, argument: &str) -> Result<()> {
        let file = path("save", argument)?;
        let name = file.display().to_string();
        let saved = self.session.save(&name);
        fs::write(&file, saved.text).map_err(|error| Error::Input(format!("cannot write {name}: {error}")))?;
        if let Some(problem) = saved.problem {
            self.printer.note(&format!("rdtrace: {name} is written, but needs mending before -s can run it"))?;
            return Err(problem);
        }
        self.confirm(&format!("saved {} to {name}", listing::count(self.running().count(), "clause")))
    }

    fn set(&mut self, argument: &str) -> Result<()> {
        if argument.is_empty() {
            let text: String = self.session.options().settings().map(|setting| setting + "\n").collect();
            return Ok(if text.is_empty() {
                self.printer.note("no option is set")
            } else {
                self.printer.answer(&text)
            }?);
        }
        let (name, value) = match argument.split_once('=').or_else(|| argument.split_once(' ')) {
            Some((name, value)) => (name.trim(), Some(value.trim())),
            None => (argument, None),
        };
        if name == "oformat" {
            printer::check_format(value)?;
        }
        // What has fired is shown as it was asked for.
        self.sync()?;
        self.session.set_option(name, value)?;
        self.printer.use_format(self.session.options().format());
        Ok(())
    }

    fn help(&mut self, _: &str) -> Result<()> {
        let line = |form: &str, about: &str| format!("  {form:23} {about}\n");
        let inputs: String = INPUTS.iter().map(|(form, about)| line(form, about)).collect();
        let commands: String =
            COMMANDS.iter().map(|it| line(&format!(":{} {}", it.name, it.usage), it.about)).collect();
        let keys = "Tab completes. Alt-Enter starts another line. Ctrl-C clears the line.";
        Ok(self.printer.answer(&format!("{inputs}\n{commands}\n{keys}\n"))?)
    }

    fn quit(&mut self, argument: &str) -> Result<()> {
        no_argument("quit", argument).map(|()| self.is_quitting = true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_command() {
        let manual = include_str!("../../docs/repl.md");
        let missing = COMMANDS.iter().map(|it| it.name).filter(|name| !manual.contains(&format!("| `:{name}")));
        assert_eq!(missing.collect::<Vec<_>>(), [""; 0]);
    }
}
