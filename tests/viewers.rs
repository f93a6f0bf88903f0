//! The formats `jfr` and `pprof`, read by the JDK's and Go's own tools.

mod common;

use std::fs;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use common::*;

/// A line of `Events.java`.
#[derive(Debug, PartialEq)]
struct Event {
    name: String,
    second: u64,
    duration: u64,
    thread: String,
    frames: String,
    fields: String,
}

/// Flags that halve the time in which a JVM starts.
const QUICK: [&str; 2] = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"];

fn events(jdk: &Jdk, path: &Path) -> Vec<Event> {
    let event = |line: &str| {
        let cells: Vec<String> = line.split('\t').map(String::from).collect();
        let [name, second, duration, thread, frames, fields] = cells.try_into().unwrap();
        Event { name, second: second.parse().unwrap(), duration: duration.parse().unwrap(), thread, frames, fields }
    };
    jdk.command("formats/Events.java", &QUICK).arg(path).run().success().lines().map(event).collect()
}

fn jfr(jdk: &Jdk, arguments: &[&str], path: &Path) -> String {
    let flags = QUICK.map(|flag| format!("-J{flag}"));
    command(jdk.tool("jfr")).args(flags).args(arguments).arg(path).run().success().into()
}

fn speak(words: &str) -> String {
    format!("{} {words}", c("speak.c", &[]))
}

#[test]
fn a_recording_has_typed_events_with_threads_stacks_and_durations() {
    let script = r#"BEGIN { trace(""); }
        speak$target:::say-entry { this->start = timestamp; trace(this->start); }
        speak$target:::say-return { trace(timestamp); }
        speak$target:::word { this->class = copyinstr(arg0); printf("%s %d", this->class, (int)-arg1); ustack(2); }
        speak$target:::word /arg1 == 1/ { trace(arg1); trace(1 / (arg1 - 1)); }
        speak$target:::word /arg1 == 2/ { trace(arg1); }"#;
    let (folder, now) = (scratch(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs());
    let (live, json, replayed) =
        (folder.path().join("live.jfr"), folder.path().join("json"), folder.path().join("replayed"));
    for (format, path, engine) in [("jfr", &live, ENGINES[0]), ("json", &json, ENGINES[1])] {
        let mut tracer =
            rdtrace(["--format", format, "-n", script, "-c", &speak("a b c -"), "-o"]).arg(path).engine(engine).spawn();
        // The target is still there when its records arrive, so its thread has a name.
        tracer.wait_for_stderr("divide-by-zero");
        tracer.wait_for("waiting");
        tracer.finish().success();
    }
    rdtrace(["--format=jfr", "--replay"]).arg(&json).arg("-o").arg(&replayed).run().success();

    for (jdk, path) in jdks().iter().map(|jdk| (jdk, &live)).chain([(&jdks()[0], &replayed)]) {
        let all = events(jdk, path);
        let of = |name: &str| all.iter().filter(|event| event.name == name).collect::<Vec<_>>();
        let words = of("rdtrace.speak.Word");
        let fields: Vec<_> = words.iter().map(|event| event.fields.split(" long:").next().unwrap()).collect();
        let expected = [("a", 0), ("b", -1), ("c", -2)];
        let expected = expected.map(|(word, at)| format!("String:class_={word} int:arg1={at} String:text={word} {at}"));
        assert_eq!(fields, expected);
        assert!(words[2].fields.ends_with("long:arg1_2=2"), "{words:?}");
        assert_eq!((&*words[0].thread, &*words[0].frames), ("speak", "speak.say speak.main"));
        assert!(all.iter().all(|event| (now..now + DEADLINE.as_secs()).contains(&event.second)), "{all:?}");

        assert_eq!(of("rdtrace.speak.Say").len(), 3);
        for slice in of("rdtrace.speak.Say") {
            let times = slice.fields.strip_prefix("long:start=").unwrap().split_once(" long:end_timestamp=").unwrap();
            assert_eq!(slice.duration, times.1.parse::<u64>().unwrap() - times.0.parse::<u64>().unwrap());
        }
        assert_eq!(of("rdtrace.dtrace.BEGIN")[0].fields, "String:value=");
        assert!(of("rdtrace.Message")[0].fields.contains("divide-by-zero"));
    }
    for jdk in jdks() {
        let printed = jfr(&jdk, &["print"], &live);
        assert!(printed.contains("class_ = \"b\"") && printed.contains("speak.say()"), "{printed}");
        let summary = jfr(&jdk, &["summary"], &live);
        assert!(
            summary.lines().any(|line| line.split_whitespace().take(2).eq(["rdtrace.speak.Word", "3"])),
            "{summary}"
        );
    }
}

#[test]
fn samples_of_a_jvm_are_execution_samples() {
    let (folder, jdk) = (scratch(), jdks().pop().unwrap());
    let path = folder.path().join("samples.jfr");
    let script = "profile-199 { jstack(); @ = count(); }";
    let out = Work::java(&jdk, &[], "spin").launched(rdtrace(["--format=jfr", "-qn", script, "-o"]).arg(&path));
    let samples = events(&jdk, &path).into_iter().filter(|event| event.name == "jdk.ExecutionSample");
    let samples: Vec<_> = samples.collect();
    assert_eq!(samples.len() as i64, counts(&out.exits(0).stderr)[""]);
    assert!(samples.iter().any(|sample| sample.frames.contains("Work.main")), "{samples:?}");
    assert!(jfr(&jdk, &["print", "--events", "jdk.ExecutionSample"], &path).contains("Work.spin()"));
    // `jfr view` came with JDK 21.
    if jdk.version >= 21 {
        assert!(jfr(&jdk, &["view", "hot-methods"], &path).contains("Work."));
    }
}

#[test]
fn a_killed_run_leaves_chunks_that_open() {
    let folder = scratch();
    let path = folder.path().join("killed.jfr");
    let mut target = command(c("speak.c", &[])).args(["-", "-3000", &"x".repeat(1000), "last", "-"]).spawn();
    target.wait_for("waiting");
    let script = "speak$target:::word { trace(copyinstr(arg0)); }";
    let mut tracer = rdtrace(["--format=jfr", "-n", script, "-p", &target.pid().to_string(), "-o"]).arg(&path).spawn();
    tracer.wait_for_stderr("matched");
    wait_until("the first chunk is written", || !fs::read(&path).unwrap().is_empty());
    target.send("");
    wait_until("the last firing is written", || bstr::ByteSlice::contains_str(&fs::read(&path).unwrap()[..], "last"));
    tracer.signal(Signal::SIGKILL);
    let jdk = &jdks()[0];
    assert_eq!(events(jdk, &path).len(), 3001);
    let summary = jfr(jdk, &["summary"], &path);
    assert!(summary.lines().find_map(|line| line.strip_prefix(" Chunks: ")).unwrap().parse::<u32>().unwrap() > 2);
    // The type was not known yet when the first chunk was written.
    for jdk in jdks().iter().filter(|jdk| jdk.version >= 21) {
        assert!(jfr(jdk, &["view", "rdtrace.speak.Word"], &path).contains("last"));
    }
    target.finish().success();
}

#[test]
fn pprof_reads_stacks_labels_and_several_aggregations() {
    let script =
        "speak$target:::word { @calls[copyinstr(arg0), ustack(2), arg1 % 1] = count(); @total[ustack(2)] = sum(arg1);
                  @other = max(arg1); }";
    let folder = scratch();
    let path = folder.path().join("profile.pb.gz");
    let out = rdtrace(["--format=pprof", "-n", script, "-c", &speak("-30 a -12 b"), "-o"]).arg(&path).run();
    out.exits(0).says("@other is no `count` or `sum` by stack").says(" 41\n");
    let pprof = |flags: &[&str]| {
        let go = command("go").args(["tool", "pprof"]).env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go"));
        let out = go.env("HOME", folder.path()).args(flags).arg(&path).run();
        out.success().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let top = pprof(&["-top"]);
    assert!(top.ends_with("42 100% 100% 42 100% say 0 0% 100% 42 100% main"), "{top}");
    assert!(pprof(&["-top", "-tagfocus=arg0=b"]).contains("accounting for 12, "));
    assert!(pprof(&["-top", "-sample_index=total"]).contains("100% of 861 total"));
    assert!(pprof(&["-raw"]).contains("arg0:[a] arg1:[0]"));
}
