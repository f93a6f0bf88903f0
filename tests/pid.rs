//! The `pid` provider: exact entries and returns, and whole programs that run on with every function traced.

mod common;

use std::collections::BTreeMap;

use common::*;

/// Traces `argv`, checks that it prints what it prints untraced, and gives the aggregations that follow.
#[track_caller]
fn trace(engine: &str, script: &str, argv: &[impl AsRef<str>]) -> BTreeMap<String, i64> {
    let argv: Vec<&str> = argv.iter().map(AsRef::as_ref).collect();
    let untraced = command(argv[0]).args(&argv[1..]).run();
    let out = rdtrace(["-qn", script, "-c", &command_line(&argv)]).engine(engine).run();
    counts(out.success().strip_prefix(untraced.success()).unwrap_or_else(|| panic!("the output changed: {out:?}")))
}

fn count_calls(module: &str) -> String {
    format!("pid$target:{module}::entry, pid$target:{module}::return {{ @[probefunc, probename] = count(); }}")
}

#[track_caller]
fn assert_calls(counts: &BTreeMap<String, i64>, function: &str, entries: i64, returns: i64) {
    let count = |name| counts.get(&format!("{function} {name}")).copied().unwrap_or(0);
    assert_eq!((count("entry"), count("return")), (entries, returns), "{function}");
}

#[test]
fn entries_and_returns_are_exact() {
    let ways: [&[&str]; 6] =
        [&[], &["-O0"], &["-fcf-protection"], &["-no-pie", "-fno-pie"], &["-s", "-rdynamic"], &["-static"]];
    for flags in ways {
        for engine in ENGINES {
            let functions = "plain empty many tail through maybe_tail constant spin choose split measure".split(' ');
            let all = functions.clone().chain(["leaf", "nest", "leap"]);
            let descriptions: Vec<_> = all.map(|name| format!("pid$target:a.out:{name}:*[nt]*")).collect();
            let script = format!("{} {{ @[probefunc, probename] = count(); }}", descriptions.join(","));
            let counts = trace(engine, &script, &[c("probes/calls.c", flags)]);
            println!("{flags:?} {engine}");
            functions.for_each(|function| assert_calls(&counts, function, 100, 100));
            assert_calls(&counts, "leaf", 250, 250);
            assert_calls(&counts, "nest", 300, 300);
            assert_calls(&counts, "leap", 100, 75);
        }
    }
}

#[test]
fn arguments_and_return_values_are_exact() {
    let script = r#"
        pid$target::many:entry { @["arguments"] = sum(arg0 + arg1 * arg2 + arg3 * arg4 + arg5 * arg6 + 1000 * arg7); }
        pid$target::plain:return, pid$target::choose:return, pid$target::split:return { @[probefunc] = sum(arg1); }
        pid$target::empty:return { @["offset"] = sum(arg0); }
        pid$target::maybe_tail:return { @offsets[arg0] = count(); }"#;
    for engine in ENGINES {
        let sums = trace(engine, script, &[c("probes/calls.c", &["-fcf-protection"])]);
        let sums = ["arguments", "plain", "choose", "split", "offset", "4"].map(|key| sums[key]);
        assert_eq!(sums, [6_900 + 4_950_000, 5_050, 12 * 42 + 18, 4_490, 400, 50]);
    }
}

#[test]
fn aliases_are_one_probe_under_a_wildcard_and_each_can_be_named() {
    let script = r#"pid$target:a.out:plain*:entry { @[probefunc] = count(); }
        pid$target:calls:plain_alias:entry { @[strjoin("named ", probefunc)] = count(); }"#;
    for engine in ENGINES {
        let counts = trace(engine, script, &[c("probes/calls.c", &[])]);
        assert_eq!(Vec::from_iter(counts), [("named plain_alias".into(), 100), ("plain".into(), 100)]);
    }
}

#[test]
fn an_ifunc_fires_in_the_implementation_that_runs() {
    let script = r#"pid$target::strlen:entry /copyinstr(arg0) == "needle"/ { self->in = 1; @["calls"] = count(); }
        pid$target::strlen:return /self->in/ { self->in = 0; @lengths["lengths"] = sum(arg1); }"#;
    for engine in ENGINES {
        for flags in [&[][..], &["-static"]] {
            let counts = trace(engine, script, &[c("probes/calls.c", flags)]);
            assert_eq!((counts["calls"], counts["lengths"]), (100, 600), "{flags:?}");
        }
    }
}

#[test]
fn an_ifunc_is_followed_through_packed_relocations() {
    for engine in ENGINES {
        for flags in [&["-pie"][..], &["-pie", "-Wl,-z,pack-relative-relocs"]] {
            let script = "pid$target:a.out:step:entry { @[probefunc] = count(); }";
            assert_eq!(trace(engine, script, &[c("probes/chosen.c", flags)])["step"], 100);
        }
    }
}

#[test]
fn ifuncs_that_are_the_same_code_are_one_probe_named_after_both() {
    let program = c("probes/copies.c", &["-fno-builtin"]);
    for engine in ENGINES {
        for functions in [&["memcpy", "memmove"][..], &["memmove"], &["mem*"], &["memcpy-or-memmove"]] {
            let probes: Vec<_> = functions.iter().map(|name| format!("pid$target:libc:{name}:entry")).collect();
            let script = format!("{} /arg2 == 777/ {{ @[probefunc] = count(); }}", probes.join(","));
            let out = rdtrace(["-qn", &script, "-c", &program]).engine(engine).run();
            assert_eq!(rows(out.says("are the same code").success()), [("memcpy-or-memmove".into(), 42)]);
        }
    }
}

#[test]
fn an_ifunc_returns_once_though_its_choices_share_code() {
    let script = "pid$target:a.out:main:entry { self->in = 1; } pid$target:a.out:main:return { self->in = 0; }
        pid$target:libc:memset:*[nt]*, pid$target:libc:memcpy:*[nt]*, pid$target:libc:strcasecmp:*[nt]*
        /self->in/ { @[probefunc, probename] = count(); }";
    let program = c("probes/copies.c", &["-fno-builtin"]);
    for engine in ENGINES {
        // Whatever the CPU, glibc then chooses code that jumps into the code for CPUs with ERMS.
        let tracer = rdtrace(["-qn", script, "-c", &program]).env("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-ERMS,-FSRM");
        let out = tracer.engine(engine).run();
        let counts = counts(out.success());
        assert_calls(&counts, "memset", 700, 700);
        assert_calls(&counts, "strcasecmp", 700, 700);
        assert_calls(&counts, "memcpy-or-memmove", 742, 742);
    }
}

#[test]
fn a_separate_debug_file_names_the_functions_of_its_own_build_only() {
    let folder = scratch();
    let [program, debug] = ["calls", "calls.debug"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let extract =
        |flags| _ = command("objcopy").args(["--only-keep-debug", &c("probes/calls.c", flags), &debug]).run().success();
    extract(&[]);
    command("objcopy").args(["-S", "--add-gnu-debuglink", &debug, &c("probes/calls.c", &[]), &program]).run().success();
    for engine in ENGINES {
        assert_calls(&trace(engine, &count_calls("a.out"), &[&program]), "split", 100, 100);
    }
    extract(&["-O0"]);
    rdtrace(["-ln", "pid$target:a.out:split:entry", "-c", &program]).run().exits(1).says("is stripped");
}

#[test]
fn a_wildcard_provider_does_not_take_in_every_function() {
    let listing =
        rdtrace(["-ln", "*::plain:entry", "-n", "::plain:entry", "-Z", "-c", &c("probes/calls.c", &[])]).run();
    assert!(!listing.stdout.contains("plain"), "{listing:?}");
}

#[test]
fn the_engines_agree_on_every_instruction() {
    let script = "pid$target:a.out:: { @[probefunc, probename] = count(); }";
    for program in [c("probes/calls.c", &[]), c("probes/cramped.c", &[]), cxx("probes/throws.cpp", &[])] {
        let counts = trace("auto", script, &[&program]);
        assert!(counts.len() > 100 && counts["main 0"] == 1);
        assert_eq!(counts, trace("breakpoint", script, &[&program]));
    }
}

#[test]
fn exceptions_pass_through_traced_functions() {
    for engine in ENGINES {
        let script = ["a.out", "libstdc++", "libgcc_s"].map(count_calls).concat();
        let counts = trace(engine, &script, &[cxx("probes/throws.cpp", &[])]);
        assert_calls(&counts, "shop::Cart::add", 20, 15);
        assert_calls(&counts, "shop::buy", 20, 15);
        assert_calls(&counts, "shop::attempt", 20, 20);
        assert_calls(&counts, "__cxa_throw", 5, 0);
    }
}

#[test]
fn a_cxx_name_matches_mangled_or_not() {
    for function in ["_ZN4shop4Cart3addEi", "shop::Cart::add", "*Cart??add"] {
        let script = format!("pid$target:a.out:{function}:entry {{ @[probefunc] = sum(arg1); }}");
        assert_eq!(trace("jump", &script, &[cxx("probes/throws.cpp", &[])])["shop::Cart::add"], 190);
    }
}

#[test]
fn rust_unwinds_through_traced_functions() {
    let program = build(&["rustc", "-O", "--edition=2021"], "probes/panics.rs", &[]);
    for engine in ["auto", "breakpoint"] {
        assert_calls(&trace(engine, &count_calls("a.out"), &[&program]), "panics::shop::price", 20, 16);
    }
}

#[test]
fn go_grows_its_stacks_and_recovers_with_every_function_traced() {
    let stripped = build(&["go", "build", "-ldflags=-s -w"], "probes/grows.go", &[]);
    for (engine, program) in
        [("jump", go("probes/grows.go")), ("breakpoint", go("probes/grows.go")), ("jump", stripped)]
    {
        let values = r#"pid$target::main.descend:entry { @values["depths"] = sum(arg0); }
            pid$target::main.survive:return { @values["recovered"] = sum(arg1); }"#;
        // The runtime makes a hundred thousand calls of its own, which is too many for breakpoints.
        let calls = count_calls("a.out").replace("::", if engine == "jump" { "::" } else { ":main.*:" });
        let counts = trace(engine, &(calls + values), &[program]);
        assert_calls(&counts, "main.descend", 2_000, 2_000);
        assert_calls(&counts, "main.load", 4, 0);
        assert_eq!((counts["depths"], counts["recovered"]), (4 * 499 * 250, 4));
    }
}

#[test]
fn ls_runs_with_all_of_libc_traced() {
    let [jump, breakpoint] =
        ENGINES.map(|engine| trace(engine, &count_calls("libc"), &["ls", "-lR", &fixture("probes")]));
    assert_calls(&jump, "opendir", 1, 1);
    assert!(jump["malloc entry"] > 20 && jump["malloc entry"] == jump["malloc return"] && jump.len() > 100);
    assert_eq!(jump, breakpoint);
}

#[test]
fn python_runs_with_all_of_libc_traced() {
    let program = "import threading, zlib
worker = threading.Thread(target=lambda: print(zlib.crc32(b'x' * 999), '%.3f.' % 2 ** 0.5))
worker.start()
worker.join()";
    for engine in ENGINES {
        let counts = trace(engine, &count_calls("libc"), &["/usr/bin/python3", "-IS", "-c", program]);
        assert_calls(&counts, "pthread_create", 1, 1);
    }
}

#[test]
fn a_jvm_runs_with_all_of_libc_traced() {
    for jdk in jdks() {
        let counts = trace("jump", &count_calls("libc"), &jdk.argv("probes/Busy.java", &[]));
        assert!(counts["pthread_create entry"] > 5 && counts["malloc entry"] > 1_000, "{counts:?}");
    }
}

#[test]
fn preempted_goroutines_survive_the_arrival_of_probes() {
    let mut target = command(go("probes/spins.go")).env("GOMAXPROCS", "1").spawn();
    target.wait_for("ready");
    for engine in ["auto", "breakpoint"] {
        let script = "pid$target::main.mix:entry, pid$target::main.mix:return /++n == 200/ { exit(0); }";
        rdtrace(["-qn", script, "-p", &target.pid().to_string()]).engine(engine).run().success();
        target.send("");
        target.wait_for("all ran");
    }
}
