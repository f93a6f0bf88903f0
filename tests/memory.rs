//! How much of a target's memory and address space tracing takes, as the kernel counts them.

mod common;

use common::*;

const MB: i64 = 1024;
const COUNT: &str = "memory*:::key { @[arg0 % 4] = count(); }";

/// A target that is being traced, with the figures that it had before.
struct Traced {
    target: Process,
    tracer: Process,
    size: i64,
    resident: i64,
}

/// A field of `/proc/PID/status`, in kilobytes.
fn kilobytes(process: &Process, field: &str) -> i64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

impl Traced {
    fn start(threads: usize, options: &[&str], script: &str) -> Traced {
        let mut target = command(c("safety/memory.c", &[])).arg(threads.to_string()).spawn();
        target.wait_for("ready");
        // The threads' stacks must be in memory before anything is measured.
        target.send(&format!("fire {threads} 1"));
        target.wait_for("ready");
        let (size, resident) = (kilobytes(&target, "VmSize"), kilobytes(&target, "VmRSS"));
        let tracer = attach(rdtrace(options).args(["-qn", script]).engine("jump"), target.pid());
        Traced { target, tracer, size, resident }
    }

    fn obey(&mut self, line: &str) {
        self.target.send(line);
        self.target.wait_for("ready");
    }

    fn added_size(&self) -> i64 {
        kilobytes(&self.target, "VmSize") - self.size
    }

    fn added_peak(&self) -> i64 {
        kilobytes(&self.target, "VmHWM") - self.resident
    }

    /// Ends tracing, checks what stays behind, and returns rdtrace's output.
    fn release(self) -> Output {
        let out = self.tracer.interrupt();
        let left = kilobytes(&self.target, "VmSize") - self.size;
        assert!(left <= 2 * MB, "{left} kB stay");
        self.target.finish().success();
        out
    }
}

/// The sum of all the values printed, if nothing was lost.
fn total(out: Output) -> i64 {
    assert!(!out.stderr.contains("drop"), "{}", out.stderr);
    counts(out.success()).values().sum()
}

#[test]
fn a_one_liner_takes_address_space_for_the_threads_that_fire() {
    let mut traced = Traced::start(200, &[], "memory*:::key { @[copyinstr(arg1)] = count(); }");
    assert!(traced.added_size() <= 2 * MB, "{} kB", traced.added_size());
    traced.obey("fire 200 1000");
    assert!(traced.added_size() <= 2 * MB + 200 * 64, "{} kB", traced.added_size());
    assert_eq!(total(traced.release()), 200_000);
}

#[test]
fn threads_with_many_keys_share_the_budget_and_lose_nothing() {
    // Each key takes 3 kB, so that the threads would fill 150 MB between them.
    let script = "struct text { char c[3000]; };
        memory*:::key { @[arg0, *(struct text *)copyin(arg1, 3000)] = count(); @all = sum(++self->n); } END { trunc(@); }";
    let mut traced = Traced::start(250, &[], script);
    traced.obey("fire 250 200");
    // By now the threads that finished first have given their memory back, and must find their variables again.
    traced.obey("fire 250 1");
    assert!((8 * MB..=64 * MB).contains(&traced.added_peak()), "{} kB", traced.added_peak());
    assert_eq!(total(traced.release()), 250 * (1..=201).sum::<i64>());
}

#[test]
fn ten_thousand_threads_stay_within_the_budget() {
    let script = "memory*:::key { self->s = copyinstr(arg1); @[self->s] = count(); }";
    let mut traced = Traced::start(10_000, &[], script);
    traced.obey("fire 10000 1");
    assert!(traced.added_peak() <= 64 * MB && traced.added_size() <= 96 * MB, "{} kB", traced.added_peak());
    assert_eq!(rows(traced.release().success()), [("text".into(), 10_000)]);
}

#[test]
fn arrays_grow_to_the_budget_or_to_dynvarsize() {
    let script = "struct text { char c[30000]; }; struct text kept[int];
        memory*:::key { kept[arg0].c[0] = 1; @ = sum(kept[arg0].c[0]); }";
    let mut traced = Traced::start(1, &[], script);
    traced.obey("fire 1 1500");
    assert!(traced.added_peak() <= 64 * MB, "{} kB", traced.added_peak());
    let out = traced.release();
    let kept = counts(out.success())[""];
    assert!((1000..1500).contains(&kept), "{kept}");
    out.says("dynvarsize");

    let mut traced = Traced::start(1, &["-x", "dynvarsize=128m"], script);
    traced.obey("fire 1 1500");
    assert_eq!(total(traced.release()), 1500);
}

#[test]
fn a_program_may_lock_its_memory_while_traced() {
    let mut traced = Traced::start(20, &[], COUNT);
    traced.obey("fire 4 10");
    traced.obey("lock");
    let locked = kilobytes(&traced.target, "VmLck");
    assert!(locked <= traced.size + 2 * MB, "{locked} kB of {}", traced.size);
    traced.obey("fire 20 10");
    assert_eq!(total(traced.release()), 240);
}

#[test]
fn a_program_may_limit_its_address_space_while_traced() {
    let mut traced = Traced::start(100, &[], COUNT);
    traced.obey("limit 4096");
    traced.size += 2 * MB;
    // There is no room for a table for each thread, so some must share or hand their firings over.
    traced.obey("fire 100 100");
    assert_eq!(total(traced.release()), 10_000);
}

#[test]
fn a_program_is_let_go_before_a_call_that_the_tracers_memory_would_spoil() {
    for (lines, cause) in [(&["quota 3072", "lock"][..], "ulimit -l"), (&["limit 4096"], "limiting its address space")]
    {
        let mut target = command(c("safety/memory.c", &[])).arg("1").unprivileged().spawn();
        target.wait_for("ready");
        // The cache of stacks takes 8 MB.
        let tracer = attach(rdtrace(["-qn", "memory*:::key { @[ustack(1)] = count(); }"]), target.pid());
        for line in ["fire 1 7"].iter().chain(lines) {
            target.send(line);
            target.wait_for("ready");
        }
        assert_eq!(weight(&stacks(tracer.finish().says(cause).success()), |_| true), 7);
        target.finish().success();
    }
}

#[test]
fn a_library_that_comes_and_goes_leaves_nothing_behind() {
    let library = c("safety/memory.c", &["-DLIBRARY", "-shared", "-fPIC"]);
    let module = library.rsplit('/').next().unwrap();
    let script = format!("pid$target:{module}::entry, pid$target:{module}::return {{ @ = count(); }}");
    let mut traced = Traced::start(1, &["-Z"], &script);
    traced.obey(&format!("load {library} 2"));
    let before = (traced.added_size(), kilobytes(&traced.target, "RssAnon"));
    traced.obey(&format!("load {library} 60"));
    let after = (traced.added_size(), kilobytes(&traced.target, "RssAnon"));
    assert!(after.0 <= before.0 + 64 && after.1 <= before.1 + 64, "from {before:?} to {after:?}");
    assert!(total(traced.release()) >= 2 * 62);
}
