//! Running a workload under a tracer. Workloads time themselves, from after the tracer has attached.

use std::fs::{self, File};
use std::io::Read;
use std::time::Instant;

use crate::common::*;

pub const RUNS: usize = 5;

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
    /// A script in which `FILE` stands for the workload's.
    Bpftrace(&'a str),
    Strace,
}

/// Runs a workload under `tracer`, whose output goes to a file. Gives the workload's figure and that output.
pub fn traced(workload: Workload, count: u64, tracer: Tracer) -> (f64, String) {
    let mut target = workload.start(count);
    let (pid, output) = (target.pid().to_string(), tempfile::NamedTempFile::new().unwrap());
    let command = match tracer {
        Tracer::Rdtrace(engine, script) => {
            rdtrace(["-qn", script, "-n", r#"BEGIN { printf("attached\n"); }"#, "-p", &pid]).engine(engine)
        }
        Tracer::Bpftrace(script) => {
            // Timers are attached last, and Debian's bpftrace has no `BEGIN`.
            let script =
                format!(r#"interval:ms:100 {{ printf("attached\n"); }} {}"#, script.replace("FILE", &workload.file()));
            bpftrace().args(["-e", &script, "-p", &pid])
        }
        Tracer::Strace => command("sh").args(["-c", "exec strace -fc -p $0 2>&1", &pid]),
    };
    let tracer = command.spawn_to(output.reopen().unwrap());
    wait_until("the tracer has attached", || {
        let mut head = String::new();
        File::open(output.path()).unwrap().take(4096).read_to_string(&mut head).is_ok() && head.contains("attached")
    });
    let figure = run(&mut target);
    let errors = tracer.interrupt().stderr;
    target.finish().success();
    (figure, fs::read_to_string(output.path()).unwrap() + &errors)
}
