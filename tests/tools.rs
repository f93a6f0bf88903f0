//! Each ready-made tool, on the real runtime, against work whose amount is known.

mod common;

use std::fs;

use common::*;

/// The words of each line that holds `text`.
fn lines<'a>(out: &'a str, text: &str) -> Vec<Vec<&'a str>> {
    out.lines().filter(|line| line.contains(text)).map(|line| line.split_whitespace().collect()).collect()
}

/// The numbers on the only line that has `word` as a word.
#[track_caller]
fn numbers<const N: usize>(out: &str, word: &str) -> [i64; N] {
    let found: Vec<_> = lines(out, word).into_iter().filter(|words| words.contains(&word)).collect();
    assert_eq!(found.len(), 1, "{word} in:\n{out}");
    let numbers: Vec<i64> = found[0].iter().filter_map(|word| word.parse().ok()).collect();
    numbers.try_into().unwrap_or_else(|_| panic!("{word} should have {N} numbers in:\n{out}"))
}

/// Checks a tool's output on each engine: once with `-c`, and once with `-p`, for which the work gets `true`.
fn check(tool: &[&str], work: impl Fn(bool) -> Work, check: impl Fn(&str)) {
    let tool = |engine| rdtrace(["--tool"]).args(tool).engine(engine);
    // `auto` stands for the jump engine, which must refuse the few sites that only a breakpoint can take.
    for out in [work(false).launched(tool("auto")), work(true).attached(tool("breakpoint"))] {
        assert!(!out.stderr.contains("error"), "{out:?}");
        check(out.success());
    }
}

/// A JVM that is already running needs the flags that rdtrace gives to one that it starts.
fn java(tool: &[&str], flags: &[&str], task: &str, expect: impl Fn(&str)) {
    for jdk in jdks() {
        let needed = |flag: &str| flag.starts_with("-XX:+DTrace") || flag == "-XX:-UseTLAB";
        let flags = |running: bool| flags.iter().copied().filter(|flag| running || !needed(flag)).collect::<Vec<_>>();
        check(tool, |running| Work::java(&jdk, &flags(running), task), &expect);
    }
}

fn postgres(tool: &[&str], server: &Postgres, work: impl Fn(), check: impl Fn(&str)) {
    for engine in ["auto", "breakpoint"] {
        let tracer = attach(rdtrace(["--tool"]).args(tool).engine(engine), server.pid());
        work();
        let out = tracer.interrupt();
        assert!(!out.stderr.contains("error"), "{out:?}");
        check(out.success());
    }
}

/// The count under the stacks that hold `frames` in order, and the count under all.
fn samples(out: &str, frames: &[&str]) -> (i64, i64) {
    let count = |stack: &str| stack.split_whitespace().last().and_then(|last| last.parse::<i64>().ok());
    let holds = |stack: &&str| frames.iter().try_fold(*stack, |rest, frame| Some(rest.split_once(frame)?.1)).is_some();
    (out.split("\n\n").filter(holds).filter_map(count).sum(), out.split("\n\n").filter_map(count).sum())
}

const COLLECTOR: &[&str] = &["-XX:+UseG1GC"];

#[test]
fn every_script_is_listed_with_a_summary_and_documented() {
    let root = env!("CARGO_MANIFEST_DIR");
    let (listing, manual) = (rdtrace(["--tools"]).run(), fs::read_to_string(format!("{root}/docs/tools.md")).unwrap());
    let scripts: Vec<_> = glob::glob(&format!("{root}/scripts/*/*.d")).unwrap().flatten().collect();
    assert!(!scripts.is_empty());
    for script in scripts {
        let name = script.strip_prefix(format!("{root}/scripts")).unwrap().with_extension("").display().to_string();
        assert!(lines(listing.success(), &name).first().is_some_and(|words| words.len() > 4), "{name}");
        assert!(["`", " "].iter().any(|end| manual.contains(&format!("`{name}{end}"))), "{name}");
    }
    rdtrace(["--tool", "java/gc-pause"]).run().says("did you mean java/gc-pauses?");
    rdtrace(["--tool", "java/lock-contention"])
        .run()
        .says("did you mean java/blocked or java/locks or java/monitor-contention?");
}

#[test]
fn java_class_loads() {
    java(&["java/class-loads"], &[], "load", |out| {
        assert_eq!(lines(out, "Work$Late").iter().map(|words| words[2]).collect::<Vec<_>>(), ["loader"]);
        assert_eq!(numbers(out, "classes"), [(lines(out, " loader ").len() + lines(out, " archive ").len()) as i64]);
    });
}

#[test]
fn java_gc_pauses() {
    java(&["java/gc-pauses"], COLLECTOR, "collect", |out| {
        assert_eq!(lines(out, "System.gc()").iter().map(|words| words[4]).collect::<Vec<_>>(), ["Full"; 3], "{out}");
        assert_eq!(buckets(out).iter().map(|(_, count)| count).sum::<i64>(), 3, "{out}");
    });
}

#[test]
fn java_gc_pauses_are_whole_when_one_collection_leads_to_another() {
    for jdk in every_jdk() {
        for collector in ["-XX:+UseG1GC", "-XX:+UseSerialGC"] {
            let folder = scratch();
            let log = folder.path().join("safepoints");
            let flags = [collector, "-Xmx16m", &format!("-Xlog:safepoint:file={}", log.display())];
            let out = Work::java(&jdk, &flags, "exhaust").launched(rdtrace(["--tool", "java/gc-pauses"]));
            let log = fs::read_to_string(log).unwrap();
            let logged =
                lines(&log, "Collect").len() + lines(&log, "G1Concurrent").len() + lines(&log, "G1Pause").len();
            let counted: i64 = buckets(out.success()).iter().map(|(_, count)| count).sum();
            assert!(logged > 0 && counted == logged as i64, "{log}, but {out:?}");
        }
    }
}

/// A line of `java/gc-pauses` or of the JVM's log.
#[derive(Debug)]
struct Collection {
    kind: String,
    cause: String,
    /// The megabytes in use before and after.
    heap: Option<(i64, i64)>,
}

/// What `java/gc-pauses` shows of `Churn.java`, and what the JVM logs in the same run.
fn collections(jdk: &Jdk, collector: &str) -> (Vec<Collection>, String) {
    let folder = scratch();
    let flags = [&format!("-XX:+Use{collector}GC"), "-Xmx32m", "-Xlog:gc,gc+phases:file=log:none"];
    let flags = [&flags[..], if (21..24).contains(&jdk.version) { &["-XX:+ZGenerational"] } else { &[] }].concat();
    let argv = command_line(jdk.argv("runtimes/Churn.java", &flags));
    let out = rdtrace(["--tool", "java/gc-pauses", "-c", &argv]).current_dir(&folder).run();
    let shown = |line: &str| Collection {
        kind: line[22..53].trim().into(),
        cause: line[54..83].trim().into(),
        heap: line[84..93].trim().parse().ok().zip(line[94..103].trim().parse().ok()),
    };
    let shown = out.success().lines().skip(1).take_while(|line| !line.is_empty()).map(shown).collect();
    (shown, fs::read_to_string(folder.path().join("log")).unwrap())
}

/// Reads a line such as `GC(3) Pause Young (Normal) (G1 Evacuation Pause) 14M->3M(32M) 11.169ms`.
fn logged(line: &str) -> Option<Collection> {
    let (before, after) = line.split_once(") ")?.1.split_once("->")?;
    let (title, before) = before.rsplit_once(' ')?;
    let megabytes = |text: &str| text.split_once('M')?.0.parse().ok();
    let title = title.split(" (Evacuation Failure").next()?;
    let cause = title.rsplit_once(" (").map_or("-", |(_, cause)| &cause[..cause.len() - 1]);
    let kind = title.split(" (").next()?.into();
    Some(Collection { kind, cause: cause.into(), heap: Some((megabytes(before)?, megabytes(after)?)) })
}

#[track_caller]
fn assert_same_collections(shown: &[&Collection], logged: &[Collection], slack: i64) {
    let agree = |(shown, logged): (&&Collection, &Collection)| {
        let is_near = |((a, b), (c, d)): ((i64, i64), (i64, i64))| (a - c).abs() <= slack && (b - d).abs() <= slack;
        let kind = shown.kind.replace("Cycle", "Garbage").replace(" cycle", "");
        logged.kind.contains(&kind) && shown.cause == logged.cause && shown.heap.zip(logged.heap).is_none_or(is_near)
    };
    assert!(shown.iter().any(|it| it.cause == "System.gc()" && it.heap.is_some()), "{shown:#?}");
    assert!(shown.len() == logged.len() && shown.iter().zip(logged).all(agree), "{shown:#?}\n{logged:#?}");
}

#[test]
fn java_gc_pauses_agree_with_the_log_of_each_stopping_collector() {
    for jdk in every_jdk() {
        // In a pause that collects nothing, such as `Remark`, G1 counts a region as used only when it is full.
        for (collector, slack) in [("Serial", 0), ("Parallel", 0), ("G1", 2)] {
            let (shown, log) = collections(&jdk, collector);
            let pauses: Vec<_> = log.lines().filter_map(logged).filter(|it| it.kind.starts_with("Pause")).collect();
            assert_same_collections(&Vec::from_iter(&shown), &pauses, slack);
            assert!(shown[0].heap.is_some(), "{shown:#?}");
            let has_collected = |(shown, _): &(&Collection, _)| ["Young", "Full"].contains(&&*shown.kind);
            for (shown, logged) in shown.iter().zip(&pauses).filter(has_collected) {
                assert!(shown.heap.is_none_or(|heap| Some(heap) == logged.heap), "{shown:?} {logged:?}");
            }
        }
    }
}

#[test]
fn java_gc_pauses_agree_with_the_log_of_each_concurrent_collector() {
    for jdk in every_jdk() {
        for collector in ["Z", "Shenandoah"] {
            let (shown, log) = collections(&jdk, collector);
            let (cycles, pauses): (Vec<_>, Vec<_>) = shown.iter().partition(|it| it.heap.is_some());
            let logged_pauses = |word| log.lines().filter(|it| it.contains(" Pause ") && it.contains(word)).count();
            assert_eq!(pauses.len(), logged_pauses(""), "{shown:#?}\n{log}");
            for word in ["Mark", "Relocate", "Degenerated", "Full"] {
                let count = pauses.iter().filter(|it| it.kind.contains(word)).count();
                let with_marks = if word == "Mark" { lines(&log, "Degenerated GC (Mark)").len() } else { 0 };
                assert_eq!(count + with_marks, logged_pauses(word), "{word}: {shown:#?}\n{log}");
            }
            // The application allocates while a cycle starts and ends, except while it waits for `System.gc()`.
            let explicit = |it: &Collection| it.cause == "System.gc()";
            let cycles: Vec<_> = cycles.into_iter().filter(|it| explicit(it)).collect();
            if collector == "Z" {
                assert_same_collections(&cycles, &Vec::from_iter(log.lines().filter_map(logged).filter(explicit)), 4);
            } else {
                assert_eq!(cycles.len(), lines(&log, "System.gc()").len(), "{shown:#?}\n{log}");
            }
        }
    }
}

#[test]
fn tools_in_one_run_keep_their_own_names() {
    let both = ["java/gc-pauses", "--tool", "java/safepoints", "--tool", "java/jit"];
    check(
        &both,
        |_| Work::java(&jdks()[0], COLLECTOR, "collect"),
        |out| {
            assert_eq!((lines(out, "System.gc()").len(), numbers::<4>(out, "G1CollectFull")[0]), (3, 3), "{out}");
        },
    );
}

#[test]
fn a_tool_is_loaded_at_the_prompt_and_saved_with_its_own_names() {
    let folder = scratch();
    let input = ":load native/syscall-counts\nBEGIN { @calls = sum(7); }\n:load native/syscall-count\n:save both.d\n";
    let out = rdtrace(["-c", "true"]).current_dir(&folder).stdin(input).run();
    out.says("did you mean native/syscall-counts?");
    let again = rdtrace(["-s", "both.d", "-c", "true"]).current_dir(&folder).run();
    assert_eq!((numbers::<2>(again.success(), "exit_group"), counts(again.success())[""]), ([1, 0], 7));
}

#[test]
fn a_tool_that_cannot_fire_says_so_and_fails() {
    let jvm = Work::java(&jdks()[0], &[], "load").start();
    let pid = jvm.pid().to_string();
    let out = rdtrace(["--tool", "java/threads", "--tool", "java/allocated-bytes", "-p", &pid]).run();
    out.exits(1).says("java/allocated-bytes cannot run").says("-XX:+DTraceAllocProbes").says("object-sample");
    rdtrace(["--tool", "python/gc", "-p", &pid]).run().exits(1);
    rdtrace(["--tool", "java/gc-pauses", "-c", "true"]).run().exits(1).says("matched no probe");
    jvm.finish().success();
}

#[test]
fn java_safepoints() {
    java(&["java/safepoints"], COLLECTOR, "collect", |out| {
        let [count, total, longest, reach] = numbers(out, "G1CollectFull");
        assert!(count == 3 && total > longest && longest > reach, "{out}");
    });
}

#[test]
fn java_jit() {
    java(&["java/jit"], &["-Xbatch", "-XX:TieredStopAtLevel=1"], "calls 50000", |out| {
        assert_eq!(lines(out, "Work.leaf").iter().map(|words| words[0]).collect::<Vec<_>>(), ["C1"], "{out}");
        assert_eq!(numbers::<2>(out, "C1:")[0], lines(out, "C1 ").len() as i64);
    });
}

#[test]
fn java_monitor_contention() {
    java(&["java/monitor-contention"], &[], "contend", |out| {
        let (stacks, table) = out.split_once("WAITS").unwrap();
        let [waits, timed, total, longest] = numbers(table, "Work$Gate");
        assert!(waits == 3 && timed == 3 && total > longest && longest > 0, "{out}");
        assert!(stacks.contains("Blocked 3 times on a Work$Gate") && stacks.contains("Work$Contender.run"), "{out}");
    });
}

#[test]
fn java_blocked() {
    java(&["java/blocked"], &[], "contend", |out| {
        let report = out.split("\n\n").find(|report| report.contains("Work$Contender.run")).expect(out);
        let [waits, total] = numbers(report, "Blocked");
        assert!(waits == 3 && total > 0, "{out}");
    });
}

#[test]
fn java_waits_whose_end_is_not_seen_are_counted() {
    // The JVM's own threads may wait for other locks as it starts.
    let once_asleep = r#"hotspot:::monitor-contended-enter { self->at_gate = args->class_name == "Work$Gate"; }
        pid$target:libjvm:ObjectMonitor::[Ee]nter*[Il]:entry /self->at_gate/ { self->waits = 1; }
        pid$target:libc:pthread_cond_*wait:entry /self->waits/ { exit(0); }"#;
    for jdk in jdks() {
        for task in ["deadlock"].into_iter().chain((jdk.version >= 24).then_some("virtual")) {
            let run = |tool| Work::java(&jdk, &[], task).launched(rdtrace(["--tool", tool, "-n", once_asleep]));
            let out = run("java/blocked");
            let report = out.success().split("\n\n").find(|report| report.contains("Work$Contender.run"));
            assert!(report.is_some_and(|report| report.contains("Blocked 1 times")), "{out:?}");
            let out = run("java/monitor-contention");
            assert_eq!(numbers(out.success().split_once("WAITS").unwrap().1, "Work$Gate"), [1, 0, 0, 0]);
        }
    }
}

#[test]
fn java_allocated_bytes() {
    java(&["java/allocated-bytes"], &["-XX:+DTraceAllocProbes", "-XX:-UseTLAB", "-XX:+UseG1GC"], "allocate", |out| {
        assert_eq!(numbers(out, "Work$Parcel"), [24_000, 1000]);
    });
}

#[test]
fn java_method_counts() {
    java(&["java/method-counts"], &[], "nest", |out| {
        assert_eq!([numbers(out, "Work.outer"), numbers(out, "Work.inner")], [[1], [2]]);
        assert!(!out.contains("java.lang"), "{out}");
    });
}

#[test]
fn java_method_times() {
    java(&["java/method-times", "Work"], &[], "nest", |out| {
        assert_nested_times(out, "Work.outer", "Work.inner");
        assert!(!out.contains("java.lang"), "{out}");
    });
}

/// `outer` calls `inner` twice, which sleeps for 20 ms.
#[track_caller]
fn assert_nested_times(out: &str, outer: &str, inner: &str) {
    let ([outer_own, outer_total, 1], [inner_own, inner_total, 2]) = (numbers(out, outer), numbers(out, inner)) else {
        panic!("wrong counts in:\n{out}");
    };
    assert!(inner_own == inner_total && inner_total >= 40_000, "{out}");
    assert!((outer_total - outer_own - inner_total).abs() <= 1, "{out}");
}

#[test]
fn java_method_flow() {
    java(&["java/method-flow", "Work"], &[], "nest", |out| {
        let flow: Vec<_> = out.lines().filter(|line| line.ends_with("er")).map(|line| &line[9..]).collect();
        let margin = flow[0].find('-').unwrap();
        let (call, back) = ("  -> Work.inner", "  <- Work.inner");
        let flow: Vec<_> = flow.iter().map(|line| &line[margin..]).collect();
        assert_eq!(flow, ["-> Work.outer", call, back, call, back, "<- Work.outer"]);
    });
}

#[test]
fn java_threads() {
    java(&["java/threads"], &[], "contend", |out| {
        let ids = |event| -> Vec<_> {
            let events = lines(out, "contender").into_iter().filter(|words| words[4] == event);
            events.map(|words| (words[5], words[6])).collect()
        };
        assert!(ids("start").len() == 3 && ids("start") == ids("stop"), "{out}");
    });
}

#[test]
fn java_jni_calls() {
    for jdk in jdks() {
        for engine in ["auto", "breakpoint"] {
            let out = Work::java(&jdk, &[], "write").attached(rdtrace(["--tool", "java/jni-calls"]).engine(engine));
            assert_eq!(numbers(out.success(), "GetByteArrayRegion"), [1000]);
        }
    }
}

#[test]
fn java_cpu_profile() {
    java(&["java/cpu-profile"], &[], "spin", |out| {
        let (hot, all) = samples(out, &["Work.spin", "Work.main"]);
        assert!(hot >= 10 && 2 * hot > all, "{out}");
        assert!(out.split_once("HOTTEST\n").unwrap().1.lines().next().unwrap().contains("Work."), "{out}");
    });
}

#[test]
fn python_calls() {
    check(&["python/calls"], |_| Work::python("calls 2000"), |out| assert_eq!(numbers(out, "leaf"), [2000]));
}

#[test]
fn python_call_times() {
    check(&["python/call-times"], |_| Work::python("nest"), |out| assert_nested_times(out, "outer", "inner"));
}

#[test]
fn python_methods_of_one_name_are_told_apart() {
    for (tool, column) in [("python/calls", 0), ("python/call-times", 2)] {
        let out = Work::python("namesakes").launched(rdtrace(["--tool", tool]));
        let mut calls: Vec<_> = lines(out.success(), " weigh (").iter().map(|words| words[column]).collect();
        calls.sort_unstable();
        assert_eq!(calls, ["1", "2"], "{out:?}");
    }
}

#[test]
fn python_cpu_profile() {
    let expect = |out: &str| {
        let (hot, all) = samples(out, &["spin (", "<module> ("]);
        assert!(hot >= 10 && 2 * hot > all, "{out}");
    };
    check(&["python/cpu-profile"], |_| Work::python("spin"), expect);
}

#[test]
fn python_imports() {
    let expect = |out: &str| {
        let [own, total] = numbers(out, "slow_module");
        assert!(own >= 30_000 && own == total && out.contains("no_such_module (failed)"), "{out}");
    };
    check(&["python/imports"], |_| Work::python("load"), expect);
}

#[test]
fn python_gc() {
    for engine in ENGINES {
        let out = Work::python("collect").attached(rdtrace(["--tool", "python/gc"]).engine(engine));
        assert!(lines(out.success(), "").iter().any(|words| words.starts_with(&["1", "3", "300"])), "{out:?}");
    }
}

fn latencies(out: &str, verb: &str) -> Vec<(String, i64)> {
    out.split("\n\n").find(|part| part.contains(verb)).map(buckets).unwrap_or_default()
}

fn statements(out: &str, verb: &str) -> i64 {
    latencies(out, verb).iter().map(|(_, count)| count).sum()
}

#[test]
fn postgresql_query_latency_counts_both_protocols_and_failures() {
    let (server, folder) = (Postgres::start(), scratch());
    let script = folder.path().join("one.sql");
    fs::write(&script, "values (1)").unwrap();
    let work = || {
        for mode in ["simple", "extended", "prepared"] {
            server.client("pgbench").args(["-n", "-t", "20", "-M", mode, "-f"]).arg(&script).run().success();
        }
        server.psql().args(["-c", "do 'begin perform pg_sleep(0.04); raise division_by_zero; end'"]).run().exits(1);
        server.query("show port");
    };
    postgres(&["postgresql/query-latency"], &server, work, |out| {
        assert_eq!(statements(out, "VALUES"), 60, "{out}");
        assert!(matches!(&latencies(out, "DO")[..], [(us, 1)] if us.parse::<i64>().unwrap() >= 32768), "{out}");
    });
}

#[test]
fn postgresql_slow_queries() {
    let server = Postgres::start();
    let slow = format!("select pg_sleep(0.15), '{}'", "long ".repeat(400));
    let work = || _ = server.psql().args(["-c", &slow, "-c", "select 1"]).run().success();
    postgres(&["postgresql/slow-queries"], &server, work, |out| {
        let found = lines(out, &slow);
        assert!(found.len() == 1 && found[0][5].parse::<i64>().unwrap() >= 150, "{out}");
    });
    postgres(&["postgresql/slow-queries", "100000"], &server, work, |out| assert!(!out.contains("select"), "{out}"));
}

#[test]
fn postgresql_statements_that_never_execute_or_never_end_are_seen() {
    let (server, folder) = (Postgres::start(), scratch());
    server.query("create table stock (n int)");
    let mut holder = server.psql().spawn();
    holder.send("begin; lock stock; select 'held';");
    holder.wait_for("held");
    let script = folder.path().join("wait.sql");
    fs::write(&script, "table stock").unwrap();
    let backends = || fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.pid())).unwrap();
    let before = backends();
    let impatient = |client: Cmd| client.env("PGOPTIONS", "-c lock_timeout=30");
    let work = || {
        impatient(server.psql()).args(["-c", "/* shop */ table stock"]).run().says("lock timeout");
        impatient(server.client("pgbench"))
            .args(["-n", "-M", "extended", "-f"])
            .arg(&script)
            .run()
            .says("lock timeout");
        let last = "values (pg_sleep(0.03), pg_terminate_backend(pg_backend_pid()))";
        server.psql().args(["-c", ";", "-c", last]).run().says("terminating connection");
        wait_until("the backends have gone", || backends().split_whitespace().all(|pid| before.contains(pid)));
    };
    postgres(&["postgresql/slow-queries", "25"], &server, work, |out| {
        assert_eq!((lines(out, "table stock").len(), lines(out, "pg_terminate_backend").len()), (2, 1), "{out}");
    });
    postgres(&["postgresql/query-latency"], &server, work, |out| {
        assert_eq!((statements(out, "TABLE"), statements(out, "VALUES"), statements(out, "EMPTY")), (2, 1, 1), "{out}");
    });
    let twice = "do 'begin for i in 1..2 loop begin lock stock; exception when others then end; end loop; end'";
    let work = || _ = impatient(server.psql()).args(["-c", twice]).run().success();
    postgres(&["postgresql/lock-waits"], &server, work, |out| assert_eq!(lines(out, "failed").len(), 2, "{out}"));
}

#[test]
fn postgresql_lock_waits() {
    let server = Postgres::start();
    server.query("create table stock (n int)");
    let work = || {
        let mut holder = server.psql().spawn();
        holder.send("begin; lock stock; select 'held';");
        holder.wait_for("held");
        server.psql().args(["-c", "set lock_timeout = 30", "-c", "table stock"]).run().says("lock timeout");
        server.psql().args(["-c", "begin; lock stock nowait"]).run().says("could not obtain lock");
        let waiter = server.psql().args(["-c", "delete from stock"]).spawn();
        wait_until("the delete waits", || server.query("select count(*) from pg_locks where not granted") == "1");
        holder.finish().success();
        waiter.finish().success();
    };
    postgres(&["postgresql/lock-waits"], &server, work, |out| {
        let waits: Vec<_> = lines(out, "stock").iter().map(|words| words[2..].join(" ")).collect();
        assert_eq!(
            waits,
            ["relation AccessShare failed table stock", "relation RowExclusive granted delete from stock"]
        );
    });
}

#[test]
fn postgresql_buffer_reads() {
    let server = Postgres::start();
    server.query("create table wide as select generate_series(1, 5000) n");
    for engine in ["auto", "breakpoint"] {
        // The new file that this writes is not in the buffer pool.
        server.query("vacuum full wide");
        let facts = server.query("select pg_relation_filenode('wide'), pg_relation_size('wide') / 8192");
        let (filenode, blocks) = facts.split_once('|').unwrap();
        let tracer = attach(rdtrace(["--tool", "postgresql/buffer-reads"]).engine(engine), server.pid());
        server.query("select count(*) from wide; select count(*) from wide");
        let [_, _, requests, reads, _] = numbers(tracer.interrupt().success(), filenode);
        assert_eq!((requests, reads), (2 * blocks.parse::<i64>().unwrap(), blocks.parse().unwrap()));
    }
}

#[test]
fn native_malloc_sizes() {
    let expect = |out: &str| assert!(buckets(out).contains(&("65536".into(), 100)), "{out}");
    check(&["native/malloc-sizes"], |_| Work::native("allocate"), expect);
    check(&["native/malloc-sizes"], |_| Work::native("grow"), expect);
}

#[test]
fn native_malloc_stacks() {
    let expect = |out: &str| {
        let stack = out.split_once("7000000 bytes from").unwrap_or_else(|| panic!("{out}")).1;
        assert!(stack.contains("work`allocate") && stack.contains("work`main"), "{out}");
    };
    check(&["native/malloc-stacks"], |_| Work::native("allocate"), expect);
}

#[test]
fn native_requests_that_realloc_passes_to_malloc_count_once() {
    let work = |_| Work::native("reallocate");
    check(&["native/malloc-sizes"], work, |out| assert_eq!(lines(out, "65536 |@").len(), 1, "{out}"));
    check(&["native/malloc-stacks"], work, |out| assert_eq!(lines(out, "7000000 bytes").len(), 1, "{out}"));
}

#[test]
fn native_syscall_counts() {
    check(&["native/syscall-counts"], |_| Work::native("syscalls"), |out| assert_eq!(numbers(out, "chdir"), [100, 30]));
}

#[test]
fn native_syscall_times() {
    let expect = |out: &str| {
        let [total, longest, calls] = numbers(out, "clock_nanosleep");
        assert!(total >= 30_000 && total == longest && calls == 1, "{out}");
    };
    check(&["native/syscall-times"], |_| Work::native("syscalls"), expect);
}

#[test]
fn native_cpu_profile() {
    let expect = |out: &str| {
        let (hot, all) = samples(out, &["work`spin", "work`main"]);
        assert!(hot >= 10 && 2 * hot > all, "{out}");
    };
    check(&["native/cpu-profile"], |_| Work::native("spin"), expect);
}
