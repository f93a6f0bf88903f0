//! How far each function's share of a CPU profile is from the share that `perf` gives it, and from the program's own clock.
//!
//! The profilers take turns on one process, since each would see the other's work. Both record the program counter at which
//! a thread left its own code, and both sets of addresses are then grouped by function in the same way.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::common::*;
use crate::measure::*;
use crate::server::{Prepare, Server, program};

const RATE: &str = "997";
/// The spinning processes that make the machine busy.
const RIVALS: usize = 3;
/// The calls that `clocked.c` times, in its order.
const CLOCKED: [&str; 6] = ["epoll_wait", "poll", "read", "recv", "write", "writev"];

enum Program {
    /// It works by itself.
    Fixture(Process),
    Server(Server),
}

type Start = fn(Prepare) -> Result<Program, &'static str>;

const ROWS: &[(&str, Start)] = &[
    ("Bursts of 7 ms between waits", |prepare| Ok(bursts("1000", prepare))),
    ("Bursts of 0.7 ms between waits", |prepare| Ok(bursts("75", prepare))),
    ("Redis with 32 clients", |prepare| Server::redis(32, "", prepare).map(Program::Server)),
    ("Redis with one client", |prepare| Server::redis(1, "", prepare).map(Program::Server)),
    ("nginx with 32 connections", |prepare| Server::nginx(1, 32, prepare).map(Program::Server)),
    ("nginx with one connection", |prepare| Server::nginx(1, 1, prepare).map(Program::Server)),
];

fn bursts(unit: &str, prepare: Prepare) -> Program {
    Program::Fixture(when_ready(prepare(command(c("profile/server.c", &[]))).args(["0", unit])))
}

/// A running program that times its own calls.
struct Subject {
    program: Program,
    /// The process that does the work.
    pid: i32,
    clock: NamedTempFile,
}

impl Subject {
    fn start(start: Start) -> Result<Subject, &'static str> {
        let (library, clock) = (c("bench/clocked.c", &["-shared", "-fPIC"]), NamedTempFile::new().unwrap());
        clock.as_file().set_len(size_of::<[i64; CLOCKED.len()]>() as u64).unwrap();
        let program = start(&|command| command.env("LD_PRELOAD", &library).env("CLOCKED", clock.path()))?;
        let pid = match &program {
            Program::Fixture(process) => process.pid(),
            Program::Server(server) => server.process().children().pop().unwrap_or(server.process().pid()),
        };
        Ok(Subject { program, pid, clock })
    }

    /// The CPU time so far of each of the `CLOCKED` calls, and then of the whole process.
    fn times(&self) -> Vec<i64> {
        let totals = fs::read(self.clock.path()).unwrap();
        totals.as_chunks().0.iter().map(|&total| i64::from_ne_bytes(total)).chain([cpu_time(self.pid)]).collect()
    }
}

/// Each function's percentage of the time.
type Shares = BTreeMap<String, f64>;

/// What one profiler has gathered in its turns, and what the program's clock has said of those.
#[derive(Default)]
struct Profile {
    /// The number of samples at each address.
    samples: BTreeMap<u64, i64>,
    times: [i64; CLOCKED.len() + 1],
}

impl Profile {
    fn watch(&mut self, subject: &Subject) {
        let before = subject.times();
        match &subject.program {
            Program::Fixture(_) => std::thread::sleep(Duration::from_secs(1)),
            Program::Server(server) => _ = server.load(),
        }
        for ((total, after), before) in self.times.iter_mut().zip(subject.times()).zip(before) {
            *total += after - before;
        }
    }

    fn add_by_perf(&mut self, subject: &Subject) {
        let (file, pid) = (NamedTempFile::new().unwrap(), subject.pid.to_string());
        let options = ["record", "-qN", "-e", "cpu-clock", "-F", RATE, "--user-regs=ip", "-p", &pid, "-o-"];
        let mut perf =
            command("perf").args(options).args(["sh", "-c", "echo attached >&2; cat"]).spawn_to(file.reopen().unwrap());
        perf.wait_for_stderr("attached");
        self.watch(subject);
        perf.finish().success();
        let samples = command("perf").args(["script", "-F", "uregs", "-i"]).arg(file.path()).run();
        for (_, address) in samples.success().lines().filter_map(|line| line.split_once("IP:0x")) {
            *self.samples.entry(u64::from_str_radix(address.trim(), 16).unwrap()).or_default() += 1;
        }
    }

    fn add_by_rdtrace(&mut self, subject: &Subject) {
        let script = format!("profile-{RATE} {{ @[arg1] = count(); }}");
        let tracer = attach(without(libc::SYS_perf_event_open, &["-qn", &script]), subject.pid);
        self.watch(subject);
        for (address, count) in rows(tracer.interrupt().success()) {
            *self.samples.entry(address.parse::<i64>().unwrap() as u64).or_default() += count;
        }
    }

    fn sampled(&self, pid: i32) -> Shares {
        let (script, total) = (NamedTempFile::new().unwrap(), self.samples.values().sum::<i64>());
        assert!(total > 300, "there are only {total} samples");
        let sums = self.samples.iter().map(|(address, count)| format!("@[ufunc({address:#x})] = sum({count});"));
        fs::write(script.path(), format!("BEGIN {{ {} exit(0); }}", String::from_iter(sums))).unwrap();
        let mut shares = Shares::new();
        for (name, count) in rows(rdtrace(["-q", "-p", &pid.to_string(), "-s"]).arg(script.path()).run().success()) {
            *shares.entry(name.rsplit('`').next().unwrap().into()).or_default() += 100.0 * count as f64 / total as f64;
        }
        shares
    }

    fn clocked(&self) -> Shares {
        let total = self.times[CLOCKED.len()] as f64;
        CLOCKED.into_iter().zip(self.times).map(|(name, time)| (name.into(), 100.0 * time as f64 / total)).collect()
    }
}

/// The largest difference between two profiles, in points, among the functions of these `names`.
fn distance<'a>(one: &Shares, other: &Shares, names: impl Iterator<Item = &'a String>) -> f64 {
    names.map(|name| (one.get(name).unwrap_or(&0.0) - other.get(name).unwrap_or(&0.0)).abs()).fold(0.0, f64::max)
}

fn compare(subject: &Subject) -> String {
    let [mut own, mut peer] = <[Profile; 2]>::default();
    for _ in 0..RUNS {
        own.add_by_rdtrace(subject);
        peer.add_by_perf(subject);
    }
    let [own, peer] = [own, peer].map(|profile| (profile.sampled(subject.pid), profile.clocked()));
    let apart = distance(&own.0, &peer.0, own.0.keys().chain(peer.0.keys()));
    let [own, peer] = [own, peer].map(|(sampled, clocked)| distance(&sampled, &clocked, clocked.keys()));
    format!("{apart:.1} | {own:.1} | {peer:.1}")
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| A profile | Machine | rdtrace from `perf` | rdtrace from the clock | `perf` from the clock |");
    println!("|---|---|---|---|---|");
    let is_root = nix::unistd::geteuid().is_root().then_some(()).ok_or("root");
    for &(name, start) in ROWS.iter().filter(|(name, _)| wanted(&format!("A profile: {name}"))) {
        match is_root.and(program("perf")).and_then(|_| Subject::start(start)) {
            Ok(subject) => {
                println!("| {name} | Idle | {} |", compare(&subject));
                let _rivals = [(); RIVALS].map(|()| command("sh").args(["-c", "while :; do :; done"]).spawn());
                println!("| | Busy | {} |", compare(&subject));
            }
            Err(missing) => println!("| {name} | needs {missing} | | | |"),
        }
    }
}
