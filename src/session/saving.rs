//! Writes a session back out as one script: its options, and its inputs in order, less the clauses that were deleted.
//!
//! In D a clause declares a variable by assigning it. A deleted clause on which another depends in that way is kept,
//! behind a predicate that is never true.

use std::ops::Range;

use bstr::ByteSlice;

use super::{Clause, Error, Script, Session};
use crate::lang::Source;

/// A script or an expression that was added.
pub(super) struct Input {
    pub source: Source,
    pub clauses: Range<u32>,
    /// Whether it brought in a variable or an aggregation.
    pub declares: bool,
}

/// A session as a script.
#[derive(Debug)]
pub struct Saved {
    /// The script.
    pub text: Vec<u8>,
    /// Why the script does not compile as it stands, if it does not.
    pub problem: Option<Error>,
}

const KEPT: &str = "/* Never runs: it only declares names that other clauses use. */\n";

impl Session {
    /// A script with the session's options, declarations and enabled clauses. An expression that assigned a global
    /// variable becomes a `BEGIN` clause. `name` is what a problem calls the script.
    pub fn save(&mut self, name: &str) -> Saved {
        let check = |session: &mut Session, kept: &[u32]| {
            let text = session.script(kept);
            let empty = Script::new(name, [&text[..], b"\n#pragma D option empty\n"].concat());
            Saved { problem: session.check_alone(&empty).err(), text }
        };
        let plain = check(self, &[]);
        if plain.problem.is_none() {
            return plain;
        }
        let declaring = self.inputs.iter().filter(|input| input.declares).flat_map(|input| input.clauses.clone());
        let mut kept: Vec<u32> = declaring.filter(|&id| !is_wanted(&self.clauses[id as usize])).collect();
        let mut best = check(self, &kept);
        for index in (0..kept.len()).rev() {
            let id = kept.remove(index);
            match check(self, &kept) {
                without if without.problem.is_none() => best = without,
                _ => kept.insert(index, id),
            }
        }
        if best.problem.is_none() { best } else { plain }
    }

    fn script(&self, kept: &[u32]) -> Vec<u8> {
        let options = self.options.as_pragmas();
        let parts = [options.into_bytes()].into_iter().chain(self.inputs.iter().map(|input| self.part(input, kept)));
        let parts = parts.filter(|part| !part.trim().is_empty()).map(|part| [part.trim(), b"\n"].concat());
        bstr::join("\n", parts)
    }

    fn part(&self, input: &Input, kept: &[u32]) -> Vec<u8> {
        let (source, mut out, mut copied) = (input.source.bytes(), Vec::new(), 0);
        for clause in input.clauses.clone().map(|id| &self.clauses[id as usize]) {
            let (start, end) = (clause.schema.span.start as usize, clause.schema.span.end as usize);
            out.extend(without_options(&source[copied..start]));
            copied = end;
            if !is_wanted(clause) && !kept.contains(&clause.id) {
                continue;
            }
            let (head, mut rest) = if clause.schema.is_expression {
                let close = if source.contains_str("//") { "\n}" } else { " }" };
                (&b"BEGIN"[..], [b" { ", source.trim(), close.as_bytes()].concat())
            } else {
                let split = clause.descriptions.last().map_or(start, |last| last.span.end as usize);
                (&source[start..split], source[split..end].to_vec())
            };
            // Only a script's last clause may have no block.
            if !rest.ends_with(b"}") {
                rest.extend(b" {}");
            }
            if !is_wanted(clause) {
                out.extend(KEPT.bytes());
                rest = match rest.trim_start() {
                    [b'/', next, ..] if !b"/*".contains(next) => rest.replacen("/", "/1 ? 0 : ", 1),
                    _ => [b" /0/", &rest[..]].concat(),
                };
            }
            out.extend(head.iter().chain(&rest));
        }
        out.extend(without_options(&source[copied..]));
        // The inputs that follow are no part of a tool.
        let mut tools = out.lines().filter(|line| line.fields().take(3).eq([&b"#pragma"[..], b"D", b"tool"]));
        if tools.next_back().is_some_and(|line| line.fields().count() > 3) {
            out.extend(b"\n#pragma D tool");
        }
        out
    }
}

fn is_wanted(clause: &Clause) -> bool {
    if clause.schema.is_expression { clause.code.facts().writes_globals } else { !clause.is_deleted }
}

/// Drops `#pragma D option` lines, since the current options head the script, and `#!` lines, which can only come first.
fn without_options(text: &[u8]) -> Vec<u8> {
    let is_option = |line: &[u8]| line.fields().take(3).eq([&b"#pragma"[..], b"D", b"option"]);
    text.lines_with_terminator()
        .filter(|line| !is_option(line) && !line.starts_with(b"#!"))
        .flatten()
        .copied()
        .collect()
}
