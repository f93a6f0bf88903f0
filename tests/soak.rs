//! Attaches over and over, and ends each run in another way at a random instant. No target may die, hang, compute a
//! wrong result or grow. `SOAK_CYCLES` sets the number of cycles for each target, and `SOAK_SEED` the seed.

mod common;

use std::fs;
use std::io::Read;
use std::time::{Duration, Instant};

use common::*;
use nix::sys::signal::kill;
use nix::unistd::Pid;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Signal(Signal),
    /// As after `| head`.
    ClosedPipe,
    /// Nobody reads the output, and the front is then killed.
    FullPipe,
    /// Ctrl-Z, then `fg` and Ctrl-C.
    Suspend,
    KillEverything,
}

/// SIGABRT stands for a panic. Killing everything is the hardest, so it is drawn most often.
const ENDINGS: [Ending; 12] = [
    Ending::Signal(Signal::SIGINT),
    Ending::Signal(Signal::SIGTERM),
    Ending::Signal(Signal::SIGHUP),
    Ending::Signal(Signal::SIGABRT),
    Ending::Signal(Signal::SIGKILL),
    Ending::ClosedPipe,
    Ending::FullPipe,
    Ending::Suspend,
    Ending::KillEverything,
    Ending::KillEverything,
    Ending::KillEverything,
    Ending::KillEverything,
];

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn field(pid: i32, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find(|line| line.starts_with(name)).unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The size of what rdtrace has mapped, and the memory that the process holds of that and of all shared memory.
fn footprint(pid: i32) -> (u64, u64) {
    let maps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let (mut size, mut resident, mut ours) = (0, 0, false);
    for words in maps.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        match words[..] {
            ["Size:", kilobytes, _] if ours => size += kilobytes.parse::<u64>().unwrap(),
            ["Rss:", kilobytes, _] if ours => resident += kilobytes.parse::<u64>().unwrap(),
            [range, permissions, ..] if range.contains('-') => {
                ours = words.get(5).map_or(permissions == "r-xp", |name| name.contains("memfd:rdtrace"));
            }
            _ => {}
        }
    }
    (size, resident)
}

/// `check` fails if the target has gone wrong. It is told whether the last run was able to clean up after itself.
fn soak(pid: i32, scripts: &[&str], mut check: impl FnMut(bool)) {
    let mut random = fastrand::Rng::with_seed(setting("SOAK_SEED", 1));
    let whole_run = |script: &str| {
        let began = Instant::now();
        let tracer = attach(rdtrace(["-qn", script]).engine("jump"), pid);
        let attaching = began.elapsed();
        tracer.interrupt().success();
        (attaching, began.elapsed() - attaching)
    };
    let durations: Vec<_> = scripts.iter().map(|script| whole_run(script)).collect();
    let (size, resident) = footprint(pid);

    for cycle in 0..setting("SOAK_CYCLES", 24) {
        let (ending, which) = (ENDINGS[cycle as usize % ENDINGS.len()], random.usize(..scripts.len()));
        let engine = if ending != Ending::KillEverything && random.u8(..3) == 0 { "breakpoint" } else { "auto" };
        println!("cycle {cycle}: script {which} on {engine}, ended by {ending:?}");
        let (mut reader, writer) = std::io::pipe().unwrap();
        let arguments =
            ["-qn", scripts[which], "-n", r#"tick-2ms { printf("%4000s\n", "."); }"#, "-p", &pid.to_string()];
        let mut tracer = rdtrace(arguments).engine(engine).spawn_to(writer);
        let (attaching, detaching) = durations[which];
        let pause = |random: &mut fastrand::Rng, longest: Duration| std::thread::sleep(longest.mul_f64(random.f64()));
        pause(&mut random, 2 * attaching);
        match ending {
            Ending::Signal(signal) => tracer.signal(signal),
            Ending::ClosedPipe => _ = reader.read(&mut [0]),
            Ending::FullPipe | Ending::Suspend => {
                reader.read_exact(&mut [0]).unwrap();
                tracer.signal(if ending == Ending::Suspend { Signal::SIGSTOP } else { Signal::SIGCONT });
                pause(&mut random, 2 * attaching);
                tracer.signal(Signal::SIGCONT);
                tracer.signal(if ending == Ending::Suspend { Signal::SIGINT } else { Signal::SIGKILL });
            }
            Ending::KillEverything => {
                if random.bool() {
                    tracer.signal(Signal::SIGINT);
                    pause(&mut random, detaching);
                }
                // Stopped, the front cannot fork a helper between the look and the kill, nor reap one.
                tracer.signal(Signal::SIGSTOP);
                wait_until("the front has stopped", || {
                    !fs::read_to_string(format!("/proc/{}/stat", tracer.pid())).unwrap().contains(") R ")
                });
                tracer.children().into_iter().for_each(|helper| _ = kill(Pid::from_raw(helper), Signal::SIGKILL));
                tracer.signal(Signal::SIGKILL);
            }
        }
        if ending != Ending::ClosedPipe {
            // The helper holds the pipe too, so its end is the helper's.
            std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
        }
        drop(reader);
        wait_until("rdtrace has ended", || !tracer.is_running());
        let out = tracer.finish();
        assert!(!out.stderr.contains("cannot") && !out.stderr.contains("a bug"), "{}", out.stderr);
        wait_until("the target is released", || field(pid, "TracerPid") == 0);
        check(ending != Ending::KillEverything);
    }

    whole_run(scripts[0]);
    check(true);
    let (new_size, new_resident) = footprint(pid);
    assert!(
        new_size <= size + 1024 && new_resident <= resident + 256,
        "{size} {resident} grew to {new_size} {new_resident}"
    );
}

#[test]
fn a_self_checking_program() {
    let mut target = command(c("safety/selfcheck.c", &[])).spawn();
    target.wait_for("ready");
    let scripts = [
        "check*::: { @[probename] = count(); } check*:::text { @t[copyinstr(arg1)] = count(); }",
        r#"check*:::registers { n++; } check*:::handler { @[ustack()] = count(); printf("%d\n", timestamp); }"#,
        "pid$target:a.out:square:, pid$target:libc:malloc:entry, pid$target:libc:free:return { @ = count(); }",
        "check*:::guarded { @ = count(); } syscall:::return { @s[errno] = count(); } profile-4999 { @p = count(); }",
        "check*:::, pid$target:a.out:square:, pid$target:libc:malloc:entry, syscall::: { @[ustack(), ufunc(ucaller)] = count(); }",
    ];
    let (mut interruptions, mut left_over) = (String::from("0"), false);
    soak(target.pid(), &scripts, |cleaned| {
        target.send("");
        let line = target.wait_for("ok");
        let [_, semaphore, now] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        // A killed run leaves its semaphore to the next run that gets as far as attaching.
        left_over = (left_over || !cleaned) && semaphore == "1";
        assert!(semaphore == "0" || left_over, "{line}");
        // A wait that was interrupted just as the helper was killed is the one thing that cannot be hidden.
        assert!(std::mem::replace(&mut interruptions, now.into()) == now || !cleaned, "{line}");
    });
    assert!(!left_over);
}

#[test]
fn a_busy_jvm() {
    let mut target = jdks().last().unwrap().command("safety/Busy.java", &["-Xmx32m"]).spawn();
    target.wait_for("ready");
    let scripts = [
        "hotspot*:::, hs_private*::: { @[probename] = count(); }",
        "hotspot*:::thread-start { @[copyinstr(arg0), jstack()] = count(); } pid$target:libc:malloc:entry { @m = sum(arg0); }",
        "pid$target:libc:malloc:entry, syscall:::entry { @[jstack(), ustackdepth] = count(); }",
        "profile-4999 { @[jstack()] = count(); }",
    ];
    soak(target.pid(), &scripts, |_| {
        target.send("");
        assert_eq!(target.wait_for("ok"), "ok");
    });
}

#[test]
fn a_busy_python() {
    let scripts = [
        "py$target:shop.*::entry { self->t = timestamp; } py$target:shop.*::return /self->t/ { @[probefunc] = max(timestamp - self->t); }",
        "py$target:shop.*:: { @[args->arguments] = count(); } py$target::Cart.checkout:entry { @n[args->self->owner->name] = count(); }",
        "python:::exception, python:::gc-start, py$target::price:entry, syscall:::entry { @[jstack()] = count(); }",
        "python:::function-entry, python:::import-*, pid$target:libc:malloc:entry { @[probename] = count(); }",
    ];
    for python in pythons() {
        let mut target = command(python).args(["-B", &fixture("python/busy.py")]).spawn();
        target.wait_for("ready");
        soak(target.pid(), &scripts, |_| {
            target.send("");
            assert_eq!(target.wait_for("ok"), "ok");
        });
    }
}

#[test]
fn the_methods_of_a_busy_jvm() {
    let mut target = jdks().last().unwrap().command("safety/Busy.java", &["-Xmx32m"]).spawn();
    target.wait_for("ready");
    let scripts = [
        "java$target:Busy::, java$target:java.lang.Long:parseLong: { @[probefunc, args->arguments == \"\"] = count(); }",
        "java$target:java.util.HashMap:put*:return { @[args->this->size & 7, args->exception, jstack()] = count(); }",
        "java$target:::exception, java$target:::object-sample { @[args->class, jstack()] = count(); } hotspot*:::monitor-* { @m = count(); }",
    ];
    soak(target.pid(), &scripts, |_| {
        target.send("");
        assert_eq!(target.wait_for("ok"), "ok");
    });
    let out = target.finish();
    assert!(!out.stdout.contains("Full thread dump"), "{out:?}");
}

#[test]
fn postgresql_under_load() {
    let postgres = Postgres::start();
    postgres.client("pgbench").args(["-i", "-q"]).run().success();
    let load = |options: &str| postgres.client("pgbench").args([options, "-c", "2", "-T", "100000"]).spawn();
    let mut clients = [load("-n"), load("-nCS")];
    let started = postgres.query("SELECT pg_postmaster_start_time()");
    let scripts = [
        "postgresql*::: { @[probename] = count(); }",
        r#"postgresql*:::query-start { n++; printf("%s\n", copyinstr(arg0)); }"#,
        "postgresql*:::query-start, syscall:::entry { @[ustack()] = count(); }",
        "profile-4999 { @[ustack()] = count(); }",
    ];
    soak(postgres.pid(), &scripts, |_| {
        let balanced =
            "SELECT (SELECT sum(bbalance) FROM pgbench_branches) = (SELECT sum(tbalance) FROM pgbench_tellers)";
        assert_eq!(postgres.query(balanced).trim(), "t");
        // The crash of any backend would end every connection.
        assert!(clients.iter_mut().all(Process::is_running));
    });
    assert_eq!(postgres.query("SELECT pg_postmaster_start_time()"), started);
}
