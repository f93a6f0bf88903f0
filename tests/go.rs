//! `pid` probes on the Go functions that do not keep to Go's usual convention.

mod common;

use common::*;

/// Gives `check` the output of `script` on each engine, with each way of linking the fixture.
fn trace(script: impl Fn(&str) -> String, check: impl Fn(&str, &str)) {
    let folder = scratch();
    let program = folder.path().join("assembly");
    for (flag, suffix) in [("-buildmode=exe", ".abi0"), ("-ldflags=-s -w", ""), ("-buildmode=pie", ".abi0")] {
        // Only a whole package can have assembly.
        let compile = command("go").args(["build", "-buildvcs=false", flag, "-o"]).arg(&program);
        compile.current_dir(fixture("assembly")).env("GOCACHE", GO_CACHE).run().success();
        for engine in ENGINES {
            let out = rdtrace(["-qn", &script(suffix), "-c"]).arg(&program).engine(engine).run();
            assert_eq!(out.stderr, "", "{flag} {engine}");
            check(out.success(), &format!("{flag} {engine}"));
        }
    }
}

#[test]
fn assembly_has_its_arguments_and_its_result_on_the_stack() {
    let script = |suffix: &str| {
        format!(
            r#"pid$target:a.out:main.mix{suffix}:entry {{
                @["calls"] = sum(1); @["a"] = sum(arg0); @["b"] = sum(arg1); @["c"] = sum(arg2);
                @[copyinstr(arg3, arg4)] = sum(1);
            }}
            pid$target:a.out:main.mix{suffix}:return {{ @["mixed"] = sum(arg1); }}
            pid$target:a.out:main.forward{suffix}:return {{ @["forwarded"] = sum(arg1); }}
            pid$target:a.out:main.triple:entry {{ @["tripled"] = sum(arg0); }}"#
        )
    };
    trace(script, |out, way| {
        let counts = counts(out);
        let seen =
            ["calls", "a", "b", "c", "four", "tripled", "mixed", "forwarded"].map(|key| counts.get(key).copied());
        let total = counts["own total"];
        assert_eq!(seen, [50, 25 * 26, 100, 50_000, 50, 50_000, total, total / 2].map(Some), "{way}");
    });
}

#[test]
fn the_runtime_s_own_assembly_is_read_though_it_may_be_undescribed() {
    let script = |suffix: &str| {
        format!(
            r#"pid$target:a.out:runtime.rtsigprocmask{suffix}:entry {{ @["how"] = max(arg0); @["size"] = max(arg3); }}
            pid$target:a.out:runtime.nanotime1{suffix}:return {{ @["stale"] = max((long)timestamp - arg1 > 10000000000); }}"#
        )
    };
    trace(script, |out, way| assert_eq!(["how", "size", "stale"].map(|key| counts(out)[key]), [2, 8, 0], "{way}"));
}

#[test]
fn a_function_that_is_called_in_its_middle_has_an_entry_for_each_return() {
    let script = r#"pid$target:a.out:runtime.duff*:entry { @[probefunc, "open"] = sum(1); }
        pid$target:a.out:runtime.duff*:return { @[probefunc, "open"] = sum(-1); }
        pid$target:a.out:main.wipe:entry, pid$target:a.out:main.duplicate:entry { self->inside = 1; }
        pid$target:a.out:runtime.duff*:entry /self->inside/ { @stacks[ustack(3)] = count(); self->inside = 0; }"#;
    trace(
        |_| script.into(),
        |out, way| {
            let (rows, found) = (rows(out), stacks(out));
            for (function, caller) in [("runtime.duffzero", "main.wipe"), ("runtime.duffcopy", "main.duplicate")] {
                assert!(rows.contains(&(format!("{function} open"), 0)), "{way}: {out}");
                let outline = format!("assembly`{function} < assembly`{caller} < assembly`main.main");
                assert_eq!(weight(&found, |stack| stack.outline() == outline), 25, "{way}: {out}");
            }
        },
    );
}
