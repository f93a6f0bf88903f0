//! Kernels that lack what a recent Linux has. A preloaded library takes those features away from rdtrace.

mod common;

use common::*;

const COUNT: &str = "needs*:::tick { @ = count(); }";

fn on_old_kernel(script: &str) -> Cmd {
    rdtrace(["-qn", script]).env("LD_PRELOAD", c("kernels/old.c", &["-shared", "-fPIC"]))
}

fn start(what: &str) -> Process {
    let mut target = command(c("kernels/needs.c", &[])).arg(what).spawn();
    target.wait_for("ready");
    target
}

/// Traces the target to its end, which must be a good one.
#[track_caller]
fn trace(tracer: Cmd, target: Process) -> Output {
    let tracer = attach(tracer, target.pid());
    target.finish().success();
    tracer.finish()
}

/// Attaches and leaves a few times, as each run stops the target at another instant.
fn trace_repeatedly(what: &str) {
    let target = start(what);
    for _ in 0..3 {
        attach(on_old_kernel(COUNT).engine("jump"), target.pid()).interrupt().success();
    }
    assert_eq!(counts(trace(on_old_kernel(COUNT).engine("jump"), target).success())[""], 1);
}

#[test]
fn a_thread_in_ppoll_keeps_its_own_signal_mask() {
    trace_repeatedly("masks");
    trace_repeatedly("signals");
}

#[test]
fn a_restartable_sequence_is_aborted_though_ptrace_does_not_tell_of_it() {
    trace_repeatedly("sequence");
}

#[test]
fn a_socket_times_out_without_pidfd_getfd() {
    for engine in ENGINES {
        assert_eq!(counts(trace(on_old_kernel(COUNT).engine(engine), start("timeout")).success())[""], 1);
    }
}

#[test]
fn processes_that_share_memory_are_told_without_kcmp() {
    for engine in ENGINES {
        assert_eq!(counts(trace(on_old_kernel(COUNT).engine(engine), start("shared")).success())[""], 2);
    }
}

#[test]
fn a_call_that_fails_with_enosys_enters_and_returns_once() {
    for engine in ENGINES {
        let tracer = on_old_kernel("syscall::tuxcall: { @[probename] = count(); }").engine(engine);
        let counts = counts(trace(tracer, start("missing")).success());
        assert_eq!((counts["entry"], counts["return"]), (10, 10), "{engine}");
    }
}

#[test]
fn vtimestamp_is_right_without_schedstat_or_is_refused() {
    let script = "self int64_t t; needs*:::tick { @ = max(self->t ? vtimestamp - self->t : 0); self->t = vtimestamp; }";
    let run = |engine, hidden| trace(on_old_kernel(script).engine(engine).env("OLD_HIDES", hidden), start("busy"));
    for (engine, hidden) in [("breakpoint", ",schedstat,"), ("jump", ",schedstat,sched,")] {
        let used = counts(run(engine, hidden).success())[""];
        assert!((50_000_000..500_000_000).contains(&used), "{used} ns on {engine}");
    }
    run("breakpoint", ",schedstat,sched,").exits(1).says("CONFIG_SCHEDSTATS");
}

#[test]
fn a_seccomp_filter_that_cannot_be_counted_is_read_or_else_respected() {
    let can_read = nix::unistd::geteuid().is_root()
        && std::fs::read_to_string("/proc/self/status").unwrap().contains("Seccomp:\t0");
    for (forbidden, is_harmless) in [(libc::SYS_acct, true), (libc::SYS_memfd_create, false)] {
        let mut target = command(c("safety/filtered.c", &[])).args([&forbidden.to_string(), "early"]).spawn();
        target.wait_for("ready");
        let tracer = on_old_kernel("filtered*:::tick { @ = count(); }").engine("jump");
        if is_harmless && can_read {
            assert_eq!(counts(trace(tracer, target).success())[""], 900);
        } else {
            tracer.args(["-p", &target.pid().to_string()]).run().exits(1).says("seccomp");
            target.finish().success();
        }
    }
}

#[test]
fn a_kernel_that_is_too_old_is_refused() {
    let tracer = on_old_kernel("syscall:::entry").env("OLD_RELEASE", "3.10.0-1160.el7.x86_64");
    tracer.args(["-c", "true"]).run().exits(1).says("this is Linux 3.10, and rdtrace needs 4.18");
}

#[test]
fn gvisor_is_refused_and_the_target_lives() {
    let script = r#"
        sleep 1000 &
        "$0" -n syscall:::entry -p $!; echo attached $?
        "$0" -n syscall:::entry -c true; echo launched $?
        kill $!; wait $!; echo target $?"#;
    let state = scratch();
    let rootless = (!nix::unistd::geteuid().is_root()).then_some("--rootless");
    let sandbox =
        command("runsc").args(rootless).args(["--network=none", "--ignore-cgroups", "--root"]).arg(state.path());
    let out = sandbox.args(["do", "sh", "-c", script, env!("CARGO_BIN_EXE_rdtrace")]).run();
    let expected = [("attached", 1), ("launched", 1), ("target", 128 + libc::SIGTERM)];
    assert_eq!(rows(out.says("gVisor").success()), expected.map(|(what, status)| (what.into(), status.into())));
}
