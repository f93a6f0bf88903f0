//! `system()`.
//!
//! The shell never parses a traced string: each becomes a positional parameter, and the command holds only a reference
//! to it, quoted to suit its place.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::Command;

use super::Printf;
use super::printf::Part;

/// Where the shell's reader stands, after the text so far.
#[derive(Default)]
struct Position {
    quote: Option<u8>,
    /// The quote around each open `$(`, `(` or backquote, and the byte that closes it.
    nested: Vec<(Option<u8>, u8)>,
    previous: u8,
    escaped: bool,
    word: Vec<u8>,
    has_program: bool,
}

impl Position {
    fn is_before_program(&self) -> bool {
        const KEYWORDS: [&str; 10] = ["if", "then", "elif", "else", "while", "until", "do", "!", "{", "exec"];
        self.word.is_empty() || self.is_not_a_name() || KEYWORDS.iter().any(|word| word.as_bytes() == self.word)
    }

    /// Whether the word is an assignment or a redirection.
    fn is_not_a_name(&self) -> bool {
        self.word.iter().any(|byte| b"=<>".contains(byte))
    }

    fn start_command(&mut self) {
        self.word.clear();
        self.has_program = false;
    }

    fn pass(&mut self, byte: u8) {
        let previous = std::mem::replace(&mut self.previous, byte);
        if std::mem::take(&mut self.escaped) {
            return self.word.push(byte);
        }
        match (self.quote, byte) {
            (Some(quote), _) if quote == byte => self.quote = None,
            (Some(b'\''), _) => self.word.push(byte),
            (_, b'\\') => self.escaped = true,
            (None, b'\'' | b'"') => self.quote = Some(byte),
            (None, _) if self.nested.last().is_some_and(|&(_, end)| end == byte) => {
                self.quote = self.nested.pop().and_then(|(quote, _)| quote);
                self.has_program = true;
            }
            (quote, b'`' | b'(') if quote.is_none() || byte == b'`' || previous == b'$' => {
                self.nested.push((self.quote.take(), if byte == b'`' { byte } else { b')' }));
                self.start_command();
            }
            (None, b'&') if previous == b'>' => {}
            (None, b';' | b'|' | b'&' | b'\n' | b')') => self.start_command(),
            (None, b' ' | b'\t') => {
                self.has_program |= !self.is_before_program();
                self.word.clear();
            }
            _ => self.word.push(byte),
        }
    }
}

/// The shell's script, and its parameters.
fn prepare(command: &Printf) -> Result<(Vec<u8>, Vec<Vec<u8>>), String> {
    let (mut script, mut parameters, mut position) = (Vec::new(), Vec::new(), Position::default());
    let mut names_a_program = false;
    command.parts(|part| match part {
        Part::Trusted(text) => {
            text.iter().for_each(|&byte| position.pass(byte));
            script.extend(text);
        }
        Part::Traced(text) => {
            names_a_program |= !position.has_program && !position.is_not_a_name();
            parameters.push(text.iter().copied().filter(|&byte| byte != 0).collect());
            if std::mem::take(&mut position.escaped) {
                // The shell drops a backslash and a newline, which leaves the reference unescaped.
                script.push(b'\n');
            }
            let (open, close) = match position.quote {
                None => ("\"", "\""),
                Some(b'"') => ("", ""),
                Some(_) => ("'\"", "\"'"),
            };
            script.extend(format!("{open}${{{}}}{close}", parameters.len()).bytes());
            position.word.push(b'x');
        }
    });
    if names_a_program {
        return Err("system() was not run, as a traced string would choose the program: name it in the format".into());
    }
    Ok((script, parameters))
}

/// Runs the command to its end.
pub(super) fn run(command: &Printf) -> Result<(), String> {
    let (script, parameters) = prepare(command)?;
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(OsString::from_vec(script)).arg("sh").args(parameters.into_iter().map(OsString::from_vec));
    shell.status().map(drop).map_err(|error| format!("system() cannot run /bin/sh: {error}"))
}
