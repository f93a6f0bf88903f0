//! The main job: attaching, counting exactly, and letting go.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::*;

const MAIN_JOB: &str = "hotspot*:::class-loaded < @[copyinstr(arg0)] = count(); >";
const READY: &str = r#"BEGIN { printf("attached\n"); }"#;

fn fire(engine: &str, script: &str, threads: u32, count: u32) -> Output {
    let target = command_line([c("fire.c", &[]), threads.to_string(), count.to_string()]);
    rdtrace(["-qn", script, "-c", &target]).engine(engine).run()
}

/// As many firings as take a moment on each engine.
fn many(engine: &str) -> u32 {
    if engine == "jump" { 500_000 } else { 10_000 }
}

#[test]
fn class_names_equal_those_in_the_jvms_own_log() {
    for (jdk, engine) in jdks().iter().flat_map(|jdk| ENGINES.map(|engine| (jdk, engine))) {
        let folder = scratch();
        let log = folder.path().join("classes.log");
        let java = jdk.argv("Loads.java", &[&format!("-Xlog:class+load:file={}:none", log.display())]);
        let out =
            rdtrace(["-n", MAIN_JOB, "-c", &command_line(java)]).engine(engine).unprivileged().stdin("First\n").run();

        let mut logged = BTreeMap::new();
        for line in fs::read_to_string(log).unwrap().lines() {
            // The log has dots for slashes, and a slash for the plus in a hidden class's name.
            let name = line.split(' ').next().unwrap().replace('/', "+").replace('.', "/");
            *logged.entry(name).or_insert(0) += 1;
        }
        assert!(logged.len() > 400 && logged["Loads$First"] == 1);
        assert_eq!(counts(out.success()), logged, "JDK {} on {engine}", jdk.version);
    }
}

#[test]
fn every_running_jvm_is_counted_and_left_as_it_was() {
    for engine in ENGINES {
        let namespace = Namespace::new();
        let start = |jdk: &Jdk| jdk.command("Loads.java", &[]).unprivileged().inside(&namespace).spawn();
        let mut jvms = [start(&jdks()[0]), start(jdks().last().unwrap())];
        jvms.iter_mut().for_each(|jvm| _ = jvm.wait_for("ready"));
        let mut tracer =
            rdtrace(["-n", MAIN_JOB, "-n", READY]).engine(engine).unprivileged().inside(&namespace).spawn();
        tracer.wait_for("attached");
        let load = |jvm: &mut Process, class| {
            jvm.send(class);
            jvm.wait_for("loaded");
        };
        jvms.iter_mut().for_each(|jvm| load(jvm, "First"));
        assert_eq!(counts(tracer.interrupt().success())["Loads$First"], 2);
        for mut jvm in jvms {
            load(&mut jvm, "Second");
            jvm.finish().success();
        }
    }
}

#[test]
fn a_bad_pointer_is_an_error_and_the_jvm_lives() {
    let script = "hotspot*:::class-loaded { @bad[copyinstr(8)] = count(); } ERROR { @[arg4, arg5] = count(); }";
    for engine in ENGINES {
        let java = command_line(jdks()[0].argv("Loads.java", &[]));
        let out = rdtrace(["-qn", script, "-c", &java]).engine(engine).stdin("First\n").run();
        assert!(out.success().contains("loaded") && counts(&out.stdout)["1 8"] > 400, "{out:?}");
        assert!(out.says("invalid address (0x8)").stderr.lines().count() < 10, "{}", out.stderr);
    }
}

#[test]
fn eight_threads_count_exactly() {
    for engine in ENGINES {
        let out = fire(engine, "fire*:::tick { @[copyinstr(arg2)] = count(); }", 8, many(engine));
        let half = 4 * i64::from(many(engine));
        assert_eq!(rows(out.success()), [("a somewhat longer name".into(), half), ("alpha".into(), half)]);
    }
}

#[test]
fn a_million_keys_count_exactly() {
    for engine in ENGINES {
        let out = fire(engine, "fire*:::tick { @[lltostr(arg0), arg1] = count(); }", 2, many(engine));
        let counts = counts(out.success());
        assert_eq!(counts.len(), 2 * many(engine) as usize);
        assert!(counts.values().all(|&count| count == 1));
    }
}

#[test]
fn what_every_tick_prints_and_truncates_adds_up() {
    let script = r#"fire*:::tick { @[arg0 % 3] = count(); } tick-1ms { printa("%d %@d\n", @); trunc(@); }
        END { printa("%d %@d\n", @); }"#;
    for engine in ENGINES {
        let rows = rows(fire(engine, script, 4, 2 * many(engine)).success());
        assert!(rows.len() > 3);
        assert_eq!(rows.iter().map(|row| row.1).sum::<i64>(), 8 * i64::from(many(engine)));
    }
}

#[test]
fn records_come_whole_and_in_firing_order() {
    for engine in ENGINES {
        let out = fire(engine, r#"fire*:::tick { printf("%d %d %d\n", timestamp, arg1, arg0); }"#, 4, many(engine) / 2);
        let (mut latest, mut next) = (0, [0; 4]);
        for line in out.success().lines().filter(|line| !line.is_empty()) {
            let [time, thread, index] =
                line.split(' ').map(|word| word.parse::<u64>().unwrap()).collect::<Vec<_>>()[..]
            else {
                panic!("{line}")
            };
            assert!(
                time >= latest && index == next[thread as usize],
                "{line} after {latest} on {engine}: {}",
                out.stderr
            );
            (latest, next[thread as usize]) = (time, index + 1);
        }
        assert_eq!(next, [u64::from(many(engine) / 2); 4]);
    }
}

#[test]
fn thread_and_global_arrays_grow_and_are_swept() {
    let script = "fire*:::tick { self->seen[arg0] = arg0 + 1; all[arg1, arg0] = arg0 + 1; }
        fire*:::tick /arg0 >= 5000/ {
            @[self->seen[arg0 - 5000] == arg0 - 4999, all[arg1, arg0 - 5000] == arg0 - 4999] = count();
            self->seen[arg0 - 5000] = 0; all[arg1, arg0 - 5000] = 0;
        }";
    for engine in ENGINES {
        let out = fire(engine, script, 4, many(engine));
        assert_eq!(rows(out.success()), [("1 1".into(), 4 * i64::from(many(engine) - 5000))], "{}", out.stderr);
    }
}

#[test]
fn processes_share_globals_and_aggregations() {
    let script =
        r#"BEGIN { step = 2; } fire*:::tick { total += step; @ = count(); } END { printf("total %d\n", total); }"#;
    for engine in ENGINES {
        let program = c("fire.c", &[]);
        let shell = command_line(["sh", "-c", &format!("{program} 1 3000; {program} 1 3000 & {program} 1 3000; wait")]);
        let counts = counts(rdtrace(["-qn", script, "-c", &shell]).engine(engine).run().success());
        assert_eq!((counts["total"], counts[""]), (18_000, 9000));
    }
}

#[test]
fn one_process_changes_a_global_that_another_reads() {
    let script = r#"BEGIN { phase = 1; } fire*:::tick { @[phase] = count(); }
        syscall::write:entry /copyinstr(arg1, 4) == "done" && pid == $target/ { phase++; }"#;
    for engine in ENGINES {
        let mut targets = [(); 2].map(|()| command(c("fire.c", &[])).args(["2", "1000", "wait"]).spawn());
        targets.iter_mut().for_each(|target| _ = target.wait_for("ready"));
        let tracer = rdtrace(["-qn", script, "-p", &targets[0].pid().to_string()]).engine(engine);
        let tracer = attach(tracer, targets[1].pid());
        for index in [1, 0, 1] {
            targets[index].send("");
            targets[index].wait_for("done");
        }
        assert_eq!(rows(tracer.interrupt().success()), [("2".into(), 2000), ("1".into(), 4000)]);
    }
}

#[test]
fn exit_ends_a_command_and_releases_an_attached_process() {
    let script = r#"fire*:::tick /arg0 == 100/ { exit(7); } fire*:::tick { @ = count(); } END { printf("end\n"); }"#;
    for engine in ENGINES {
        let out = fire(engine, script, 1, u32::MAX);
        assert!(out.exits(7).stdout.starts_with("end\n") && counts(&out.stdout)[""] == 100, "{out:?}");

        let mut target = command(c("fire.c", &[])).args(["1", "1000", "wait"]).spawn();
        target.wait_for("ready");
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), target.pid());
        target.send("");
        assert_eq!(counts(&tracer.finish().exits(7).stdout)[""], 100);
        target.send("");
        assert_eq!(target.finish().success(), "ready\ndone\ndone\n");
    }
}

#[test]
fn a_process_that_starts_later_is_picked_up() {
    for engine in ENGINES {
        let namespace = Namespace::new();
        let mut tracer =
            rdtrace(["-qZn", "fire*:::tick { @ = count(); }", "-n", READY]).engine(engine).inside(&namespace).spawn();
        tracer.wait_for("attached");
        let mut target = command(c("fire.c", &[])).args(["2", "50", "wait"]).inside(&namespace).spawn();
        tracer.wait_for_stderr("now tracing");
        target.send("");
        target.wait_for("done");
        assert_eq!(counts(tracer.interrupt().success())[""], 100);
    }
}

#[test]
fn a_process_that_cannot_be_attached_is_named_and_the_rest_are_traced() {
    let namespace = Namespace::new();
    let mut targets = [(); 2].map(|()| command(c("fire.c", &[])).args(["1", "50", "wait"]).inside(&namespace).spawn());
    targets.iter_mut().for_each(|target| _ = target.wait_for("ready"));
    let taken = targets[0].inner_pid().to_string();
    let mut strace = command("strace").args(["-o", "/dev/null", "-p", &taken]).inside(&namespace).spawn();
    strace.wait_for_stderr("attached");
    let holder = format!("process {} (strace) is already tracing it", strace.inner_pid());

    rdtrace(["-n", "fire*:::tick", "-p", &taken]).inside(&namespace).run().exits(1).says(&holder);
    let mut tracer = rdtrace(["-qn", "fire*:::tick { @ = count(); }", "-n", READY]).inside(&namespace).spawn();
    tracer.wait_for("attached");
    for target in &mut targets {
        target.send("");
        target.wait_for("done");
    }
    assert_eq!(counts(tracer.interrupt().says(&holder).success())[""], 50);
}

#[test]
fn a_refusal_names_its_cause() {
    let refused = |pid: i32| rdtrace(["-n", "fire*:::tick", "-p", &pid.to_string()]).unprivileged().run();
    refused(i32::MAX).exits(1).says("no such process");

    let undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); print('ready', flush=True); input()";
    let mut target = command("/usr/bin/python3").args(["-c", undumpable]).unprivileged().spawn();
    target.wait_for("ready");
    refused(target.pid()).exits(1).says("not dumpable").says("sudo");

    if nix::unistd::geteuid().is_root() {
        let mut target = command(c("fire.c", &[])).args(["1", "1", "wait"]).spawn();
        target.wait_for("ready");
        refused(target.pid()).exits(1).says("belongs to user root");
    }
}

#[test]
fn a_command_that_never_loads_the_probe_is_an_error() {
    rdtrace(["-n", "hotspot*:::class-loaded", "-c", "true"]).run().exits(1).says("matched no probe");
}
