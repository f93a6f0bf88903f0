//! What Tab offers: commands and their arguments, the targets' probes, and the names that an expression may use.

use std::collections::BTreeSet;

use rdtrace::editing::{Highlight, highlight};
use rdtrace::format::{printable, terminal};
use rdtrace::{Listed, Options, ProbeInfo, Result};
use rustyline::completion::{FilenameCompleter, Pair, longest_common_prefix};

use super::commands::{self, COMMANDS, Takes};
use super::input::Completion;
use super::state::Repl;
use crate::signature;

/// How many lines a list of choices may take.
const MOST_LINES: usize = 20;

/// How many probes the names of arguments are taken from.
const MOST_READ: usize = 1000;

/// Where the word starts, and what may stand for it.
type Completions = (usize, Vec<Pair>);

/// The choices in columns that are read downwards.
fn columns(choices: &[Pair], screen_width: usize) -> String {
    let width = 2 + choices.iter().map(|choice| choice.display.chars().count()).max().unwrap_or(0);
    let across = (screen_width / width).max(1);
    let shown = &choices[..choices.len().min(across * MOST_LINES)];
    let (lines, mut text) = (shown.len().div_ceil(across), String::new());
    for line in 0..lines {
        let cells: String = shown[line..].iter().step_by(lines).map(|it| format!("{:width$}", it.display)).collect();
        text += &format!("{}\n", cells.trim_end());
    }
    text.extend((shown.len() < choices.len()).then(|| format!("and {} more\n", choices.len() - shown.len())));
    text
}

/// The candidates that start as `before` ends from `start` on. A target's name that is not safe to show is left out.
fn offer(before: &str, start: usize, candidates: impl IntoIterator<Item = String>) -> Completions {
    let fits = |it: &String| it.starts_with(&before[start..]) && printable(it) == *it && !it.contains(['\n', '\t']);
    let fitting: BTreeSet<String> = candidates.into_iter().filter(fits).collect();
    (start, fitting.into_iter().map(|it| Pair { display: it.trim_end().into(), replacement: it }).collect())
}

/// Where the last run of characters that `belong` starts.
fn word_start(before: &str, belongs: impl Fn(char) -> bool) -> usize {
    before.trim_end_matches(belongs).len()
}

/// The expression that `before` ends in, if a member is to follow it: `args->c->argv[0]->`.
fn path_before(before: &str) -> Option<&str> {
    let mut rest = before.strip_suffix("->").or_else(|| before.strip_suffix('.'))?;
    let mut depth = 0;
    while let Some(last) = rest.chars().next_back() {
        depth += i32::from(")]".contains(last)) - i32::from("([".contains(last));
        let is_part = depth > 0 || last.is_alphanumeric() || "_.`([".contains(last) && depth == 0;
        match rest.strip_suffix("->") {
            Some(shorter) => rest = shorter,
            None if is_part => rest = &rest[..rest.len() - last.len_utf8()],
            None => break,
        }
    }
    Some(&before[rest.len()..]).filter(|path| !["args->", "self->", "this->"].contains(path))
}

fn description_start(before: &str) -> usize {
    word_start(before, |it| !it.is_whitespace() && !",};".contains(it))
}

/// The descriptions of the last clause in `code`, and whether anything follows them.
fn last_head(code: &str) -> (&str, bool) {
    let (mut start, mut depth) = (0, 0);
    for (at, character) in code.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        if depth == 0 && "};".contains(character) {
            start = at + 1;
        }
    }
    code[start..].split_once(['/', '{', '(', '=']).map_or((&code[start..], false), |(head, _)| (head, true))
}

impl Repl {
    /// Lengthens the word that `before` ends in, or else lists the choices.
    ///
    /// rustyline's own list would hold up all output until the next key, and a line that wraps would erase its end.
    pub(super) fn complete(&mut self, before: &str) -> Result<Completion> {
        let (start, choices) = self.choices(before);
        let longer = longest_common_prefix(&choices).filter(|common| start + common.len() > before.len());
        if longer.is_none() && choices.len() > 1 {
            self.printer.answer(&format!("\n{}", columns(&choices, terminal::size().0)))?;
        }
        Ok(longer.map(|longer| (start, longer.into())))
    }

    fn choices(&mut self, before: &str) -> Completions {
        match commands::split(before) {
            Some((name, "")) => {
                offer(before, before.len() - name.len() - 1, COMMANDS.iter().map(|it| format!(":{} ", it.name)))
            }
            Some((name, _)) => commands::find(name).map(|it| self.argument(before, it.takes)).unwrap_or_default(),
            None => self.code(before),
        }
    }

    fn argument(&mut self, before: &str, takes: Takes) -> Completions {
        let words: Vec<String> = match takes {
            Takes::Nothing => Vec::new(),
            Takes::Description => return self.description(before, Vec::new()),
            Takes::Clause => self.running().map(|(number, _)| number.to_string()).chain(["all".into()]).collect(),
            Takes::Aggregation => self.aggregation_names(),
            Takes::Process => self.session.targets().unwrap_or_default().iter().map(i32::to_string).collect(),
            Takes::Option => Options::names().map(String::from).collect(),
            takes @ (Takes::File | Takes::Script) => {
                let (start, mut files) =
                    FilenameCompleter::new().complete_path(before, before.len()).unwrap_or_default();
                files.retain(|file| printable(&file.replacement) == file.replacement);
                let tools = rdtrace::tools::all().iter().filter(|_| matches!(takes, Takes::Script));
                let names = tools.map(|tool| tool.name).filter(|name| name.starts_with(&before[start..]));
                files.extend(names.map(|name| Pair { display: name.into(), replacement: name.into() }));
                return (start, files);
            }
        };
        offer(before, word_start(before, |it| !it.is_whitespace()), words)
    }

    fn code(&mut self, before: &str) -> Completions {
        if before.rsplit_once('\n').is_some_and(|(_, line)| line.trim().is_empty()) {
            return offer(before, before.len(), ["    ".into()]);
        }
        let mut code = before.to_owned();
        for (at, _) in highlight(before).into_iter().filter(|it| matches!(it.1, Highlight::Comment | Highlight::String))
        {
            if at.end == before.len() {
                return Completions::default();
            }
            code.replace_range(at.clone(), &" ".repeat(at.len()));
        }
        let mut names = self.session.names();
        let (head, has_more) = last_head(&code);
        let earlier = head[..description_start(head)].trim();
        if !has_more && (earlier.is_empty() || earlier.ends_with(',')) {
            // The first word of an input may start either a clause or an expression.
            let is_first = !before.trim().is_empty() && code[..description_start(&code)].trim().is_empty();
            let found = self.description(before, if is_first { names.clone() } else { Vec::new() });
            if !found.1.is_empty() || head.contains(':') {
                return found;
            }
        }

        let is_word = |it: char| it.is_alphanumeric() || "_@$".contains(it);
        let mut start = word_start(before, is_word);
        if let Some(path) = path_before(&before[..start]).filter(|path| has_more || path.contains('`')) {
            let members = self.session.members(if head.contains(':') { head } else { "BEGIN" }, path);
            if !members.is_empty() {
                return offer(before, start, members);
            }
        }
        if let Some(owner) = before[..start].strip_suffix("->") {
            start = word_start(owner, is_word);
        }
        names.extend(["self->", "this->", "$target"].map(String::from));
        if has_more && before[start..].starts_with("args") {
            let probes = self.matching(head).unwrap_or_default();
            let signatures = Vec::from_iter(probes.iter().take(MOST_READ).map(|listed| listed.signature.detailed()));
            let arguments = signatures.iter().flat_map(|signature| signature::arguments(signature));
            let mut named: Vec<_> =
                arguments.filter_map(|argument| Some(format!("args->{}", argument.name?))).collect();
            let locals = signatures.iter().flat_map(|signature| signature.locals());
            named.extend(locals.filter_map(|local| Some(local.split_once(':')?.0.into())));
            names.retain(|name| name != "args" || named.is_empty());
            names.extend(named);
        }
        offer(before, start, names)
    }

    /// Until a colon has been typed, `others` are offered too.
    fn description(&mut self, before: &str, mut others: Vec<String>) -> Completions {
        let start = description_start(before);
        let word = &before[start..];
        let Some((_, partial)) = word.rsplit_once(':') else {
            others.extend(self.first_fields(word));
            return offer(before, start, others);
        };
        // D reads a short description from the right, but one is typed from the left.
        let typed = word.matches(':').count().min(3);
        if word.starts_with("pid") && typed == 1 {
            let modules = self.session.modules().unwrap_or_default();
            return offer(before, before.len() - partial.len(), modules.into_iter().map(|module| module + ":"));
        } else if word.starts_with("pid") && typed == 3 {
            return offer(before, before.len() - partial.len(), ["entry ".into(), "return ".into()]);
        }
        let is_python = word.starts_with("py") && !word.starts_with("python");
        let is_method = (word.starts_with("java") || is_python) && typed < 3 && !word.contains("::");
        let name = if word.starts_with("pid") && typed == 2 || is_method { "entry" } else { "" };
        for (field, description) in
            [(typed, format!("{word}*{}{name}", ":".repeat(3 - typed))), (3, format!("{word}*"))]
        {
            let value = |listed: Listed| {
                let ProbeInfo { module, function, name, .. } = listed.probe;
                // The names of lambdas and constructors cannot be typed bare.
                let typable = |name: String| {
                    let is_macro = |rest: &str| !rest.starts_with(char::is_uppercase);
                    let needs_quotes = is_method && (name.contains('<') || name.split('$').skip(1).any(is_macro));
                    if needs_quotes { format!("\"{name}\":") } else { name + ":" }
                };
                [typable(module), typable(function), name + " "][field - 1].clone()
            };
            let values = self.matching(&description).unwrap_or_default().into_iter().map(value);
            let found = offer(before, before.len() - partial.len(), values);
            if !found.1.is_empty() {
                return found;
            }
        }
        Completions::default()
    }

    /// What a description may start with: a provider and the colons up to the field that matters, or a probe's name.
    fn first_fields(&mut self, word: &str) -> Vec<String> {
        let pids: Vec<String> = self.session.targets().unwrap_or_default().iter().map(i32::to_string).collect();
        let mut fields = vec!["tick-1s ".to_owned()];
        fields.extend(self.named.first().map(|_| "pid$target:".into()));
        let modules = self.session.modules().ok().filter(|_| !self.named.is_empty()).unwrap_or_default();
        let runtimes = [("libjvm.so", "java$target:"), ("libpython", "py$target:"), ("python", "py$target:")];
        let present = runtimes.iter().filter(|(file, _)| modules.iter().any(|name| name.starts_with(file)));
        fields.extend(present.map(|&(_, field)| field.into()));
        fields.extend(pids.iter().map(|pid| format!("pid{pid}:")).filter(|_| word.len() > 3));
        for Listed { probe, signature } in self.session.probes().unwrap_or_default() {
            let with_pid = &probe.provider;
            let declared = Some(&*signature.provider).filter(|name| !name.is_empty() && with_pid.starts_with(name));
            let stem = declared.or_else(|| pids.iter().find_map(|pid| with_pid.strip_suffix(pid))).unwrap_or(with_pid);
            if stem == "syscall" {
                fields.push("syscall::".into());
                continue;
            }
            fields.push(format!("{stem}:::"));
            if word.len() > stem.len() && stem != with_pid {
                fields.extend([format!("{stem}$target:::"), format!("{stem}*:::"), format!("{with_pid}:::")]);
            }
            fields.extend((!word.is_empty()).then(|| probe.name + " "));
        }
        fields
    }
}
