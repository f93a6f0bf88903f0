//! The `syscall`, `proc` and `profile` providers.

mod common;

use std::collections::BTreeMap;

use common::*;

fn trace(engine: &str, script: &str, shell: &str) -> Output {
    rdtrace(["-qn", script, "-c", &command_line(["sh", "-c", shell])]).engine(engine).run()
}

#[test]
fn system_call_counts_equal_straces() {
    let shell = "exec ls -lR /usr/include/linux >/dev/null";
    let strace = command("strace").args(["-f", "-qq", "sh", "-c", shell]).run();
    let mut expected = BTreeMap::new();
    strace
        .stderr
        .lines()
        .for_each(|line| *expected.entry(line.split('(').next().unwrap().to_owned()).or_insert(0) += 1);
    for engine in ENGINES {
        // The agent's own calls, made here to read strings, are not the program's.
        let script = "syscall:::entry { @[probefunc] = count(); } pid$target:libc:opendir:entry { self->name = copyinstr(arg0); }";
        let mut counts =
            counts(rdtrace(["-Zqn", script, "-c", &command_line(["sh", "-c", shell])]).engine(engine).run().success());
        // Whether a library's alignment needs trimming depends on where it lands.
        counts.insert("munmap".into(), expected["munmap"]);
        assert_eq!(counts, expected, "{engine}");
    }
}

#[test]
fn a_return_has_the_result_and_errno() {
    let script = r#"syscall::openat:entry /strstr(copyinstr(arg1), "/dev/") != NULL/ { self->path = copyinstr(arg1); }
        syscall::openat:return /self->path != NULL/ { printf("%s %d %d\n", self->path, arg0, errno); self->path = 0; }"#;
    let out = trace("auto", script, "cat /dev/null /dev/missing; true");
    assert!(out.success().contains("/dev/null 3 0\n/dev/missing -1 2\n"), "{out:?}");
}

#[test]
fn a_call_that_the_tracer_interrupts_fires_once() {
    let script = "syscall::epoll_wait:, syscall::clock_nanosleep: { @[probefunc, probename, errno] = count(); } waits*:::woke {}";
    let target = command_line([&c("safety/waits.c", &[]), "300"]);
    let out = rdtrace(["-qn", script, "-c", &target]).stdin("\n\n\n").run();
    let fired: Vec<_> = counts(out.success()).into_iter().filter(|(key, _)| !key.starts_with("waited")).collect();
    let once = ["clock_nanosleep entry 0", "clock_nanosleep return 0", "epoll_wait entry 0", "epoll_wait return 0"];
    assert_eq!(fired, once.map(|key| (key.to_owned(), 1)));
}

#[test]
fn the_life_of_a_child_is_told_in_order() {
    let script = r#"proc::: /pid != $target || probename == "create"/ { printf("%s %s\n", probename, execname); }
        proc:::exec /pid != $target/ { printf("path %s\n", args[0]); } proc:::exit /pid != $target/ { printf("status %d\n", arg1); }"#;
    let expected = "create sh\nstart sh\nlwp-start sh\nexec sh\npath /bin/false\nexec-success false\nlwp-exit false\n\
        exit false\nstatus 1\nsignal-send false\n\n";
    for engine in ENGINES {
        assert_eq!(trace(engine, script, "/bin/false; true").success(), expected);
    }
}

#[test]
fn curpsinfo_agrees_with_what_the_process_says_of_itself() {
    let program = "import os; \
        print(os.geteuid(), os.getegid(), os.getpgrp(), os.getsid(0), 1, 4, 'last', flush=True); os.umask(0)";
    let script = r#"syscall::umask:entry /curpsinfo->pr_size > curpsinfo->pr_rssize && curpsinfo->pr_rssize > 1000/ {
        printf("%d %d %d %d %d %d %s\n", curpsinfo->pr_euid, curpsinfo->pr_egid, curpsinfo->pr_pgid, curpsinfo->pr_sid,
            curpsinfo->pr_nlwp, curpsinfo->pr_argc, copyinstr(((uintptr_t *)curpsinfo->pr_envp)[-2]));
    }"#;
    for engine in ENGINES {
        let python = command_line(["/usr/bin/python3", "-Sc", program, "last"]);
        let out = rdtrace(["-qn", script, "-c", &python]).engine(engine).unprivileged().run();
        let lines: Vec<_> = out.success().trim().lines().collect();
        assert!(matches!(lines[..], [own, traced] if own == traced), "{out:?}");
    }
}

#[test]
fn a_signal_belongs_to_its_sender() {
    let script = "proc:::signal-send /args[2] == SIGUSR1/ { @[execname, args[1]->pr_pid == $target, args[1]->pr_fname] = count(); }";
    let out = trace("auto", script, "trap '' USR1; /usr/bin/python3 -Sc 'import os; os.kill(os.getppid(), 10)'; true");
    assert_eq!(rows(out.success()), [("python3 1 sh".into(), 1)]);
}

#[test]
fn a_sender_in_a_container_is_not_mistaken_for_the_process_with_its_number_outside() {
    let script = "proc:::signal-send /args[1]->pr_fname == \"python3\"/ { @[execname, args[2]] = count(); }";
    let program = "import signal, subprocess; signal.signal(10, lambda *_: None); \
        subprocess.run(['sh', '-c', 'kill -USR1 $PPID']); \
        signal.signal(14, lambda *_: None); signal.setitimer(0, 0.001)\n\
        while signal.getitimer(0)[0]: pass";
    let container = ["unshare", "--map-current-user", "--pid", "--fork", "/usr/bin/python3", "-Sc", program];
    let out = rdtrace(["-qn", script, "-c", &command_line(container)]).run();
    assert_eq!(Vec::from_iter(counts(out.success()).keys()), ["python3 14", "sh 10", "sh 17"]);
}

#[test]
fn profile_samples_running_threads_and_leaves_sleeping_ones_alone() {
    let switches = |pid: i32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.lines().find(|line| line.starts_with("voluntary")).unwrap().to_owned()
    };
    let script = "profile-997 { @[tid == pid, ufunc(arg1)] = count(); } profile-997 /++n % 100 == 0/ { printf(\"sampled %d.\\n\", n); }";
    let mut target = command(c("fire.c", &[])).args(["1", "1000000000000", "wait"]).spawn();
    target.wait_for("ready");
    target.send("");
    wait_until("the main thread waits", || {
        std::fs::read_to_string(format!("/proc/{}/syscall", target.pid())).unwrap().starts_with("202")
    });
    let mut tracer = attach(rdtrace(["-qn", script]), target.pid());
    tracer.wait_for("sampled 100.");
    let before = switches(target.pid());
    tracer.wait_for("sampled 300.");
    assert_eq!(switches(target.pid()), before);
    assert_eq!(Vec::from_iter(counts(tracer.interrupt().success()).keys()), ["0 fire`work"]);
}

#[test]
fn with_no_process_these_providers_follow_the_others_or_ask_for_one() {
    let namespace = Namespace::new();
    rdtrace(["-n", "syscall::write:entry"]).inside(&namespace).run().exits(1).says("-p PID or -c COMMAND");

    let mut target = command(c("fire.c", &[])).args(["1", "1", "wait"]).inside(&namespace).spawn();
    target.wait_for("ready");
    let script =
        r#"BEGIN { printf("attached\n"); } fire*:::tick, syscall::write:entry { @[execname, probename] = count(); }"#;
    let mut tracer = rdtrace(["-qn", script]).inside(&namespace).spawn();
    tracer.wait_for("attached");
    target.send("");
    target.wait_for("done");
    assert_eq!(rows(tracer.interrupt().success()), [("fire entry".into(), 1), ("fire tick".into(), 1)]);
}
