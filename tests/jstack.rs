//! `jstack()` on real JVMs and on CPython, and the flags that rdtrace gives a JVM.

mod common;

use common::*;

const PYTHON: &str = "/usr/bin/python3";
const SAMPLES: i64 = 300;

/// Each JDK with each engine.
fn setups() -> impl Iterator<Item = (Jdk, &'static str)> {
    jdks().into_iter().flat_map(|jdk| ENGINES.map(|engine| (jdk.clone(), engine)))
}

fn start(jdk: &Jdk, name: &str, flags: &[&str], args: &[&str]) -> Process {
    let mut java = jdk.command(&format!("stacks/{name}.java"), flags).args(args).spawn();
    java.wait_for("ready");
    java
}

/// A script that takes stacks at `probe` while `condition` holds, and ends when it has `count` of them.
fn sampler(probe: &str, condition: &str, count: i64) -> String {
    format!("int n; {probe} /{condition}/ {{ @[jstack(200)] = count(); n++; }} {probe} /n >= {count}/ {{ exit(0); }}")
}

/// The stack of the fixture `Blocked` when `probe` next fires, which a line of input brings about.
fn next_stack(java: &mut Process, engine: &str, probe: &str) -> Stack {
    let script = format!(r#"BEGIN {{ printf("begun\n"); }} {probe} {{ jstack(200); exit(0); }}"#);
    let mut tracer = rdtrace(["-qn", &script, "-p", &java.pid().to_string()]).engine(engine).spawn();
    tracer.wait_for("begun");
    java.send("");
    let stack = stacks(tracer.finish().success()).remove(0);
    java.wait_for("ready");
    stack
}

#[track_caller]
fn assert_mostly(found: &[Stack], methods: &[&str]) {
    let (right, all) = (weight(found, |stack| stack.is_whole() && stack.managed() == methods), weight(found, |_| true));
    assert!(all >= SAMPLES && right * 10 >= all * 9, "{right} of {all} samples are right: {found:#?}");
}

#[test]
fn a_running_jvm_s_hot_loop_is_found_in_its_inlined_leaf() {
    for jdk in jdks() {
        // G1 is the default except on the smallest machines. -Xbatch has the loop compiled before it is announced.
        let java = start(&jdk, "Hot", &["-XX:+UseG1GC", "-Xbatch"], &[]);
        for engine in ENGINES {
            let script = sampler("profile-199", "1", SAMPLES);
            let out = rdtrace(["-qn", &script, "-p", &java.pid().to_string()]).engine(engine).run();
            assert_mostly(&stacks(out.success()), &["Hot.looping", "Hot.middle", "Hot.outer", "Hot.main"]);
            out.says("-XX:+DebugNonSafepoints");
        }
        // Only the frame that the others are inlined into is on the machine's stack.
        let script = sampler("profile-997", "1", 50).replace("jstack", "ustack");
        let found = stacks(rdtrace(["-qn", &script, "-p", &java.pid().to_string()]).run().success());
        assert_eq!(weight(&found, |stack| stack.managed().contains(&"Hot.looping")), 0, "{found:#?}");
    }
}

#[test]
fn an_inlined_leaf_that_a_running_jvm_has_no_record_of_is_not_taken_for_its_neighbour() {
    let flags = ["-Xbatch", "-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Neighbour::apart"];
    for jdk in jdks() {
        let flags = [&flags[..], &["-XX:+UnlockDiagnosticVMOptions", "-XX:-DebugNonSafepoints"]].concat();
        let java = start(&jdk, "Neighbour", &flags, &[]);
        let out = rdtrace(["-qn", &sampler("profile-997", "1", SAMPLES), "-p", &java.pid().to_string()]).run();
        let found = stacks(out.success());
        let with_leaf = |leaf| weight(&found, |stack| stack.managed().first() == Some(&leaf));
        assert!(with_leaf("Neighbour.brief") * 10 < SAMPLES, "{found:#?}");
        assert!((with_leaf("Neighbour.outer") + with_leaf("Neighbour.main")) * 2 > SAMPLES, "{found:#?}");
    }
}

#[test]
fn a_running_jvm_records_the_leaves_of_what_it_compiles_while_it_is_traced() {
    let methods = ["Hot.straight", "Hot.middle", "Hot.outer", "Hot.main"];
    for (jdk, engine) in setups() {
        let mut java = start(&jdk, "Hot", &["-Xbatch", "-XX:+UnlockDiagnosticVMOptions"], &["straight", "later"]);
        let pid = java.pid().to_string();
        let trace = |script: &str| rdtrace(["-qn", script, "-p", &pid]).engine(engine).spawn();
        let flag = || command(jdk.tool("jinfo")).args(["-flag", "DebugNonSafepoints", &pid]).run().success().to_owned();
        let ready = r#"int ready; BEGIN { printf("begun\n"); } syscall::write:entry /arg0 == 1/ { ready = 1; }"#;
        let mut tracer = trace(&format!("{ready} {}", sampler("profile-997", "ready", SAMPLES)));
        tracer.wait_for("begun");
        java.send("");
        assert_mostly(&stacks(tracer.finish().success()), &methods);
        assert_eq!(flag().trim(), "-XX:-DebugNonSafepoints");
        // The code keeps its records, though the flag is down again.
        let once = "wall-once { jstack(200); } tick-1ms { exit(0); }";
        let shows_leaf = || stacks(trace(once).finish().success()).iter().any(|stack| stack.managed() == methods);
        wait_until("a dump shows the leaf", shows_leaf);
    }
}

#[test]
fn a_started_jvm_s_leaf_is_found_even_without_a_safepoint() {
    for (jdk, engine) in setups() {
        let ready = r#"int ready; pid$target:libjava:Java_java_io_FileOutputStream_writeBytes:entry { ready = 1; }"#;
        let script = format!("{ready} {}", sampler("profile-997", "ready", 3 * SAMPLES));
        let argv = [jdk.argv("stacks/Hot.java", &["-Xbatch"]), vec!["straight".into()]].concat();
        let out = rdtrace(["-qn", &script, "-c", &command_line(argv)]).engine(engine).run();
        assert_mostly(&stacks(out.success()), &["Hot.straight", "Hot.middle", "Hot.outer", "Hot.main"]);
    }
}

#[test]
fn a_blocked_thread_agrees_with_the_jdk_s_jstack() {
    // A hidden class has an address in its name, which the two spell differently.
    let plain = |frame: &str| {
        let (class, method) = frame.rsplit_once('.').unwrap();
        format!("{}.{method}", class.split("+0x").next().unwrap().split("/0x").next().unwrap().replace('/', "."))
    };
    for jdk in jdks() {
        // With -Xcomp, the fixture's methods are compiled at their first call.
        for flags in [&[][..], &["-Xcomp", "-XX:CompileCommand=quiet", "-XX:CompileCommand=compileonly,Blocked*::*"]] {
            let mut java = start(&jdk, "Blocked", flags, &[]);
            let mut expected = Vec::new();
            wait_until("the main thread reads", || {
                let dump = command(jdk.tool("jstack")).arg(java.pid().to_string()).env("LC_ALL", "C.UTF-8").run();
                let main = dump.success().split("\n\n").find(|thread| thread.starts_with("\"main\"")).unwrap();
                expected =
                    main.lines().filter_map(|line| line.strip_prefix("\tat ")?.split('(').next()).map(plain).collect();
                expected[0].ends_with(".readBytes")
            });
            assert!(expected.contains(&"Blocked.größe".into()), "{expected:?}");
            for engine in ENGINES {
                for probe in ["syscall::read:entry /arg0 == 0/", "pid$target:libc:read:entry /arg0 == 0/"] {
                    let stack = next_stack(&mut java, engine, probe);
                    assert_eq!(stack.managed().into_iter().map(plain).collect::<Vec<_>>(), expected);
                    let outline = stack.outline();
                    assert!(outline.starts_with("libc < libjava.so`") && outline.ends_with(" < libc"), "{outline}");
                    assert!(outline.contains("<clinit> < [hotspot]`call_stub < libjvm.so`"), "{outline}");
                }
            }
        }
    }
}

#[test]
fn a_usdt_probe_has_the_stack_of_the_method_that_fired_it() {
    let script = r#"hotspot$target:::method-entry /copyinstr(arg3) == "serve"/ { jstack(200); }"#;
    for (jdk, engine) in setups() {
        let argv = jdk.argv("stacks/Blocked.java", &[]);
        let out = rdtrace(["-qn", script, "-c", &command_line(argv)]).engine(engine).run();
        let stack = stacks(out.success()).remove(0);
        assert_eq!(
            stack.managed()[..5],
            ["Blocked.serve", "Blocked.größe", "Blocked.größe", "Blocked.größe", "Blocked.größe"]
        );
        assert!(stack.frames[0].starts_with("libjvm.so`") && stack.is_whole(), "{stack:?}");
        assert_eq!(stack.managed().last(), Some(&"Blocked.main"));
    }
}

#[test]
fn samples_in_any_generated_code_are_right_or_marked() {
    let callers = |method: &str| match method {
        "Busy.main" => Some(&[][..]),
        "Busy.round" => Some(&["Busy.main"][..]),
        "Busy.fib" => Some(&["Busy.fib", "Busy.round"][..]),
        "Busy.fail" => Some(&["Busy.fail", "Busy.round"][..]),
        "Busy.many" | "Busy$A.area" | "Busy$B.area" | "Busy$C.area" => Some(&["Busy.round"][..]),
        _ => None,
    };
    let half_compiled = ["-XX:CompileCommand=quiet", "-XX:CompileCommand=exclude,*::area"];
    for jdk in jdks() {
        for flags in [&[][..], &["-Xint"], &["-XX:TieredStopAtLevel=3"], &half_compiled] {
            let java = start(&jdk, "Busy", flags, &[]);
            let script = sampler("profile-997", "1", 1000);
            let found = stacks(rdtrace(["-qn", &script, "-p", &java.pid().to_string()]).run().success());
            for stack in &found {
                let methods = stack.managed();
                let is_call = |pair: &[&str]| callers(pair[0]).is_none_or(|callers| callers.contains(&pair[1]));
                assert!(methods.windows(2).all(is_call), "{flags:?} {stack:#?}");
                let is_busy = methods.contains(&"Busy.round") && stack.is_whole();
                assert!(!is_busy || methods.last() == Some(&"Busy.main"), "{flags:?} {stack:#?}");
            }
            assert!(weight(&found, |stack| stack.managed().contains(&"Busy.round")) > 0, "{found:#?}");
            assert!(weight(&found, |stack| !stack.is_whole()) < 50, "{flags:?} {found:#?}");
        }
    }
}

#[test]
fn a_virtual_thread_has_its_frames_in_the_heap_and_its_carrier_s() {
    for jdk in jdks().iter().filter(|jdk| jdk.version >= 21) {
        for flags in [&[][..], &["-Xcomp", "-XX:CompileCommand=quiet", "-XX:CompileCommand=compileonly,Blocked*::*"]] {
            let mut java = start(jdk, "Blocked", flags, &["virtual"]);
            for engine in ENGINES {
                let stack = next_stack(&mut java, engine, "pid$target:libc:read:entry /arg0 == 0/");
                let methods = stack.managed();
                assert_eq!(methods.iter().filter(|method| **method == "Blocked.resumed").count(), 21, "{stack:#?}");
                assert!(methods.contains(&"java/lang/VirtualThread.run") && stack.is_whole(), "{stack:#?}");
                assert_eq!(methods.last(), Some(&"java/util/concurrent/ForkJoinWorkerThread.run"));
            }
        }
    }
}

#[test]
fn a_virtual_thread_that_waits_for_a_lock_keeps_its_frames() {
    let script = "pid$target:libjvm:ObjectMonitor::vthread_monitor_enter:entry { jstack(); }";
    // Before JDK 24, such a thread stays on its carrier.
    for jdk in jdks().iter().filter(|jdk| jdk.version >= 24) {
        for compiler in ["-Xint", "-XX:TieredStopAtLevel=1", "-XX:-TieredCompilation"] {
            let argv = jdk.argv("stacks/Contended.java", &["-Xbatch", compiler]);
            let stack = stacks(rdtrace(["-qn", script, "-c", &command_line(argv)]).run().success()).remove(0);
            assert!(
                stack.managed().starts_with(&["Contended.enter", "Contended.outer"]) && stack.is_whole(),
                "{compiler} {stack:#?}"
            );
            assert_eq!(stack.managed().last(), Some(&"java/util/concurrent/ForkJoinWorkerThread.run"));
        }
    }
}

#[test]
fn a_flag_that_the_command_line_turns_off_again_is_named() {
    let script = "hotspot$target:::method-entry, hotspot$target:::object-alloc { @ = count(); }";
    for jdk in jdks() {
        let argv = jdk.argv("stacks/Blocked.java", &["-XX:-DTraceMethodProbes"]);
        let out = rdtrace(["-qn", script, "-c", &command_line(argv)]).run();
        out.says("method-entry will not fire: this JVM runs without -XX:+DTraceMethodProbes");
        assert!(!out.stderr.contains("object-alloc will not fire"), "{}", out.stderr);
    }
}

#[test]
fn python_frames_lie_among_the_native_ones_of_their_own_thread() {
    let file = fixture("stacks/calls.py");
    let frame = |function: &str, line: u32| format!("{function} ({file}:{line})");
    for engine in ENGINES {
        for probe in ["syscall::getppid:entry", "pid$target:libc:getppid:entry"] {
            let script = format!("{probe} {{ jstack(); }}");
            let out = rdtrace(["-qn", &script, "-c", &command_line([PYTHON, &file])]).engine(engine).run();
            let [other, main] = &stacks(out.success())[..] else { panic!("{out:?}") };
            assert_eq!(other.managed()[..2], [frame("leaf", 7), frame("other", 22)]);
            assert!(other.managed()[2].starts_with("run (") && other.is_whole(), "{other:#?}");
            assert_eq!(
                main.managed(),
                [frame("leaf", 7), frame("größe", 12), frame("outer", 17), frame("<module>", 28)]
            );
            // `sorted` is written in C.
            let position = |wanted: String| main.frames.iter().position(|frame| *frame == wanted).unwrap();
            assert!(position(frame("größe", 12)) > position(frame("leaf", 7)) + 1, "{main:#?}");
            assert!(main.outline().starts_with("libc < ") && main.outline().ends_with("`_start"), "{main:#?}");
        }
    }
}

#[test]
fn python_s_function_entry_has_the_entered_function_on_top() {
    let file = fixture("stacks/calls.py");
    let script = r#"python$target:::function-entry /copyinstr(arg1) == "outer"/ { jstack(); }"#;
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &command_line([PYTHON, &file])]).engine(engine).run();
        assert_eq!(stacks(out.success())[0].managed(), [format!("outer ({file}:16)"), format!("<module> ({file}:28)")]);
    }
}
