//! Errors in a script, and how they are shown. Whatever the script holds, a report is short and printable.

use ariadne::{Color, Config, Label, Report, ReportKind};
use bstr::ByteSlice;

use super::source::{Source, Span};

/// DTrace's name for a kind of error, such as `D_SYNTAX`, shown under `-x errtags`.
pub type Tag = &'static str;

/// Bytes of a long line shown on each side of the start of a span.
const CONTEXT: usize = 100;

#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub tag: Tag,
    pub span: Span,
    /// The cause.
    pub message: String,
    /// The remedy, shown at the span.
    pub help: Option<String>,
    /// The members that there are, if one was asked for that there is not.
    pub choices: Vec<String>,
}

impl Diagnostic {
    pub fn new(tag: Tag, span: Span, message: impl Into<String>) -> Diagnostic {
        Diagnostic { tag, span, message: message.into(), help: None, choices: Vec::new() }
    }

    pub fn help(self, help: impl Into<Option<String>>) -> Diagnostic {
        Diagnostic { help: help.into(), ..self }
    }

    pub(super) fn remedy(self, help: impl Into<String>) -> Diagnostic {
        self.help(help.into())
    }

    fn render(&self, source: &Source, color: bool, tags: bool) -> String {
        let line = source.line(self.span);
        let from = line.marked.start.saturating_sub(CONTEXT);
        let to = line.text.len().min(line.marked.start + CONTEXT);
        let end = line.marked.end.min(to);
        let [before, mut marked, after] =
            [from..line.marked.start, line.marked.start..end, end..to].map(|part| printable(&line.text[part]));
        if marked.is_empty() {
            marked.push(' ');
        }
        let start = before.chars().count();
        let file = printable(line.file.as_bytes());
        let span = (file.as_str(), start..start + marked.chars().count());
        let text =
            ariadne::Source::from(before + &marked + &after).with_display_line_offset(line.number.saturating_sub(1));

        let help = self.help.as_deref().map_or("here".into(), shortened);
        let label = Label::new(span.clone()).with_message(help);
        let report = Report::build(ReportKind::Error, span)
            .with_config(Config::new().with_color(color))
            .with_label(if color { label.with_color(Color::Red) } else { label })
            .finish();
        let mut drawn = Vec::new();
        report.write((file.as_str(), text), &mut drawn).expect("a Vec takes every write");

        // ariadne's own heading has no place for the tag where DTrace puts it.
        let picture = drawn.lines().skip(1).map(|line| line.to_str_lossy().trim_end().to_owned() + "\n");
        // ariadne is given only the one line, so it numbers it 1 and makes the margin one digit wide.
        let number = line.number.max(1).to_string();
        let widen = |(index, text): (usize, String)| match index {
            2 => text.replacen("1 │", &format!("{number} │"), 1),
            _ => if text.contains("──╯") && !text.contains('│') { "─" } else { " " }.repeat(number.len() - 1) + &text,
        };
        let picture: String = picture.enumerate().map(widen).collect();
        let heading = if color { "\x1b[1;31merror\x1b[0m" } else { "error" };
        let tag = if tags { format!("[{}] ", self.tag) } else { String::new() };
        format!("{heading}: {tag}{}\n{picture}", shortened(&self.message))
    }
}

/// The bytes as text that cannot drive a terminal.
fn printable(bytes: &[u8]) -> String {
    let harmless = |c: char| match c {
        '\t' => c,
        '\u{2028}' | '\u{2029}' => ' ',
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    bytes.chars().map(harmless).collect()
}

/// Shortens a message. Messages quote the script, in which a name may be megabytes long.
fn shortened(message: &str) -> String {
    const KEPT: usize = 600;
    let bytes = message.as_bytes();
    let lines = |bytes: &[u8]| bytes.lines().map(printable).collect::<Vec<_>>().join("\n");
    if bytes.len() <= 3 * KEPT {
        lines(bytes)
    } else {
        lines(&bytes[..KEPT]) + "..." + &lines(&bytes[bytes.len() - KEPT..])
    }
}

/// "did you mean `x`?", if one of `candidates` is near `wrong`.
pub fn suggest<S: AsRef<str>>(wrong: &str, candidates: impl IntoIterator<Item = S>) -> Option<String> {
    let allowed = if wrong.len() > 64 { return None } else { wrong.len() / 3 };
    let near = candidates.into_iter().filter(|name| name.as_ref().len().abs_diff(wrong.len()) <= allowed);
    let scored = near.map(|name| (strsim::osa_distance(wrong, name.as_ref()), name.as_ref().to_owned()));
    let (_, best) = scored.filter(|(distance, _)| (1..=allowed).contains(distance)).min()?;
    Some(format!("did you mean `{best}`?"))
}

/// The same for several of `candidates`: those that are near `wrong`, hold it or are a large part of it.
pub(super) fn suggest_several(wrong: &str, candidates: &[&str]) -> Option<String> {
    const MOST: usize = 5;
    let distance = |name: &str| {
        let edits = (wrong.len() <= 64).then(|| strsim::osa_distance(wrong, name))?;
        let overlaps = wrong.len() > 2 && name.contains(wrong)
            || name.rsplit("::").next() == Some(wrong)
            || 2 * name.len() > wrong.len() && wrong.contains(name);
        (overlaps || edits <= wrong.len().div_ceil(3)).then_some(edits)
    };
    let mut near = Vec::from_iter(candidates.iter().filter_map(|name| Some((distance(name)?, name))));
    near.sort_unstable();
    let near = Vec::from_iter(near.iter().take(MOST).map(|(_, name)| format!("`{name}`")));
    (!near.is_empty()).then(|| format!("did you mean {}?", near.join(" or ")))
}

/// The errors of one source.
#[derive(Clone, Debug)]
pub struct Diagnostics {
    pub(crate) source: Source,
    pub(crate) errors: Vec<Diagnostic>,
}

impl Diagnostics {
    /// DTrace's tag for each error, such as `D_SYNTAX`.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.errors.iter().map(|error| error.tag)
    }

    /// The whole report, ending in a newline.
    pub fn render(&self, color: bool, tags: bool) -> String {
        self.errors.iter().map(|error| error.render(&self.source, color, tags)).collect()
    }
}

impl std::fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.render(false, false).trim_end())
    }
}

impl std::error::Error for Diagnostics {}
