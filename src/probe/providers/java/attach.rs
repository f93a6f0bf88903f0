//! Has a running JVM load the library, through the socket that `jcmd` uses.
//!
//! A JVM opens that socket when it gets SIGQUIT while a file of a certain name exists. One that forbids attaching or
//! loading agents is refused before any signal is sent.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::connection::{Listener, is_with};
use super::folder::{Folder, Root, open_path, within};
use crate::procfs::{self, Fields};
use crate::runtime::hotspot::Classes;
use crate::unwind::Reader;

const OLDEST_JDK: u64 = 17;
/// From this JDK on, a JVM prints a warning when it loads an agent late.
const WARNING_JDK: u64 = 21;
const PATIENCE: Duration = Duration::from_secs(8);
const LONGEST_STOP: Duration = Duration::from_secs(3);

/// Waits for something to come about, unless `is_over` or time runs out.
pub fn wait_for<T>(is_over: &dyn Fn() -> bool, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while !is_over() && start.elapsed() < PATIENCE {
        if let Some(found) = attempt() {
            return Some(found);
        }
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50)));
    }
    None
}

/// Why this JVM may not be attached to, if it may not.
pub fn refusal(jvm: &Classes, reader: &Reader) -> Option<String> {
    let forbidden = |flag| {
        format!(
            "this JVM runs with {flag}, so it will not load the library that `java` probes need; start it without that flag, or with `rdtrace -c`"
        )
    };
    if let Some(version) = jvm.version(reader).filter(|&version| version < OLDEST_JDK) {
        Some(format!("this is JDK {version}; the `java` provider needs JDK {OLDEST_JDK} or later"))
    } else if jvm.flag("DisableAttachMechanism", reader) == Some(true) {
        Some(forbidden("-XX:+DisableAttachMechanism"))
    } else {
        (jvm.flag("EnableDynamicAgentLoading", reader) == Some(false))
            .then(|| forbidden("-XX:-EnableDynamicAgentLoading"))
    }
}

/// What the user should know before a JVM first loads the library.
pub fn forewarning(jvm: &Classes, reader: &Reader) -> Option<String> {
    (jvm.version(reader)? >= WARNING_JDK).then(|| {
        "loading a library into the JVM, which prints a warning the first time unless it runs with -XX:+EnableDynamicAgentLoading".into()
    })
}

/// Does `work` as the JVM's user, whom alone it lets attach.
fn as_its_user<T: Send>(pid: i32, work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    let status = Fields::status(pid).map_err(|error| error.to_string())?;
    let (user, group) = status.nth("Uid", 1).zip(status.nth("Gid", 1)).ok_or("its user is not known")?;
    crate::os::user::as_user(user, group, work)
        .map_err(|error| format!("cannot act as its user, {user}: {error}; run rdtrace as that user"))?
}

/// Has the JVM load the library, which connects to the socket that this gives.
pub fn load(pid: i32, is_over: &(dyn Fn() -> bool + Sync)) -> Result<Listener, String> {
    // A JVM that runs always has a thread asleep. One that is stopped has none, though the helper may wake some for a
    // moment. The helper's own halts look the same, but do not last.
    let deadline = Instant::now() + LONGEST_STOP;
    let sleeps = |&tid: &i32| procfs::Stat::of(tid).is_ok_and(|stat| stat.state == 'S');
    let runs = || procfs::threads(pid).into_iter().find(sleeps);
    wait_for(&|| is_over() || Instant::now() > deadline, runs)
        .ok_or_else(|| format!("it is stopped, so it cannot load a library; continue it with `kill -CONT {pid}`"))?;
    let root = Root::of(pid).map_err(|error| format!("cannot reach its files: {error}"))?;
    as_its_user(pid, || {
        let listener =
            Listener::new(Folder::prepare(&root)?, pid).map_err(|error| format!("cannot make a socket: {error}"))?;
        let (library, option) = listener.folder.agent();
        let answer = connect(pid, &root, is_over).and_then(|mut stream| {
            let mut answer = Vec::new();
            stream.set_read_timeout(Some(3 * PATIENCE))?;
            stream.write_all(format!("1\0load\0{library}\0true\0{option}\0").as_bytes())?;
            stream.take(4096).read_to_end(&mut answer)?;
            Ok(String::from_utf8_lossy(&answer).split_whitespace().collect::<Vec<_>>().join(" "))
        });
        match answer
            .map_err(|error| format!("cannot attach to the JVM: {error}; `jcmd {pid} help` must work"))?
            .as_str()
        {
            "0 return code: 0" => Ok(listener),
            other => Err(format!("the JVM did not load {library}, and answered {other:?}")),
        }
    })
}

fn connect(pid: i32, root: &Root, is_over: &dyn Fn() -> bool) -> io::Result<UnixStream> {
    let (own_pid, folder) = (procfs::own_id(pid).ok_or(io::ErrorKind::NotFound)?, root.open("tmp")?);
    let attempt = || {
        let socket = open_path(&within(&folder, &format!(".java_pid{own_pid}")), libc::O_NOFOLLOW).ok()?;
        socket.metadata().ok().filter(|it| it.file_type().is_socket())?;
        UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).ok().filter(|stream| is_with(stream, pid))
    };
    if let Some(stream) = attempt() {
        return Ok(stream);
    }
    // Until that thread runs, SIGQUIT would end the JVM or be lost.
    let dispatches = || procfs::threads(pid).into_iter().any(|tid| procfs::name(tid).starts_with("Signal Dispatch"));
    let is_ready = || (procfs::has_handler(pid, libc::SIGQUIT).ok()? && dispatches()).then_some(());
    wait_for(is_over, is_ready)
        .ok_or_else(|| io::Error::other("it has no attach socket, and does not handle SIGQUIT"))?;
    let trigger = within(&folder, &format!(".attach_pid{own_pid}"));
    _ = fs::remove_file(&trigger);
    File::create_new(&trigger)?;
    kill(Pid::from_raw(pid), Signal::SIGQUIT)?;
    // If the JVM is too slow, the file stays. Without it, the signal would make the JVM print its threads.
    let stream = wait_for(&|| false, attempt).ok_or_else(|| io::Error::other("it did not open its attach socket"))?;
    _ = fs::remove_file(&trigger);
    Ok(stream)
}
