//! Inputs from a pipe, a file or a terminal that cannot edit: lines, gathered until they make a whole.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bstr::ByteSlice;
use rdtrace::editing::{Braces, Highlight, highlight, is_incomplete};

use super::commands;
use super::input::{Input, PROMPT};

/// No script may be larger.
const LONGEST: usize = 16 << 20;

/// Whether another line must be read.
pub fn needs_more(text: &str) -> bool {
    commands::split(text).is_none() && is_incomplete(text)
}

/// Whether `text` may be the head of a clause, whose predicate or block a script would put on the next line.
fn may_be_head(text: &str) -> bool {
    let stretches = highlight(text);
    let comments = stretches.iter().filter(|(_, kind)| *kind == Highlight::Comment);
    let code = comments
        .rev()
        .fold(text, |code, (at, _)| if at.end >= code.trim_end().len() { &code[..at.start] } else { code });
    // These read as expressions too.
    let is_probe =
        |word: &str| ["BEGIN", "END", "ERROR"].contains(&word) || word.contains('-') && !word.contains([' ', '>']);
    let has_probe = stretches.iter().any(|(_, kind)| *kind == Highlight::Description)
        || code.split_whitespace().next().is_some_and(is_probe) && code.trim_start().starts_with(char::is_alphabetic);
    commands::split(text).is_none() && !code.trim_end().ends_with(['}', ';']) && has_probe
}

pub struct Lines<R> {
    source: R,
    /// A line that was read to see whether it went on with the last input, and did not.
    ahead: Option<Vec<u8>>,
    /// For a terminal, which is prompted and never read ahead: whether Ctrl-C has been pressed.
    abandoned: Option<Arc<AtomicBool>>,
}

impl<R: BufRead> Lines<R> {
    pub fn new(source: R, abandoned: Option<Arc<AtomicBool>>) -> Self {
        Lines { source, ahead: None, abandoned }
    }

    pub fn read(&mut self) -> Input {
        match self.gather() {
            Ok(text) if text.is_empty() => Input::End,
            Ok(text) => Input::Text(text.trim_ascii_end().into()),
            Err(error) => Input::Failed(error.to_string()),
        }
    }

    /// Empty at the end of the input.
    fn line(&mut self, prompt: &str) -> io::Result<Vec<u8>> {
        if let Some(line) = self.ahead.take() {
            return Ok(line);
        }
        if self.abandoned.is_some() {
            let _ = io::stderr().write_all(prompt.as_bytes());
        }
        let mut line = Vec::new();
        self.source.by_ref().take(LONGEST as u64 + 1).read_until(b'\n', &mut line)?;
        if self.abandoned.is_some() && !line.ends_with(b"\n") {
            let _ = writeln!(io::stderr());
        }
        Ok(line.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(line))
    }

    fn gather(&mut self) -> io::Result<Vec<u8>> {
        let (mut text, mut braces, mut is_head) = (Vec::new(), Braces::default(), false);
        loop {
            let line = self.line(if text.is_empty() { PROMPT } else { "     ... " })?;
            if self.abandoned.as_ref().is_some_and(|abandoned| abandoned.swap(false, SeqCst)) {
                (text, braces) = Default::default();
            }
            let start = line.trim_ascii_start();
            // A missing brace or semicolon must not swallow the commands that follow.
            let is_command = !text.is_empty() && commands::is_command(&line.to_str_lossy());
            if line.is_empty() || is_command || is_head && !matches!(start.first(), None | Some(b'{' | b'/' | b',')) {
                self.ahead = Some(line).filter(|_| is_head || !text.is_empty());
                return Ok(text);
            }
            let is_own_line = text.is_empty() && commands::split(&line.to_str_lossy()).is_some();
            let is_open = !is_own_line && braces.is_open_after(&line);
            text.extend(&line);
            if text.len() > LONGEST {
                return Err(io::Error::other(format!("one input is larger than {} MB", LONGEST >> 20)));
            }
            is_head = false;
            if !is_open && !needs_more(&text.to_str_lossy()) {
                is_head = self.abandoned.is_none() && may_be_head(&text.to_str_lossy());
                if !is_head {
                    return Ok(text);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_gathered_into_whole_inputs() {
        let long = format!("BEGIN {{ /* }}\n{{ */ s = \"\\\n{{\";\n{}x = 2; }}", "x = 1;\n".repeat(1000));
        let inputs = [
            &long,
            ":list {",
            "a:::b\n/x > 1/\n\n{\n  @ = count();\n}",
            "BEGIN /* why */\n{ x = 1; }",
            "tick-1s,\ntick-2s\n{}",
            "tick-1s\n/x/\n{}",
            "a:::b",
            ":list a(",
            "strlen(\n\"}\")",
            "@",
            "int unended",
            ":run",
            "BEGIN {",
        ];
        let text = format!("\u{feff}{}", inputs.join("\r\n"));
        let mut lines = Lines::new(text.as_bytes(), None);
        let read = std::iter::from_fn(|| if let Input::Text(text) = lines.read() { Some(text) } else { None });
        assert_eq!(read.map(|text| String::from_utf8(text).unwrap()).collect::<Vec<_>>(), inputs);
    }
}
