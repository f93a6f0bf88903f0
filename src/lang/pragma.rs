//! Control lines: `#pragma`, `#error`, `#line` and `#ident`. They are read before the rest of a source.

use bstr::ByteSlice;

use super::context::Context;
use super::diagnostic::{Diagnostic, Tag, suggest};
use super::lex::lexeme::{Lexeme, is_word_byte, lexemes};
use super::limits::MAX_NAMESPACES;
use super::source::{Source, Span};

const STABILITIES: [&str; 8] =
    ["Internal", "Private", "Obsolete", "External", "Unstable", "Evolving", "Stable", "Standard"];
const CLASSES: [&str; 6] = ["Unknown", "CPU", "Platform", "Group", "ISA", "Common"];
const PREPROCESSOR: [&str; 10] =
    ["define", "elif", "else", "endif", "if", "ifdef", "ifndef", "include", "undef", "warning"];

/// What control lines leave for the passes that follow.
#[derive(Default)]
pub struct Pragmas {
    /// The names that pragmas are about, which the source must declare.
    pub annotated: Vec<(String, Span)>,
    /// Each `#pragma pack`: its offset in the source, and the greatest alignment of a member from there on.
    packs: Vec<(u32, Option<u32>)>,
    pushed: Vec<Option<u32>>,
    /// Each `#pragma D tool`: its offset, and the name of the namespace that it opens, if it opens one.
    pub namespaces: Vec<(u32, Option<String>)>,
    /// The offset of each `#pragma D optional`.
    pub optional: Vec<u32>,
}

impl Pragmas {
    /// The `#pragma pack` in force at an offset.
    pub fn pack_at(&self, offset: u32) -> Option<u32> {
        self.packs[..self.packs.partition_point(|(start, _)| *start < offset)].last()?.1
    }

    /// Obeys a `#pragma pack`. Gives `None` if the text after `pack` is malformed.
    fn pack(&mut self, text: &str, offset: u32) -> Option<()> {
        let now = self.pack_at(offset);
        let size = |text: &str| text.parse().ok().filter(|size: &u32| size.is_power_of_two() && *size <= 16);
        let next = match text.strip_prefix('(')?.strip_suffix(')')?.split(',').collect::<Vec<_>>()[..] {
            [""] => None,
            ["pop"] => self.pushed.pop().flatten(),
            ["push", ref bytes @ ..] if bytes.len() <= 1 => {
                self.pushed.push(now);
                bytes.first().map_or(Some(now), |bytes| size(bytes).map(Some))?
            }
            [bytes] => Some(size(bytes)?),
            _ => return None,
        };
        self.packs.push((offset, next));
        Some(())
    }
}

/// Obeys one control line.
pub fn obey(source: &Source, span: Span, context: &mut dyn Context, pragmas: &mut Pragmas) -> Result<(), Diagnostic> {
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
        ["pragma", "D", "attributes", _, name] => pragmas.annotated.push((name.into(), span)),
        ["pragma", "D", "attributes", ..] => return Err(malformed("attributes ATTRIBUTES NAME")),
        ["pragma", "D", "binding", version, name] if version.starts_with('"') => {
            if !version.trim_matches('"').split('.').all(|part| part.parse::<u16>().is_ok()) {
                return Err(
                    error("D_PRAGMA_INVAL", &format!("{version} is not a version")).remedy("write one like \"1.6\"")
                );
            }
            pragmas.annotated.push((name.into(), span));
        }
        ["pragma", "D", "binding", ..] => return Err(malformed("binding \"VERSION\" NAME")),
        ["pragma", "D", "depends_on", "library", _] if !context.settings().library => {
            let remedy = "remove the line: every library in a -L folder is read before the script";
            return Err(error("D_PRAGMA_DEPEND", "only a library may depend on a library").remedy(remedy));
        }
        ["pragma", "D", "depends_on", "provider", name] if !context.has_provider(name) => {
            let remedy = "`rdtrace -l` lists the providers; -Z allows one that comes later";
            return Err(error("D_PRAGMA_DEPEND", &format!("the script requires the provider `{name}`")).remedy(remedy));
        }
        ["pragma", "D", "depends_on", "module", name] => {
            let message = format!("the script requires the kernel module `{name}`");
            return Err(error("D_PRAGMA_DEPEND", &message).remedy("rdtrace sees only user programs"));
        }
        ["pragma", "D", "depends_on", "library" | "provider", _] => {}
        ["pragma", "D", "depends_on", class, _] => {
            let remedy = "the classes are library, module and provider";
            return Err(error("D_PRAGMA_INVAL", &format!("nothing can depend on a `{class}`")).remedy(remedy));
        }
        ["pragma", "D", "depends_on", ..] => return Err(malformed("depends_on CLASS NAME")),
        ["error", ref text @ ..] | ["pragma", "error", ref text @ ..] | ["pragma", "D", "error", ref text @ ..] => {
            return Err(error("D_PRAGERR", &format!("#error: {}", text.join(" ").trim_matches('"'))));
        }
        ["pragma", "D", "tool"] => pragmas.namespaces.push((span.start, None)),
        ["pragma", "D", "tool", name] if name.bytes().all(|byte| is_word_byte(byte) || b"/-".contains(&byte)) => {
            if pragmas.namespaces.len() >= MAX_NAMESPACES {
                return Err(error("D_LIMIT", &format!("a script may have at most {MAX_NAMESPACES} `tool` lines")));
            }
            pragmas.namespaces.push((span.start, Some(name.into())));
        }
        ["pragma", "D", "tool", ..] => return Err(malformed("tool NAME")),
        ["pragma", "D", "optional"] => pragmas.optional.push(span.start),
        ["pragma", "D", "ident" | "line", ..] => {}
        ["pragma", "D", unknown, ..] => {
            let help = suggest(unknown, ["option", "attributes", "binding", "depends_on", "tool"])
                .unwrap_or_else(|| format!("for an option, write `#pragma D option {unknown}`"));
            return Err(error("D_PRAGMA_INVAL", &format!("D has no pragma `{unknown}`")).remedy(help));
        }
        ["pragma", first, ..] if first.split('(').next() == Some("pack") => {
            let remedy = "write `pack(N)`, `pack()`, `pack(push, N)` or `pack(pop)`, where N is 1, 2, 4, 8 or 16";
            let obeyed = pragmas.pack(&words[1..].concat()["pack".len()..], span.start);
            obeyed.ok_or_else(|| error("D_PRAGMA_MALFORM", "malformed pragma").remedy(remedy))?;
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
    Ok(())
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
