//! `fds[]`, socket addresses and the tools for any program, against `strace -yy` and against planted faults.

mod common;

use std::fs;
use std::path::Path;

use common::*;
use tempfile::TempDir;

/// Runs a fixture in a new folder under `tracer`, which attaches once it is ready. Gives its first line too.
fn traced(program: Cmd, tracer: Cmd) -> (Output, TempDir, String) {
    let folder = scratch();
    command("mkfifo").args(["-m", "666"]).arg(folder.path().join("slow")).run().success();
    let mut target = program.current_dir(folder.path()).unprivileged().spawn();
    let ready = target.wait_for("ready");
    let tracer = attach(tracer, target.pid());
    target.send("");
    target.finish().success();
    (tracer.finish(), folder, ready)
}

/// The output of `tracer` on `descriptors.c`, with `DIR` for its folder and `PORT` for its listener's port.
fn descriptors(tracer: Cmd) -> String {
    let (out, folder, ready) = traced(command(c("threads/descriptors.c", &[])), tracer);
    plain(out.success(), folder.path(), &ready)
}

fn plain(text: &str, folder: &Path, ready: &str) -> String {
    let port = format!(":{}", ready.trim().strip_prefix("ready ").unwrap());
    text.replace("attached\n", "").replace(folder.to_str().unwrap(), "DIR").replace(&port, ":PORT")
}

fn server(tool: &[&str], allocator: &str, engine: &str) -> String {
    let program = command(cxx("threads/server.cpp", &[])).env("LD_PRELOAD", allocator);
    let (out, folder, _) = traced(program, rdtrace(["--tool"]).args(tool).engine(engine).unprivileged());
    out.success().replace(folder.path().to_str().unwrap(), "DIR")
}

/// The numbers on the one line that ends with `end`.
fn numbers(out: &str, end: &str) -> Vec<i64> {
    let [line] = Vec::from_iter(out.lines().filter(|line| line.ends_with(end)))[..] else { panic!("{end} in\n{out}") };
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// With `N` for each inode and each port that the kernel has chosen.
fn without_numbers(name: &str) -> String {
    let parts = name.split_inclusive(|c: char| !c.is_ascii_digit());
    let part = |part: &str| if part.len() > 4 { format!("N{}", &part[part.len() - 1..]) } else { part.into() };
    parts.map(part).collect()
}

#[test]
fn each_descriptor_has_the_name_that_strace_gives_it_through_every_change() {
    let folder = scratch();
    let strace = command("strace").args(["-fyy", "-s0", "-efchown", &c("threads/descriptors.c", &[])]);
    let strace = strace.current_dir(folder.path()).stdin("\n").run();
    let name = |line: &str| {
        let descriptor = line.split_once("fchown(")?.1.split_once(", -1")?.0;
        let name = descriptor.split_once('<').map_or("<none>", |(_, name)| &name[..name.len() - 1]);
        // Its form for a Unix socket's path has the inode too, and newer releases say more of an eventfd.
        let name = if name.contains("\"socket\"") { "UNIX-STREAM:[socket]" } else { name };
        Some(without_numbers(if name.contains("eventfd") { "anon_inode:[eventfd]" } else { name }))
    };
    let theirs = Vec::from_iter(plain(&strace.stderr, folder.path(), strace.success()).lines().filter_map(name));
    assert_eq!(theirs.len(), 51);

    let script = r#"syscall::fchown:entry { printf("%s\n", fds[arg0].fi_pathname); }"#;
    let without_copies = command(c("profile/forbid.c", &[])).arg(libc::SYS_pidfd_getfd.to_string());
    let tracers = ENGINES.map(|engine| rdtrace(["-qn", script]).engine(engine).unprivileged());
    for tracer in tracers.into_iter().chain([without_copies.args([env!("CARGO_BIN_EXE_rdtrace"), "-qn", script])]) {
        let ours = Vec::from_iter(descriptors(tracer).trim_end().lines().map(without_numbers));
        assert_eq!((ours.iter().zip(&theirs).find(|(a, b)| a != b), ours.len()), (None, theirs.len()));
    }
}

#[test]
fn threads_that_trade_descriptors_each_see_their_own_file() {
    let script = "syscall::fchmod:entry { @[fds[arg0].fi_name, arg1] = count(); }";
    let expected = [(format!("x {}", 0o600), 4000), (format!("y {}", 0o640), 4000)];
    assert_eq!(counts(&descriptors(rdtrace(["-qn", script]))), expected.into());
}

#[test]
fn a_descriptor_that_io_uring_has_closed_loses_its_name() {
    // With `fchown`, rdtrace has looked for rings before a late one is made.
    let script = "syscall::fchown:entry { self->name = fds[arg0].fi_name; }
        syscall::fchmod:entry { @[fds[arg0].fi_name, arg1] = count(); }";
    let expected = [(format!("x {}", 0o600), 50), (format!("y {}", 0o640), 50)].into();
    for how in ["entered", "polled", "late", "waiting"] {
        for engine in ENGINES {
            let (out, ..) = traced(command(c("threads/ring.c", &[])).arg(how), rdtrace(["-qn", script]).engine(engine));
            assert_eq!(counts(out.success()), expected, "{how} {engine}");
        }
    }
}

#[test]
fn every_member_has_its_value() {
    let script = r#"syscall::fchown:entry /++n < 4 && n != 2 || fds[arg0].fi_remote != ""/ {
            printf("%s|%s|%s|%s|%d|%d|%s|%s|%s|%s|%s\n", fds[arg0].fi_dirname, fds[arg0].fi_name, fds[arg0].fi_fs,
                fds[arg0].fi_mount, fds[arg0].fi_oflags & (O_ACCMODE | O_APPEND), fds[arg0].fi_offset,
                fds[arg0].fi_protocol, fds[arg0].fi_remote, fds[arg0].fi_peer, cwd, root);
        }"#;
    let mount = command("findmnt").args(["-no", "FSTYPE,TARGET", "-T"]).arg(std::env::temp_dir()).run();
    let mount = Vec::from_iter(mount.success().lines().last().unwrap().split_whitespace()).join("|");
    for engine in ENGINES {
        let out = descriptors(rdtrace(["-qn", script]).engine(engine));
        let lines = Vec::from_iter(out.lines());
        assert_eq!(lines[0], format!("DIR|early|{mount}|{}|0|||DIR/early|DIR|/", libc::O_RDWR));
        assert_eq!(lines[1], format!("DIR|early|{mount}|{}|5|||DIR/early|DIR|/", libc::O_RDWR | libc::O_APPEND));
        assert!(lines[2].ends_with("|sockfs|<none>|2|0|TCP|127.0.0.1:PORT|TCP 127.0.0.1:PORT|DIR|/"), "{out}");
    }
}

#[test]
fn a_file_that_another_process_renames_gets_its_new_name() {
    let folder = scratch();
    let (old, new) = (folder.path().join("old"), folder.path().join("new"));
    let target = command("sh").args(["-c", "exec 3>$0; echo ready; while :; do echo >&3; sleep 0.01; done"]).arg(&old);
    let mut target = target.spawn();
    target.wait_for("ready");
    let script = r#"syscall::write:entry /pid == $target/ { printf("%s\n", fds[3].fi_name); }"#;
    let mut tracer = attach(rdtrace(["-qn", script]), target.pid());
    tracer.wait_for("old");
    fs::rename(old, new).unwrap();
    tracer.wait_for("new");
}

#[test]
fn a_socket_address_prints_as_text_wherever_it_is_shown() {
    let script = r#"syscall::connect:entry { printf("%s ", args->addr); trace(args->addr); @[args->addr] = count(); }
        syscall::connect:entry /args->addr->sa_family == AF_INET/ { self->to = args->addr; printf(" %s", self->to); }
        syscall::connect:entry { printf("\n"); }"#;
    for engine in ENGINES {
        let out = descriptors(rdtrace(["-qn", script]).engine(engine));
        let internet = "127.0.0.1:PORT 127.0.0.1:PORT 127.0.0.1:PORT";
        assert_eq!(Vec::from_iter(out.lines().take(3)), [internet, internet, "socket socket"]);
        assert_eq!(counts(&out), [("127.0.0.1:PORT".into(), 2), ("socket".into(), 1)].into());
    }
    let built = r#"BEGIN {
        this->six = (struct sockaddr_in6 *)alloca(28);
        this->six->sin6_family = AF_INET6; this->six->sin6_port = htons(443); this->six->sin6_addr.s6_addr[15] = 1;
        this->own = (struct sockaddr_un *)alloca(110);
        this->own->sun_family = AF_UNIX; this->own->sun_path[1] = 'x';
        printf("%s %s <%s>", this->six, stringof(this->own), (struct sockaddr *)0); exit(0); }"#;
    assert_eq!(rdtrace(["-qn", built]).run().success().trim(), "[::1]:443 @x <>");
}

#[test]
fn a_script_may_have_variables_of_the_new_names() {
    let script = r#"int cwd; BEGIN /!root && !fds[1]/ { root = 1; fds[1] = 2; threadname = 3; cwd = 4; }
        BEGIN { printf("%d", root + fds[1] + threadname + cwd); exit(0); }"#;
    assert_eq!(rdtrace(["-qn", script]).run().success().trim(), "10");
}

#[test]
fn a_firing_in_no_thread_sees_the_files_of_the_target() {
    let folder = scratch();
    let mut target =
        command("sh").args(["-c", "exec 7> log; echo ready; read line"]).current_dir(folder.path()).spawn();
    target.wait_for("ready");
    let script = r#"BEGIN { printf("%s %s", fds[7].fi_name, cwd); exit(0); }"#;
    let out = rdtrace(["-qn", script, "-p", &target.pid().to_string()]).run();
    assert_eq!(out.success().trim(), format!("log {}", folder.path().display()));
}

#[test]
fn native_opens_connects_and_execs() {
    for engine in ENGINES {
        let tools = ["--tool", "native/opens", "--tool", "native/connects", "--tool", "native/execs"];
        let out = descriptors(rdtrace(tools).engine(engine));
        let count = |end: &str| out.lines().filter(|line| line.ends_with(end)).count();
        assert_eq!(["DIR/first", "DIR/x", " missing: No such file or directory"].map(count), [1, 2000, 1]);
        assert_eq!(
            ["TCP          127.0.0.1:PORT: connected", " socket: Connection refused"].map(count),
            [1, 1],
            "{out}"
        );
        assert_eq!(count(" descriptors a first argument that is long enough to pass the eighty bytes of pr_psargs"), 1);
    }
}

#[test]
fn native_io_finds_the_slow_file() {
    for engine in ENGINES {
        let out = server(&["native/io"], "", engine);
        let (slow, fast) = (numbers(&out, "read   DIR/slow"), numbers(&out, "read   /dev/zero"));
        assert_eq!((&slow[2..], &fast[2..]), (&[1, 7][..], &[10, 40960][..]));
        assert!(slow[0] > fast[0], "{out}");
    }
}

#[test]
fn java_io_has_the_thread_and_the_java_stack() {
    let (out, folder, _) =
        traced(jdks()[0].command("threads/Renames.java", &[]).arg("log"), rdtrace(["--tool", "java/io"]));
    let out = out.success().replace(folder.path().to_str().unwrap(), "DIR");
    assert_eq!(numbers(&out, "write  DIR/log  \"a-name-of-more-than-15-bytes-300\"")[2..], [300, 300]);
    let report = out.split("\n\n").find(|report| report.contains("to write DIR/log")).unwrap();
    assert!(report.contains("Renames.store") && !report.contains("libjvm"), "{report}");
}

#[test]
fn native_leaks_has_just_what_was_not_freed_under_each_allocator() {
    let others = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"].map(|allocator| (allocator, "jump"));
    for (allocator, engine) in ENGINES.map(|engine| ("", engine)).into_iter().chain(others) {
        let out = server(&["native/leaks"], allocator, engine);
        let leaked = |function: &str| {
            let reports = out.split("\n\n").filter(|report| report.contains(&format!("server`{function}")));
            Vec::from_iter(reports.map(|report| numbers(report, "blocks from")))
        };
        let expected = [vec![vec![100_000, 100]], vec![vec![30_000, 100]], vec![vec![12_800, 100]], vec![]];
        assert_eq!(["leak_session", "leak_buffer", "leak_aligned", "tidy"].map(leaked), expected, "{allocator}: {out}");
        assert!(out.contains(if allocator.is_empty() { "libc.so.6`realloc" } else { allocator }), "{out}");
    }
}

#[test]
fn native_mutex_waits_times_the_wait_and_counts_those_under_way() {
    for engine in ENGINES {
        let out = server(&["native/mutex-waits"], "", engine);
        let report = out.split("\n\n").find(|report| report.contains("server`post")).expect(&out);
        let [waits, microseconds] = numbers(report, " at")[..] else { panic!("{report}") };
        assert!(waits == 1 && microseconds > 0, "{report}");
    }
    let mut target = command(c("threads/stuck.c", &[])).spawn();
    target.wait_for("ready");
    let tool = ["--tool", "native/mutex-waits", "-n", "tick-1ms { exit(0); }", "-p", &target.pid().to_string()];
    wait_until("two threads queue", || {
        rdtrace(tool).run().success().contains("2 threads were already waiting for mutex")
    });
}

#[test]
fn native_function_times_tells_a_functions_own_time_from_that_of_its_callees() {
    for engine in ENGINES {
        let out = server(&["native/function-times", "step_*"], "", engine);
        let (outer, nap) = (numbers(&out, "server`step_outer"), numbers(&out, "server`step_nap"));
        assert_eq!((outer[3], nap[3], nap[0]), (5, 10, nap[1]));
        assert!(nap[0] >= 20_000 && (outer[0] - outer[1] - nap[0]).abs() <= 2, "{out}");
    }
}
