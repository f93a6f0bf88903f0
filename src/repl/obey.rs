//! Carries out the commands that start with a colon.

use std::fs;
use std::path::PathBuf;

use rdtrace::format::Format;
use rdtrace::{Error, Result, Script, tools};

use super::commands::{COMMANDS, Verb, misuse};
use super::state::Repl;
use super::{printer, words};

const INPUTS: [(&str, &str); 3] = [
    ("PROBE /TEST/ { ... }", "Enable a clause, beside those that are running"),
    ("@NAME", "Show an aggregation as it stands"),
    ("EXPRESSION", "Print its value, or assign a variable"),
];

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
    /// Carries out a command with its argument.
    pub(super) fn obey(&mut self, verb: Verb, argument: &str) -> Result<()> {
        match verb {
            Verb::List => self.list(argument),
            Verb::Clauses => self.clauses(argument),
            Verb::Delete => self.delete(argument),
            Verb::Clear => self.clear(argument),
            Verb::Watch => self.watch(argument),
            Verb::Run => self.start_commands(argument),
            Verb::Wait => self.wait(argument),
            Verb::Attach => self.attach_all(argument),
            Verb::Detach => self.detach(argument),
            Verb::Load => self.load(argument),
            Verb::Save => self.save(argument),
            Verb::Write => self.write(argument),
            Verb::Set => self.set(argument),
            Verb::Help => self.help(argument),
            Verb::Quit => self.quit(argument),
        }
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

    fn start_commands(&mut self, argument: &str) -> Result<()> {
        if !["", "&"].contains(&argument) {
            return Err(misuse("run"));
        } else if self.held.is_empty() {
            return Err(Error::Input("no command is waiting to run; start rdtrace with `-c COMMAND`".into()));
        }
        self.session.start_commands()?;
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
                .answer(&before.iter().map(|&pid| words::processes(&[pid], true) + "\n").collect::<String>())?);
        }
        for (index, &pid) in pids.iter().enumerate() {
            if let Err(error) = self.attach(pid) {
                let new: Vec<i32> = pids[..index].iter().copied().filter(|pid| !before.contains(pid)).collect();
                return self.let_go(&new).and(Err(error));
            }
        }
        self.confirm(&format!("attached to {}", words::processes(&pids, true)))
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
        let text = format!("detached from {}", words::processes(&pids, true));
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
        let file = path("load", argument)?;
        let name = file.to_string_lossy();
        let in_tool_folder = |tool: &tools::Tool| tool.name.split('/').next() == name.split_once('/').map(|it| it.0);
        let script = match !file.exists() && tools::all().iter().any(in_tool_folder) {
            true if name.contains(' ') => {
                return Err(Error::Input(format!("`:load` passes no arguments; run `rdtrace --tool {name}` instead")));
            }
            true => tools::find(&name).map(|tool| Script::new(tool.name, tool.source)).map_err(Error::Input)?,
            false => Script::read(&file)?,
        };
        let added = self.session.add(&script)?;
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
        self.confirm(&format!("saved {} to {name}", words::count(self.running().count(), "clause")))
    }

    fn write(&mut self, argument: &str) -> Result<()> {
        let file = path("write", argument)?;
        let format = Format::of_file(&file).map_err(Error::Input)?;
        self.sync()?;
        for note in self.session.write(format, &file)? {
            self.printer.note(&format!("rdtrace: {note}"))?;
        }
        self.confirm(&format!("wrote {}", file.display()))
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
