//! Everything but the cost of a firing: starting, attaching, listing, printing, and the load on real servers.

use std::fs;
use std::time::Duration;

use crate::common::*;
use crate::measure::*;

type Row = (&'static str, fn() -> String);

const ROWS: &[Row] = &[
    ("Start, trace a trivial `-c` program, print", trivial_run),
    ("Enable and release every probe of a running JVM", whole_jvm),
    ("The pause at attach and at release, 1,000 threads", crate::pauses::crowd),
    ("A traced `fork`", crate::pauses::fork),
    ("`-l` with 200 processes running", listing),
    ("A JVM's start-up under the `class-loaded` one-liner", jvm_start),
    ("A million string keys, gathered, sorted and printed", || keys(1_000_000, RUNS)),
    ("Ten million string keys (one run)", || keys(10_000_000, 1)),
    ("pgbench (TPC-B) with every query timed", pgbench),
    ("A JVM that allocates, with its GC probes on", collecting_jvm),
    ("A busy program under `profile-99` with `ustack()`", profiled),
    ("A script of 10,000 clauses, compiled", long_script),
    ("A new clause in the REPL, until it is live in a JVM", new_clause),
    ("rdtrace's own CPU while nothing fires", idle),
];

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| Everything else | Measured |\n|---|---|");
    ROWS.iter().filter(|(name, _)| wanted(name)).for_each(|(name, measure)| println!("| {name} | {} |", measure()));
}

/// How much longer `traced` takes than `plain`, each run in turn with the other.
fn slowdown(mut plain: impl FnMut() -> f64, mut traced: impl FnMut() -> f64) -> String {
    let mut after = plain();
    let share = median(|| {
        let during = traced();
        let before = std::mem::replace(&mut after, plain());
        100.0 * (2.0 * during / (before + after) - 1.0)
    });
    format!("{share:+.1}% in time")
}

fn trivial_run() -> String {
    let target = format!("{} tick 10 1", hot());
    let figures = |tracer: &dyn Fn() -> Cmd, has_helper| {
        let time = median(|| timed(|| assert!(tracer().stdin("\n").run().success().trim_end().ends_with(" 10"))));
        let mut running = tracer().spawn();
        run(&mut running);
        let megabytes = peak_megabytes(&running, has_helper);
        running.finish().success();
        format!("{time:.0} ms, {megabytes:.0} MB")
    };
    let own = figures(&|| rdtrace(["-n", "bench*:::tick { @ = count(); }", "-c", &target]), true);
    if !has_bpftrace() {
        return own;
    }
    let script = format!("usdt:{}:bench:tick {{ @ = count(); }}", hot());
    format!("{own} (bpftrace: {})", figures(&|| bpftrace().args(["-e", &script, "-c", &target]), false))
}

fn whole_jvm() -> String {
    let [time, pause] = medians(RUNS, || {
        let mut jvm = Workload::Java("pause", "-Xmx64m").start(1);
        let script = [
            "-n",
            "hotspot*:::, hs_private*::: { @[probename] = count(); } BEGIN { exit(0); }",
            "-p",
            &jvm.pid().to_string(),
        ];
        [timed(|| _ = rdtrace(script).run().success()), run(&mut jvm) / 1e6]
    });
    format!("{time:.0} ms; longest pause of a thread {pause:.1} ms")
}

fn listing() -> String {
    let namespace = Namespace::new();
    let python = "/usr/bin/python3 -Sc 'import time; time.sleep(600)'";
    let crowd = format!(
        "for i in $(seq 90); do sleep 600 & perl -e 'sleep 600' & done; for i in $(seq 19); do {python} & done; echo up; wait"
    );
    let mut processes = [command("sh").args(["-c", &crowd]), jdks()[0].command("Loads.java", &[])]
        .map(|it| it.inside(&namespace).spawn());
    processes.iter_mut().for_each(|process| _ = process.wait_for(""));
    let list = || assert!(rdtrace(["-l"]).inside(&namespace).run().success().contains("class-loaded"));
    format!("{:.0} ms", median(|| timed(list)))
}

fn jvm_start() -> String {
    let (jdk, script) = (&jdks()[0], "hotspot*:::class-loaded { @[copyinstr(arg0)] = count(); }");
    let java = command_line(jdk.argv("Loads.java", &[]));
    let plain = || median(|| timed(|| _ = jdk.command("Loads.java", &[]).run().success()));
    let traced =
        || median(|| timed(|| assert_eq!(counts(rdtrace(["-n", script, "-c", &java]).run().success())["Loads"], 1)));
    format!("{} on {:.0} ms", slowdown(plain, traced), plain())
}

fn keys(count: u64, runs: usize) -> String {
    let [time, megabytes] = medians(runs, || {
        let mut target = Workload::Native("keys", 1).start(count);
        let (output, pid) = (tempfile::NamedTempFile::new().unwrap(), target.pid().to_string());
        let script = r#"BEGIN { printf("attached\n"); } bench*:::key { @[copyinstr(arg0)] = count(); }"#;
        let mut tracer = rdtrace(["-qn", script, "-p", &pid]).spawn_to(output.reopen().unwrap());
        wait_until("rdtrace has attached", || output.path().metadata().unwrap().len() > 0);
        let mut peak = 0.0;
        let time = timed(|| {
            run(&mut target);
            peak = peak_megabytes(&tracer, true) - peak_megabytes(&tracer, false);
            tracer.signal(Signal::SIGINT);
            // Once it prints, it has sorted, and takes no more memory.
            wait_until("rdtrace prints", || output.path().metadata().unwrap().len() > 100);
            peak += peak_megabytes(&tracer, false);
            wait_until("rdtrace has ended", || !tracer.is_running());
        });
        assert_eq!(
            fs::read_to_string(output.path()).unwrap().lines().filter(|line| line.ends_with(" 1")).count() as u64,
            count
        );
        [time, peak]
    });
    format!("{:.2} s, {megabytes:.0} MB", time / 1e3)
}

fn pgbench() -> String {
    const TRANSACTIONS: i64 = 3000;
    let postgres = Postgres::start();
    postgres.client("pgbench").args(["-i", "-q"]).run().success();
    let run = || {
        let out = postgres.client("pgbench").args(["-c", "2", "-t", &TRANSACTIONS.to_string()]).run();
        let rate =
            out.success().lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse::<f64>().ok());
        1.0 / rate.unwrap()
    };
    let script = "postgresql*:::query-start { self->t = timestamp; }
        postgresql*:::query-done /self->t/ { @ = quantize(timestamp - self->t); self->t = 0; }";
    slowdown(run, || {
        let (tracer, took) = (attach(rdtrace(["-qn", script]), postgres.pid()), run());
        assert!(buckets(tracer.interrupt().success()).iter().map(|bucket| bucket.1).sum::<i64>() >= 14 * TRANSACTIONS);
        took
    })
}

fn under(workload: Workload, count: u64, script: &str, sign: &str) -> String {
    slowdown(
        || run(&mut workload.start(count)),
        || {
            let (took, output) = traced(workload, count, Tracer::Rdtrace("auto", script));
            assert!(output.contains(sign), "{output}");
            took
        },
    )
}

fn collecting_jvm() -> String {
    let script = "hotspot*:::gc-begin, hotspot*:::mem-pool-gc-begin { self->t = timestamp; }
        hotspot*:::gc-end, hotspot*:::mem-pool-gc-end /self->t/ { @[probename] = quantize(timestamp - self->t); }";
    under(Workload::Java("allocate", "-Xmx256m"), 10_000_000, script, "gc-end")
}

fn profiled() -> String {
    under(Workload::Native("call", 1), 300_000_000, "profile-99 { @[ustack()] = count(); }", "hot`run")
}

fn long_script() -> String {
    let clause = |n| {
        format!(
            "bench*:::tick /arg0 == {n}/ {{ @a{}[copyinstr(arg2), {n}] = sum(arg1 * {n}); self->v{} = timestamp; }}\n",
            n % 100,
            n % 500
        )
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), (0..10_000).map(clause).collect::<String>()).unwrap();
    let target = format!("{} tick 1 1", hot());
    let compile = || _ = rdtrace(["-e", "-c", &target, "-s"]).arg(file.path()).run().success();
    format!("{:.0} ms", median(|| timed(compile)))
}

fn new_clause() -> String {
    let jvm = Workload::Java("none", "-Xmx64m").start(1);
    let mut repl = rdtrace(["-p", &jvm.pid().to_string()]).spawn();
    // An input has had its whole effect before the next is read.
    let mut enter = |input: &str| {
        repl.send(&format!("{input}\n6 * 7"));
        repl.wait_for("42");
    };
    enter("");
    let mut names = ["gc-begin", "gc-end", "vmops-begin", "thread-start", "class-loaded"].into_iter().cycle();
    let time = median(|| timed(|| enter(&format!("hotspot:::{} {{ @ = count(); }}", names.next().unwrap()))));
    repl.finish().success();
    format!("{time:.0} ms")
}

fn idle() -> String {
    const WATCHED: Duration = Duration::from_secs(1);
    let jvm = Workload::Java("none", "-Xmx64m").start(1);
    let tracer = attach(rdtrace(["-qn", r#"hotspot*:::class-loaded { printf("%s\n", copyinstr(arg0)); }"#]), jvm.pid());
    let used = || (cpu_time(tracer.pid()) + cpu_time(tracer.children()[0])) as f64;
    let share = median(|| {
        let before = used();
        std::thread::sleep(WATCHED);
        100.0 * (used() - before) / WATCHED.as_nanos() as f64
    });
    format!("{share:.2}%")
}
