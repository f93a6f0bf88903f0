//! What a target must not notice, and what it must not be able to do to the tracer.

mod common;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;

use common::*;

fn status(pid: i32, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().to_owned()
}

fn resident_kilobytes(pid: i32) -> u64 {
    status(pid, "VmRSS").parse().unwrap()
}

#[test]
fn registers_flags_signals_and_descriptors_are_as_they_were() {
    let script = "check*:::text { @t[copyinstr(arg1)] = sum(timestamp); } check*::: { @[probename] = count(); n++; }
        check*:::handler { @s[ustack()] = count(); } END { trunc(@t); trunc(@s); }";
    for engine in ENGINES {
        let mut target = ready("selfcheck.c", &[]);
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), target.pid());
        for _ in 0..10 {
            target.send("");
            assert_eq!(target.wait_for("ok"), "ok 1 0");
        }
        let out = tracer.interrupt();
        assert_eq!(Vec::from_iter(counts(out.success()).keys()), ["child", "guarded", "handler", "registers", "text"]);
        assert_eq!(out.stderr, "");
        target.send("");
        assert_eq!(target.wait_for("ok"), "ok 0 0");
    }
}

#[test]
fn a_bad_string_is_an_error_that_the_program_never_sees() {
    let script = r#"pointers*:::text { this->what = copyinstr(arg0); @[this->what, strlen(copyinstr(arg1)), "ok"] = count(); }
        ERROR { @[this->what, 0, "error"] = count(); }"#;
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &c("safety/pointers.c", &[])]).engine(engine).run();
        assert!(out.success().starts_with("survived"), "{out:?}");
        let fixed = [("untouched 0 ok", 1), ("across 9 ok", 1), ("before 7 ok", 8), ("gone 0 error", 8)];
        let errors = ["unended", "null", "kernel"].map(|what| (format!("{what} 0 error"), 1));
        let last = (0..20).map(|length| (format!("last {length} ok"), 1));
        let expected =
            fixed.map(|(key, count)| (key.to_owned(), count)).into_iter().chain(errors).chain(last).collect();
        assert_eq!(counts(&out.stdout), expected, "{engine}");
    }
}

#[test]
fn a_fault_in_a_moved_instruction_is_at_the_programs_own_address_and_fires_nothing_twice() {
    for engine in ENGINES {
        let script = "pid$target:a.out:fetch:entry { @ = count(); }";
        let out = rdtrace(["-qn", script, "-c", &c("safety/faults.c", &[])]).engine(engine).run();
        assert_eq!(out.success().trim(), "150", "{engine}");
    }
}

#[test]
fn a_thread_that_is_cancelled_in_a_moved_system_call_runs_its_destructors() {
    // An empty name is every instruction. Newer C libraries make all these calls in one place.
    let script =
        "pid$target:libc:read:, pid$target:libc:poll:, pid$target:libc:pause:, pid$target:libc:*syscall_cancel*:";
    for engine in ["auto", "breakpoint"] {
        let out = rdtrace(["-qZn", script, "-c", &cxx("safety/cancel.cpp", &[])]).engine(engine).run();
        assert_eq!(counts(out.success())["destroyed"], 3, "{engine}");
    }
}

#[test]
fn a_push_under_a_breakpoint_works_on_a_stack_that_must_grow_or_is_private() {
    for (engine, private) in ENGINES.into_iter().flat_map(|engine| [(engine, ""), (engine, "private")]) {
        let target = format!("{} {private}", c("safety/deep.c", &[]));
        let out = rdtrace(["-n", "pid$target:a.out:down:entry { @ = count(); }", "-c", &target]).engine(engine);
        assert_eq!(counts(out.unprivileged().run().says("has exited").success())[""], 10_000);
    }
}

#[test]
fn a_process_that_is_not_dumpable_is_let_go_when_it_forks() {
    let (program, script) = (c("safety/private.c", &[]), "private*:::tick { @ = count(); }");
    let out = rdtrace(["-qn", script, "-c", &program]).unprivileged().stdin("\n").run();
    assert!(out.says("not dumpable").success().contains("finished") && counts(&out.stdout)[""] == 2, "{out:?}");

    let mut target = command(&program).unprivileged().spawn();
    target.wait_for("ready");
    let tracer = attach(rdtrace(["-qn", script]).unprivileged(), target.pid());
    target.send("");
    assert!(target.finish().success().contains("finished"));
    assert_eq!(counts(tracer.finish().says("not dumpable").success())[""], 2);
}

#[test]
fn release_leaves_only_the_shared_part_of_the_span() {
    let target = ready("selfcheck.c", &[]);
    for _ in 0..2 {
        attach(rdtrace(["-qn", "check*::: { n++; }"]), target.pid()).interrupt().success();
        let smaps = fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
        let lines = Vec::from_iter(smaps.lines());
        let shared = lines.windows(2).filter(|pair| pair[0].contains("memfd:rdtrace"));
        assert_eq!(Vec::from_iter(shared.map(|pair| pair[1].split_whitespace().nth(1).unwrap())), ["320"]);
    }
}

#[test]
fn data_just_below_a_stack_pointer_is_kept() {
    for engine in ENGINES {
        let mut target = ready("below.c", &[]);
        let script = "pid$target:libc:malloc:entry {} profile-997 /++samples == 20/ { exit(0); }";
        attach(rdtrace(["-qn", script]).engine(engine), target.pid()).finish().success();
        target.send("");
        target.finish().success();
    }
}

#[test]
fn job_control_works_on_a_target() {
    for engine in ENGINES {
        let mut target = ready("selfcheck.c", &[]);
        let pid = target.pid();
        let is_stopped = || ["T", "t"].contains(&status(pid, "State").as_str());
        let script = || rdtrace(["-qn", "check*::: { @ = count(); }"]).engine(engine);
        let mut tracer = attach(script(), pid);
        for reattach in [false, true, false] {
            target.signal(Signal::SIGSTOP);
            target.send("");
            wait_until("the target has stopped", is_stopped);
            if reattach {
                tracer.interrupt().success();
                wait_until("the target has stopped again", || status(pid, "State") == "T");
                tracer = attach(script(), pid);
                wait_until("the target is still stopped", is_stopped);
            }
            target.signal(Signal::SIGCONT);
            assert!(target.wait_for("ok").starts_with("ok 1"));
        }
        assert!(counts(tracer.interrupt().success())[""] > 0);
    }
}

#[test]
fn a_command_keeps_its_input_its_process_group_and_its_signals() {
    let report = "grep -E 'Sig(Blk|Ign)|NSpgid' /proc/self/status; ulimit -n; ls /proc/self/fd; cat";
    let plain = command("sh").args(["-c", report]).stdin("input\n").run();
    let traced = rdtrace(["-qZn", "none*:::", "-c", &command_line(["sh", "-c", report])]).stdin("input\n").run();
    let but_group = |out: &Output| {
        out.success().lines().filter(|line| !line.is_empty() && !line.contains("pgid")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(but_group(&traced), but_group(&plain));

    let mut tracer = rdtrace(["-qZn", "none*:::", "-c", "sh -c 'echo $$; read line'"]).spawn();
    let child = tracer.wait_for("").parse().unwrap();
    assert_eq!(status(child, "NSpgid"), status(tracer.pid(), "NSpgid"));
}

/// The kernel hangs up a group with a stopped member when its last tie to another group of the session goes.
#[test]
fn the_end_of_a_command_hangs_up_no_one_in_a_services_process_group() {
    let service = r#"sleep 1000 & kill -STOP $!; until grep -q stopped /proc/$!/status; do :; done
        "$0" -qZn none:::none -c true; grep State /proc/$!/status; kill -KILL $!"#;
    let out = command("setsid").args(["--wait", "sh", "-c", service, env!("CARGO_BIN_EXE_rdtrace")]).run();
    assert!(out.success().contains("stopped"), "{out:?}");
}

#[test]
fn a_thousand_threads_and_a_stream_of_short_ones_take_flat_memory() {
    let script = "crowd*:::visit /!self->seen/ { self->seen = 1; @ = count(); }";
    for engine in ENGINES {
        let mut target = ready("crowd.c", &["1000", "1"]);
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), target.pid());
        target.step();
        assert_eq!(counts(tracer.interrupt().success())[""], 1000);

        let rounds = if engine == "jump" { 1250 } else { 125 };
        let mut target = ready("crowd.c", &["8", &rounds.to_string()]);
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), target.pid());
        let pids = [target.pid(), tracer.pid(), tracer.children()[0]];
        target.step();
        let before = pids.map(resident_kilobytes);
        (0..9).for_each(|_| target.step());
        let after = pids.map(resident_kilobytes);
        assert!(before.iter().zip(after).all(|(before, after)| after < before + 1024), "{before:?} {after:?}");
        assert_eq!(counts(tracer.interrupt().success())[""], 80 * rounds);
    }
}

#[test]
fn a_seccomp_filter_never_kills_the_target() {
    let (fatal, harmless) = (libc::SYS_memfd_create.to_string(), libc::SYS_reboot.to_string());
    let (script, program) = ("filtered*:::tick { @[\"ticks\"] = count(); }", c("safety/filtered.c", &[]));
    for when in ["early", "late"] {
        let out = rdtrace(["-qn", script, "-c", &command_line([&program, &fatal, when])]).stdin("\n").run();
        assert_eq!(counts(out.says("using breakpoints").says("seccomp").success())["ticks"], 900, "{when}");
    }
    let attached = |engine, arguments: &[&str]| {
        let mut target = ready("filtered.c", arguments);
        let pid = target.pid().to_string();
        let mut tracer =
            rdtrace(["-qn", script, "-n", r#"BEGIN { printf("on\n"); }"#, "-p", &pid]).engine(engine).spawn();
        if engine == "breakpoint" || arguments[1] == "late" {
            tracer.wait_for("on");
        } else {
            wait_until("rdtrace has refused", || !tracer.is_running());
        }
        target.step();
        target.finish().success();
        tracer.finish()
    };
    for when in ["early", "late"] {
        attached("auto", &[&fatal, when]).exits(1).says("seccomp").says("-x engine=breakpoint");
        assert_eq!(counts(attached("breakpoint", &[&fatal, when]).success())["ticks"], 900, "{when}");
    }
    // Only a privileged tracer can read a filter, as it must before it maps anything into the child.
    let can_read = nix::unistd::geteuid().is_root() && status(std::process::id() as i32, "Seccomp:") == "0";
    assert_eq!(attached("auto", &[&harmless, "late"]).stderr.is_empty(), can_read);

    // As in a container, where rdtrace has the same filter as its target.
    for (forbidden, engine, code) in [(&harmless, "jump", 0), (&libc::SYS_madvise.to_string(), "jump", 1)] {
        let target = command_line([&c("fire.c", &[]), "0", "0"]);
        let inside = [forbidden, "early", env!("CARGO_BIN_EXE_rdtrace"), "-n", "fire*:::tick", "-c", &target];
        command(c("safety/filtered.c", &[])).args(inside).args(["-x", &format!("engine={engine}")]).run().exits(code);
    }
}

#[test]
fn a_set_id_program_keeps_its_privilege() {
    let folder = scratch();
    let program = folder.path().join("id");
    // Debian's `chage` is set-gid, and so serves a user who cannot make a set-uid program for another.
    let (line, expected) = if nix::unistd::geteuid().is_root() {
        command("cp").arg("/usr/bin/id").arg(&program).run().success();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o4755)).unwrap();
        (format!("{} -u", program.display()), "0")
    } else {
        ("chage -l $(id -un)".into(), "Last password change")
    };
    let out =
        rdtrace(["-qZn", "none*:::", "-c", &command_line(["sh", "-c", &format!("{line}; true")])]).unprivileged().run();
    assert!(out.says("set-id").success().starts_with(expected), "{out:?}");
}

#[test]
fn a_program_that_cannot_be_read_keeps_its_privilege_its_arguments_and_its_environment() {
    let folder = scratch();
    let program = folder.path().join("shell");
    command("cp").arg("/bin/bash").arg(&program).run().success();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o4111)).unwrap();
    let line = format!("WORD=last {} -pc 'echo $EUID $# $2 $WORD' shell '' second; true", program.display());
    for engine in ENGINES {
        let arguments = ["-qn", "syscall::getppid:entry {}", "-c", &command_line(["sh", "-c", &line])];
        let out = rdtrace(arguments).engine(engine).unprivileged().run();
        assert_eq!(out.says("not readable").success().trim(), format!("{} 2 second last", nix::unistd::geteuid()));
    }
}

#[test]
fn a_stalled_reader_costs_only_counted_records() {
    const FIRINGS: u64 = 400_000;
    for engine in ENGINES {
        let firings = if engine == "jump" { FIRINGS } else { FIRINGS / 10 };
        let mut target = command(c("fire.c", &[])).args(["2", &(firings / 2).to_string(), "wait"]).spawn();
        target.wait_for("ready");
        let (reader, writer) = std::io::pipe().unwrap();
        // Some 30 MB in all, which is more than every buffer on the way holds.
        let padding = "x".repeat(30_000_000 / firings as usize);
        let script = format!(
            r#"BEGIN {{ printf("attached\n"); }} fire*:::tick {{ printf("%s\n", strjoin(copyinstr(arg2), "{padding}")); }}"#
        );
        let tracer = rdtrace(["-qn", &script, "-p", &target.pid().to_string()]).engine(engine).spawn_to(writer);
        let mut lines = BufReader::new(reader).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "attached");
        target.send("");
        target.wait_for("done");
        tracer.signal(Signal::SIGINT);
        let printed = lines.filter(|line| !line.is_empty()).count() as u64;
        let out = tracer.finish();
        let number = |line: &str| line.split(' ').find_map(|word| word.parse::<u64>().ok());
        let dropped: u64 = out.stderr.lines().filter(|line| line.contains("drop")).filter_map(number).sum();
        assert!(dropped > 0 && printed + dropped == firings, "{printed} printed on {engine}\n{}", out.stderr);
    }
}

#[test]
fn garbage_in_shared_memory_cannot_hurt_the_tracer_or_reach_another_process() {
    let script = r#"scribble*:::tick { @a[arg0, copyinstr(arg1)] = quantize(arg0); self->a[arg0] = 1; g[arg0] = "x"; }
        scribble*:::tick /arg0 % 100 == 0/ { printf("%s %d\n", copyinstr(arg1), arg0); ustack(); }
        tick-5ms { n += strlen(g[7]); trunc(@a); } fire*:::tick { @honest["honest"] = count(); }"#;
    for seed in 1..=6 {
        let mut honest = command(c("fire.c", &[])).args(["1", "777", "wait"]).spawn();
        honest.wait_for("ready");
        let mut target = ready("scribble.c", &[&seed.to_string()]);
        let tracer = attach(rdtrace(["-qn", script, "-p", &honest.pid().to_string()]).engine("jump"), target.pid());
        (0..30).for_each(|_| target.step());
        honest.send("");
        honest.wait_for("done");
        let out = tracer.interrupt();
        assert!(out.success().lines().any(|line| line.split_whitespace().eq(["honest", "777"])), "{}", out.stderr);

        let inodes = rows(target.finish().success());
        let of = |who: &str| inodes.iter().filter(|row| row.0 == who).map(|row| row.1).collect::<Vec<_>>();
        assert!(
            !of("inode child").is_empty() && of("inode child").iter().all(|inode| !of("inode parent").contains(inode))
        );
    }
}

#[test]
fn postgresql_counts_equal_pgbenchs() {
    let postgres = Postgres::start();
    postgres.client("pgbench").args(["-i", "-q"]).run().success();
    let script = r#"postgresql*:::query-start /strstr(copyinstr(arg0), "SELECT abalance") != NULL/ { @ = count(); }"#;
    for engine in ENGINES {
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), postgres.pid());
        for options in [["-t", "500", "-n"], ["-t", "10", "-nC"]] {
            postgres.client("pgbench").args(["-S", "-c", "4", "-j", "2"]).args(options).run().success();
        }
        assert_eq!(counts(tracer.interrupt().success())[""], 4 * 510);
    }
}

#[test]
fn a_process_with_little_or_locked_memory_is_not_burdened() {
    let script = || rdtrace(["-qn", "python*:::audit { @ = count(); }"]);
    let start = |setup: &str| {
        let program =
            format!("import ctypes, resource, sys; {setup}; print('ready', flush=True); input(); sys.audit('x')");
        let mut target = command("/usr/bin/python3").args(["-Sc", &program]).spawn();
        target.wait_for("ready");
        target
    };
    let limit = "size = int(open('/proc/self/statm').read().split()[0]) * 4096 + (4 << 20)";
    let mut target = start(&format!("{limit}; resource.setrlimit(resource.RLIMIT_AS, (size, size))"));
    script().args(["-p", &target.pid().to_string()]).run().exits(1).says("ulimit -v").says("-x engine=breakpoint");
    target.send("");
    target.finish().success();

    // MCL_FUTURE, and then something for it to lock.
    let mut target = start("assert ctypes.CDLL(None).mlockall(2) == 0; kept = bytearray(1 << 18)");
    let before = resident_kilobytes(target.pid());
    let tracer = attach(script(), target.pid());
    assert!(resident_kilobytes(target.pid()) < before + 4096);
    target.send("");
    assert!(counts(tracer.finish().success())[""] > 0);
}
