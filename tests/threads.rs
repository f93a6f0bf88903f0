//! Threads' names, states and locks, the `wall` probes, and the tools that rest on them. Each target has its trouble
//! before rdtrace attaches.

mod common;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use common::*;

fn states(pid: i32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    // The thread that registers a process with `membarrier` may end at any moment.
    let stats = threads.flat_map(|thread| fs::read_to_string(thread.path().join("stat")));
    stats.map(|stat| stat.rsplit_once(") ").unwrap().1[..1].to_owned()).collect()
}

fn until_all_are(state: &str, target: &Process) {
    wait_until(&format!("every thread is {state}"), || states(target.pid()).iter().all(|it| it == state));
}

fn on(target: &Process, arguments: &[&str]) -> Cmd {
    rdtrace(arguments).args(["-p", &target.pid().to_string()])
}

/// One thread of a dump.
#[derive(Debug)]
struct Dumped {
    tid: i32,
    /// What follows its id.
    state: String,
    frames: Vec<String>,
    /// How many threads share its stack.
    group: usize,
}

fn threads_in(dump: &str) -> BTreeMap<String, Dumped> {
    let mut threads = BTreeMap::new();
    for group in dump.split("\n\n") {
        let rows = Vec::from_iter(group.lines().filter_map(|line| line.strip_prefix('"')?.split_once("\" tid ")));
        for (name, rest) in &rows {
            let (tid, state) = rest.split_once(": ").unwrap();
            let frames = stacks(group).pop().expect(group).frames;
            threads.insert(
                name.to_string(),
                Dumped { tid: tid.parse().unwrap(), state: state.into(), frames, group: rows.len() },
            );
        }
    }
    threads
}

fn deadlocked(dump: &str) -> BTreeSet<&str> {
    dump.lines().filter_map(|line| line.strip_prefix("deadlock: \"")?.split('"').next()).collect()
}

#[test]
fn a_short_run_leaves_no_thread_for_the_next_to_take_for_the_programs() {
    for _ in 0..10 {
        let target = when_ready(command(c("threads/sleepers.c", &[])).arg("0"));
        on(&target, &["-qn", "wall-once { exit(0); }"]).run().success();
        assert_eq!(states(target.pid()).len(), 3);
    }
}

#[test]
fn a_deadlock_in_c_is_named_with_its_mutexes_and_holders_even_when_the_process_is_stopped() {
    for (engine, is_stopped) in [("jump", false), ("breakpoint", false), ("jump", true)] {
        let mut target = command(c("threads/stuck.c", &[])).unprivileged().spawn();
        let ready = target.wait_for("ready");
        let [_, first, second] = Vec::from_iter(ready.split(' '))[..] else { panic!("{ready}") };
        until_all_are("S", &target);
        if is_stopped {
            target.signal(Signal::SIGSTOP);
            until_all_are("T", &target);
        }
        let out = on(&target, &["--tool", "native/thread-dump"]).engine(engine).unprivileged().run();
        let threads = threads_in(out.success());
        let state = if is_stopped { "stopped" } else { "sleeping" };
        let held =
            |lock: &str, by: &str| format!("{state}, waits for {lock}, held by \"{by}\" tid {}", threads[by].tid);
        assert_eq!(threads["left"].state, held(&format!("mutex {second}"), "right"));
        assert_eq!(threads["right"].state, held(&format!("mutex {first}"), "left"));
        assert_eq!(threads["queued-2"].state, threads["right"].state);
        assert_eq!(threads["joiner"].state, held("the end of a thread", "left"));
        assert!(threads["reader"].state.contains("rwlock") && threads["reader"].state.contains("\"right\""));
        assert_eq!((&*threads["idler"].state, threads["queued-1"].group, threads.len()), (state, 2, 8), "{out:?}");
        assert!(threads["left"].frames.contains(&"stuck`take".into()), "{threads:?}");
        assert_eq!(deadlocked(&out.stdout), ["left", "right"].into());
        until_all_are(if is_stopped { "T" } else { "S" }, &target);
    }
}

#[test]
fn holders_are_found_in_a_process_that_has_other_ids_in_its_container() {
    let namespace = Namespace::new();
    for (tool, target, name) in [
        ("native/thread-dump", command(c("threads/stuck.c", &[])), "left"),
        ("java/thread-dump", jdks()[0].command("threads/Stuck.java", &[]), "transfer-from-left-to-right"),
    ] {
        let target = when_ready(target.inside(&namespace));
        wait_until("the deadlock shows", || deadlocked(on(&target, &["--tool", tool]).run().success()).contains(name));
    }
}

#[test]
fn a_thread_that_cannot_be_stopped_is_dumped_too() {
    let target = when_ready(command(c("threads/borrows.c", &["-fno-omit-frame-pointer"])));
    until_all_are("D", &target);
    let out = on(&target, &["--tool", "native/thread-dump"]).run();
    let parent = &threads_in(out.success())["borrows"];
    assert_eq!(parent.state, "in an uninterruptible sleep");
    assert!(
        parent.frames.contains(&"borrows`lend".into()) && parent.frames.contains(&"borrows`main".into()),
        "{parent:?}"
    );
}

#[test]
fn a_deadlock_in_java_agrees_with_jstack() {
    let (oldest, newest) = (jdks().remove(0), jdks().pop().unwrap());
    let mut cases = Vec::from_iter(jdks().into_iter().map(|jdk| (jdk, "-XX:+UseG1GC")));
    cases.extend([
        (newest.clone(), "-XX:+UseZGC"),
        (oldest.clone(), "-XX:+UseZGC"),
        (oldest, "-XX:-UseCompressedOops"),
    ]);
    cases.extend((newest.version >= 25).then_some((newest, "-XX:+UseCompactObjectHeaders")));
    for (jdk, flag) in cases {
        let target = when_ready(jdk.command("threads/Stuck.java", &[flag, "-Xmx16m"]));
        let out = on(&target, &["--tool", "java/thread-dump"]).run();
        let threads = threads_in(out.success());
        let jstack = command(jdk.tool("jstack")).args(["-J-Dfile.encoding=UTF-8", "-J-Dstdout.encoding=UTF-8"]);
        let jstack = jstack.arg(target.pid().to_string()).run();
        let (all, cycles) = jstack.success().split_once("Found one Java-level deadlock").unwrap();
        let mut compared = 0;
        for entry in all.split("\n\n").filter(|entry| entry.contains("at Stuck.")) {
            let ours =
                threads.get(entry.split('"').nth(1).unwrap()).unwrap_or_else(|| panic!("{flag} {entry} {out:?}"));
            let after = |text: &str| entry.split_once(text).map(|(_, rest)| rest.split([' ', '\n']).next().unwrap());
            assert_eq!(ours.state.split(',').next(), after("Thread.State: "), "{flag}: {entry}");
            let lock =
                after("- waiting to lock ").or(after("- parking to wait for  ")).filter(|_| flag != "-XX:+UseZGC");
            assert!(ours.state.contains(lock.unwrap_or_default()), "{flag}: {ours:?} {entry}");
            let theirs = entry.lines().filter_map(|line| line.strip_prefix("\tat ")?.split('(').next());
            let shown = ours.frames.iter().filter(|frame| !frame.contains('`')).map(|frame| frame.replace('/', "."));
            let is_plain = |frame: &String| !frame.contains("$$Lambda");
            let theirs = Vec::from_iter(theirs.map(String::from).filter(is_plain));
            assert_eq!(Vec::from_iter(shown.filter(is_plain)), theirs, "{flag}");
            assert!(!ours.frames.iter().any(|frame| frame.starts_with("libjvm")), "{ours:?}");
            compared += 1;
        }
        assert_eq!((compared, threads["queued-1"].group), (9, 2));
        // `jstack` also lists a thread that only waits for a cycle.
        let waits = cycles.split("\n\"").skip(1).filter(|wait| wait.contains("which is held by"));
        let waits =
            BTreeMap::from_iter(waits.map(|wait| (wait.split('"').next().unwrap(), wait.split('"').nth(2).unwrap())));
        for (name, holder) in &waits {
            assert!(threads[*name].state.contains(&format!("held by \"{holder}\"")), "{flag}: {:?}", threads[*name]);
        }
        let in_cycles = BTreeSet::from_iter(waits.into_values());
        assert_eq!((deadlocked(&out.stdout), in_cycles.len()), (in_cycles, 4), "{flag}");

        let blocked = on(&target, &["--tool", "java/blocked", "-n", "tick-1ms { exit(0); }"]).run();
        let report = blocked.success().split("\n\n").find(|report| report.contains("Stuck.queue"));
        assert!(report.is_some_and(|report| report.contains("Blocked 2 times")), "{blocked:?}");
    }
}

#[test]
fn a_deadlock_in_python_shows_each_thread_at_its_line() {
    let source = fixture("threads/stuck.py");
    let line = fs::read_to_string(&source).unwrap().lines().position(|line| line.contains("with other")).unwrap() + 1;
    for (python, engine) in pythons().iter().flat_map(|python| ENGINES.map(|engine| (python, engine))) {
        let target = when_ready(command(python).arg(&source));
        let dump = || threads_in(on(&target, &["--tool", "python/thread-dump"]).engine(engine).run().success());
        // The two may yet be on their way to the second lock.
        wait_until("both threads are stuck", || dump().values().all(|thread| thread.state == "sleeping"));
        let threads = dump();
        let names = ["MainThread", "idler", "transfer-from-first-to-second", "transfer-from-second-to-first"];
        assert_eq!(Vec::from_iter(threads.keys()), names);
        assert_eq!(
            (&threads[names[2]].frames[0], threads[names[3]].group),
            (&format!("transfer ({source}:{line})"), 2)
        );
        assert!(threads["idler"].frames.iter().all(|frame| !frame.contains('`')), "{threads:?}");
    }
}

#[test]
fn python_gil_names_the_thread_that_keeps_it() {
    for python in pythons() {
        let target = when_ready(command(&python).arg(fixture("threads/stuck.py")).arg("hog"));
        let dump = || threads_in(on(&target, &["--tool", "python/thread-dump"]).run().success());
        wait_until("one thread waits for another", || dump()["eager"].state.contains("the GIL, held by \"hog\""));
        let out = on(&target, &["--tool", "python/gil", "-n", "wall-199 /++n == 200/ { exit(0); }"]).run();
        let shares = |name| {
            let row = out.success().lines().rfind(|line| line.ends_with(name)).unwrap();
            Vec::from_iter(row.split_whitespace().map_while(|word| word.parse::<u32>().ok()))
        };
        assert!(shares("hog")[0] > 90 && shares("eager")[1] > 90 && shares("idler")[0] == 0, "{out:?}");
        assert!(out.stdout.contains("\"hog\" held the GIL at") && out.stdout.contains("hog ("), "{out:?}");
    }
}

/// The counts by `threadname` of a probe, in a target that goes on after a line of input.
fn counts_by_name(target: Cmd, probe: &str, engine: &str) -> BTreeMap<String, i64> {
    let mut target = when_ready(target);
    let script = format!("{probe} /threadname == curlwpsinfo->pr_name/ {{ @[threadname] = count(); }}");
    let tracer = attach(rdtrace(["-qn", &script]).engine(engine), target.pid());
    target.send("");
    target.finish().success();
    counts(tracer.finish().success())
}

#[test]
fn a_name_is_whole_and_current_after_each_rename() {
    let named = |stem: &str, last| BTreeMap::from_iter((100..=last).step_by(100).map(|n| (format!("{stem}-{n}"), n)));
    let long = named("a-name-of-more-than-15-bytes", 400);
    for engine in ENGINES {
        let getppid = "syscall::getppid:entry";
        assert_eq!(counts_by_name(command(c("threads/renames.c", &[])), getppid, engine), named("name", 300));
        let filtered = command(c("threads/renames.c", &[])).arg("filtered");
        assert_eq!(counts_by_name(filtered, getppid, engine), named("name", 300));
        for python in pythons() {
            let mut counts = counts_by_name(command(python).arg(fixture("threads/renames.py")), getppid, engine);
            assert_eq!((counts.remove("MainThread"), &counts), (Some(1), &long));
        }
        for jdk in jdks() {
            let java = jdk.command("threads/Renames.java", &[]).arg("/dev/null");
            assert_eq!(
                counts_by_name(java, "pid$target:libjava:Java_java_io_FileOutputStream_write:entry", engine),
                long
            );
        }
    }
}

#[test]
fn wall_fires_once_a_period_in_each_sleeper_with_its_whole_stack_and_follows_a_rename() {
    for (flags, engine) in [(&[][..], "breakpoint"), (&["-O0"], "jump"), (&["-fno-omit-frame-pointer"], "jump")] {
        let mut target = when_ready(command(c("threads/stuck.c", flags)).unprivileged());
        until_all_are("S", &target);
        // The attach wakes each thread. One that then waits for a CPU has the firings of that time later.
        let script = r#"
            wall-199 { self->firings++; }
            wall-199 /self->firings == 100/ { shown++; printf("%s %c", threadname, curlwpsinfo->pr_sname); ustack(); }
            wall-199 /threadname == "renamed" && shown == 8/ { printf("seen renamed\n"); exit(0); }
            wall-199 { @[tid] = count(); }"#;
        let mut tracer = on(&target, &["-qn", script]).engine(engine).unprivileged().spawn();
        tracer.wait_for("idler S");
        target.send("renamed");
        let out = tracer.finish();
        let left = stacks(out.success().split_once("left S").unwrap().1).remove(0);
        assert_eq!(left.outline(), "libc < stuck`take < stuck`left < libc", "{flags:?}");
        let counts = Vec::from_iter(counts(out.stdout.split_once("seen renamed").unwrap().1).into_values());
        let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
        assert!(counts.len() == 8 && *least > most / 2, "{counts:?}");
    }
}

#[test]
fn wall_has_a_sleepers_new_name_in_its_next_round_at_any_rate() {
    // Each round fires once or more in `witness` and in the sleeper. So the sleeper's first firing after two of the other's,
    // with one of its own between, is in a round that began after the rename.
    let script = r#"
        pid$target:libc:access:entry /copyinstr(arg0) == "/renamed"/ { stage = 1; }
        wall-499 /threadname == "witness" && stage % 2 == 1/ { stage++; }
        wall-499 /threadname == "sleeper" && !sleeper/ { sleeper = tid; printf("begun\n"); }
        wall-499 /tid == sleeper && stage == 4/ { printf("seen %d %s.\n", seen++, threadname); stage = 0; }
        wall-499 /tid == sleeper && stage == 2/ { stage++; }"#;
    for engine in ENGINES {
        let java = jdks().into_iter().map(|jdk| jdk.command("threads/Sleepers.java", &[]));
        let python = pythons().into_iter().map(|python| command(python).arg(fixture("threads/sleepers.py")));
        for program in [command(c("threads/sleepers.c", &[]))].into_iter().chain(java).chain(python) {
            let mut target = when_ready(program.arg("100"));
            let mut tracer = on(&target, &["-qn", script]).engine(engine).spawn();
            tracer.wait_for("begun");
            let lines = Vec::from_iter((0..10).map(|round| {
                target.send(&format!("name-{round}"));
                tracer.wait_for(&format!("seen {round} "));
                format!("seen {round} name-{round}.")
            }));
            let out = tracer.interrupt();
            assert_eq!(Vec::from_iter(out.success().lines().filter(|it| it.starts_with("seen"))), lines, "{engine}");
            assert!(out.stderr.lines().all(|line| line.contains("has fallen behind")), "{out:?}");
        }
    }
}

#[test]
fn wall_divides_a_threads_time_as_it_was_spent_and_cuts_no_call_short() {
    let mut target = when_ready(command(c("threads/phases.c", &[])));
    let enough = r#"wall-499 /threadname == "mixed" && ++n == 1500/ { printf("enough\n"); }"#;
    let mut tracer = attach(rdtrace(["-qn", "wall-499 { @[ustack()] = count(); }", "-n", enough]), target.pid());
    // The process is halted once more as the probe starts, which may cut a write short.
    wait_until("it has its timers", || {
        !fs::read_to_string(format!("/proc/{}/timers", target.pid())).unwrap().is_empty()
    });
    target.send("");
    tracer.wait_for("enough");
    let seen = counts(target.finish().success());
    let stacks = stacks(tracer.finish().success());
    let of = |name: &str| weight(&stacks, |stack| stack.frames.contains(&format!("phases`{name}")));
    assert_eq!(seen["cut"], 0);
    // A thread that has been woken and waits for a CPU is resting by its own clock, but is not asleep.
    let working = 100 * of("work") / of("mixed");
    assert!((seen["working"] - 10..seen["working"] + 35).contains(&working), "{working} {seen:?}");
    assert!(["writer", "drainer"].iter().all(|name| (of(name) - of("mixed")).abs() < of("mixed") / 3), "{stacks:?}");
}

#[test]
fn the_wall_profiles_show_where_threads_wait() {
    let python = command("/usr/bin/python3").arg(fixture("threads/stuck.py"));
    for (tool, target, name, frame) in [
        ("native/wall-profile", command(c("threads/stuck.c", &[])), "queued-1", "stuck`queued"),
        (
            "java/wall-profile",
            jdks()[0].command("threads/Stuck.java", &[]),
            "transfer-from-left-to-right",
            "Stuck.transfer",
        ),
        ("python/wall-profile", python, "transfer-from-first-to-second", "transfer ("),
    ] {
        let (target, enough) =
            (when_ready(target), format!("wall-49 /threadname == \"{name}\" && ++n == 5/ {{ exit(0); }}"));
        let out = on(&target, &["--tool", tool, "-n", &enough]).run();
        let row = out.success().split_once(name).unwrap().1;
        assert!(stacks(row)[0].frames.iter().any(|it| it.starts_with(frame)), "{out:?}");
    }
}

#[test]
fn a_wall_sample_is_an_execution_sample_of_the_flight_recorder() {
    let (folder, jdk) = (scratch(), jdks().remove(0));
    let (target, path) = (when_ready(jdk.command("threads/Stuck.java", &[])), folder.path().join("wall.jfr"));
    let script = r#"wall-97 /threadname == "queued-1"/ { jstack(); n++; } wall-97 /n == 7/ { exit(0); }"#;
    on(&target, &["--format=jfr", "-qn", script]).arg("-o").arg(&path).run().success();
    let printed = command(jdk.tool("jfr")).args(["print", "--stack-depth", "99", "--events", "jdk.ExecutionSample"]);
    let printed = printed.arg(&path).run();
    let counts =
        ["jdk.ExecutionSample {", "Stuck.queue(", "queued-1"].map(|text| printed.success().matches(text).count());
    assert_eq!(counts, [7; 3]);
}

#[test]
fn a_stack_with_no_thread_is_explained_once() {
    let out = rdtrace(["-qn", "BEGIN { ustack(); } tick-1ms { jstack(); exit(0); }"]).run();
    assert_eq!(out.exits(0).stderr.matches("use `wall-once` or `wall-N`").count(), 1, "{out:?}");
}

#[test]
fn wall_once_fires_for_a_clause_that_is_added_at_the_prompt() {
    let target = when_ready(command(c("threads/stuck.c", &[])));
    let clauses = "wall-once { @first = count(); }\nwall-once { @second = count(); }\n";
    let out =
        on(&target, &[]).stdin(format!("{clauses}printa(\"%@d and \", @first); printa(\"%@d.\", @second);\n")).run();
    assert!(out.success().contains("8 and 8."), "{out:?}");
}
