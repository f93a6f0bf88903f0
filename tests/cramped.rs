//! Sites that cannot jump or must not be touched, and a helper that is short of room.

mod common;

use common::*;

#[test]
fn a_restartable_sequence_and_its_signature_never_change() {
    for link in ["-pie", "-no-pie"] {
        let program = c("safety/sequence.c", &["-O2", "-pthread", link]);
        let trace = |engine, script| rdtrace(["-qn", script, "-c", &program]).engine(engine).run();
        let out = trace("auto", "pid$target:a.out:add:entry, pid$target:a.out:add:return { @[probename] = count(); }");
        let counts = counts(out.success());
        assert_eq!([counts["counted"], counts["return"]], [4_000_000, 2_000_000], "{out:?}");
        // The abort handler lies outside the function and jumps to its start, which is a tail call.
        assert!((2_000_000..2_010_000).contains(&counts["entry"]), "{out:?}");
        // This `ret` lies between the sequence and the signature, so only its own byte may change.
        let script = "pid$target:a.out:tight:return { @[probename] = count(); }";
        let counts = common::counts(trace("auto", script).success());
        assert_eq!([counts["counted"], counts["return"]], [4_000_000, 2_000_000]);
        ENGINES.iter().for_each(|engine| _ = trace(engine, "pid$target:a.out:add:e {}").exits(1).says("restartable"));
    }
}

#[test]
fn a_one_byte_entry_jumps_though_a_table_leads_to_the_byte_after_it() {
    let script = "pid$target:a.out:spin:entry { @[probename] = count(); }";
    let out = rdtrace(["-qn", script, "-c", &c("safety/loop.c", &["-O2"])]).engine("jump").run();
    let counts = counts(out.success());
    assert_eq!([counts["entry"], counts["total"]], [100, 6_553_700]);
}

#[test]
fn text_between_functions_is_not_taken_for_a_branch_into_an_instruction() {
    let script = "pid$target:a.out:answer:entry { @[probename] = count(); }";
    let out = rdtrace(["-qn", script, "-c", &c("safety/signed.c", &[])]).engine("jump").run();
    assert_eq!(counts(out.success())["entry"], 1);
}

fn attach(engine: &str, function: &str) -> (Process, Process) {
    let mut target = command(c("safety/stuck.c", &["-O2"])).spawn();
    target.wait_for("ready");
    let script =
        format!(r#"BEGIN {{ printf("on\n"); }} pid$target:a.out:{function}:entry {{ @[probefunc] = count(); }}"#);
    let tracer = rdtrace(["-qn", &script, "-p", &target.pid().to_string()]).engine(engine).spawn();
    (target, tracer)
}

#[test]
fn a_running_process_gets_no_breakpoint_unless_it_is_asked_for() {
    let (_target, tracer) = attach("auto", "stuck");
    tracer.finish().exits(1).says("stuck:entry").says("-x engine=breakpoint");

    for (engine, expected) in [("auto", &["roomy"][..]), ("breakpoint", &["roomy", "stuck"])] {
        let (mut target, mut tracer) = attach(engine, "[rs][ot][ou]*");
        tracer.wait_for("on");
        target.send("");
        target.wait_for("called");
        let out = tracer.interrupt();
        assert_eq!(Vec::from_iter(counts(out.success()).into_keys()), expected);
        if engine == "auto" {
            out.says("stuck:entry").says("1 site was left out");
        }
    }
}

#[test]
fn a_command_gets_a_breakpoint_where_no_jump_fits() {
    let script = "pid$target:a.out:stuck:entry { @[probefunc] = count(); }";
    let out = rdtrace(["-qn", script, "-c", &c("safety/stuck.c", &["-O2"])]).stdin("\n\n").run();
    assert_eq!(counts(out.says("using breakpoints").success())["stuck"], 2);
}

#[test]
fn a_family_is_followed_with_fewer_descriptors_than_it_has_members() {
    let rdtrace =
        [env!("CARGO_BIN_EXE_rdtrace"), "-qn", "pid$target:a.out:work:entry { @[\"calls\"] = count(); }", "-c"];
    let out = command("prlimit").arg("--nofile=48").args(rdtrace).arg(c("safety/workers.c", &["-O2"])).run();
    assert!(out.success().contains("done") && counts(out.success())["calls"] == 80, "{out:?}");
}

#[test]
fn a_probe_can_be_put_at_an_address() {
    let program = c("safety/stuck.c", &["-O2", "-no-pie"]);
    let symbols = command("nm").arg(&program).run();
    let line = symbols.success().lines().find(|line| line.ends_with(" roomy")).unwrap();
    let address = u64::from_str_radix(&line[..16], 16).unwrap();
    let trace = |address: u64| {
        let script = format!("pid$target::-:{address:x} {{ @[probename] = count(); }}");
        rdtrace(["-qn", &script, "-c", &program]).stdin("\n\n")
    };
    for engine in ENGINES {
        assert_eq!(counts(trace(address).engine(engine).run().success())[&format!("{address:x}")], 2);
    }
    trace(0x1234).run().says("no instruction");
}
