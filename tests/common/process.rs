//! Running processes and what they print. Every wait has a deadline, and a failure shows the output so far.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bstr::ByteSlice;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::command::Namespace;

/// Long enough for a JVM on a loaded machine.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// Polls for a state that has no event to wait on.
#[track_caller]
pub fn wait_until(what: &str, ready: impl FnMut() -> bool) {
    assert!(poll(ready), "gave up waiting until {what}");
}

fn poll(mut ready: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > DEADLINE {
            return false;
        }
        thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(20)));
    }
    true
}

/// What an ended process left.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    /// The exit status, or 128 plus the fatal signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// Standard output before invalid UTF-8 was replaced.
    pub raw_stdout: Vec<u8>,
}

impl Output {
    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(&self, code: i32) -> &Output {
        assert_eq!(self.code, code, "{}\n--- stdout\n{}\n--- stderr\n{}", self.command, self.stdout, self.stderr);
        self
    }

    /// Asserts a zero exit status, and gives standard output.
    #[track_caller]
    pub fn success(&self) -> &str {
        &self.exits(0).stdout
    }

    /// Asserts that standard error holds `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Output {
        assert!(self.stderr.contains(text), "{} did not say {text:?}:\n{}", self.command, self.stderr);
        self
    }
}

#[derive(Default)]
struct Gathered {
    bytes: Vec<u8>,
    /// Lines before this offset have been passed by `next_line`.
    seen: usize,
    closed: bool,
}

#[derive(Clone, Default)]
struct Stream(Arc<(Mutex<Gathered>, Condvar)>);

impl Stream {
    fn gather(source: Option<impl Read + Send + 'static>) -> Stream {
        let stream = Stream::default();
        let shared = stream.0.clone();
        thread::spawn(move || {
            let (gathered, changed) = &*shared;
            let (mut source, mut buffer) = (source, vec![0; 1 << 16]);
            while let Some(Ok(length @ 1..)) = source.as_mut().map(|source| source.read(&mut buffer)) {
                gathered.lock().unwrap().bytes.extend(&buffer[..length]);
                changed.notify_all();
            }
            gathered.lock().unwrap().closed = true;
            changed.notify_all();
        });
        stream
    }

    fn wait<T>(&self, mut find: impl FnMut(&mut Gathered) -> Option<T>) -> Option<T> {
        let (gathered, changed) = &*self.0;
        let mut found = None;
        drop(changed.wait_timeout_while(gathered.lock().unwrap(), DEADLINE, |gathered| {
            found = find(gathered);
            found.is_none() && !gathered.closed
        }));
        found
    }

    fn next_line(&self, text: &str) -> Option<String> {
        self.wait(|gathered| {
            loop {
                let rest = &gathered.bytes[gathered.seen..];
                let line = &rest[..rest.find_byte(b'\n')?];
                gathered.seen += line.len() + 1;
                if line.contains_str(text) {
                    return Some(line.to_str_lossy().into_owned());
                }
            }
        })
    }

    fn text(&self) -> String {
        self.0.0.lock().unwrap().bytes.to_str_lossy().into_owned()
    }
}

/// A background process, killed when dropped.
pub struct Process {
    child: Child,
    command: String,
    stdout: Stream,
    stderr: Stream,
    namespace: Option<Namespace>,
}

impl Process {
    pub(super) fn new(mut child: Child, command: String, input: Option<Vec<u8>>, namespace: Option<Namespace>) -> Self {
        if let Some(input) = input {
            let mut stdin = child.stdin.take().unwrap();
            thread::spawn(move || stdin.write_all(&input));
        }
        let (stdout, stderr) = (Stream::gather(child.stdout.take()), Stream::gather(child.stderr.take()));
        Process { child, command, stdout, stderr, namespace }
    }

    /// The program's pid as the test sees it.
    pub fn pid(&self) -> i32 {
        let spawned = self.child.id() as i32;
        if self.namespace.is_none() {
            return spawned;
        }
        wait_until("nsenter has forked", || !children(spawned).is_empty());
        children(spawned)[0]
    }

    /// The program's pid as processes in its namespace see it.
    pub fn inner_pid(&self) -> i32 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let pids = status.lines().find(|line| line.starts_with("NSpid:")).unwrap();
        pids.split_whitespace().last().unwrap().parse().unwrap()
    }

    /// The pids of the program's children.
    pub fn children(&self) -> Vec<i32> {
        children(self.pid())
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Writes a line to standard input.
    #[track_caller]
    pub fn send(&mut self, line: &str) {
        let sent = self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes());
        self.expect(sent.ok(), "take input");
    }

    /// Sends a fixture an empty line, and waits until it is ready for another.
    #[track_caller]
    pub fn step(&mut self) {
        self.send("");
        self.wait_for("ready");
    }

    /// Waits for the next whole line of standard output that holds `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        self.expect(self.stdout.next_line(text), &format!("print {text:?}"))
    }

    /// Waits for the next whole line of standard error that holds `text`.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> String {
        self.expect(self.stderr.next_line(text), &format!("say {text:?}"))
    }

    /// Presses Ctrl-C and waits for the end.
    #[track_caller]
    pub fn interrupt(self) -> Output {
        self.signal(Signal::SIGINT);
        self.finish()
    }

    /// Closes standard input, and waits for the process to end and its outputs to close.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        drop(self.child.stdin.take());
        let whole = |stream: &Stream| stream.wait(|gathered| gathered.closed.then(|| gathered.bytes.clone()));
        let raw_stdout = self.expect(whole(&self.stdout), "close its output");
        self.expect(whole(&self.stderr), "close its error output");
        let mut status: Option<ExitStatus> = None;
        poll(|| {
            status = self.child.try_wait().unwrap();
            status.is_some()
        });
        let status = self.expect(status, "end");
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Output {
            command: self.command.clone(),
            code,
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
            raw_stdout,
        }
    }

    #[track_caller]
    fn expect<T>(&mut self, found: Option<T>, what: &str) -> T {
        let Some(found) = found else {
            let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
            let status = self.child.try_wait().ok().flatten().map_or("running".into(), |status| status.to_string());
            panic!("{} ({status}) did not {what}\n--- stdout\n{stdout}\n--- stderr\n{stderr}", self.command);
        };
        found
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() && self.namespace.is_some() {
            for pid in children(self.child.id() as i32) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn children(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = tasks.flat_map(|task| fs::read_to_string(task.path().join("children"))).collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}
