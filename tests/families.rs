//! Processes that exec, fork, load libraries and sandbox themselves at awkward moments.

mod common;

use common::*;

const TICKS: &str = "families*:::tick { @[copyinstr(arg0)] = count(); }";

fn families() -> String {
    c("safety/families.c", &[])
}

/// The keys counted, after checking that the program ended well.
fn launch(engine: &str, script: &str, how: &str) -> Vec<(String, i64)> {
    let out = rdtrace(["-n", script, "-c", &command_line([&families(), how])]).engine(engine).run();
    assert!(!out.says("has exited").stdout.contains("FAILED") && !out.stderr.contains("cannot"), "{out:?}");
    rows(out.success())
}

fn once(keys: &[&str]) -> Vec<(String, i64)> {
    keys.iter().map(|&key| (key.to_owned(), 1)).collect()
}

#[test]
fn any_thread_may_exec() {
    for engine in ENGINES {
        assert_eq!(launch(engine, TICKS, "exec"), once(&["after", "before"]));
    }
}

#[test]
fn a_child_runs_though_its_parent_died_while_forking() {
    for engine in ENGINES {
        assert_eq!(launch(engine, TICKS, "orphans"), once(&["orphans"]));
    }
}

#[test]
fn no_thread_sees_a_descriptor_of_ours() {
    for engine in ENGINES {
        assert_eq!(launch(engine, TICKS, "descriptors"), once(&["descriptors"]));
    }
}

#[test]
fn no_library_is_missed_while_its_loader_is_sampled() {
    for engine in ENGINES {
        let script = "pid$target:libm*:cbrt:entry { @ = count(); } profile-4999 { n = 1; }";
        assert_eq!(launch(engine, script, "libraries"), [(String::new(), 300)]);
    }
}

#[test]
fn a_program_that_sandboxes_itself_lives() {
    for engine in ["auto", "breakpoint"] {
        assert_eq!(launch(engine, TICKS, "sandbox"), once(&["sandbox"]));
    }
}

#[test]
fn a_process_whose_first_thread_has_gone_is_traced_to_its_end() {
    for engine in ENGINES {
        let mut target = command(families()).arg("leaderless").spawn();
        target.wait_for("ready");
        let state = format!("/proc/{}/stat", target.pid());
        wait_until("the first thread has gone", || std::fs::read_to_string(&state).unwrap().contains(") Z "));
        let tracer = attach(rdtrace(["-qn", TICKS]).engine(engine), target.pid());
        target.send("");
        assert_eq!(rows(tracer.finish().success()), once(&["outlived"]));
    }
}

#[test]
fn a_program_that_takes_the_gs_register_while_traced_keeps_it() {
    let mut target = command(families()).arg("segment").spawn();
    target.wait_for("ready");
    let tracer = attach(rdtrace(["-qn", TICKS]), target.pid());
    for line in ["", "thread", "fire"] {
        target.send(line);
        target.wait_for("ready");
    }
    tracer.finish().exits(1).says("gs register").says("-x engine=breakpoint");

    let out = rdtrace(["-qn", TICKS, "-c", &command_line([&families(), "segment"])]).stdin("\nthread\nfire\n").run();
    assert_eq!(
        rows(out.says("using breakpoints").says("gs register").success()),
        once(&["fired", "inherited", "segment"])
    );
}

#[test]
fn a_command_that_asks_for_a_shadow_stack_runs_untraced() {
    let trace = |features: &str| {
        let shell = format!("GLIBC_TUNABLES=glibc.malloc.perturb=1:glibc.cpu.hwcaps={features} {} ran", families());
        rdtrace(["-qZn", TICKS, "-c", &command_line(["sh", "-c", &shell])]).run()
    };
    assert_eq!(rows(trace("-AVX2,SHSTK").says("shadow stack").success()), []);
    assert_eq!(rows(trace("-SHSTK").success()), once(&["ran"]));
}

#[test]
fn a_program_that_forbids_itself_the_time_stamp_counter_can_be_timed() {
    // The first firing that uses globals is run by the helper.
    let script = r#"BEGIN { began = timestamp; } pid$target:libc:prctl:entry { n++; } families*:::tick { fired = timestamp; }
        END /began < fired && fired < timestamp/ { @["timed"] = count(); }"#;
    for engine in ENGINES {
        assert_eq!(launch(engine, script, "clockless"), once(&["timed"]));
    }
}

/// A parent that waits for a `CLONE_VFORK` child sleeps as on a dead mount.
#[test]
fn a_process_that_cannot_be_stopped_holds_nothing_up_and_is_traced_when_it_wakes() {
    for engine in ENGINES {
        let mut target = command(families()).arg("asleep").spawn();
        target.wait_for("ready");
        let trace = || attach(rdtrace(["-qn", TICKS]).engine(engine), target.pid());
        trace().interrupt().success();
        let tracer = trace();
        target.finish().success();
        assert_eq!(rows(tracer.finish().success()), once(&["asleep"]));
    }
}
