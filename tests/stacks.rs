//! Native stacks and symbols: `ustack()`, `ucaller`, `ustackdepth`, `usym()` and its kin.

mod common;

use common::*;

const AT_LEAF: &str = "chain$target:::leaf { ustack(); }";
const START: &str = "chain`main < libc < chain`_start";

fn chain(flags: &[&str]) -> String {
    c("stacks/chain.c", &[&["-fomit-frame-pointer"], flags].concat())
}

#[track_caller]
fn trace(engine: &str, script: &str, argv: &[&str]) -> String {
    rdtrace(["-qn", script, "-c", &command_line(argv)]).engine(engine).run().success().to_owned()
}

/// Checks the outline of each stack that `script` prints, on both engines.
#[track_caller]
fn check(script: &str, argv: &[&str], expected: &[&str]) {
    for engine in ENGINES {
        let outlines: Vec<_> = stacks(&trace(engine, script, argv)).iter().map(Stack::outline).collect();
        assert_eq!(outlines, expected, "{engine}");
    }
}

/// Samples a program that never ends.
fn profile(engine: &str, argv: &[&str]) -> Vec<Stack> {
    let script = "int n; profile-997 { @[ustack()] = count(); n++; } profile-997 /n >= 300/ { exit(0); }";
    stacks(&trace(engine, script, argv))
}

#[test]
fn every_frame_is_shown_through_libc_without_frame_pointers() {
    let expected = format!("chain`leaf < chain`compare < libc < chain`sort < chain`realigned < {START}");
    for flags in [&[][..], &["-O0"], &["-no-pie", "-fno-pie"], &["-fno-asynchronous-unwind-tables"]] {
        check(AT_LEAF, &[&chain(flags), "libc"], &[&expected]);
    }
}

#[test]
fn a_static_program_is_walked_to_its_start() {
    for engine in ENGINES {
        let stack = stacks(&trace(engine, AT_LEAF, &[&chain(&["-static"]), "libc"])).remove(0).outline();
        assert!(stack.starts_with("chain`leaf < chain`compare < "), "{stack}");
        assert!(
            stack.contains(" < chain`sort < chain`realigned < chain`main < ") && stack.ends_with("`_start"),
            "{stack}"
        );
    }
}

#[test]
fn every_instruction_of_a_function_has_the_same_callers() {
    for engine in ENGINES {
        let script = "pid$target:a.out:realigned: { @[ustack()] = count(); }";
        let found = stacks(&trace(engine, script, &[&chain(&[]), "libc"]));
        assert!(found.len() > 10, "{found:?}");
        for stack in found {
            assert_eq!(stack.outline(), format!("chain`realigned < {START}"), "{engine}");
        }
    }
}

#[test]
fn a_stack_is_a_key() {
    for engine in ENGINES {
        let out = trace(engine, "chain$target:::leaf { @[ustack(2)] = count(); }", &[&chain(&[]), "libc", "5000"]);
        assert_eq!(stacks(&out), [Stack { frames: vec!["chain`leaf".into(), "chain`compare".into()], count: 5000 }]);
    }
}

#[test]
fn a_handler_on_another_stack_leads_to_the_instruction_that_faulted() {
    let expected = format!("chain`leaf < chain`handler < libc < chain`store < chain`fault < {START}");
    check(AT_LEAF, &[&chain(&[]), "fault"], &[&expected]);
}

#[test]
fn a_thread_ends_in_libc() {
    check(AT_LEAF, &[&chain(&[]), "thread"], &["chain`leaf < chain`thread < libc"]);
}

#[test]
fn code_without_tables_is_walked_or_marked() {
    check(AT_LEAF, &[&chain(&[]), "bare"], &[&format!("chain`leaf < chain`bare < {START}")]);
    check(AT_LEAF, &[&chain(&[]), "dead-end"], &["chain`leaf < chain`dead_end < [unwalkable]"]);
}

#[test]
fn debug_frame_stands_in_for_eh_frame() {
    let (expected, folder) = (format!("chain`leaf < chain`never_returns < {START}"), scratch());
    for compression in ["-gz=none", "-gz=zlib"] {
        let program = chain(&["-fno-asynchronous-unwind-tables", "-g", compression]);
        check(AT_LEAF, &[&program, "never-returns"], &[&expected]);

        let split = "objcopy --only-keep-debug $0 chain.debug && objcopy -S --add-gnu-debuglink=chain.debug $0 chain";
        command("sh").args(["-c", split, &program]).current_dir(&folder).run().success();
        check(AT_LEAF, &[&format!("{}/chain", folder.path().display()), "never-returns"], &[&expected]);
    }
}

#[test]
fn compiled_code_is_named_by_the_latest_line_of_the_perf_map() {
    let expected = ["v1", "v2"].map(|version| format!("chain`leaf < [jit]`compiled:{version} < chain`jit < {START}"));
    check(AT_LEAF, &[&chain(&[]), "jit"], &[&expected[0], &expected[1]]);
}

#[test]
fn the_perf_map_has_the_pid_of_the_target_s_namespace() {
    let namespace = Namespace::new();
    let mut target =
        command("bash").args(["-c", "echo ready; read; exec $0 jit", &chain(&[])]).inside(&namespace).spawn();
    target.wait_for("ready");
    let script = r#"BEGIN { printf("begun\n"); } chain*:::leaf { ustack(2); }"#;
    let mut tracer = rdtrace(["-Zqn", script, "-p", &target.pid().to_string()]).spawn();
    tracer.wait_for("begun");
    target.send("");
    let outlines: Vec<_> = stacks(tracer.finish().success()).iter().map(Stack::outline).collect();
    assert_eq!(outlines, ["chain`leaf < [jit]`compiled:v1", "chain`leaf < [jit]`compiled:v2"]);
}

#[test]
fn a_library_loaded_where_another_was_has_its_own_names() {
    let plugins = ["-DNAME=first", "-DNAME=other"].map(|name| c("stacks/plugin.c", &["-shared", "-fPIC", name]));
    let expected = ["first", "other"]
        .map(|name| format!("chain`leaf < libplugin.so`{name} < libplugin.so`run < chain`plugins < {START}"));
    check(AT_LEAF, &[&chain(&[]), "plugins", &plugins[0], &plugins[1]], &[&expected[0], &expected[1]]);
}

#[test]
fn depth_and_caller_agree_with_a_deep_stack() {
    let script = r#"chain$target:::leaf { printf("depth %d\n%A\n", ustackdepth, ucaller); ustack(2000); }"#;
    for engine in ENGINES {
        let out = trace(engine, script, &[&chain(&[]), "recurse", "1500"]);
        let frames = stacks(&out).remove(0).frames;
        assert_eq!(frames.iter().filter(|frame| *frame == "chain`recurse").count(), 1500);
        let lines: Vec<&str> = out.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        assert_eq!(lines[0], format!("depth {}", frames.len()));
        assert!(lines[1].starts_with("chain`recurse+0x") && lines[1] == lines[3], "{:?}", &lines[..4]);
    }
}

#[test]
fn symbols_outlive_the_target_and_its_file() {
    let script = r#"
        chain$target:::leaf { @a[umod(ucaller), ufunc(ucaller), usym(ucaller)] = count(); @b[ustack(2)] = count(); }
        chain$target:::leaf { @c[uaddr(ucaller)] = count(); at = ucaller; }
        END { printa("%A %A %A %@d\n", @a); printa("%A\n", @c); printf("%A\n", at); printa(@b); }"#;
    for engine in ENGINES {
        let folder = scratch();
        let copy = format!("{}/chain", folder.path().display());
        command("cp").args([&chain(&[]), &copy]).run().success();
        let run = "exec 3<$0; rm $0; exec /proc/self/fd/3 libc 3";
        let out = rdtrace(["-Zqn", script, "-c", &command_line(["bash", "-c", run, &copy])]).engine(engine).run();
        let lines: Vec<&str> = out.success().lines().collect();
        assert_eq!(lines[0].split_whitespace().collect::<Vec<_>>(), ["chain", "chain`compare", "chain`compare", "3"]);
        assert!(lines[1].starts_with("chain`compare+0x") && lines[1].trim() == lines[2].trim(), "{lines:?}");
        assert_eq!(stacks(&out.stdout)[0].outline(), "chain`leaf < chain`compare");
    }
}

#[test]
fn an_address_is_named_after_its_process_has_gone() {
    // No probe here makes rdtrace look at a module, and the second program is a child of the one that it started.
    let script = r#"proc:::exit /execname == "chain"/ { @[uregs[R_PC]] = count(); } END { printa("%A\n", @); }"#;
    let program = chain(&[]);
    for argv in [&[&program, "thread"][..], &["sh", "-c", "$0 thread; true", &program]] {
        for engine in ENGINES {
            let out = trace(engine, script, argv);
            assert!(out.trim().starts_with("libc.so.6`_") && out.contains("xit+0x"), "{engine} {argv:?} {out}");
        }
    }
}

#[test]
fn a_stripped_program_is_named_by_its_file_s_addresses() {
    let stripped = chain(&["-s"]);
    let notes = command("readelf").args(["-n", &stripped]).run();
    let site = notes.success().split("Location: 0x").nth(1).unwrap().split(',').next().unwrap().trim_start_matches('0');
    check("chain$target:::leaf { ustack(1); }", &[&stripped, "libc"], &[&format!("chain`0x{site}")]);
}

#[test]
fn a_system_call_has_its_callers() {
    let script = "syscall::sigaltstack: { ustack(); }";
    let expected = format!("libc < chain`fault < {START}");
    check(script, &[&chain(&[]), "fault"], &[&expected, &expected]);
}

#[test]
fn samples_are_walked_out_of_the_vdso() {
    for engine in ENGINES {
        let found = profile(engine, &[&chain(&[]), "clocks"]);
        let in_vdso = |stack: &Stack| stack.frames[0].starts_with("[vdso]`");
        assert!(weight(&found, in_vdso) > 0, "{found:?}");
        let is_right = |stack: &Stack| stack.outline().ends_with(&format!("libc < chain`clocks < {START}"));
        assert_eq!(weight(&found, |stack| in_vdso(stack) && !is_right(stack)), 0, "{found:?}");
    }
}

#[test]
fn samples_inside_a_probe_belong_to_the_function_that_fired() {
    let script = "int n; chain$target:::leaf { @fired = count(); }
        profile-997 { @[ustack()] = count(); n++; } profile-997 /n >= 300/ { trunc(@fired); exit(0); }";
    let found = stacks(&trace("jump", script, &[&chain(&[]), "libc", "2000000000"]));
    let is_right = |stack: &Stack| stack.outline().starts_with("chain`leaf < chain`compare") && stack.is_whole();
    assert!(weight(&found, is_right) > 0, "{found:?}");
    assert_eq!(weight(&found, |stack| !stack.is_whole() || stack.frames[0].starts_with("0x")), 0, "{found:?}");
}

#[test]
fn go_is_walked_from_a_leaf_without_a_frame() {
    let expected =
        ["main.leaf", "main.inner", "main.outer", "main.main", "runtime.main"].map(|name| format!("spin`{name}"));
    for flags in ["-ldflags=", "-ldflags=-s -w"] {
        let spin = build(&["go", "build", flags], "stacks/spin.go", &[]);
        for engine in ENGINES {
            let found = profile(engine, &[&spin]);
            let in_leaf = weight(&found, |stack| stack.frames[0] == expected[0]);
            assert!(in_leaf > 0, "{found:?}");
            assert_eq!(weight(&found, |stack| stack.frames.starts_with(&expected) && stack.is_whole()), in_leaf);

            let script = "pid$target:a.out:main.leaf:entry { ustack(5); exit(0); }";
            assert_eq!(stacks(&trace(engine, script, &[&spin]))[0].frames, expected);
        }
    }
}
