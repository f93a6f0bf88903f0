//! The functions in which the stacks of a profile end, for the option `hottest`.

use std::cmp::Reverse;

use hashbrown::{HashMap, HashSet};

use super::{Measure, Table, Value};
use crate::events::Frame;

/// One function's share of a table's weight, in percent.
pub struct Hot {
    pub function: Frame,
    /// That of the stacks which end in it, and that of all which hold it.
    pub own: f64,
    pub total: f64,
}

/// The frames from the innermost Java or Python function on, or all if there is none.
pub fn from_program(frames: &[Frame]) -> &[Frame] {
    &frames[frames.iter().position(|it| matches!(it, Frame::Java { .. } | Frame::Python { .. })).unwrap_or(0)..]
}

/// At most `count` functions, the hottest first. Native code counts toward the program's function that called it.
pub fn hottest(table: &Table, count: usize) -> Vec<Hot> {
    let (mut weights, mut whole) = (HashMap::<Frame, (i128, i128)>::new(), 0);
    for row in table.rows().take_while(|_| count > 0) {
        let stack = row.keys().find_map(|key| if let Value::Stack(frames) = key { Some(frames) } else { None });
        let (Some(stack), Measure::Number(weight @ 1..)) = (stack.map(from_program), row.measure(0)) else { continue };
        let weight = i128::from(weight);
        whole += weight;
        stack.iter().take(1).for_each(|frame| weights.entry(frame.function()).or_default().0 += weight);
        for function in HashSet::<Frame>::from_iter(stack.iter().map(Frame::function)) {
            weights.entry(function).or_default().1 += weight;
        }
    }
    let mut ranked = Vec::from_iter(weights.into_iter().filter(|(_, (own, _))| *own > 0));
    ranked.sort_unstable_by_key(|(function, weights)| (Reverse(*weights), function.clone()));
    let share = |weight: i128| 100.0 * weight as f64 / whole as f64;
    ranked
        .into_iter()
        .take(count)
        .map(|(function, (own, total))| Hot { function, own: share(own), total: share(total) })
        .collect()
}
