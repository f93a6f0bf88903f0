//! Control lines: `#pragma`, `#error`, `#line` and `#ident`. They are read before the rest of a source.

use bstr::ByteSlice;

use super::context::Context;
use super::diagnostic::{Diagnostic, Tag, suggest};
use super::lex::lexeme::{Lexeme, lexemes};
use super::source::{Source, Span};

const STABILITIES: [&str; 8] =
    ["Internal", "Private", "Obsolete", "External", "Unstable", "Evolving", "Stable", "Standard"];
const CLASSES: [&str; 6] = ["Unknown", "CPU", "Platform", "Group", "ISA", "Common"];
const PREPROCESSOR: [&str; 10] =
    ["define", "elif", "else", "endif", "if", "ifdef", "ifndef", "include", "undef", "warning"];

/// A pragma about a name, which the source must declare.
pub struct Annotation {
    pub name: String,
    pub span: Span,
}

/// Obeys one control line.
pub fn obey(source: &Source, span: Span, context: &mut dyn Context) -> Result<Option<Annotation>, Diagnostic> {
    let error = |tag: Tag, message: &str| Diagnostic::new(tag, span, message);
    let before = &source.bytes()[..span.start as usize];
    if !before.iter().rev().take_while(|byte| **byte != b'\n').all(u8::is_ascii_whitespace) {
        // A one-liner has no other place for it.
        if !source.text(span).starts_with("#pragma") {
            return Err(error("D_SYNTAX", "syntax error near `#`").remedy("a comment starts with `//` or `/*`"));
        }
    }
    let line = without_comments(&source.bytes()[span.range()][1..]);
    let words: Vec<&str> = line.split_ascii_whitespace().collect();
    let malformed =
        |form: &str| error("D_PRAGMA_MALFORM", "malformed pragma").remedy(format!("write `#pragma D {form}`"));
    let annotation = |name: &str| Ok(Some(Annotation { name: name.into(), span }));
    match words[..] {
        ["pragma", "D", "option", option] => {
            let (name, value) = option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value)));
            context.set_option(name, value).map_err(|why| error("D_PRAGMA_OPTSET", &why))?;
        }
        ["pragma", "D", "option", ..] => {
            return Err(malformed("option NAME=VALUE").remedy("write one `NAME` or `NAME=VALUE`, with no spaces"));
        }
        ["pragma", "D", "attributes", attributes, _, ..] if !are_attributes(attributes) => {
            let remedy = "write NAME/DATA/CLASS, such as `Evolving/Evolving/Common`";
            return Err(error("D_PRAGMA_INVAL", &format!("`{attributes}` are not stability attributes")).remedy(remedy));
        }
        ["pragma", "D", "attributes", _, "provider", _, "provider" | "module" | "function" | "name" | "args"] => {}
        ["pragma", "D", "attributes", _, "provider", _, part] => {
            let remedy = "the parts are provider, module, function, name and args";
            return Err(error("D_PRAGMA_INVAL", &format!("a provider has no part `{part}`")).remedy(remedy));
        }
        ["pragma", "D", "attributes", _, name] => return annotation(name),
        ["pragma", "D", "attributes", ..] => return Err(malformed("attributes ATTRIBUTES NAME")),
        ["pragma", "D", "binding", version, name] if version.starts_with('"') => {
            if !version.trim_matches('"').split('.').all(|part| part.parse::<u16>().is_ok()) {
                return Err(
                    error("D_PRAGMA_INVAL", &format!("{version} is not a version")).remedy("write one like \"1.6\"")
                );
            }
            return annotation(name);
        }
        ["pragma", "D", "binding", ..] => return Err(malformed("binding \"VERSION\" NAME")),
        ["pragma", "D", "depends_on", "library", _] if !context.settings().library => {
            let remedy = "remove the line: every library in a -L folder is read before the script";
            return Err(error("D_PRAGMA_DEPEND", "only a library may depend on a library").remedy(remedy));
        }
        ["pragma", "D", "depends_on", "library" | "provider" | "module", _] => {}
        ["pragma", "D", "depends_on", class, _] => {
            let remedy = "the classes are library, module and provider";
            return Err(error("D_PRAGMA_INVAL", &format!("nothing can depend on a `{class}`")).remedy(remedy));
        }
        ["pragma", "D", "depends_on", ..] => return Err(malformed("depends_on CLASS NAME")),
        ["error", ref text @ ..] | ["pragma", "error", ref text @ ..] | ["pragma", "D", "error", ref text @ ..] => {
            return Err(error("D_PRAGERR", &format!("#error: {}", text.join(" ").trim_matches('"'))));
        }
        ["pragma", "D", "ident" | "line", ..] => {}
        ["pragma", "D", unknown, ..] => {
            let help = suggest(unknown, ["option", "attributes", "binding", "depends_on"])
                .unwrap_or_else(|| format!("for an option, write `#pragma D option {unknown}`"));
            return Err(error("D_PRAGMA_INVAL", &format!("D has no pragma `{unknown}`")).remedy(help));
        }
        [] | ["pragma" | "ident", ..] => {}
        ["line", number, ..] | [number, ..] if number.parse::<u32>().is_ok() => {}
        ["line", ..] => return Err(malformed("line NUMBER")),
        [directive, ..] => {
            let stem = directive.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
            let remedy = match PREPROCESSOR.contains(&stem) {
                true => "run with -C to use the C preprocessor",
                false => "a comment starts with `//` or `/*`",
            };
            return Err(error("D_PRAGCTL_INVAL", &format!("`#{directive}` is not a control line of D")).remedy(remedy));
        }
    }
    Ok(None)
}

fn without_comments(line: &[u8]) -> String {
    let mut line = line.to_vec();
    for (lexeme, span) in lexemes(&line) {
        // The `//` of a path in an option's value is no comment.
        let follows_space = span.start == 0 || line[span.start as usize - 1].is_ascii_whitespace();
        if lexeme == Lexeme::Comment && (follows_space || line[span.range()].starts_with(b"/*")) {
            line[span.range()].fill(b' ');
        }
    }
    line.replace("\\\r\n", "").replace("\\\n", "").to_str_lossy().into_owned()
}

fn are_attributes(text: &str) -> bool {
    let mut parts = text.split('/');
    let lists: [&[&str]; 3] = [&STABILITIES, &STABILITIES, &CLASSES];
    let known = |(list, part): (&&[&str], &str)| list.iter().any(|name| name.eq_ignore_ascii_case(part));
    lists.iter().zip(parts.by_ref()).all(known) && parts.next().is_none()
}
