//! Ruby: since version 2.5, its interpreter passes the probes on methods only while a `TracePoint` is enabled.

use super::{Advice, Runtime, Script};

pub const RUNTIME: Runtime =
    Runtime { advice: |_, _, script| Some(notice(script).map(Advice::Notice).into_iter().collect()), ..Runtime::PLAIN };

const TRACED_ONLY: [&str; 2] = ["method-entry", "method-return"];

fn notice(script: &Script) -> Option<String> {
    let probes: Vec<_> = TRACED_ONLY.into_iter().filter(|name| (script.enables)(("ruby", name))).collect();
    (!probes.is_empty()).then(|| {
        format!(
            "since Ruby 2.5, {} will not fire until the program enables a TracePoint; have it run \
             `TracePoint.new(:call, :return) {{}}.enable`, or use `cmethod-entry` for methods written in C",
            probes.join(" and ")
        )
    })
}
