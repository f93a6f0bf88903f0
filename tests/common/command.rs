//! Command lines, and where and as whom they run.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::unistd::geteuid;

use super::fixtures::public_binary;
use super::process::{Output, Process};

/// A pid namespace. Everything in it dies with its last handle, or with the test.
#[derive(Clone)]
pub struct Namespace(Arc<Process>);

impl Namespace {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Namespace {
        let user = (!geteuid().is_root()).then_some("--map-current-user");
        // The shell is the namespace's init: it reaps orphans, and ends when its input is closed.
        let init = ["--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", "echo ready; read"];
        let mut unshare = command("unshare").args(user).args(init).spawn();
        unshare.wait_for("ready");
        Namespace(Arc::new(unshare))
    }

    fn enter(&self) -> Vec<OsString> {
        let init = self.0.children()[0].to_string();
        let user: &[&str] = if geteuid().is_root() { &[] } else { &["--user", "--preserve-credentials"] };
        ["nsenter", "--target", &init, "--pid", "--mount"].iter().chain(user).map(OsString::from).collect()
    }
}

/// A command to run.
#[derive(Clone, Default)]
pub struct Cmd {
    argv: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
    folder: Option<OsString>,
    input: Option<Vec<u8>>,
    namespace: Option<Namespace>,
    unprivileged: bool,
    is_rdtrace: bool,
}

/// Any program.
pub fn command(program: impl AsRef<OsStr>) -> Cmd {
    Cmd::default().arg(program)
}

/// The binary under test. Without a separate `-c` or `-p` among its arguments, it gets a pid namespace of its own.
pub fn rdtrace(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Cmd {
    Cmd { is_rdtrace: true, ..command(env!("CARGO_BIN_EXE_rdtrace")).args(args) }
}

/// Quotes words into one argument for `-c`.
pub fn command_line(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let words: Vec<String> = words.into_iter().map(|word| word.as_ref().to_str().unwrap().to_owned()).collect();
    shlex::try_join(words.iter().map(String::as_str)).unwrap()
}

impl Cmd {
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Cmd {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Cmd {
        self.argv.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Adds `-x engine=NAME`.
    pub fn engine(mut self, engine: &str) -> Cmd {
        self.argv.insert(1, format!("-xengine={engine}").into());
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Cmd {
        self.environment.push((name.into(), value.as_ref().to_owned()));
        self
    }

    pub fn current_dir(mut self, folder: impl AsRef<Path>) -> Cmd {
        self.folder = Some(folder.as_ref().into());
        self
    }

    /// All of standard input. Without it, a spawned process's input stays open for [`Process::send`].
    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Cmd {
        self.input = Some(input.into());
        self
    }

    /// Runs as `nobody` when the tests run as root.
    pub fn unprivileged(mut self) -> Cmd {
        self.unprivileged = geteuid().is_root();
        self
    }

    pub fn inside(mut self, namespace: &Namespace) -> Cmd {
        self.namespace = Some(namespace.clone());
        self
    }

    /// Runs to the end.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().finish()
    }

    /// Starts in the background, gathering both outputs.
    pub fn spawn(self) -> Process {
        self.spawn_to(Stdio::piped())
    }

    /// Starts in the background with standard output going to a file or pipe of the test's own.
    pub fn spawn_to(mut self, stdout: impl Into<Stdio>) -> Process {
        let names_a_process = self.argv.iter().any(|arg| arg == "-c" || arg == "-p");
        if self.is_rdtrace && !names_a_process && self.namespace.is_none() {
            self.namespace = Some(Namespace::new());
        }
        let mut argv = self.namespace.as_ref().map(Namespace::enter).unwrap_or_default();
        if self.unprivileged {
            argv.extend(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"].map(OsString::from));
            self.folder.get_or_insert_with(|| std::env::temp_dir().into());
            if self.is_rdtrace {
                self.argv[0] = public_binary().into();
            }
        }
        if self.namespace.is_some() {
            // Entering a mount namespace resets the working directory.
            let folder = self.folder.take().unwrap_or_else(|| std::env::current_dir().unwrap().into());
            argv.extend(["env".into(), "-C".into(), folder]);
        }
        argv.extend(self.argv.iter().cloned());

        let mut command = Command::new(&argv[0]);
        // Run in the background or under `nohup`, the tests inherit these as ignored, and one sent early would be lost.
        // SAFETY: `signal` may be called between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        command.args(&argv[1..]).envs(self.environment).stdin(Stdio::piped()).stdout(stdout).stderr(Stdio::piped());
        if let Some(folder) = self.folder {
            command.current_dir(folder);
        }
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {argv:?}: {error}"));
        Process::new(child, format!("{:?}", self.argv), self.input, self.namespace)
    }
}
