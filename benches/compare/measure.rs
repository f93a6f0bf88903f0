//! Running a workload under a tracer. Workloads time themselves, from after the tracer has attached.

use std::fs::{self, File};
use std::io::Read;
use std::time::Instant;

use nix::sys::time::TimeValLike;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::common::*;

pub const RUNS: usize = 5;

/// The latency of each system call by name, in D and for bpftrace.
pub const CALL_LATENCY: [&str; 2] = [
    "syscall:::entry { self->t = timestamp; }
    syscall:::return /self->t/ { @[probefunc] = quantize(timestamp - self->t); self->t = 0; }",
    "tracepoint:raw_syscalls:sys_enter /OURS/ { @t[tid] = nsecs; }
    tracepoint:raw_syscalls:sys_exit /OURS && @t[tid]/ { @[args->id] = hist(nsecs - @t[tid]); delete(@t[tid]); }",
];

pub fn median(mut measure: impl FnMut() -> f64) -> f64 {
    medians(RUNS, || [measure()])[0]
}

pub fn medians<const N: usize>(count: usize, mut measure: impl FnMut() -> [f64; N]) -> [f64; N] {
    let runs: Vec<_> = (0..count).map(|_| measure()).collect();
    std::array::from_fn(|index| {
        let mut values: Vec<_> = runs.iter().map(|run| run[index]).collect();
        values.sort_by(f64::total_cmp);
        values[count / 2]
    })
}

/// The milliseconds that `action` takes.
pub fn timed(action: impl FnOnce()) -> f64 {
    let start = Instant::now();
    action();
    start.elapsed().as_secs_f64() * 1e3
}

/// The nanoseconds of CPU time that a process has used.
pub fn cpu_time(pid: i32) -> i64 {
    clock_getcpuclockid(Pid::from_raw(pid)).unwrap().now().unwrap().num_nanoseconds()
}

/// The most memory that a process and its helper have held, in MB.
pub fn peak_megabytes(tracer: &Process, with_helper: bool) -> f64 {
    let peak = |pid: i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    };
    peak(tracer.pid()) + if with_helper { peak(tracer.children()[0]) } else { 0.0 }
}

#[derive(Clone, Copy)]
pub enum Workload {
    Native(&'static str, u32),
    Java(&'static str, &'static str),
}

impl Workload {
    pub fn start(self, count: u64) -> Process {
        let mut target = match self {
            Workload::Native(work, threads) => command(hot()).args([work, &count.to_string(), &threads.to_string()]),
            Workload::Java(work, flags) => {
                jdks()[0].command("bench/Work.java", &Vec::from_iter(flags.split(' '))).args([work, &count.to_string()])
            }
        }
        .spawn();
        target.wait_for("ready");
        target
    }

    /// The file that holds its probes.
    fn file(self) -> String {
        match self {
            Workload::Native(..) => hot(),
            Workload::Java(..) => format!("{}/lib/server/libjvm.so", jdks()[0].home.display()),
        }
    }

    pub fn firings(self, count: u64) -> u64 {
        if let Workload::Native(_, threads) = self { count * u64::from(threads) } else { count }
    }
}

pub fn hot() -> String {
    c("bench/hot.c", &["-fno-omit-frame-pointer"])
}

/// Lets a workload run, and gives the figure that it prints.
pub fn run(target: &mut Process) -> f64 {
    target.send("");
    target.wait_for("took").split(' ').nth(1).unwrap().parse().unwrap()
}

pub fn has_bpftrace() -> bool {
    nix::unistd::geteuid().is_root() && command("sh").args(["-c", "command -v bpftrace"]).run().code == 0
}

/// bpftrace, with tracefs mounted for it alone.
pub fn bpftrace() -> Cmd {
    let mounted =
        "mount -t tracefs none /sys/kernel/tracing; mount -t debugfs none /sys/kernel/debug; exec bpftrace \"$@\"";
    command("unshare").args(["-m", "sh", "-c", mounted, "sh"])
}

#[derive(Clone, Copy)]
pub enum Tracer<'a> {
    /// An engine and a script.
    Rdtrace(&'a str, &'a str),
    /// A script in which `FILE` stands for the target's file, and `OURS` is true in the target and its children.
    Bpftrace(&'a str),
    Strace,
}

/// A tracer that has attached, and whose output goes to a file.
pub struct Tracing(Process, NamedTempFile);

impl Tracing {
    /// `file` holds the target's probes.
    pub fn start(tracer: Tracer, target: &Process, file: &str) -> Tracing {
        let (pid, output) = (target.pid().to_string(), NamedTempFile::new().unwrap());
        let command = match tracer {
            Tracer::Rdtrace(engine, script) => {
                rdtrace(["-qn", script, "-n", r#"BEGIN { printf("attached\n"); }"#, "-p", &pid]).engine(engine)
            }
            Tracer::Bpftrace(script) => {
                let children = target.children();
                let ours: String = children.iter().map(|child| format!(" || pid == {child}")).collect();
                let script = script.replace("FILE", file).replace("OURS", &format!("(pid == {pid}{ours})"));
                // Timers are attached last, and Debian's bpftrace has no `BEGIN`.
                let script = format!(r#"interval:ms:100 {{ printf("attached\n"); }} {script}"#);
                // With `-p`, a uprobe would miss the children.
                bpftrace().args(["-e", &script]).args(["-p", &pid].into_iter().filter(|_| children.is_empty()))
            }
            Tracer::Strace => command("sh").args(["-c", "exec strace -fc -p $0 2>&1", &pid]),
        };
        let tracer = command.spawn_to(output.reopen().unwrap());
        wait_until("the tracer has attached", || {
            let mut head = String::new();
            File::open(output.path()).unwrap().take(4096).read_to_string(&mut head).is_ok() && head.contains("attached")
        });
        Tracing(tracer, output)
    }

    /// Interrupts the tracer, and gives its output followed by its messages.
    pub fn finish(self) -> String {
        let errors = self.0.interrupt().stderr;
        fs::read_to_string(self.1.path()).unwrap() + &errors
    }
}

/// Runs a workload under `tracer`. Gives the workload's figure and the tracer's output.
pub fn traced(workload: Workload, count: u64, tracer: Tracer) -> (f64, String) {
    let mut target = workload.start(count);
    let tracing = Tracing::start(tracer, &target, &workload.file());
    let results = (run(&mut target), tracing.finish());
    target.finish().success();
    results
}

/// The count on a line of a table or a histogram, from any of the tracers.
pub fn count_on(line: &str) -> Option<u64> {
    let words: Vec<_> = line.split_whitespace().collect();
    match words[..] {
        [.., calls, "getppid"] => calls.parse().ok(),
        [.., "total"] => None,
        _ if line.ends_with('|') => line.split('|').next()?.split_whitespace().last()?.parse().ok(),
        _ => words.last()?.parse().ok(),
    }
}

/// The count under one of these keys, or the total of its histogram, from rdtrace or bpftrace.
pub fn count_under(keys: &[&str], output: &str) -> u64 {
    let has_key = |line: &&str| {
        let first = line.split_whitespace().next().unwrap_or_default();
        !line.contains('|') && keys.iter().any(|key| first == *key || first == format!("@[{key}]:"))
    };
    let mut lines = output.lines().skip_while(|line| !has_key(line));
    let scalar = lines.next().filter(|line| line.split_whitespace().count() > 1).and_then(count_on);
    let buckets = lines.skip_while(|line| line.contains("Distribution")).take_while(|line| line.contains('|'));
    scalar.unwrap_or_else(|| buckets.filter_map(count_on).sum())
}
