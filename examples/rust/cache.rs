//! A program with probes: it passes words through a cache of three.

use std::collections::VecDeque;

mod probes {
    include!(concat!(env!("OUT_DIR"), "/probes.rs"));
}

fn main() {
    let mut cache = VecDeque::new();
    for key in "to be or not to be".split(' ').cycle().take(6000) {
        let hit = cache.contains(&key);
        probes::cache_lookup(key, hit.into());
        if !hit {
            cache.push_back(key);
        }
        if cache.len() > 3
            && let Some(oldest) = cache.pop_front()
            && probes::cache_evict_enabled()
        {
            probes::cache_evict(oldest);
        }
    }
    println!("The cache ends with {cache:?}.");
}
