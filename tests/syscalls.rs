//! System calls as sites: their probes against `strace` and the breakpoint engine, and the calls that are guarded.

mod common;

use std::collections::BTreeMap;

use common::*;

const COUNT: &str = "syscall:::entry { @[probefunc] = count(); }";
const MARKS: &str = "pid$target:a.out:mark:entry { @[\"marks\"] = count(); }";

/// The fixture as glibc and musl make it, with and without a dynamic linker.
fn builds() -> [String; 4] {
    let with = |compiler, link| build(&[compiler], "syscalls.c", &["-O2", "-w", "-pthread", link]);
    [with("cc", "-pie"), with("cc", "-static"), with("musl-gcc", "-pie"), with("musl-gcc", "-static")]
}

/// Runs `script` on a command, and checks that rdtrace had nothing to say, such as that it had to stop threads.
fn trace(engine: &str, script: &str, words: &[impl AsRef<std::ffi::OsStr>]) -> String {
    let out = rdtrace(["-qn", script, "-c", &command_line(words)]).engine(engine).unprivileged().run();
    assert!(!out.stderr.contains("rdtrace:"), "{out:?}");
    out.success().to_owned()
}

fn straces_counts(words: &[impl AsRef<std::ffi::OsStr>]) -> BTreeMap<String, i64> {
    let folder = scratch();
    let log = folder.path().join("log");
    command("strace")
        .args(["-f", "-qq", "-e", "signal=none", "-o"])
        .arg(&log)
        .args(words)
        .unprivileged()
        .run()
        .success();
    let mut counts = BTreeMap::new();
    let log = std::fs::read_to_string(log).unwrap();
    for line in log.lines() {
        let call = line.split_once(' ').unwrap().1.trim_start().split_once('(').map(|(call, _)| call);
        let is_name = |call: &&str| call.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        call.filter(is_name).into_iter().for_each(|call| *counts.entry(call.to_owned()).or_insert(0) += 1);
    }
    // strace can show an `exit_group` again in a thread that this call has killed, but gives that copy no result.
    let exits = log.lines().filter(|line| line.contains(" exit_group") && line.ends_with("= ?"));
    counts.insert("exit_group".into(), exits.count() as i64);
    counts
}

/// Compares the counts of the calls that are `steady`, which are those that every run makes equally often.
#[track_caller]
fn assert_equals_strace(words: &[impl AsRef<std::ffi::OsStr>], steady: impl Fn(&str) -> bool) {
    let keep = |counts: BTreeMap<String, i64>| Vec::from_iter(counts.into_iter().filter(|(call, _)| steady(call)));
    let expected = keep(straces_counts(words));
    assert!(expected.len() > 5, "{expected:?}");
    assert_eq!(keep(counts(&trace("jump", COUNT, words))), expected, "{:?}", words[0].as_ref());
}

#[test]
fn counts_equal_straces_through_threads_forks_and_execs() {
    for program in builds() {
        assert_equals_strace(&[&program, "family"], |call| !["tgkill", "getpid", "futex"].contains(&call));
    }
}

#[test]
fn counts_equal_straces_in_python() {
    let program = "import os, subprocess, time; subprocess.run('true'); os.listdir('/usr'); time.process_time()";
    assert_equals_strace(&["/usr/bin/python3", "-Ic", program], |call| !["brk", "munmap"].contains(&call));
}

#[test]
fn counts_equal_straces_in_go_and_a_jvm() {
    let files = ["execve", "openat", "exit_group", "arch_prctl", "rt_sigaction", "write", "getrlimit", "prlimit64"];
    assert_equals_strace(&[go("syscalls.go")], |call| files.contains(&call) || call == "getppid");
    let java = jdks().pop().unwrap().tool("java");
    assert_equals_strace(&[&java, "-Xshare:off", "-Xint", "--version"], |call| {
        call != "openat" && files.contains(&call)
    });
}

#[test]
fn counts_equal_straces_in_node() {
    let program = "fs.promises.readFile('/etc/passwd').then(() => child_process.execSync('true'))";
    let steady = ["execve", "exit_group", "wait4", "socketpair", "pipe2", "rt_sigaction", "dup2", "statx", "clone3"];
    assert_equals_strace(&["node", "-e", program], |call| steady.contains(&call));
}

#[test]
fn counts_equal_straces_in_postgresql() {
    let folder = scratch();
    let data = folder.path().join("data");
    command(postgres_program("initdb")).arg("--no-sync").arg(&data).unprivileged().run().success();
    let server = postgres_program("postgres");
    let words = [server.to_str().unwrap(), "--single", "-F", "-D", data.to_str().unwrap(), "postgres"];
    // The first start writes caches that the others read.
    straces_counts(&words);
    assert_equals_strace(&words, |call| call != "brk");
}

#[test]
fn both_engines_fire_alike_around_signal_handlers() {
    let script = r#"syscall::pipe*:return { self->on = 1; }
        syscall::read:entry, syscall::write:entry, syscall::rt_sigreturn:entry /self->on/ { printf("%s ", probefunc); }
        syscall::read:return, syscall::write:return /self->on/ { printf("%d,%d ", arg0, errno); }"#;
    let handler = "write 1,0 rt_sigreturn";
    let expected = format!("read -1,4 {handler} read 1,0 read -1,4 {handler} read 1,0 {handler}");
    for program in builds() {
        ENGINES.iter().for_each(|engine| assert_eq!(trace(engine, script, &[&program, "handlers"]).trim(), expected));
    }
}

#[test]
fn both_engines_count_the_same_returns_and_failed_execs() {
    let script = "syscall:::return /probefunc != \"tgkill\" && probefunc != \"getpid\" && probefunc != \"futex\"/
        { @[probefunc, errno] = count(); } proc:::exec-failure { @[probename, args[0]] = count(); }
        proc:::lwp-create { @[probename, args[0]->pr_lwpid != args[1]->pr_pid] = count(); }";
    for program in builds() {
        let [jump, breakpoint] = ENGINES.map(|engine| counts(&trace(engine, script, &[&program, "family"])));
        assert_eq!(jump, breakpoint, "{program}");
        assert_eq!([jump["exec-failure 2"], jump["lwp-create 1"], jump["lwp-create 0"]], [1, 1, 3]);
    }
}

#[test]
fn a_thread_is_cancelled_wherever_it_stands_in_its_call() {
    for program in builds() {
        let out = trace("jump", "syscall::read: { @[probename] = count(); }", &[&program, "cancel"]);
        assert_eq!(counts(&out)["cleaned"], 200, "{program}");
    }
}

#[test]
fn a_call_that_is_under_way_at_attach_returns() {
    for engine in ENGINES {
        let mut target = command(&builds()[0]).arg("read").spawn();
        target.wait_for("ready");
        let state = || std::fs::read_to_string(format!("/proc/{}/syscall", target.pid())).unwrap();
        wait_until("the target reads", || state().starts_with("0 "));
        let script = r#"BEGIN { printf("on\n"); } syscall::read: { printf("%s %d\n", probename, arg0); }"#;
        let mut tracer = rdtrace(["-qn", script, "-p", &target.pid().to_string()]).engine(engine).spawn();
        tracer.wait_for("on");
        target.send("");
        assert!(tracer.finish().success().trim_end().ends_with("on\nreturn 1"), "{engine}");
    }
}

#[test]
fn a_number_with_no_name_fires_and_a_32_bit_call_does_not() {
    let script = r#"syscall::unknown:entry { printf("%d ", arg6); } syscall::writev:entry { printf("writev "); }
        syscall::unknown:return { printf("%d,%d ", arg2, errno); }"#;
    for engine in ENGINES {
        assert_eq!(trace(engine, script, &[&builds()[0], "odd"]).trim(), "400 400,38 70000 70000,38");
    }
}

#[test]
fn no_wait_fails_while_another_thread_reaps_children() {
    let [glibc, _, musl, _] = builds();
    for program in [glibc, musl] {
        assert_eq!(counts(&trace("jump", MARKS, &[&program, "reap"]))["failed"], 0, "{program}");
    }
}

#[test]
fn a_wait_that_a_handler_interrupts_still_fails() {
    for script in [MARKS, "syscall::epoll*wait:return { @[\"marks\"] = count(); }"] {
        let counts = counts(&trace("jump", script, &[&builds()[0], "interrupt"]));
        assert_eq!([counts["failed"], counts["marks"]], [100, 100]);
    }
}

#[test]
fn real_time_signals_keep_their_order() {
    assert_eq!(counts(&trace("jump", MARKS, &[&builds()[0], "queue"]))["misplaced"], 0);
}

#[test]
fn a_child_that_asks_not_to_be_traced_is_counted() {
    assert_eq!(counts(&trace("jump", MARKS, &[&builds()[0], "untraced"]))["marks"], 200_000);
}

#[test]
fn a_filter_is_seen_coming_however_it_is_installed() {
    let script = "pid$target:a.out:mark:entry { @[copyinstr(arg0)] = count(); }";
    for program in builds() {
        let out = rdtrace(["-qn", script, "-c", &command_line([&program, "sandbox"])]).run();
        assert!(out.success().contains("alive") && counts(out.success())["sandboxed"] == 1, "{out:?}");
    }
}

#[test]
fn a_sanitizers_leak_check_takes_the_process_over() {
    let program = c("syscalls.c", &["-w", "-pthread", "-fsanitize=address"]);
    let out = rdtrace(["-n", MARKS, "-c", &command_line([&program, "untraced"])]).run();
    // Under a tracer the check fails, and the program with it.
    assert!(!out.says("no longer traced").says("has exited").stderr.contains("LeakSanitizer"), "{out:?}");
}
