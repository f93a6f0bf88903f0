//! The view of `--top`, redrawn in place below whatever else is printed.
//!
//! Between draws the cursor rests above the view and no mode of the terminal is changed. So records and a command's own
//! output keep their place, and there is nothing to restore after Ctrl-Z or `kill -9`.

use std::io::{self, Write};
use std::time::Instant;

use crossterm::cursor::{MoveUp, RestorePosition, SavePosition};
use crossterm::queue;
use crossterm::terminal::{Clear, ClearType, DisableLineWrap, EnableLineWrap};
use rdtrace::Snapshot;
use rdtrace::format::{Output, Top, terminal};

/// Moves down a line, scrolling if need be, and keeps the column.
const INDEX: &str = "\x1bD";

pub(super) struct Screen {
    out: Output,
    /// Whether the format prints the final result on this terminal.
    shows_results: bool,
    top: Top,
    started: Instant,
    lines: Vec<String>,
    is_shown: bool,
    is_current: bool,
}

impl Screen {
    pub fn new(out: Output, shows_results: bool) -> Screen {
        let (top, started) = (Top::default(), Instant::now());
        Screen { out, shows_results, top, started, lines: Vec::new(), is_shown: false, is_current: false }
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        let seconds = self.started.elapsed().as_secs();
        self.lines = vec![format!("Tracing for {}:{:02}; press Ctrl-C to stop.", seconds / 60, seconds % 60)];
        self.lines.extend(self.top.frame(snapshot, terminal::look(true), terminal::size().1.saturating_sub(2)));
        self.is_current = false;
    }

    /// Draws the view if it has changed or has been erased.
    pub fn draw(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.is_current, true) {
            return Ok(());
        }
        self.lines.truncate(terminal::size().1.max(2) - 1);
        self.is_shown = true;
        // Scrolling comes first, as it would move the text away from the saved position.
        write!(self.out, "{}", INDEX.repeat(self.lines.len()))?;
        queue!(self.out, MoveUp(self.lines.len() as u16), SavePosition, DisableLineWrap)?;
        for (index, line) in self.lines.iter().enumerate() {
            let old = if index + 1 == self.lines.len() { ClearType::FromCursorDown } else { ClearType::UntilNewLine };
            write!(self.out, "\r\n{}{line}", Clear(old))?;
        }
        queue!(self.out, EnableLineWrap, RestorePosition)?;
        self.out.flush()
    }

    pub fn erase(&mut self) -> io::Result<()> {
        self.is_current = false;
        if std::mem::take(&mut self.is_shown) {
            queue!(self.out, Clear(ClearType::FromCursorDown))?;
        }
        self.out.flush()
    }

    /// Leaves the last view on the screen, unless the whole result has just been printed there.
    pub fn leave(mut self, results: Snapshot) -> io::Result<()> {
        if !self.shows_results {
            self.update(results);
            self.lines[1..].iter().try_for_each(|line| writeln!(self.out, "{line}"))?;
        }
        self.out.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.erase();
    }
}
