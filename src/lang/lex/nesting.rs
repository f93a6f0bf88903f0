//! An upper bound on the depth of an item's syntax tree, known before the tree is built.

use crate::lang::limits::MAX_NESTING;

#[derive(Default)]
pub struct Nesting {
    outer: Vec<Level>,
    current: Level,
    /// The depth that the open brackets around `current` account for.
    base: u32,
    /// The last token may have ended a statement.
    ended: bool,
}

/// What one pair of brackets holds.
#[derive(Default)]
struct Level {
    /// The number of operators in this statement so far. Each may be the parent of everything before it.
    operators: u32,
    /// The deepest closed pair of brackets in this statement.
    inner: u32,
    /// The deepest finished statement.
    deepest: u32,
}

impl Nesting {
    /// Counts a token, given its text if it is a symbol or keyword. Gives false once the limit is passed.
    pub fn admit(&mut self, symbol: Option<&str>, commas_separate: bool) -> bool {
        if std::mem::take(&mut self.ended) && symbol != Some("else") {
            self.current = Level { deepest: self.current.depth(), ..Level::default() };
        }
        match symbol {
            Some("(" | "[" | "{") => {
                self.current.operators += 1;
                self.base += self.current.operators;
                self.outer.push(std::mem::take(&mut self.current));
            }
            Some(closer @ (")" | "]" | "}")) => {
                if let Some(outer) = self.outer.pop() {
                    let closed = std::mem::replace(&mut self.current, outer);
                    self.base -= self.current.operators;
                    self.current.inner = self.current.inner.max(closed.depth());
                }
                self.ended = closer == "}" && !commas_separate;
            }
            Some(";") => self.ended = true,
            Some(",") if commas_separate && self.outer.len() <= 1 => self.ended = true,
            Some(":" | "else") | None => {}
            Some(_) => self.current.operators += 1,
        }
        self.base + self.current.depth() <= MAX_NESTING
    }
}

impl Level {
    fn depth(&self) -> u32 {
        self.deepest.max(self.operators + self.inner)
    }
}
