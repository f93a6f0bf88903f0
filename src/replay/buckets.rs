//! Finds the arguments of an `lquantize` or `llquantize` in version 1, which has only the bounds of the used buckets.
//!
//! Every count keeps its true bounds. Only the empty buckets around them may differ from the script's.

use std::collections::BTreeSet;

use crate::events::histogram;
use crate::lang::tree::{self, Aggregator};
use crate::output::Aggregation;
use crate::output::format::json::parts::is_valid;

const OPEN_LOW: i64 = i64::MIN;
const OPEN_HIGH: i64 = i64::MAX;
/// The factors that are tried, the usual ones first.
const FACTORS: [u16; 15] = [10, 2, 4, 8, 16, 3, 5, 6, 7, 12, 20, 32, 60, 100, 1000];

/// A function of this name that has a bucket for each of these bounds.
pub(super) fn fitting(name: &str, bounds: &BTreeSet<(i64, i64)>) -> Option<Aggregator> {
    let fits = |&function: &Aggregator| {
        let description =
            tree::Aggregation { id: 0, name: String::new(), function, keys: Vec::new(), value_text: String::new() };
        is_valid(function) && histogram(function).is_some() && {
            let aggregation = Aggregation::new(description);
            bounds.iter().all(|&(low, high)| aggregation.position(low, high).is_some())
        }
    };
    match name {
        "lquantize" => linear(bounds).filter(fits),
        _ => FACTORS.into_iter().filter_map(|factor| logarithmic(factor, bounds)).find(fits),
    }
}

/// Unless a bucket with an open end is in use, the range gets one more bucket on that side, as the default format shows one.
fn linear(bounds: &BTreeSet<(i64, i64)>) -> Option<Aggregator> {
    let edges = bounds.iter().flat_map(|&(low, high)| [low, high.saturating_add(1)]);
    let edges: Vec<i64> = edges.filter(|edge| ![OPEN_LOW, OPEN_HIGH].contains(edge)).collect();
    let (first, last) = (edges.iter().min().copied().unwrap_or(0), edges.iter().max().copied().unwrap_or(0));
    let closed = bounds.iter().find(|&&(low, high)| low != OPEN_LOW && high != OPEN_HIGH);
    let width = closed.map_or(last.checked_sub(first), |&(low, high)| (high + 1).checked_sub(low))?;
    let step = if closed.is_some() {
        u16::try_from(width).ok()?
    } else {
        (1..=u16::MAX).rfind(|&it| width > 0 && width % i64::from(it) == 0).unwrap_or(1)
    };
    let margin = |is_open: bool| if is_open { 0 } else { i64::from(step) };
    let base = first.checked_sub(margin(bounds.iter().any(|it| it.0 == OPEN_LOW)))?;
    let end = last.checked_add(margin(bounds.iter().any(|it| it.1 == OPEN_HIGH)))?;
    let levels = end.checked_sub(base)?.checked_div(step.into())?;
    Some(Aggregator::Lquantize { base: base.try_into().ok()?, step, levels: levels.try_into().ok()? })
}

fn logarithmic(factor: u16, bounds: &BTreeSet<(i64, i64)>) -> Option<Aggregator> {
    let magnitude = |value: u64| value.max(1).ilog(factor.into()) as u16;
    // The negative buckets mirror the positive ones.
    let mirrored = |&(low, high): &(i64, i64)| {
        if high < 0 { (high.unsigned_abs(), low.unsigned_abs()) } else { (low.max(0) as u64, high as u64) }
    };
    let sizes: BTreeSet<(u64, u64)> = bounds.iter().map(mirrored).collect();
    let is_open = |high: u64| high >= OPEN_HIGH as u64;
    let (&first, &last) = (sizes.first()?, sizes.last()?);
    let low = magnitude(if first.0 == 0 { first.1 + 1 } else { first.0.saturating_sub(1) });
    let high = if is_open(last.1) { magnitude(last.0).checked_sub(1)? } else { magnitude(last.1 + 1) };
    let steps = match sizes.iter().rfind(|&&(low, high)| low > 0 && !is_open(high)) {
        Some(&(low, high)) => {
            u64::from(factor).checked_pow(u32::from(magnitude(low)) + 1)?.checked_div((high + 1).checked_sub(low)?)?
        }
        None => factor.into(),
    };
    Some(Aggregator::Llquantize { factor, low, high, steps: steps.try_into().ok()? })
}
