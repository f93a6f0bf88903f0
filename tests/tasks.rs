//! `self->` variables and the nesting of calls follow goroutines and virtual threads.

mod common;

use std::collections::BTreeMap;

use common::*;

/// Each kind of variable holds what the entry saw, and is compared with what the return sees.
const GO_SCRIPT: &str = r#"
    struct pair { int a; int b; };
    self struct pair pair;
    pid$target:a.out:main.job:entry {
        @["fresh"] = sum(self->jobs++ == 0);
        self->n = arg0; self->text = lltostr(arg0); self->keyed["n", 1] = arg0; self->pair.b = arg0;
    }
    pid$target:a.out:main.job:return {
        this->n = arg1 / 2;
        @["right"] = sum(self->n == this->n && self->text == lltostr(this->n) && self->keyed["n", 1] == this->n
            && self->pair.b == this->n);
        self->n = 0; self->text = 0; self->keyed["n", 1] = 0;
    }"#;

const FLOW: &str = "pid$target:a.out:main.job:*[nt]*, pid$target:a.out:main.step:*[nt]* {}";

#[test]
fn variables_belong_to_the_goroutine() {
    let ways: [&[&str]; 3] = [&["-ldflags=-s -w"], &["-buildmode=pie"], &["-ldflags=-linkmode=external"]];
    for flags in ways {
        let program = build(&[&["go", "build"], flags].concat(), "tasks/jobs.go", &[]);
        for engine in ENGINES {
            let out = rdtrace(["-qn", GO_SCRIPT, "-c", &program]).engine(engine).run();
            assert_eq!(rows(out.success()), [("fresh".into(), 40), ("right".into(), 400)], "{flags:?} {engine}");
        }
    }
}

#[test]
fn each_goroutine_has_its_own_indentation() {
    for engine in ENGINES {
        let out = rdtrace(["-Fn", FLOW, "-c", &go("tasks/jobs.go")]).engine(engine).run();
        let columns = |name: &str| {
            let found = out.success().lines().filter_map(|line| line.find(name));
            found.fold(BTreeMap::new(), |mut counts, column| {
                *counts.entry(column).or_insert(0) += 1;
                counts
            })
        };
        let column = columns("main.job").into_keys().next().unwrap();
        assert_eq!([columns("main.job"), columns("main.step")], [[(column, 800)].into(), [(column + 2, 1600)].into()]);
    }
}

#[test]
fn each_goroutine_has_its_own_track() {
    let out = rdtrace(["--format", "trace", "-n", FLOW, "-c", &go("tasks/jobs.go")]).run();
    let trace: serde_json::Value = serde_json::from_str(out.success()).unwrap();
    let mut slices = BTreeMap::new();
    for event in trace.get("traceEvents").unwrap_or(&trace).as_array().unwrap() {
        *slices.entry(event["tid"].as_i64()).or_insert(0) += i32::from(event["ph"] == "X");
    }
    assert_eq!(Vec::from_iter(slices.into_values().filter(|&count| count != 0)), [30; 40]);
}

const JOBS: &str = r#"
    pid$target:libc:access:entry { this->path = copyinstr(arg0); }
    pid$target:libc:access:entry /dirname(this->path) == "/job/begin"/ { self->job = basename(this->path); }
    pid$target:libc:access:entry /dirname(this->path) == "/job/end"/ { @ = sum(self->job == basename(this->path)); }"#;

const ZGC: [&str; 3] = ["-XX:+IgnoreUnrecognizedVMOptions", "-XX:+UseZGC", "-XX:+ZGenerational"];

#[test]
fn variables_belong_to_the_virtual_thread() {
    for (jdk, engine) in every_jdk().iter().flat_map(|jdk| ENGINES.map(|engine| (jdk, engine))) {
        for flags in [&[][..], &ZGC] {
            let mut target = jdk.command("tasks/Jobs.java", flags).spawn();
            target.wait_for("ready");
            let tracer = attach(rdtrace(["-qn", JOBS]).engine(engine), target.pid());
            target.send("");
            target.finish().success();
            assert_eq!(counts(tracer.finish().success())[""], 401, "{jdk:?} {flags:?} {engine}");
        }
    }
}

#[test]
fn a_jvm_without_symbols_is_refused_where_its_virtual_threads_cannot_be_told_apart() {
    for jdk in every_jdk() {
        let folder = scratch();
        let (home, library) = (folder.path().join("jdk"), "lib/server/libjvm.so");
        command("cp").arg("-rs").arg(&jdk.home).arg(&home).run().success();
        std::fs::remove_file(home.join(library)).unwrap();
        command("strip").arg(jdk.home.join(library)).arg("-o").arg(home.join(library)).run().success();
        let stripped = format!("-XXaltjvm={}/lib/server", home.display());
        let flags = [&ZGC[..], &[&stripped]].concat();
        let argv = command_line(jdk.argv("tasks/Jobs.java", &flags));
        let out = rdtrace(["-qn", JOBS, "-c", &argv]).stdin("\n").run();
        if (21..24).contains(&jdk.version) {
            out.exits(1).says("only if libjvm.so has its symbols");
        } else {
            assert_eq!(counts(out.success())[""], 401, "{jdk:?}");
        }
    }
}
