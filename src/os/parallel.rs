//! Sharing a short job among the cores. No threads are kept, since both of rdtrace's processes fork.

use std::sync::LazyLock;

/// How many threads of this process can run at once, by its affinity and its cgroup's quota.
pub static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Whether a target and the helper can run at once, so that either gains by spinning.
pub fn has_spare_core() -> bool {
    *CORES > 1
}

/// What `work` makes of `items`, in order. It is given them in parts, which have at least `fewest` if there are several.
pub fn in_parts<T: Sync, R: Send>(items: &[T], fewest: usize, work: impl Fn(&[T]) -> Vec<R> + Sync) -> Vec<R> {
    if items.len() < 2 * fewest {
        return work(items);
    }
    let (mut parts, work) = (items.chunks(items.len().div_ceil(*CORES).max(fewest)), &work);
    std::thread::scope(|scope| {
        let first = parts.next().unwrap_or_default();
        let start = |part| std::thread::Builder::new().spawn_scoped(scope, move || work(part)).map_err(|_| part);
        let (others, mut results) = (Vec::from_iter(parts.map(start)), work(first));
        for other in others {
            // A part for which no thread could be started is done here.
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            results.extend(other.map_or_else(work, join));
        }
        results
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn results_keep_the_order_of_their_items() {
        for count in [0, 1, 7, 8, 1001] {
            let items = Vec::from_iter(0..count);
            assert_eq!(super::in_parts(&items, 4, <[i32]>::to_vec), items);
        }
    }
}
