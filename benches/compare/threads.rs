//! The cost of `fds[]`, of `threadname`, of `wall` over idle threads, and of a thread dump.

use std::time::Instant;

use crate::common::*;
use crate::measure::*;

const PATH: &str = "`@[fds[arg0].fi_pathname] = count()`, per firing (peer: `strace -y`, per call)";
const NAME: &str = "`@[threadname] = count()`, per firing (peer: bpftrace's `comm`)";
const WALL: &str = "`wall-49` by name and stack over 1,000 idle threads, of one CPU";
const DUMP: &str = "`java/thread-dump` of a deadlock, the whole run (peer: jstack)";
const CROWD: &str = "`native/thread-dump` of 1,000 threads, the whole run";

fn ready(target: Cmd) -> Process {
    let mut target = target.spawn();
    target.wait_for("ready");
    target
}

/// The nanoseconds that `tracer` adds to a firing. It must count them all under `key`.
fn firing(tracer: Tracer, rounds: u64, key: &str) -> f64 {
    let program = c("bench/descriptor.c", &[]);
    let start = || ready(command(&program).arg(rounds.to_string()));
    let traced = median(|| {
        let mut target = start();
        let tracing = Tracing::start(tracer, &target, &program);
        let (took, output) = (run(&mut target), tracing.finish());
        assert_eq!(count_under(&[key], &output), rounds, "{output}");
        took
    });
    traced - median(|| run(&mut start()))
}

fn path() -> [String; 2] {
    let script = "bench*:::descriptor { @[fds[arg0].fi_pathname] = count(); }";
    let own = firing(Tracer::Rdtrace("auto", script), 10_000_000, "/dev/null");
    let (folder, calls) = (scratch(), 20_000);
    let (log, copy) = (folder.path().join("log"), ["dd", "if=/dev/zero", "of=/dev/null", "bs=1", "count=10000"]);
    let peer = median(|| {
        let took = timed(|| _ = command("strace").args(["-y", "-o"]).arg(&log).args(copy).run().success());
        assert_eq!(std::fs::read_to_string(&log).unwrap().matches("write(1</dev/null>").count(), calls / 2);
        took - timed(|| _ = command(copy[0]).args(&copy[1..]).run().success())
    });
    [format!("{own:.1} ns"), format!("{:.0} ns", peer * 1e6 / calls as f64)]
}

fn name() -> [String; 2] {
    let own =
        firing(Tracer::Rdtrace("auto", "bench*:::descriptor { @[threadname] = count(); }"), 5_000_000, "descriptor");
    let twin = Tracer::Bpftrace("usdt:FILE:bench:descriptor { @[comm] = count(); }");
    let peer = has_bpftrace().then(|| format!("{:.0} ns", firing(twin, 200_000, "descriptor")));
    [format!("{own:.1} ns"), peer.unwrap_or("needs bpftrace and root".into())]
}

fn crowd() -> Process {
    ready(command(c("threads/phases.c", &[])).arg("1000"))
}

/// The CPU time of both of rdtrace's processes and of the target counts.
fn wall() -> [String; 2] {
    let (target, warm) = (crowd(), r#"tick-1s { printf("warm\n"); }"#);
    let began = Instant::now();
    let mut tracer =
        attach(rdtrace(["-qn", "wall-49 { @[threadname, jstack()] = count(); }", "-n", warm]), target.pid());
    tracer.wait_for("warm");
    let pids = [target.pid(), tracer.pid(), tracer.children()[0]];
    let used = || pids.map(cpu_time).iter().sum::<i64>();
    let share = median(|| {
        let (start, before) = (Instant::now(), used());
        tracer.wait_for("warm");
        (used() - before) as f64 / start.elapsed().as_nanos() as f64
    });
    let (out, expected) = (tracer.interrupt(), 49_000.0 * began.elapsed().as_secs_f64());
    let samples = weight(&stacks(out.success()), |stack| stack.frames.contains(&"phases`poller".into()));
    assert!((0.85..=1.0).contains(&(samples as f64 / expected)), "{samples} samples of {expected}");
    [format!("{:.2}%", 100.0 * share), "none".into()]
}

/// The time of a command whose output must have `text` so many `times`.
fn whole_run(command: Cmd, text: &str, times: usize) -> String {
    let once = || assert_eq!(command.clone().run().success().matches(text).count(), times);
    format!("{:.0} ms", median(|| timed(once)))
}

fn dump() -> [String; 2] {
    let jdk = jdks().pop().unwrap();
    let target = ready(jdk.command("threads/Stuck.java", &[]));
    let pid = target.pid().to_string();
    [
        whole_run(rdtrace(["--tool", "java/thread-dump", "-p", &pid]), "deadlock:", 4),
        whole_run(command(jdk.tool("jstack")).arg(&pid), "Found 2 deadlocks", 1),
    ]
}

fn crowd_dump() -> [String; 2] {
    let target = crowd();
    let dump = rdtrace(["--tool", "native/thread-dump", "-p", &target.pid().to_string()]);
    [whole_run(dump, "\"poller\"", 1000), "none".into()]
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    type Row = (&'static str, fn() -> [String; 2]);
    let rows: [Row; _] = [(PATH, path), (NAME, name), (WALL, wall), (DUMP, dump), (CROWD, crowd_dump)];
    println!("| Threads and descriptors | rdtrace | Peer |\n|---|---|---|");
    for (name, measure) in rows.into_iter().filter(|(name, _)| wanted(name)) {
        println!("| {name} | {} |", measure().join(" | "));
    }
}
