//! How long a target waits for the helper: at a fork, and while probes go in and come out.

use crate::common::*;
use crate::measure::*;

const SCRIPT: &str = "pauses*:::tick { @ = count(); }";
const FORKS: i64 = 200;

/// Has the fixture report, and returns its figure in milliseconds.
fn step(target: &mut Process) -> f64 {
    target.send("");
    let line = target.wait_for("took");
    target.wait_for("ready");
    line.split_whitespace().last().unwrap().parse::<f64>().unwrap() / 1e6
}

fn start(mode: &str, count: i64) -> Process {
    let mut target = command(c("safety/pauses.c", &[])).args([mode, &count.to_string()]).spawn();
    target.wait_for("ready");
    target
}

/// What `tracer` adds to a fork whose child fires once and exits.
fn added_to_fork(tracer: impl Fn(i32) -> Process) -> f64 {
    median(|| {
        let mut target = start("fork", FORKS);
        let (plain, tracer) = (step(&mut target), tracer(target.pid()));
        let traced = step(&mut target);
        assert!(tracer.interrupt().success().split_whitespace().any(|word| word == FORKS.to_string()));
        traced - plain
    })
}

pub fn fork() -> String {
    let own = format!("{:.2} ms more", added_to_fork(|pid| attach(rdtrace(["-qn", SCRIPT]), pid)));
    if !has_bpftrace() {
        return own;
    }
    let script = format!(
        r#"BEGIN {{ printf("attached\n"); }} usdt:{}:pauses:tick {{ @ = count(); }}"#,
        c("safety/pauses.c", &[])
    );
    let peer = added_to_fork(|_| {
        let mut tracer = bpftrace().args(["-e", &script]).spawn();
        tracer.wait_for("attached");
        tracer
    });
    format!("{own} (bpftrace: {peer:.2} ms)")
}

pub fn crowd() -> String {
    let [attaching, releasing] = medians(RUNS, || {
        let mut target = start("crowd", 1000);
        step(&mut target);
        let mut tracer =
            attach(rdtrace(["-qn", SCRIPT, "-n", r#"pauses*:::tick /n++ == 1/ { printf("fired\n"); }"#]), target.pid());
        tracer.wait_for("fired");
        let attaching = step(&mut target);
        assert!(counts(tracer.interrupt().success())[""] >= 2);
        // The thread that watches notes the pause only once it has run again.
        std::thread::sleep(std::time::Duration::from_millis(50));
        [attaching, step(&mut target)]
    });
    format!("{attaching:.0} ms and {releasing:.0} ms")
}
