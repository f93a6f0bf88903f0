//! `return` in a function that ends by jumping to another.

mod common;

use common::*;

/// Each function, with how many of its calls return.
const CALLS: [(&str, i64); 11] = [
    ("chain", 20),
    ("pointer", 20),
    ("library", 20),
    ("chosen", 20),
    ("vdso", 20),
    ("wide", 20),
    ("risky", 10),
    ("suspended", 3),
    ("even", 201),
    ("outer", 101),
    ("indexed", 300),
];

fn trace(engine: &str, script: &str, program: &str) -> String {
    let out = rdtrace(["-qn", script, "-c", program]).engine(engine).run();
    assert_eq!(out.stderr, "");
    out.success().into()
}

#[test]
fn each_call_returns_once_with_the_result_that_its_caller_gets() {
    let probes = CALLS.map(|(name, _)| format!("pid$target:a.out:{name}:return")).join(",");
    let script = format!(r#"{probes} {{ @sums["sum", probefunc] = sum(arg1); @[probefunc] = count(); }}"#);
    let ways: [&[&str]; 6] = [
        &[],
        &["-fcf-protection", "-Wl,-z,now,-z,ibtplt"],
        &["-fno-plt"],
        &["-no-pie", "-fno-pie"],
        &["-fuse-ld=mold"],
        &["-static"],
    ];
    for flags in ways {
        for engine in ENGINES {
            let counts = counts(&trace(engine, &script, &c("tails/tails.c", flags)));
            for (name, calls) in CALLS {
                let seen = [name.into(), format!("sum {name}")].map(|key| counts.get(&key).copied());
                assert_eq!(seen, [Some(calls), Some(counts[&format!("own {name}")])], "{name} {flags:?} {engine}");
            }
        }
    }
}

#[test]
fn a_chain_returns_from_the_inside_out_and_each_stack_begins_in_its_own_function() {
    let script = r#"pid$target:a.out:chain:entry /arg0 == 0/ { self->on = 1; }
        pid$target:a.out:chain:return, pid$target:a.out:middle:return, pid$target:a.out:last:return
        /self->on/ { printf("%s %d", probefunc, arg1); ustack(2); self->on = probefunc != "chain"; }"#;
    for engine in ENGINES {
        let out = trace(engine, script, &c("tails/tails.c", &[]));
        let order = ["last", "middle", "chain"];
        assert_eq!(Vec::from_iter(rows(&out).into_iter().filter(|row| row.1 == 10).map(|row| row.0)), order);
        let outlines = Vec::from_iter(stacks(&out).iter().map(Stack::outline));
        assert_eq!(outlines, order.map(|name| format!("tails`{name} < tails`main")), "{out}");
    }
}

#[test]
fn a_go_wrapper_returns_with_its_method_wherever_its_goroutine_has_gone() {
    let script = r#"pid$target:a.out:"main.(*Outer).Work":entry { self->inside++; }
        pid$target:a.out:"main.(*Inner).Work":return { self->done = 1; }
        pid$target:a.out:"main.(*Outer).Work":return /self->inside-- && self->done/ {
            @["calls"] = count(); @sums["sum"] = sum(arg1); self->done = 0;
        }"#;
    let plain = r#"pid$target:a.out:"main.(*Outer).Work":return { @["calls"] = count(); @sums["sum"] = sum(arg1); }"#;
    let ways: [&[&str]; 3] = [&[], &["-ldflags=-s -w"], &["-buildmode=pie"]];
    for (flags, script) in ways.into_iter().zip([script, plain, plain]) {
        let program = build(&[&["go", "build"], flags].concat(), "tails/wrappers.go", &[]);
        for engine in ENGINES {
            let counts = counts(&trace(engine, script, &program));
            assert_eq!(
                [counts["calls"], counts["sum"]],
                [counts["own calls"], counts["own sum"]],
                "{flags:?} {engine}"
            );
        }
    }
}

#[test]
fn functions_that_share_their_code_pair_their_own_entries_and_returns() {
    let program = c("tails/shared.c", &["-fno-builtin"]);
    let all = [("mempcpy", "mempcpy", 30), ("memcpy", "memcpy-or-memmove", 12), ("strspn", "strspn", 50)];
    for engine in ENGINES {
        for chosen in [&all[..], &all[..1], &all[1..2]] {
            let probes = Vec::from_iter(chosen.iter().map(|(name, ..)| format!("pid$target:libc:{name}:*[nt]*")));
            let script = format!(
                "pid$target:a.out:main:entry {{ self->in = 1; }} pid$target:a.out:main:return {{ self->in = 0; }}
                {} /self->in/ {{ @[probefunc, probename] = count(); }}",
                probes.join(",")
            );
            let counts = counts(rdtrace(["-qn", &script, "-c", &program]).engine(engine).run().success());
            let pair = |&(_, name, calls): &(_, &str, _)| ["entry", "return"].map(|at| (format!("{name} {at}"), calls));
            assert_eq!(counts, chosen.iter().flat_map(pair).collect(), "{engine}");
        }
    }
}

/// The count of the returns of `function`, and the sum of its results.
fn returns(function: &str) -> String {
    format!(
        r#"pid$target:a.out:"{function}":return {{ @[probefunc] = count(); @sums["sum", probefunc] = sum(arg1); }}"#
    )
}

#[test]
fn a_call_that_was_abandoned_does_not_return_with_a_later_one() {
    let wrapper = "main.(*Outer).Work";
    let cases = [
        (c("tails/abandoned.c", &[]), "risky", [10, 10]),
        (c("tails/abandoned.c", &["-fcf-protection"]), "risky", [10, 10]),
        (c("tails/abandoned.c", &[]), "ping", [10, 50]),
        (c("tails/loops.c", &[]), "to_table", [10, 50]),
        (c("tails/loops.c", &[]), "to_cold", [10, 50]),
        (c("tails/loops.c", &[]), "to_landing", [10, 50]),
        (c("tails/signals.c", &[]), "faulting", [20, 30]),
        (c("tails/signals.c", &["-DMOVED"]), "faulting", [20, 30]),
        (go("tails/panics.go"), wrapper, [10, 10]),
    ];
    for (program, function, expected) in cases {
        for engine in ENGINES {
            let counts = counts(&trace(engine, &returns(function), &program));
            assert_eq!([counts[function], counts[&format!("sum {function}")]], expected, "{function} {engine}");
        }
    }
}

#[test]
fn a_call_that_a_timer_has_cut_short_does_not_return_with_a_later_one() {
    // With a probe in the caller, its patch must be replaced to hook the call.
    for more in ["", "pid$target:a.out:attempt:entry {}"] {
        for engine in ENGINES {
            let counts = counts(&trace(engine, &(returns("timed") + more), &c("tails/signals.c", &[])));
            assert!(counts["timed"] > 0);
            assert_eq!(counts["sum timed"], counts["timed"], "{engine} {more}");
        }
    }
}

#[test]
fn a_call_that_a_timer_has_cut_short_in_a_recursion_does_not_return_with_a_later_one() {
    for engine in ENGINES {
        let counts = counts(&trace(engine, &returns("to_nested"), &c("tails/signals.c", &[])));
        assert_eq!(counts["sum to_nested"], counts["to_nested"], "{engine}");
    }
}

#[test]
fn a_call_from_generated_code_returns_only_if_the_handler_that_interrupts_it_is_seen_to() {
    // Each has the count of the returns, the sum of their results, and how many are left out for doubt.
    let cases =
        [("plain", 6, 9, 0), ("nests", 6, 9, 0), ("forks", 9, 15, 0), ("lingers", 3, 3, 3), ("diverts", 6, 9, 3)];
    for (how, count, sum, missed) in cases {
        for engine in ENGINES {
            let program = format!("{} {how}", c("tails/unhookable.c", &[]));
            let out = rdtrace(["-qn", &returns("faulting"), "-c", &program]).engine(engine).run();
            let counts = counts(out.success());
            let reported = out.stderr.lines().map(|line| {
                let before = line.split_once(" missed firing").expect(line).0;
                before.rsplit(' ').next().unwrap().parse::<i64>().unwrap()
            });
            let seen = [counts["faulting"], counts["sum faulting"], reported.sum()];
            assert_eq!(seen, [count, sum, missed], "{how} {engine} {out:?}");
        }
    }
}

#[test]
fn a_jump_to_generated_code_returns_when_its_caller_goes_on() {
    let stack = "pid$target:a.out:enter:return /arg1 == 2 || arg1 == 100/ { ustack(2); }";
    for flags in [&[][..], &["-fcf-protection", "-no-pie"]] {
        let program = c("tails/generated.c", flags);
        for engine in ENGINES {
            // With `onward` probed, the generated code leads back to code that is followed.
            for more in [String::new(), returns("onward")] {
                let counts = counts(&trace(engine, &(returns("enter") + &more), &program));
                assert_eq!([counts["enter"], counts["sum enter"]], [60, counts["own sum"]], "{engine} {more}");
                assert_eq!(counts.get("onward").copied(), (!more.is_empty()).then_some(20));
            }
            let outlines = Vec::from_iter(stacks(&trace(engine, stack, &program)).iter().map(Stack::outline));
            assert_eq!(outlines, ["attempt", "main"].map(|it| format!("generated`enter < generated`{it}")), "{engine}");
        }
    }
}

#[test]
fn a_call_that_forks_returns_in_both_processes() {
    for engine in ENGINES {
        let counts = counts(&trace(engine, &returns("split"), &c("tails/forks.c", &[])));
        assert_eq!([counts["split"], counts["sum split"]], [10, 5], "{engine}");
    }
}

#[test]
fn a_call_returns_in_whichever_thread_its_coroutine_has_gone_to() {
    let (program, script) = (c("tails/fibers.c", &[]), returns("moving") + &returns("tock"));
    for (how, chains) in [("busy", 100), ("relay", 100), ("inner", 100), ("forked", 200)] {
        for engine in ENGINES {
            let counts = counts(&trace(engine, &script, &format!("{program} {how}")));
            let seen = ["moving", "sum moving", "tock", "sum tock"].map(|key| counts.get(key).copied());
            assert_eq!(seen, [1000, 4500, 30 * chains, 60 * chains].map(Some), "{how} {engine}");
        }
    }
}

#[test]
fn a_loop_back_to_the_first_instruction_is_no_new_call() {
    // Each has its calls and its returns, which differ by the calls that end in a `longjmp`.
    let functions = [
        ("by_table", 30, 20),
        ("by_cold", 30, 20),
        ("by_landing", 30, 20),
        ("by_branch", 10, 10),
        ("by_pointers", 10, 10),
        ("by_pointer", 55, 55),
        ("by_case", 10, 10),
        ("by_cases", 10, 10),
    ];
    let entries = "pid$target:a.out:by_*:entry { @[probefunc, probename] = count(); }";
    let pairs = &format!("pid$target:a.out::return, {entries}");
    for flags in [&[][..], &["-no-pie", "-fno-pie"], &["-rdynamic", "-s"]] {
        for engine in ENGINES {
            for script in [entries, pairs] {
                let counts = counts(&trace(engine, script, &c("tails/loops.c", flags)));
                for (function, calls, returns) in functions {
                    let seen = ["entry", "return"].map(|name| counts.get(&format!("{function} {name}")).copied());
                    let expected = [Some(calls), (script == pairs).then_some(returns)];
                    assert_eq!(seen, expected, "{function} {flags:?} {engine} {script}");
                }
            }
        }
    }
}

#[test]
fn the_calls_of_many_suspended_coroutines_go_to_the_table_and_those_of_a_recursion_do_not() {
    for (how, moves) in [("up", true), ("down", true), ("nested", false)] {
        for engine in ENGINES {
            let (folder, program) = (scratch(), format!("{} 2000 {how}", c("tails/crowd.c", &[])));
            let log = folder.path().join("log");
            let out =
                rdtrace(["-qn", &returns("waiting"), "-c", &program]).engine(engine).env("RDTRACE_LOG", &log).run();
            let counts = counts(out.success());
            assert_eq!([counts["waiting"], counts["sum waiting"]], [2000, 6000], "{how} {engine}");
            assert_eq!(std::fs::read_to_string(log).unwrap().contains("lose their homes"), moves, "{how} {engine}");
        }
    }
}
