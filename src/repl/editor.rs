//! Line editing at a terminal: rustyline, with D's colours, continuation lines, completion and a history file.

use std::borrow::Cow;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::mpsc::channel;

use rdtrace::editing::{Highlight, highlight};
use rdtrace::format::printable;
use rustyline::completion::Completer;
use rustyline::config::BellStyle;
use rustyline::error::ReadlineError;
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::{Hint, Hinter};
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Cmd, CompletionType, Config, Context, KeyCode, KeyEvent, Modifiers};

use super::input::{Input, Outlet};
use super::screen::Screen;
use super::{commands, lines};

const HISTORY_SIZE: usize = 2000;
/// Colours are worked out at every key, which would make a longer input slow to edit.
const LONGEST_COLORED: usize = 8192;

/// Whether rustyline can edit on this kind of terminal.
pub fn is_supported() -> bool {
    !std::env::var("TERM").is_ok_and(|name| ["dumb", "cons25", "emacs"].contains(&&*name.to_lowercase()))
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("rdtrace/history"))
}

pub struct Editor {
    editor: rustyline::Editor<Helper, FileHistory>,
    screen: Screen,
    history: Option<PathBuf>,
}

impl Editor {
    pub fn new(screen: Screen, outlet: Outlet) -> rustyline::Result<Editor> {
        let config = Config::builder().completion_type(CompletionType::List).bell_style(BellStyle::None);
        let config = config.max_history_size(HISTORY_SIZE)?;
        let mut editor = rustyline::Editor::with_config(config.build())?;
        editor.set_helper(Some(Helper { screen: screen.clone(), outlet }));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        screen.print_through(editor.create_external_printer()?)?;
        let history = history_file();
        // There is no history file at first, and one that cannot be used is reported when it is written.
        history.iter().for_each(|file| _ = editor.load_history(file));
        Ok(Editor { editor, screen, history })
    }

    pub fn read(&mut self, prompt: &str) -> Input {
        let read = self.editor.readline(&(prompt, format!("\x1b[1m{prompt}\x1b[0m")));
        self.screen.prompt_gone();
        match read {
            Ok(text) => {
                self.remember(&text);
                Input::Text(text.into())
            }
            Err(ReadlineError::Interrupted | ReadlineError::Signal(_)) => Input::Text(Vec::new()),
            Err(ReadlineError::Eof) => Input::End,
            Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                self.screen.report("rdtrace: the line was dropped, as it is not UTF-8; write such a byte as \\xNN\n");
                Input::Text(Vec::new())
            }
            Err(error) => Input::Failed(error.to_string()),
        }
    }

    /// Writes at once, so that nothing is lost to a crash and sessions side by side add to one file.
    fn remember(&mut self, text: &str) {
        let is_new = self.editor.add_history_entry(text.trim()).unwrap_or(false);
        let Some(file) = self.history.as_ref().filter(|_| is_new) else { return };
        let folder =
            file.parent().map_or(Ok(()), |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder));
        if let Err(error) = folder.map_err(ReadlineError::from).and_then(|()| self.editor.append_history(file)) {
            let text = format!("rdtrace: cannot keep the history in {}: {error}; set XDG_STATE_HOME\n", file.display());
            self.screen.report(&printable(text));
            self.history = None;
        }
    }
}

struct Helper {
    screen: Screen,
    outlet: Outlet,
}

impl rustyline::Helper for Helper {}

impl Completer for Helper {
    type Candidate = String;

    fn complete(&self, line: &str, cursor: usize, _: &Context) -> rustyline::Result<(usize, Vec<String>)> {
        let (reply, completion) = channel();
        self.outlet.send(Input::Complete(line[..cursor].into(), reply));
        Ok(completion.recv().ok().flatten().map(|(start, word)| (start, vec![word])).unwrap_or_default())
    }
}

/// Stands in for the continuation prompt that rustyline lacks.
struct Unfinished;

impl Hint for Unfinished {
    fn display(&self) -> &str {
        "  ... go on, or press Ctrl-C to start over"
    }

    fn completion(&self) -> Option<&str> {
        None
    }
}

impl Hinter for Helper {
    type Hint = Unfinished;

    fn hint(&self, line: &str, _: usize, _: &Context) -> Option<Unfinished> {
        // This is the first method that rustyline calls once it has the terminal.
        self.screen.prompt_shown();
        (line.ends_with('\n') && lines::needs_more(line)).then_some(Unfinished)
    }
}

impl Validator for Helper {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        if lines::needs_more(context.input()) {
            return Ok(ValidationResult::Incomplete);
        }
        self.screen.prompt_leaving();
        Ok(ValidationResult::Valid(None))
    }
}

impl Highlighter for Helper {
    fn highlight<'l>(&self, line: &'l str, _: usize) -> Cow<'l, str> {
        let stretches = match commands::split(line) {
            _ if line.len() > LONGEST_COLORED => return line.into(),
            Some((_, argument)) => vec![(0..line.len() - argument.len(), Highlight::Keyword)],
            None => highlight(line),
        };
        let (mut colored, mut done) = (String::new(), 0);
        for (at, kind) in stretches {
            let (Some(before), Some(text)) = (line.get(done..at.start), line.get(at.clone())) else { continue };
            colored += &format!("{before}\x1b[{}m{text}\x1b[0m", color(kind));
            done = at.end;
        }
        (colored + &line[done..]).into()
    }

    fn highlight_hint<'h>(&self, hint: &'h str) -> Cow<'h, str> {
        format!("\x1b[{}m{hint}\x1b[0m", color(Highlight::Comment)).into()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor
    }
}

/// Colours come only from the terminal's own palette, which suits its background.
fn color(kind: Highlight) -> &'static str {
    match kind {
        Highlight::Comment => "2",
        Highlight::Description => "1;34",
        Highlight::Keyword | Highlight::Macro => "35",
        Highlight::Function => "36",
        Highlight::Builtin => "34",
        Highlight::Aggregation => "1;33",
        Highlight::Number => "33",
        Highlight::String => "32",
    }
}
