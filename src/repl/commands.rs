//! The commands that start with a colon, in one table that serves looking them up, `:help` and completion.

use rdtrace::{Error, Result};

/// What a command's argument is completed from.
#[derive(Clone, Copy)]
pub enum Takes {
    Nothing,
    Description,
    Clause,
    Aggregation,
    Process,
    File,
    /// A file or a ready-made tool.
    Script,
    Option,
}

pub struct Command {
    pub name: &'static str,
    pub usage: &'static str,
    pub about: &'static str,
    pub takes: Takes,
    pub verb: Verb,
}

/// What a command does.
#[derive(Clone, Copy)]
pub enum Verb {
    List,
    Clauses,
    Delete,
    Clear,
    Watch,
    Run,
    Wait,
    Attach,
    Detach,
    Load,
    Save,
    Write,
    Set,
    Help,
    Quit,
}

const fn command(name: &'static str, usage: &'static str, takes: Takes, verb: Verb, about: &'static str) -> Command {
    Command { name, usage, about, takes, verb }
}

pub const COMMANDS: &[Command] = &[
    command(
        "list",
        "[DESCRIPTION]",
        Takes::Description,
        Verb::List,
        "List the providers, or probes and their arguments",
    ),
    command("clauses", "", Takes::Nothing, Verb::Clauses, "List the clauses that are running"),
    command("delete", "NUMBER...|all", Takes::Clause, Verb::Delete, "Stop clauses; what they gathered stays"),
    command("clear", "[@NAME...]", Takes::Aggregation, Verb::Clear, "Empty aggregations, or all of them"),
    command("watch", "[@NAME] [TIME]", Takes::Aggregation, Verb::Watch, "Show aggregations live, until Ctrl-C"),
    command("run", "[&]", Takes::Nothing, Verb::Run, "Start the -c commands"),
    command("wait", "[TIME]", Takes::Nothing, Verb::Wait, "Wait so long, or until the processes end"),
    command("attach", "[PID...]", Takes::Nothing, Verb::Attach, "Trace more processes, or list those traced"),
    command("detach", "[PID...]", Takes::Process, Verb::Detach, "Let go of processes, or of all of them"),
    command("load", "FILE|TOOL", Takes::Script, Verb::Load, "Add the clauses of a script or a ready-made tool"),
    command("save", "FILE", Takes::File, Verb::Save, "Write the session as a script for -s"),
    command("write", "FILE", Takes::File, Verb::Write, "Write the results so far: .json, .svg, .jfr, ..."),
    command("set", "[OPTION[=VALUE]]", Takes::Option, Verb::Set, "Set an option as -x does, or list those set"),
    command("help", "", Takes::Nothing, Verb::Help, "Show this"),
    command("quit", "", Takes::Nothing, Verb::Quit, "Run END, show the results and leave; also Ctrl-D"),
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
