//! Programs that are built, loaded or named in less usual ways.

mod common;

use common::*;

const STEPS: &str = r#"pid$target:a.out:step:entry { @["calls"] = count(); @stacks[ustack(2)] = count(); }
    steps$target:::step { @sums["sum"] = sum(arg0); }"#;

#[track_caller]
fn assert_steps(out: &Output, module: &str) {
    let text = out.success();
    assert_eq!((counts(text)["calls"], counts(text)["sum"]), (50, 1225), "{out:?}");
    assert!(text.contains(&format!("{module}`step")) && text.contains(&format!("{module}`walk")), "{out:?}");
}

/// Traces `steps.c` in the form that `argv` runs, both from its start and from `ready` on.
#[track_caller]
fn trace_steps(argv: &[&str], module: &str) {
    for engine in ENGINES {
        assert_steps(&rdtrace(["-qn", STEPS, "-c", &command_line(argv)]).engine(engine).run(), module);
        attach_to_steps(argv, module, engine);
    }
}

#[track_caller]
fn attach_to_steps(argv: &[&str], module: &str, engine: &str) {
    let mut target = command(argv[0]).args(&argv[1..]).spawn();
    target.wait_for("ready");
    let tracer = attach(rdtrace(["-qn", STEPS]).engine(engine), target.pid());
    target.finish().success();
    assert_steps(&tracer.finish(), module);
}

#[test]
fn code_that_was_moved_to_anonymous_memory_keeps_its_probes_and_names() {
    for flags in [&[][..], &["-no-pie", "-Wl,-z,noseparate-code"]] {
        trace_steps(&[&c("binaries/steps.c", flags), "move"], "steps");
    }
}

#[test]
fn the_program_that_the_dynamic_linker_is_asked_to_run_is_a_out() {
    let argv = ["/lib64/ld-linux-x86-64.so.2", "--library-path", "/nowhere", &c("binaries/steps.c", &[])];
    trace_steps(&argv, "steps");
    let listing = rdtrace(["-ln", "pid$target:a.out:walk:entry", "-c", &command_line(argv)]).run();
    assert!(listing.success().contains("walk"), "{listing:?}");
}

#[test]
fn a_packed_executable_has_the_probes_and_names_of_its_original() {
    for method in ["nrv2b", "nrv2d", "nrv2e", "lzma", "static"] {
        let name = format!("steps-{method}");
        trace_steps(&[&fixture(&format!("binaries/{name}"))], &name);
    }
}

#[test]
fn symbols_are_read_from_a_compressed_section() {
    let folder = scratch();
    let recipe = r#"objcopy --only-keep-debug "$1" mini && xz mini &&
        objcopy --strip-all --add-section .gnu_debugdata=mini.xz "$1" stripped && rm mini.xz"#;
    command("sh").args(["-c", recipe, "sh", &c("binaries/steps.c", &[])]).current_dir(&folder).run().success();
    assert_steps(&rdtrace(["-qn", STEPS, "-c", "./stripped"]).current_dir(&folder).run(), "stripped");
}

fn trace_names(script: &str, flags: &[&str]) -> Output {
    rdtrace(["-qn", script, "-c", &cxx("binaries/names.cpp", flags)]).run()
}

#[test]
fn a_field_in_quotes_is_a_name_as_a_stack_shows_it() {
    let script = r#"pid$target:a.out:"keep<long>":entry, pid$target:"names":"Till::~Till":"entry",
        pid$target::"Till::operator*":entry, pid$target:a.out:Till::label:entry { @[probefunc] = count(); }"#;
    let expected = [("Till::label[abi:cxx11]", 1), ("Till::operator*", 1), ("Till::~Till", 1), ("keep<long>", 2)];
    assert_eq!(counts(trace_names(script, &[]).success()), expected.map(|(name, n)| (name.to_owned(), n)).into());

    let script = r#"pid$target:a.out:"main.(*counter).Add":entry { @ = sum(arg1); }"#;
    assert_eq!(counts(rdtrace(["-qn", script, "-c", &go("binaries/methods.go")]).run().success())[""], 6);
}

#[test]
fn errors_suggest_names_that_can_be_typed() {
    for name in ["keep<long>", "Till::~Till", "net/http.(*conn).serve"] {
        trace_names(&format!("pid$target:a.out:{name}:entry {{}}"), &[]).exits(1).says(&format!("quotes: \"{name}\""));
    }
    trace_names("pid$target:a.out:keep:entry {}", &[]).exits(1).says("`\"keep<char>\"`");
}

#[test]
fn folded_functions_say_so_in_their_name() {
    let folding = ["-ffunction-sections", "-fuse-ld=lld", "-Wl,--icf=all"];
    for function in ["width", "height", "height-or-width"] {
        let script = format!("pid$target:a.out:{function}:entry {{ @[probefunc] = count(); }}");
        assert_eq!(rows(trace_names(&script, &folding).success()), [("height-or-width".into(), 3)]);
    }
    let script = "pid$target:a.out:width:entry, pid$target:libc:exit:entry, pid$target:libc:free:entry
        { @[probefunc] = count(); }";
    let apart = counts(trace_names(script, &[]).success());
    assert!(apart["width"] == 1 && apart.keys().all(|name| !name.contains("-or-")), "{apart:?}");
}

#[test]
fn operands_are_read_in_either_syntax() {
    let script = r#"operands$target:::plain { printf("%d %x %d %d %d\n", arg0, arg1, arg2, arg3, arg4); }
        operands$target:::ratio { printf("%.2f\n", arg0); }"#;
    for flags in [&[][..], &["-masm=intel"], &["-masm=intel", "-O0"], &["-masm=intel", "-fno-pie", "-no-pie"]] {
        for engine in ENGINES {
            let out = rdtrace(["-qn", script, "-c", &c("binaries/operands.c", flags)]).engine(engine).run();
            assert_eq!(out.success().trim(), "2 10000000000 40 30 -7\n0.25", "{flags:?}");
        }
    }
}

#[test]
fn an_integer_is_never_printed_as_a_floating_point_argument() {
    for (probe, argument) in [("pid$target::plain:entry", "arg0"), ("operands*:::ratio", "arg1"), ("BEGIN", "arg0")] {
        let script = format!(r#"{probe} {{ printf("%f\n", {argument}); }}"#);
        let out = rdtrace(["-qn", &script, "-c", &c("binaries/operands.c", &[])]).run();
        assert_eq!(out.exits(1).says("is an integer").stdout, "");
    }
}

#[test]
fn an_element_that_holds_a_stack_can_be_freed() {
    let script =
        "pid$target::step:entry { where[arg0] = ustack(1); } pid$target::step:entry /arg0 > 0/ { where[arg0] = 0; }
        END { @[where[0]] = sum(1); @[where[1]] = sum(2); @[where[99]] = sum(4); }";
    let out = rdtrace(["-qn", script, "-c", &c("binaries/steps.c", &[])]).run();
    assert_eq!(rows(out.success()).iter().map(|row| row.1).collect::<Vec<_>>(), [1, 6], "{out:?}");
}

#[test]
fn thread_local_operands_and_errno_are_each_threads_own() {
    let script = r#"locals$target:::values { @values[arg0, arg1, arg2] = count(); }
        pid$target:a.out:attempt:return { @errors["errno", errno] = count(); }"#;
    let ways: [(&str, &[&str]); 5] =
        [("cc", &[]), ("cc", &["-masm=intel"]), ("cc", &["-static"]), ("musl-gcc", &[]), ("musl-gcc", &["-static"])];
    let expected = [("1 11 21", 100), ("2 12 22", 100), ("errno 2", 100), ("errno 20", 100)];
    for (compiler, flags) in ways {
        let program = build(&[compiler, "-O2", "-pthread"], "binaries/locals.c", flags);
        for engine in ENGINES {
            let out = rdtrace(["-qn", script, "-c", &program]).engine(engine).run();
            assert_eq!(
                counts(out.success()),
                expected.map(|(key, n)| (key.to_owned(), n)).into(),
                "{compiler} {flags:?}"
            );
        }
    }
}

#[test]
fn begin_end_and_tick_read_the_memory_of_the_target() {
    let program = c("binaries/locals.c", &["-no-pie"]);
    let symbols = command("nm").arg(&program).run();
    let address = symbols.success().lines().find_map(|line| line.strip_suffix(" D motto")).unwrap();
    let say = format!(r#"{{ printf("%s %s\n", probename, copyinstr(0x{address})); }}"#);
    let script = format!("BEGIN, END, tick-10ms {say} tick-10ms {{ exit(0); }}");

    let mut target = command(&program).arg("wait").spawn();
    target.wait_for("ready");
    let out = rdtrace(["-qn", &script, "-p", &target.pid().to_string()]).run();
    assert_eq!(out.success().trim(), "BEGIN in place\ntick-10ms in place\nEND in place");

    let script = format!("END {say} syscall::pause:entry {{ exit(0); }}");
    let out = rdtrace(["-qn", &script, "-c", &command_line([&program, "wait"])]).run();
    assert!(out.success().contains("END in place"), "{out:?}");
}
