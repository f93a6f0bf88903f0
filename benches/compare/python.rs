//! What the `py` provider adds to a call of a Python function, beside cProfile in the same process.

use crate::common::*;
use crate::measure::*;

const CALLS: u64 = 1_000_000;
const TIMED: &str = r#"py$target:__main__:named:entry { self->t = timestamp; }
    py$target:__main__:named:return /self->t/ { @["ann"] = quantize(timestamp - self->t); self->t = 0; }"#;
const BY_ARGUMENT: &str = "py$target:__main__:named:entry { @[args->customer] = count(); }";

/// Each row's name, its script, the task that is timed, and the calls that the script must see.
const ROWS: [(&str, &str, &str, u64); 4] = [
    ("a call timed into a histogram", TIMED, "named", CALLS),
    ("the same in an asyncio task", TIMED, "task", CALLS),
    ("entry counted by a str argument", BY_ARGUMENT, "named", CALLS),
    ("a function that no clause names", TIMED, "other", 0),
];

fn time(target: &mut Process, task: &str) -> f64 {
    target.send(task);
    target.wait_for("took").split(' ').nth(1).unwrap().parse().unwrap()
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| A Python call | Untraced | rdtrace adds | cProfile adds |\n|---|---|---|---|");
    for python in pythons() {
        let version = command(&python).arg("-V").run().success().trim().to_lowercase();
        for (what, script, task, calls) in ROWS {
            let name = format!("{version}: {what}");
            if !wanted(&name) {
                continue;
            }
            let [untraced, traced, profiled] = medians(RUNS, || {
                let mut target = command(&python).arg(fixture("bench/calls.py")).spawn();
                target.wait_for("ready");
                let untraced = time(&mut target, task);
                let tracing = Tracing::start(Tracer::Rdtrace("jump", script), &target, "");
                let traced = time(&mut target, task);
                assert_eq!(count_under(&["ann"], &tracing.finish()), calls);
                [untraced, traced - untraced, time(&mut target, "profiled") - untraced]
            });
            println!("| {name} | {untraced:.0} ns | {traced:.1} ns | {profiled:.0} ns |");
        }
    }
}
