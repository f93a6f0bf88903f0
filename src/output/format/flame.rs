//! The `folded` and `flamegraph` formats, which show one aggregation.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::calls::{Calls, Origin};
use super::spelling;
use crate::lang::tree::{Aggregation, Aggregator};
use crate::output::{Output, Table};

/// A frame is drawn if it has at least one part in this many of the width.
const RESOLUTION: u128 = 10_000;
/// The name under which stacks are gathered when even their first frame is too narrow to draw.
const NARROW: &str = "[too narrow to draw]";

/// Writes the folded stacks or the picture of an aggregation. Gives what the user should be told about it.
pub(super) fn write(out: &mut Output, table: &Table, is_picture: bool) -> io::Result<Option<String>> {
    let (calls, aggregation) = (Calls::new(table, is_picture), &table.columns()[0].description);
    match is_picture {
        true => picture(out, &calls, aggregation)?,
        false => calls.fold(0, |stack, weight| writeln!(out, "{stack} {weight}"))?,
    }
    let name = &aggregation.name;
    Ok(match (calls.negatives, calls.total()) {
        (0, 0) => Some(format!("@{name} has gathered nothing, so there are no stacks to show")),
        (0, _) => None,
        (count, _) => Some(format!("@{name} has negative values, which are left out; keys: {count}")),
    })
}

fn picture(out: &mut Output, calls: &Calls, aggregation: &Aggregation) -> io::Result<()> {
    // Folded text cannot end in a space and a number, but a picture can show that space.
    let shown = |name: &str| match name.starts_with("\\x20") || name.ends_with("\\x20") {
        true => name.to_owned(),
        false => name.replace("\\x20", "\u{a0}"),
    };
    let (least, mut palette) = (calls.total().div_ceil(RESOLUTION), PaletteMap::default());
    calls.names(least).for_each(|(name, origin)| _ = palette.insert(shown(name), color(name, *origin)));
    ["", NARROW].into_iter().for_each(|name| _ = palette.insert(name, color(name, Origin::Key)));

    // inferno adds in 64 bits.
    let scale = calls.total().div_ceil(i64::MAX as u128).max(1);
    let mut lines = Vec::new();
    calls.fold(least, |stack, weight| {
        let stack = if stack.is_empty() { NARROW } else { stack };
        lines.push(format!("{} {}", stack.split(';').map(shown).collect::<Vec<_>>().join(";"), weight / scale));
        Ok(())
    })?;
    // inferno sorts whole lines, which would part `a` from `a;b` when there is an `a.b`. So the picture is drawn as
    // a flame chart, whose lines inferno does not sort but only reverses.
    lines.reverse();

    let mut options = Options::default();
    options.flame_chart = true;
    options.title = spelling::statement(aggregation);
    options.count_name = if aggregation.function == Aggregator::Count { "samples" } else { "in all" }.into();
    options.name_type = String::new();
    options.factor = scale as f64;
    options.min_width = 0.0;
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Left;
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(250, 250, 248)));
    options.palette_map = Some(&mut palette);
    match flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut *out) {
        // The picture then says that it has nothing to show.
        Err(error) if lines.is_empty() && error.kind() == ErrorKind::InvalidData => {}
        drawn => drawn?,
    }
    writeln!(out)
}

/// A hue for each origin, and a shade of it for each name.
fn color(name: &str, origin: Origin) -> Color {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let shade = (hasher.finish() % 45) as u8;
    match origin {
        Origin::Key => Color::new(165 + shade, 175 + shade, 195 + shade),
        Origin::Java => Color::new(85 + shade, 190 + shade, 95 + shade),
        Origin::Python => Color::new(95 + shade, 165 + shade, 240),
        Origin::Cxx => Color::new(205 + shade, 190 + shade, 70),
        Origin::Native => Color::new(240, 110 + shade, 85 + shade),
    }
}
