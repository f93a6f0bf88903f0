//! Programs in `fixtures/runtimes/` that do a known amount of work, and the two ways of tracing them.

use super::command::{Cmd, command, command_line};
use super::fixtures::{Jdk, c, fixture};
use super::process::{Output, Process};

/// A command that prints `ready`, and does its work when its input ends.
pub struct Work(Vec<String>);

impl Work {
    fn new(mut argv: Vec<String>, task: &str) -> Work {
        argv.extend(task.split(' ').map(String::from));
        Work(argv)
    }

    pub fn java(jdk: &Jdk, flags: &[&str], task: &str) -> Work {
        Work::new(jdk.argv("runtimes/Work.java", flags), task)
    }

    pub fn python(task: &str) -> Work {
        Work::new(vec!["/usr/bin/python3".into(), "-S".into(), fixture("runtimes/work.py")], task)
    }

    pub fn native(task: &str) -> Work {
        Work::new(vec![c("runtimes/work.c", &[])], task)
    }

    /// Starts it untraced.
    pub fn start(&self) -> Process {
        let mut process = command(&self.0[0]).args(&self.0[1..]).spawn();
        process.wait_for("ready");
        process
    }

    /// Traces it with `-c`.
    #[track_caller]
    pub fn launched(&self, rdtrace: Cmd) -> Output {
        rdtrace.args(["-c", &command_line(&self.0)]).run()
    }

    /// Traces it with `-p`, from `ready` on.
    #[track_caller]
    pub fn attached(&self, rdtrace: Cmd) -> Output {
        let target = self.start();
        let tracer = attach(rdtrace, target.pid());
        target.finish().success();
        tracer.finish()
    }
}

fn has_function_probes() -> bool {
    command("readelf").args(["-n", "/usr/bin/python3"]).run().success().contains("function__entry")
}

/// Whether this Python has the probes that CPython 3.12 dropped. If not, checks that `rdtrace` says what to use instead.
#[track_caller]
pub fn python_has_function_probes(rdtrace: Cmd) -> bool {
    let has_them = has_function_probes();
    if !has_them {
        Work::python("nest").launched(rdtrace).exits(1).says("CPython 3.12 dropped it").says("python/cpu-profile");
    }
    has_them
}

/// Fails unless Debian's Python has those probes. A test that calls this has
/// `with_function_probes` in its name, by which `scripts/test` leaves it out, and says so, on a system with a later Python.
#[track_caller]
pub fn require_python_function_probes() {
    assert!(has_function_probes(), "this Python has no `function-entry`; run scripts/test");
}

/// Starts `rdtrace -p`, and waits until its probes are enabled.
#[track_caller]
pub fn attach(rdtrace: Cmd, pid: i32) -> Process {
    let mut tracer = rdtrace.args(["-p", &pid.to_string(), "-n", r#"BEGIN { printf("attached\n"); }"#]).spawn();
    tracer.wait_for("attached");
    tracer
}
