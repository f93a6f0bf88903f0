/* The probes of cache.rs. `rdtrace -h -o probes.rs` turns this file into a Rust module. */

provider cache {
    /* A key has been looked up. A string with a `_len` beside it is one `&str`. */
    probe lookup(char *key, size_t key_len, int hit);

    /* The oldest key has been dropped to make room. */
    probe evict(char *key, size_t key_len);
};
