//! Sorts millions of byte strings that share long prefixes, as keys do.
//!
//! Comparing two strings where they lie costs two cache misses. Here each is visited once for every seven bytes that it
//! shares with another, and what is compared is a number kept beside its index.

const DIGIT: usize = 7;

/// Packs the next seven bytes of a string and their count into a number. The count is 8 if the string goes on.
fn digit(rest: &[u8]) -> u64 {
    let bytes = rest.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| *rest.get(at).unwrap_or(&0)));
    u64::from_be_bytes(bytes) & !0xff | rest.len().min(DIGIT + 1) as u64
}

/// The indices of the strings between neighbouring `bounds` of `bytes`, in the strings' order.
pub(super) fn sorted(bytes: &[u8], bounds: &[usize]) -> Vec<u32> {
    let mut order: Vec<(u64, u32)> = (0..bounds.len() as u32 - 1).map(|index| (0, index)).collect();
    let mut ties = vec![(&mut order[..], 0)];
    while let Some((tied, depth)) = ties.pop() {
        for (next, index) in tied.iter_mut() {
            *next = digit(&bytes[bounds[*index as usize] + depth..bounds[*index as usize + 1]]);
        }
        tied.sort_unstable_by_key(|string| string.0);
        let runs = tied.chunk_by_mut(|a, b| a.0 == b.0);
        ties.extend(runs.filter(|run| run.len() > 1 && run[0].0 as u8 > DIGIT as u8).map(|run| (run, depth + DIGIT)));
    }
    order.iter().map(|string| string.1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_the_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut string = || (0..random.u8(..24)).map(|_| [0, 0, 0, 0, 0, 0, 1, 255][random.usize(..8)]).collect();
        let mut strings: Vec<Vec<u8>> = (0..5000).map(|_| string()).collect();
        let mut bounds = vec![0];
        strings.iter().for_each(|string| bounds.push(bounds[bounds.len() - 1] + string.len()));
        let order = sorted(&strings.concat(), &bounds);
        let ours: Vec<_> = order.iter().map(|&index| strings[index as usize].clone()).collect();
        strings.sort();
        assert_eq!(ours, strings);
    }
}
