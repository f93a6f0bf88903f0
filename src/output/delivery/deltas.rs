//! Merges deltas into the aggregations, within the memory that `aggsize` allows.

use std::io;

use super::gathered::Gathered;
use crate::events::{Loss, SUM_BUCKET};
use crate::output::{Admission, Aggregation, Consumer};
use crate::vm::{Deltas, Kind};

/// An aggregation may grow to this fraction of `aggsize` even when the others have used all of it. So a small one, such
/// as a total or a summary that `END` makes, is not starved by a large one.
const SMALL: usize = 256;

pub(super) fn merge(
    bytes: &[u8],
    gathered: &mut Gathered,
    aggsize: Option<u64>,
    consumer: &mut dyn Consumer,
) -> io::Result<()> {
    let Gathered { aggregations, reports, .. } = gathered;
    let limit = aggsize.map_or(usize::MAX, |size| size as usize);
    let (mut used, mut refused, mut malformed) = (aggregations.iter().map(Aggregation::size).sum::<usize>(), 0u64, 0);
    for delta in Deltas::parse(bytes) {
        let Some(aggregation) = aggregations.get_mut(delta.aggregation as usize) else {
            malformed += 1;
            continue;
        };
        let (before, was_closed) = (aggregation.size(), aggregation.is_closed);
        match aggregation.merge(delta, used < limit || before <= limit / SMALL) {
            Admission::Merged => used += aggregation.size() - before,
            Admission::Malformed => malformed += 1,
            // A delta of `sum`, `min` or `max` does not say how many firings it stands for.
            Admission::Refused => {
                refused = refused.saturating_add(match delta.kind {
                    Kind::Count | Kind::Avg | Kind::Stddev => delta.data[0],
                    _ => u64::from(delta.bucket != SUM_BUCKET),
                })
            }
        }
        if aggregation.is_closed && !was_closed {
            let notice = format!(
                "the aggregations have filled aggsize, which is {}k, so new keys of @{} are dropped; the keys that it \
                 has stay exact. Raise -x aggsize, use fewer keys, or call trunc() from time to time",
                limit >> 10,
                aggregation.description.name
            );
            reports.notice(notice).map_or(Ok(()), |message| consumer.message(message))?;
        }
    }
    let losses = [(Loss::Aggregations, refused), (Loss::Corrupt, malformed)].into_iter().filter(|loss| loss.1 > 0);
    losses.filter_map(|(what, count)| reports.loss(what, count)).try_for_each(|message| consumer.message(message))
}
