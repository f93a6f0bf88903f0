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

/// rdtrace, where the system call of this number is forbidden.
pub fn without(call: i64, arguments: &[&str]) -> Cmd {
    super::command(super::c("profile/forbid.c", &[]))
        .arg(call.to_string())
        .arg(env!("CARGO_BIN_EXE_rdtrace"))
        .args(arguments)
}

/// Starts one of the programs in `fixtures/safety`, and waits until it is ready.
#[track_caller]
pub fn ready(name: &str, arguments: &[&str]) -> Process {
    when_ready(super::command(super::c(&format!("safety/{name}"), &[])).args(arguments))
}

/// Starts a program, and waits until it says that it is ready.
#[track_caller]
pub fn when_ready(target: Cmd) -> Process {
    let mut target = target.spawn();
    target.wait_for("ready");
    target
}

/// Starts `rdtrace -p`, and waits until its probes are enabled.
#[track_caller]
pub fn attach(rdtrace: Cmd, pid: i32) -> Process {
    let mut tracer = rdtrace.args(["-p", &pid.to_string(), "-n", r#"BEGIN { printf("attached\n"); }"#]).spawn();
    tracer.wait_for("attached");
    tracer
}
