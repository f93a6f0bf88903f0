//! PostgreSQL: the probes that see only some of its statements.

use super::{Advice, Runtime, Script};

pub const RUNTIME: Runtime =
    Runtime { advice: |_, _, script| Some(notice(script).map(Advice::Notice).into_iter().collect()), ..Runtime::PLAIN };

/// The server has these in `exec_simple_query` alone. Most drivers use the extended protocol, which goes elsewhere.
const SIMPLE_ONLY: [&str; 2] = ["query-start", "query-done"];

fn notice(script: &Script) -> Option<String> {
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
