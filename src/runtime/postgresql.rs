//! PostgreSQL: the probes that see only some of its statements.

use super::Script;

/// The server has these in `exec_simple_query` alone. Most drivers use the extended protocol, which goes elsewhere.
const SIMPLE_ONLY: [&str; 2] = ["query-start", "query-done"];

pub fn advice(script: &Script) -> Option<String> {
    let enables = |name: &&str| (script.enables)(("postgresql", name));
    let partial: Vec<_> = SIMPLE_ONLY.into_iter().filter(enables).collect();
    (!partial.is_empty() && !enables(&"statement-status")).then(|| {
        format!(
            "{} will not fire for prepared statements, which most drivers send; `statement-status` has the text of \
             every statement, and `--tool postgresql/query-latency` times them all",
            partial.join(", ")
        )
    })
}
