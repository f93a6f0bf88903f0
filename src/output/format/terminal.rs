//! What the terminal can show.

use super::Look;

/// Whether a stream gets colour: only a terminal does, unless `NO_COLOR` is set or the terminal is dumb.
pub fn has_color(is_terminal: bool) -> bool {
    is_terminal && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) && !is_dumb()
}

/// Whether `TERM` says that the cursor cannot be moved.
pub fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}

/// Columns and rows. A terminal that does not know its size is taken to have the classic one.
pub fn size() -> (usize, usize) {
    let known = crossterm::terminal::window_size().ok().filter(|size| size.columns > 0 && size.rows > 0);
    known.map_or((80, 24), |size| (size.columns.into(), size.rows.into()))
}

/// How to lay out tables on a stream.
pub fn look(is_terminal: bool) -> Look {
    Look { width: is_terminal.then(|| size().0), color: has_color(is_terminal) }
}
