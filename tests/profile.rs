//! `profile` probes, against the CPU time that the target has measured itself.

mod common;

use std::fs::read_to_string;

use common::*;

const SCRIPT: &str = "profile-1999 { @[ustack()] = count(); }";
const PARTS: [&str; 4] = ["parse", "render", "load", "touch"];

/// How a profile of the server compares with the times that the server has measured.
#[derive(Debug)]
struct Shares {
    /// Each part's percentage of the parts' samples, and of their time.
    parts: [(i64, i64); 4],
    /// The percentage of the thread's samples that are in the parts, and not in its clock or its sleep.
    at_work: i64,
    /// The samples for each period of time.
    rate: f64,
}

impl Shares {
    fn of(tracer: Cmd) -> Shares {
        let out = tracer.run();
        let (stacks, rows) = (stacks(out.success()), rows(out.success()));
        let in_part = |part: &str| weight(&stacks, |stack| stack.frames.contains(&format!("server`{part}")));
        let used = |part: &str| rows.iter().find(|row| row.0 == part).unwrap().1;
        let [samples, time] = [PARTS.map(in_part), PARTS.map(used)].map(|all| all.iter().sum::<i64>());
        Shares {
            parts: PARTS.map(|part| (in_part(part) * 100 / samples, used(part) * 100 / time)),
            at_work: samples * 100 / in_part("serve"),
            rate: in_part("serve") as f64 / (time as f64 * 1999e-6),
        }
    }

    fn are_fair(&self) -> bool {
        self.at_work >= 85 && self.parts.iter().all(|(sampled, used)| (sampled - used).abs() <= 6)
    }
}

/// Runs that sample by pulses, by a counter, and by ticks alone.
fn samplers(arguments: [&str; 4]) -> [Cmd; 3] {
    let on_breakpoints = [&["-xengine=breakpoint"], &arguments[..]].concat();
    [rdtrace(arguments).unprivileged(), rdtrace(&on_breakpoints), without(libc::SYS_perf_event_open, &on_breakpoints)]
}

#[test]
fn each_function_gets_its_time_with_that_of_its_system_calls_and_page_faults() {
    let server = command_line([&c("profile/server.c", &[]), "6", "60000"]);
    let arguments = ["-qn", SCRIPT, "-c", &server];
    for tracer in samplers(arguments) {
        let shares = Shares::of(tracer);
        assert!(shares.are_fair() && (0.75..1.25).contains(&shares.rate), "{shares:?}");
    }
}

#[test]
fn short_bursts_are_not_charged_to_the_sleep_after_them() {
    let server = command_line([&c("profile/server.c", &[]), "200", "400"]);
    let arguments = ["-qn", SCRIPT, "-c", &server];
    for tracer in samplers(arguments) {
        let shares = Shares::of(tracer);
        assert!(shares.at_work >= 75, "{shares:?}");
    }
}

#[test]
fn bursts_that_wait_for_a_busy_cpu_do_not_fall_in_step_with_the_tick() {
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let _rivals = [(); 2].map(|()| command("taskset").args(["-c", &cpu, "sh", "-c", "while :; do :; done"]).spawn());
    let server = command_line(["taskset", "-c", &cpu, &c("profile/server.c", &[]), "1000", "300"]);
    let shares = Shares::of(without(libc::SYS_perf_event_open, &["-qn", SCRIPT, "-c", &server]));
    assert!(shares.are_fair(), "{shares:?}");
}

#[test]
fn a_thread_that_a_timer_keeps_in_step_with_the_tick_is_sampled_fairly_and_none_of_its_calls_is_cut_short() {
    let program = command_line([&c("profile/metronome.c", &[]), "250", "20000", "600"]);
    let arguments = ["-qn", SCRIPT, "-c", &program];
    for tracer in [rdtrace(arguments).unprivileged(), without(libc::SYS_perf_event_open, &arguments)] {
        let out = tracer.run();
        let (stacks, rows) = (stacks(out.success()), rows(out.success()));
        let parts = ["mix", "fetch", "relay", "touch", "encode"];
        let within = |part: &str| weight(&stacks, |stack| stack.frames.contains(&format!("metronome`{part}")));
        let times = parts.map(|part| rows.iter().find(|row| row.0 == part).unwrap().1);
        let [sampled, used] = [parts.map(within), times].map(|all| all.map(|it| it * 100 / all.iter().sum::<i64>()));
        // Ticks give nearly every sample to one function.
        assert!(sampled.iter().zip(used).all(|(sampled, used)| (sampled - used).abs() <= 6), "{sampled:?} {used:?}");
        assert!(within("pack") * 10 > within("relay"), "{} of {}", within("pack"), within("relay"));
    }
}

#[test]
fn threads_that_live_for_less_than_a_period_get_their_share() {
    let out = rdtrace(["-qn", "profile-997 { @[ufunc(arg1)] = count(); }", "-c", &c("profile/brief.c", &[])]).run();
    let rows = rows(out.success());
    let [sampled, used] = ["brief`work", "milliseconds"].map(|name| rows.iter().find(|row| row.0 == name).unwrap().1);
    assert!((sampled - used).abs() * 4 <= used, "{sampled} {used}");
}

#[test]
fn a_program_that_minds_its_signals_or_its_stack_finds_them_as_it_left_them() {
    let program = c("profile/signals.c", &[]);
    for case in
        ["masks", "waits", "restarts", "handler", "descriptor", "sigwait", "inherited", "reset", "filter", "stack"]
    {
        let out =
            rdtrace(["-qn", "profile-4999 { @[ufunc(arg1)] = count(); }", "-c", &command_line([&program, case])]).run();
        let samples = rows(out.success()).into_iter().find(|row| row.0 == "signals`work").map_or(0, |row| row.1);
        assert!(out.stdout.starts_with("done\n") && samples > 100, "{case}: {samples} {}", out.stdout);
    }
}

#[test]
fn a_thread_that_waits_as_the_helper_is_killed_gets_its_own_mask_back() {
    let mut target = command(c("profile/signals.c", &[])).arg("lines").spawn();
    let mut tracer = attach(rdtrace(["-qn", "profile-997 { @ = count(); }"]), target.pid());
    target.send("");
    target.wait_for("worked");
    let is_covered = || !state(target.pid()).contains(&format!("SigBlk:\t{:016x}", 0));
    wait_until("it waits with the signal blocked", is_covered);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(tracer.children()[0]), Signal::SIGKILL).unwrap();
    wait_until("rdtrace has ended", || !tracer.is_running());
    target.send("");
    assert_eq!(target.finish().success().lines().last(), Some("done"));
}

/// What a profile may change in a process: its timers, and what each thread does with signals.
fn state(pid: i32) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let status = String::from_iter(threads.flatten().flat_map(|thread| read_to_string(thread.path().join("status"))));
    let signals =
        status.lines().filter(|line| ["SigBlk", "SigIgn", "SigCgt"].iter().any(|name| line.starts_with(name)));
    signals.map(String::from).chain([timers(pid)]).collect()
}

fn timers(pid: i32) -> String {
    read_to_string(format!("/proc/{pid}/timers")).unwrap()
}

fn ticks_used(pid: i32) -> u64 {
    let stat = read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.split(' ').skip(13).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
}

fn let_run(pid: i32) {
    let start = ticks_used(pid);
    wait_until("the target has run for a while", || ticks_used(pid) >= start + 5);
}

fn sample(pid: i32) -> Process {
    let mut tracer = attach(rdtrace(["-qn", r#"profile-997 /++n == 150/ { printf("sampled\n"); }"#]), pid);
    tracer.wait_for("sampled");
    tracer
}

#[test]
fn a_thread_that_blocks_signals_by_its_own_system_call_is_sampled_and_left_as_it_was() {
    for program in [c("profile/server.c", &[]), build(&["musl-gcc", "-O2"], "profile/server.c", &["-static"])] {
        let mut target = command(program).args(["0", "1000", "raw"]).spawn();
        target.wait_for("ready");
        let_run(target.pid());
        let before = state(target.pid());
        sample(target.pid()).interrupt().success();
        let_run(target.pid());
        // The first thread has its old mask only once it is back in `sigwait`.
        wait_until("it is as it was", || state(target.pid()) == before);
    }
}

#[test]
fn the_timers_of_a_killed_helper_do_no_harm() {
    let musl = build(&["musl-gcc", "-O2"], "profile/server.c", &["-static"]);
    for program in [c("profile/server.c", &[]), musl, go("profile/worker.go")] {
        let mut target = command(program).args(["0", "1000"]).spawn();
        target.wait_for("ready");
        let tracer = sample(target.pid());
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(tracer.children()[0]), Signal::SIGKILL).unwrap();
        tracer.finish();
        assert_ne!(timers(target.pid()), "");
        let_run(target.pid());
        // Any run deletes them, even those of threads that sleep through it.
        attach(rdtrace(["-qn", "proc:::exit { @ = count(); }"]), target.pid()).interrupt().success();
        assert_eq!(timers(target.pid()), "");
        target.send("");
        target.finish().success();
    }
}

#[test]
fn a_process_that_can_have_no_timer_is_refused_by_name() {
    let server = command_line([&c("profile/server.c", &[]), "1", "1000"]);
    without(libc::SYS_timer_create, &["-qn", SCRIPT, "-c", &server])
        .run()
        .exits(1)
        .says("cannot sample")
        .says("(server)");
}
