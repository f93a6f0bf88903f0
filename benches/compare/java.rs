//! The `java` provider on the newest JDK, beside the method timing of its Flight Recorder, which came with JDK 25.

use crate::common::*;
use crate::measure::{Tracer, Tracing, count_on, median, timed};

const CALLS: u64 = 3_000_000;
/// A changed method is compiled anew, so the first rounds do not count.
const WARM_ROUNDS: u64 = 3;
const ALL_CALLS: u64 = CALLS * (WARM_ROUNDS + crate::measure::RUNS as u64);
const FLAGS: &[&str] = &["-XX:+UseG1GC"];

const LATENCY: &str = "java$target:Calls:timed:entry { self->t = timestamp; }
    java$target:Calls:timed:return /self->t/ { @ = quantize(timestamp - self->t); self->t = 0; }";

/// The name, the work, the script and how many calls it must count.
const ROWS: &[(&str, &str, &str, u64)] = &[
    ("Java: a call timed into a histogram", "timed", LATENCY, ALL_CALLS),
    ("Java: entry counted", "timed", "java$target:Calls:timed:entry { @ = count(); }", ALL_CALLS),
    (
        "Java: entry counted by a `String` argument",
        "named",
        "java$target:Calls:named:entry { @[args[1]] = count(); }",
        ALL_CALLS,
    ),
    (
        "Java: entry counted by a field of an argument",
        "ordered",
        "java$target:Calls:ordered:entry { @[args[1]->item] = count(); }",
        ALL_CALLS,
    ),
    ("Java: a method that no clause names", "unnamed", LATENCY, 0),
];

fn start(jdk: &Jdk, arguments: &[&str]) -> Process {
    let mut target = jdk.command("bench/Calls.java", FLAGS).args(arguments).spawn();
    target.wait_for("ready");
    target
}

fn cost(target: &mut Process, work: &str) -> f64 {
    let mut round = || {
        target.send(&format!("{work} {CALLS}"));
        target.wait_for("took").split(' ').nth(1).unwrap().parse().unwrap()
    };
    (0..WARM_ROUNDS).for_each(|_| _ = round());
    median(round)
}

fn jcmd(jdk: &Jdk, target: &Process, words: &[&str]) -> String {
    command(jdk.tool("jcmd")).arg(target.pid().to_string()).args(words).run().success().into()
}

fn under_flight_recorder(jdk: &Jdk) -> f64 {
    let (mut target, folder) = (start(jdk, &[]), scratch());
    let file = folder.path().join("calls.jfr").display().to_string();
    jcmd(jdk, &target, &["JFR.start", "name=calls", "method-timing=Calls::timed"]);
    let cost = cost(&mut target, "timed");
    jcmd(jdk, &target, &["JFR.stop", "name=calls", &format!("filename={file}")]);
    let events = command(jdk.tool("jfr")).args(["print", "--events", "jdk.MethodTiming", &file]).run();
    assert!(events.success().contains(&format!("invocations = {ALL_CALLS}")), "{events:?}");
    cost
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    let jdk = jdks().pop().unwrap();
    let has_peer = jdk.version >= 25;
    println!("| Cost added per call, JDK {} | rdtrace | Flight Recorder |\n|---|---|---|", jdk.version);
    for &(name, work, script, expected) in ROWS.iter().filter(|row| wanted(row.0)) {
        let mut target = start(&jdk, &[]);
        let base = cost(&mut target, work);
        let tracing = Tracing::start(Tracer::Rdtrace("auto", script), &target, "");
        let traced = cost(&mut target, work);
        let output = tracing.finish();
        assert_eq!(output.lines().filter_map(count_on).sum::<u64>(), expected, "{name}:\n{output}");
        let is_compared = has_peer && script == LATENCY && expected > 0;
        let peer = if is_compared { format!("{:.1} ns", under_flight_recorder(&jdk) - base) } else { String::new() };
        println!("| {name} | {:.1} ns | {peer} |", traced - base);
    }
    let name = "Java: from the command to the first firing, in a JVM that was never attached to";
    if wanted(name) {
        let own = median(|| {
            let target = start(&jdk, &["beating"]);
            let script = r#"java$target:Calls:beat:entry { printf("fired\n"); exit(0); }"#;
            let mut tracer = None;
            let time = timed(|| {
                _ = tracer.insert(rdtrace(["-qn", script, "-p", &target.pid().to_string()]).spawn()).wait_for("fired")
            });
            tracer.unwrap().finish().success();
            time
        });
        let peer = || {
            let target = start(&jdk, &["beating"]);
            timed(|| assert!(jcmd(&jdk, &target, &["JFR.start", "method-timing=Calls::beat"]).contains("Started")))
        };
        println!(
            "| {name} | {own:.0} ms | {} |",
            if has_peer { format!("{:.0} ms", median(peer)) } else { String::new() }
        );
    }
}
