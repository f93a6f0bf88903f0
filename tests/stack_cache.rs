//! Stacks and symbols that the target finds by itself. The breakpoint engine, which has no cache, is the reference.

mod common;

use std::fs;

use common::*;

const EVERYTHING: &str = "{ @all[ustack()] = count(); @top[ustack(3)] = count();
    @others[ustackdepth, uaddr(ucaller), ufunc(ucaller), umod(ucaller)] = count(); }";

/// What the script prints on the jump engine, and how many questions the target has put to the helper.
fn jump(script: &str, argv: &[impl AsRef<std::ffi::OsStr>]) -> (String, usize) {
    let folder = scratch();
    let log = folder.path().join("log");
    let out = rdtrace(["-Zqn", script, "-c", &command_line(argv)]).engine("jump").env("RDTRACE_LOG", &log).run();
    (out.success().to_owned(), fs::read_to_string(log).unwrap().matches("asked the helper for").count())
}

#[track_caller]
fn assert_like_breakpoints(script: &str, argv: &[&str], most_questions: usize) -> String {
    let (out, questions) = jump(script, argv);
    assert_eq!(out, rdtrace(["-Zqn", script, "-c", &command_line(argv)]).engine("breakpoint").run().success());
    assert!((1..=most_questions).contains(&questions), "{questions} questions for {argv:?}:\n{out}");
    out
}

/// Each stack in `out`, with the key that starts with a slash and is printed before it.
fn labelled(out: &str) -> Vec<(&str, Stack)> {
    let entries = out.split("\n/").skip(1).map(|entry| entry.split_once('\n').unwrap());
    entries.map(|(label, rest)| (label, stacks(rest).remove(0))).collect()
}

#[test]
fn native_frames_are_walked_in_the_target_once_they_have_been_seen() {
    let script = format!("pid$target:a.out:leaf:entry {EVERYTHING}");
    let programs = [
        c("stacks/routes.c", &["-fomit-frame-pointer"]),
        c("stacks/routes.c", &["-O0", "-fno-asynchronous-unwind-tables"]),
        // musl has no unwind tables, and its function that calls `main` has no way back.
        build(&["musl-gcc", "-O2"], "stacks/routes.c", &[]),
    ];
    for program in &programs {
        for route in ["libc", "signal"] {
            let out = assert_like_breakpoints(&script, &[program, route, "200"], 7);
            assert!(out.contains("routes`main"), "{out}");
        }
    }
}

#[test]
fn go_is_walked_in_the_target_while_its_stacks_move() {
    let script = format!("pid$target:a.out:main.leaf:entry {EVERYTHING}");
    let out = assert_like_breakpoints(&script, &[&go("stacks/routes.go")], 20);
    assert_eq!(stacks(&out).iter().filter(|stack| stack.count == 100 && stack.frames.len() > 3).count(), 10, "{out}");
}

#[test]
fn a_library_that_takes_another_s_place_has_its_own_names() {
    let [first, other] = ["-DNAME=first", "-DNAME=other"].map(|name| c("stacks/plugin.c", &["-shared", "-fPIC", name]));
    let script = r#"pid$target:a.out:called_back:entry { @names[ufunc(ucaller)] = count(); }
        pid$target:a.out:leaf:entry { @[arg0 % 2 ? "other" : "first", ustack(3)] = count(); }
        END { printa("\n/%s%-4k%@d\n", @); }"#;
    let out = assert_like_breakpoints(script, &[&c("stacks/routes.c", &[]), "plugins", "50", &first, &other], 18);
    let found =
        Vec::from_iter(labelled(&out).into_iter().map(|(name, stack)| (name, stack.frames[2].clone(), stack.count)));
    assert_eq!(found, ["first", "other"].map(|name| (name, format!("libplugin.so`{name}"), 150)));
}

#[test]
fn two_threads_with_more_stacks_than_the_cache_holds_get_each_one_right() {
    // Equal stacks have equal ids, so each way must have one stack, and each stack one way.
    const WAYS: usize = 34_000;
    let script = r#"pid$target:a.out:leaf:entry { @[arg0, ustack(17)] = count(); @stacks[ustack(17)] = count(); }
        END { printa("%@d\n", @); printa("%@d\n", @stacks); }"#;
    let (out, questions) = jump(script, &[&c("stacks/routes.c", &[]), "tree", &WAYS.to_string()]);
    assert_eq!(Vec::from_iter(out.split_whitespace()), vec!["4"; 2 * WAYS]);
    assert!(questions < 2 * WAYS + 100, "{questions}");
}

#[test]
fn java_methods_keep_their_own_names_when_classes_and_code_are_unloaded() {
    const CLASSES: usize = 8;
    let script = r#"pid$target:libc:access:entry /strstr(copyinstr(arg0), "Gen1") != NULL/ {
        @[copyinstr(arg0), jstack()] = count(); } END { printa("\n%s%-4k%@d\n", @); }"#;
    for jdk in jdks() {
        // The second set of flags has each class's methods compiled, and then inlined by the other compiler.
        let compiled = ["-Xbatch", "-XX:CompileCommand=quiet", "-XX:CompileCommand=compileonly,Unloads*::*"];
        for (flags, calls) in [(&["-Xint"][..], 1000), (&compiled, 20_000)] {
            let argv = [jdk.argv("stacks/Unloads.java", flags), vec![CLASSES.to_string(), calls.to_string()]].concat();
            let (out, questions) = jump(script, &argv);
            let found = labelled(&out);
            for (class, stack) in &found {
                let methods = stack.managed();
                let expected = [&format!("{class}.inner"), &format!("{class}.run"), "Unloads.use", "Unloads.main"];
                assert!(methods.ends_with(&expected) && stack.is_whole(), "{class} {stack:#?}");
            }
            assert_eq!(found.iter().map(|(_, stack)| stack.count).sum::<i64>(), CLASSES as i64 * calls);
            assert!(questions < 20 * CLASSES, "{questions} questions with {flags:?}");
        }
    }
}

#[test]
fn python_functions_keep_their_own_names_when_their_code_is_freed() {
    let script = r#"pid$target:libc:access:entry /strstr(copyinstr(arg0), ".py:") != NULL/ {
        @[copyinstr(arg0), jstack()] = count(); } END { printa("\n%s%-4k%@d\n", @); }"#;
    let python = std::env::var("PYTHON").unwrap_or("/usr/bin/python3".into());
    let out = assert_like_breakpoints(script, &[&python, &fixture("stacks/frees.py")], 100);
    let found = labelled(&out);
    assert_eq!(found.iter().map(|(_, stack)| stack.count).sum::<i64>(), 4800);
    for (label, stack) in found {
        assert!(stack.managed()[0] == label && stack.managed()[1].starts_with("use ("), "{label} {stack:#?}");
    }
}
