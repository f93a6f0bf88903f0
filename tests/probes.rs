//! USDT probes: reading notes and operands from every kind of file, and making every kind of site fire.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::*;

const SUM_STEPS: &str = "app*:::work-step { @n[\"count\"] = count(); @s[\"sum\"] = sum(arg0); }";

fn trace(engine: &str, script: &str, argv: &[&str]) -> Output {
    rdtrace(["-qn", script, "-c", &command_line(argv)]).engine(engine).run()
}

/// A tracer of `target` whose probes are enabled.
fn attach(tracer: impl FnOnce([&str; 4]) -> Cmd, script: &str, target: &Process) -> Process {
    let script = format!("BEGIN {{ printf(\"tracing\\n\"); }} {script}");
    let mut tracer = tracer(["-qn", &script, "-p", &target.pid().to_string()]).spawn();
    tracer.wait_for("tracing");
    tracer
}

fn table<const N: usize>(rows: [(&str, i64); N]) -> BTreeMap<String, i64> {
    rows.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn plugin(flags: &[&str]) -> String {
    c("probes/plugin.c", &[&["-shared", "-fPIC"], flags].concat())
}

#[test]
fn every_form_of_operand_is_read() {
    let script = r#"
        app*:::registers { printf("%d %d %x %d %d %x %x\n", arg0, arg1, arg2, arg3, arg4, arg5, arg6); }
        app*:::constants, app*:::memory { printf("%d %d %d %d %d\n", arg0, arg1, arg2, arg3, arg4); }
        app*:::symbols { printf("%d %d %d\n", arg0, arg1, arg2); }
        app*:::floats { printf("%.1f %.1f %d\n", arg0, arg1, arg2); }
        app*:::strange { printf("%d\n", arg1); }"#;
    let expected = "255 -1 77 -2 65534 55667788 1122334455667788\n-1 4294967295 4294967296 -56 1\n10 -20 236 40 -7\n\
                    10 -20 30\n2.5 1.5 2\n2";
    for engine in ENGINES {
        for flags in [&[][..], &["-no-pie"]] {
            assert_eq!(trace(engine, script, &[&c("probes/operands.c", flags)]).success().trim_end(), expected);
        }
    }
}

#[test]
fn an_operand_that_cannot_be_read_fails_only_the_script_that_reads_it() {
    let (program, stripped) = (c("probes/operands.c", &[]), c("probes/operands.c", &["-s"]));
    for engine in ENGINES {
        trace(engine, "app*:::strange { trace(arg0); }", &[&program]).exits(1).says("arg0").says("8@%gs:40");
        trace(engine, "app*:::symbols { trace(arg0); }", &[&stripped]).exits(1).says("`table` is stripped");
        assert_eq!(counts(trace(engine, "app*:::symbols { @ = count(); }", &[&stripped]).success())[""], 1);
    }
}

#[test]
fn only_a_nop_in_code_is_a_site() {
    let listing = rdtrace(["-ln", "app*:::", "-c", &c("probes/operands.c", &[])]).run();
    let names: Vec<_> = listing.success().lines().skip(1).filter_map(|line| line.split(' ').next_back()).collect();
    assert_eq!(names, ["registers", "constants", "memory", "symbols", "floats", "strange"]);
}

#[test]
fn a_moved_base_moves_the_site_and_a_zero_base_does_not() {
    for engine in ENGINES {
        let out = trace(engine, "app*::: { @[probename] = count(); }", &[&c("probes/moved.c", &[])]);
        assert_eq!(counts(out.success()), table([("moved", 1), ("wide", 1), ("zero-base", 1)]));
    }
}

#[test]
fn every_way_of_linking_works() {
    let ways: [(&str, &[&str]); 11] = [
        ("cc", &["-pie"]),
        ("cc", &["-no-pie", "-fno-pie"]),
        ("cc", &["-static"]),
        ("cc", &["-static-pie"]),
        ("cc", &["-s"]),
        ("cc", &["-static", "-s", "-fno-asynchronous-unwind-tables"]),
        ("cc", &["-fuse-ld=lld"]),
        ("cc", &["-fuse-ld=mold"]),
        ("cc", &["-Wl,-z,noseparate-code", "-fcf-protection"]),
        ("musl-gcc", &[]),
        ("musl-gcc", &["-static"]),
    ];
    for (compiler, flags) in ways {
        let program = build(&[compiler, "-O2"], "probes/guarded.c", flags);
        for engine in ENGINES {
            let out = trace(engine, SUM_STEPS, &[&program]);
            assert_eq!(
                counts(out.success()),
                table([("count", 300), ("sum", 105_050)]),
                "{compiler} {flags:?} {engine}"
            );
        }
    }
}

#[test]
fn a_probe_with_several_sites_is_one_probe_and_raises_each_semaphore_once() {
    let program = c("probes/guarded.c", &[]);
    let listing = rdtrace(["-ln", "app:::work__step", "-c", &program]).run();
    assert_eq!(listing.success().matches("work work-step").count(), 1, "{listing:?}");
    for engine in ENGINES {
        let mut target = command(&program).arg("wait").spawn();
        target.wait_for("ready");
        let tracer = attach(|args| rdtrace(args).engine(engine), SUM_STEPS, &target);
        target.send("");
        assert_eq!(target.wait_for("semaphores"), "semaphores 1 6");
        assert_eq!(counts(tracer.interrupt().success()), table([("count", 300), ("sum", 105_050)]));
        target.send("");
        assert_eq!(target.wait_for("semaphores"), "semaphores 0 5");
    }
}

#[test]
fn a_library_is_matched_on_each_load_and_forgotten_on_each_unload() {
    let (first, second) = (plugin(&[]), plugin(&["-DPADDING=\"100\""]));
    let input = format!(
        "open {first}\nrun 1\nclose\nopen {second}\nrun 20\nclose\nopen {first}\nrun 300\nclose\nmemfd {first}\nrun 4000\n"
    );
    for engine in ENGINES {
        let args = ["-qn", "app*:::plugin { @[probemod] = sum(arg0); }", "-c", &c("probes/loader.c", &[])];
        let out = rdtrace(args).engine(engine).unprivileged().stdin(input.clone()).run();
        let sums = counts(out.success());
        assert_eq!((sums["libplugin.so"], sums["made_now"]), (321, 4000), "{out:?}");
    }
}

#[test]
fn musl_reports_a_late_library_too() {
    let library = build(&["musl-gcc", "-O2"], "probes/plugin.c", &["-shared", "-fPIC"]);
    let loader = build(&["musl-gcc", "-O2"], "probes/loader.c", &[]);
    for engine in ENGINES {
        let tracer = rdtrace(["-qn", "app*:::plugin { @ = sum(arg0); }", "-c", &loader]).engine(engine);
        assert_eq!(counts(tracer.stdin(format!("open {library}\nrun 7\n")).run().success())[""], 7);
    }
}

#[test]
fn an_executable_replaced_on_disk_is_traced_as_it_was_loaded() {
    for engine in ENGINES {
        let folder = scratch();
        let path = folder.path().join("server");
        command("cp").arg(c("probes/guarded.c", &[])).arg(&path).run().success();
        let mut target = command(&path).arg("wait").unprivileged().spawn();
        target.wait_for("ready");
        fs::remove_file(&path).unwrap();
        fs::copy(c("probes/guarded.c", &["-O0"]), &path).unwrap();
        let tracer = attach(|args| rdtrace(args).engine(engine).unprivileged(), SUM_STEPS, &target);
        target.send("");
        target.wait_for("semaphores");
        assert_eq!(counts(tracer.interrupt().success())["sum"], 105_050);
    }
}

#[test]
fn a_library_replaced_on_disk_never_lends_its_offsets() {
    let folder = scratch();
    let path = folder.path().join("libplugin.so");
    fs::copy(plugin(&[]), &path).unwrap();
    let mut target = command(c("probes/loader.c", &[])).unprivileged().spawn();
    target.send(&format!("open {}", path.display()));
    target.wait_for("done");
    fs::remove_file(&path).unwrap();
    fs::copy(plugin(&["-DPADDING=\"100\""]), &path).unwrap();
    let out = rdtrace(["-n", "app*:::plugin", "-p", &target.pid().to_string()]).unprivileged().run();
    out.exits(1).says("libplugin.so was deleted or replaced");
    target.send("run 1");
    target.wait_for("done run");
}

#[test]
fn a_process_in_other_namespaces_is_read_through_its_own_root() {
    for engine in ENGINES {
        let folder = scratch();
        let (directory, library) = (folder.path().display(), plugin(&[]));
        // At the same path, the tracer sees another build.
        fs::copy(plugin(&["-DPADDING=\"100\""]), folder.path().join("libplugin.so")).unwrap();
        let setup = format!("mount -t tmpfs none {directory} && cp {library} {directory} && exec \"$0\"");
        let namespaces = ["--user", "--map-root-user", "--mount", "sh", "-c", &setup, &c("probes/loader.c", &[])];
        let mut target = command("unshare").args(namespaces).spawn();
        target.send(&format!("open {directory}/libplugin.so"));
        target.wait_for("done");
        let tracer = attach(|args| rdtrace(args).engine(engine), "app*:::plugin { @ = sum(arg0); }", &target);
        target.send("run 42");
        target.wait_for("done run");
        assert_eq!(counts(tracer.interrupt().success())[""], 42);
    }
}

#[test]
fn a_32_bit_process_is_refused_by_name() {
    let program = build(&["cc", "-O2", "-m32", "-nostdlib", "-static", "-fno-pie"], "probes/narrow.c", &[]);
    let mut target = command(&program).spawn();
    target.wait_for("ready");
    rdtrace(["-n", "app*:::", "-p", &target.pid().to_string()]).run().exits(1).says("narrow is a 32-bit program");
    assert!(target.is_running());
}

#[test]
fn a_site_fires_exactly_however_control_arrives_around_it() {
    let program = c("probes/cramped.c", &[]);
    let untraced = command(&program).run();
    let expected = table([
        ("after-call", 10),
        ("before-call", 20),
        ("before-cold-return", 10),
        ("before-label", 20),
        ("before-return", 20),
        ("in-loop", 60),
        ("in-switch", 10),
        ("live-state", 20),
    ]);
    for engine in ENGINES {
        let out = trace(engine, "app*::: { @[probename] = count(); }", &[&program]);
        assert!(out.success().starts_with(untraced.success()), "{out:?}");
        assert_eq!(counts(out.success()), expected, "{engine}");
    }
}

/// A statement of random control flow, in which each probe adds its argument to `sum` as it fires.
fn statement(random: &mut fastrand::Rng, depth: u32) -> String {
    let bit = format!("(state >> {} & 1)", random.u32(..24));
    let choice = random.u32(..if depth == 0 { 5 } else { 10 });
    let value = random.u32(1..1000);
    let mut inner = || statement(random, depth - 1);
    match choice {
        0 | 1 => format!("PROBE(\"0\", \"step\", {value}); sum += {value};"),
        2 => format!("if ({bit}) return sum;"),
        3 => "state = next(state);".into(),
        4 => format!("if ({bit}) goto out;"),
        5 => format!("if ({bit}) {{ {} }} else {{ {} }}", inner(), inner()),
        6 => format!("for (int i = state & 3; i--;) {{ {} }}", inner()),
        7 => format!("if (__builtin_expect({bit}, 0)) {{ rare(); {} }}", inner()),
        8 => {
            let cases = (0..6).map(|case| format!("case {case}: {}{}", inner(), ["", " break;"][case % 2]));
            format!("switch (state % 7) {{ {} }}", cases.collect::<String>())
        }
        _ => inner() + &inner() + &inner(),
    }
}

#[test]
fn sites_in_random_control_flow_fire_exactly() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut source = format!("#include <stdio.h>\n#include \"{}\"\n", fixture("probes/note.h"));
    source += "__attribute__((noipa)) unsigned next(unsigned state) { return state * 1664525 + 1013904223; }\n";
    source += "__attribute__((noipa, cold)) void rare(void) {}\n";
    let mut calls = String::new();
    for index in 0..40 {
        let body = statement(&mut random, 3) + &statement(&mut random, 2);
        source += &format!(
            "__attribute__((noipa)) long f{index}(unsigned state) {{ long sum = 0; {body} out: return sum; }}\n"
        );
        calls += &format!("sum += f{index}(state = next(state));");
    }
    source += &format!("int main() {{ long sum = 0; unsigned state = 1; for (int i = 0; i < 50; i++) {{ {calls} }}");
    source += "printf(\"program %ld\\n\", sum); }";
    let folder = scratch();
    let (path, program) = (folder.path().join("random.c"), folder.path().join("random"));
    fs::write(&path, source).unwrap();
    for flags in [&["-O0"][..], &["-O1"], &["-O2"], &["-Os", "-no-pie", "-fno-pie"], &["-O3", "-s"]] {
        command("cc").args(flags).arg("-o").arg(&program).arg(&path).run().success();
        let expected = counts(command(&program).run().success())["program"];
        for engine in ["auto", "breakpoint"] {
            let out = trace(engine, "app*:::step { @[\"traced\"] = sum(arg0); }", &[program.to_str().unwrap()]);
            assert_eq!(
                counts(out.success()),
                table([("program", expected), ("traced", expected)]),
                "{flags:?} {engine}"
            );
        }
    }
}

#[test]
fn a_jvm_works_with_a_jump_at_every_site() {
    for jdk in jdks() {
        let argv = command_line(jdk.argv("probes/Busy.java", &[]));
        let out = rdtrace(["-qn", "hotspot*:::, hs_private*::: { @[probename] = count(); }", "-c", &argv])
            .engine("jump")
            .run();
        let fired = counts(out.success());
        assert!(out.stdout.contains("total 400.") && fired["vm-shutdown"] == 1 && fired.len() > 40, "{out:?}");
    }
}

#[test]
fn python_works_with_a_jump_at_every_site() {
    let program = "import gc, json; gc.collect(); print(json.dumps(sorted(str(n) for n in range(3))))";
    let out = trace("jump", "python*::: { @[probename] = count(); }", &["/usr/bin/python3", "-c", program]);
    assert!(out.success().starts_with("[\"0\", \"1\", \"2\"]\n"), "{out:?}");
    // CPython 3.12 dropped `line` and the two on functions.
    let has_all = command("readelf").args(["-n", "/usr/bin/python3"]).run().success().contains("function__entry");
    let probes = if has_all { 8 } else { 5 };
    assert_eq!(counts(out.success()).len(), probes, "{out:?}");
}

#[test]
fn postgresql_works_with_a_jump_at_every_site() {
    let server = Postgres::start();
    let script = "BEGIN { printf(\"tracing\\n\"); } postgresql*::: { @[probename] = count(); }
        postgresql*:::checkpoint-done { @buffers[\"buffers\"] = max(arg1); }";
    let mut tracer = rdtrace(["-qn", script, "-p", &server.pid().to_string()]).engine("jump").spawn();
    tracer.wait_for("tracing");
    server.query("create table t as select generate_series(1, 5000) n");
    assert_eq!(server.query("select sum(n) from (select n from t order by -n limit 3) top").trim(), "14997");
    server.query("checkpoint");
    let buffers = server.query("select setting from pg_settings where name = 'shared_buffers'");
    let fired = counts(tracer.interrupt().success());
    assert_eq!((fired["query-start"], fired["buffers"]), (4, buffers.trim().parse().unwrap()));
    assert!(fired.len() > 25, "{fired:?}");
}

#[test]
fn a_description_that_matches_nothing_says_what_would() {
    let mut target = command(c("probes/guarded.c", &[])).arg("wait").spawn();
    let mut bare = command(c("probes/loader.c", &[])).spawn();
    target.wait_for("ready");
    bare.send("open libm.so.6");
    bare.wait_for("done");
    let cases = [
        (&target, "app*:::work-stop", "(guarded) has `work-step`"),
        (&target, "app*::main:work-step", "has that probe as `app:guarded:work:work-step`"),
        (&target, "apq*:::work-step", "did you mean `app`?"),
        (&target, "pid$target:a.out:wrok:entry", "did you mean `work`?"),
        (&target, "pid$target:libz::entry", "has no module `libz`"),
        (&target, "pid$target::work:exit", "`entry`, `return` and the hexadecimal offset"),
        (&target, "syscall::opnat:entry", "did you mean `openat`"),
        (&target, "fbt::vfs_read:entry", "`fbt` is a kernel provider"),
        (&target, "tick-1us", "at least 200"),
        (&bare, "app*:::work-step", "loader has no SDT notes"),
    ];
    for (process, description, hint) in cases {
        rdtrace(["-n", description, "-p", &process.pid().to_string()]).run().exits(1).says(hint);
    }
}

#[test]
fn a_runtime_without_notes_is_told_its_build_option() {
    let folder = scratch();
    let python = folder.path().join("python3");
    command("objcopy").args(["-R", ".note.stapsdt", &c("probes/guarded.c", &[])]).arg(&python).run().success();
    let mut target = command(&python).arg("wait").spawn();
    target.wait_for("ready");
    let out = rdtrace(["-n", "python*:::line", "-p", &target.pid().to_string()]).run();
    out.exits(1).says("python3 was built without probes").says("--with-dtrace");
}
