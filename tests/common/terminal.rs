//! `rdtrace` at a real pseudo-terminal, whose screen is read as a person would see it.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{LocalFlags, tcgetattr};

use super::process::{DEADLINE, wait_until};

const PROMPT: &str = "rdtrace>";
const SIZE: (u16, u16) = (200, 120);

struct Seen {
    parser: vt100::Parser,
    bytes: Vec<u8>,
    is_closed: bool,
}

pub struct Terminal {
    child: Child,
    master: File,
    seen: Arc<(Mutex<Seen>, Condvar)>,
}

impl Terminal {
    /// Starts `rdtrace` with `state` as its state folder, and waits for the prompt.
    pub fn start(arguments: &[&str], state: &Path) -> Terminal {
        assert!(arguments.contains(&"-c") || arguments.contains(&"-p"), "a test traces only what it started");
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let path = ptsname_r(&master).unwrap();
        // The first terminal that the leader of a new session opens becomes its controlling one.
        let script = format!("exec <>{path} >&0 2>&0; stty rows {} cols {}; exec \"$@\"", SIZE.0, SIZE.1);
        let mut command = Command::new("setsid");
        command.args(["sh", "-c", &script, "sh", env!("CARGO_BIN_EXE_rdtrace")]).args(arguments);
        let child = command.env("TERM", "xterm").env("XDG_STATE_HOME", state).env_remove("NO_COLOR").spawn().unwrap();

        let master = File::from(std::os::fd::OwnedFd::from(master));
        let parser = vt100::Parser::new(SIZE.0.try_into().unwrap(), SIZE.1.try_into().unwrap(), 0);
        let seen = Arc::new((Mutex::new(Seen { parser, bytes: Vec::new(), is_closed: false }), Condvar::new()));
        let (mut source, shared) = (master.try_clone().unwrap(), seen.clone());
        thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                let mut seen = shared.0.lock().unwrap();
                seen.parser.process(&buffer[..length]);
                seen.bytes.extend(&buffer[..length]);
                shared.1.notify_all();
            }
            shared.0.lock().unwrap().is_closed = true;
            shared.1.notify_all();
        });
        let terminal = Terminal { child, master, seen };
        terminal.wait_for_line("");
        terminal
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// Every byte that has been sent to the terminal.
    pub fn bytes(&self) -> Vec<u8> {
        self.seen.0.lock().unwrap().bytes.clone()
    }

    /// Waits until the screen passes a test, and gives it.
    #[track_caller]
    pub fn wait(&self, what: &str, test: impl Fn(&str) -> bool) -> String {
        self.wait_on(what, |seen| test(seen.parser.screen().contents().trim_end()))
    }

    #[track_caller]
    fn wait_on(&self, what: &str, test: impl Fn(&Seen) -> bool) -> String {
        let waiting = |seen: &mut Seen| !seen.is_closed && !test(seen);
        let (seen, _) = self.seen.1.wait_timeout_while(self.seen.0.lock().unwrap(), DEADLINE, waiting).unwrap();
        let (has_passed, screen) = (test(&seen), seen.parser.screen().contents());
        drop(seen);
        assert!(has_passed, "the screen never showed {what}:\n{screen}");
        screen.trim_end().into()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait(text, |screen| screen.contains(text))
    }

    /// Waits until the screen ends in the prompt and `text`.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        let line = format!("\n{PROMPT} {text}");
        self.wait(&line, |screen| format!("\n{screen}").ends_with(line.trim_end()))
    }

    /// Types at the prompt, presses Enter, and gives what is printed before the next prompt.
    #[track_caller]
    pub fn enter(&mut self, text: &str) -> String {
        let prompts = |screen: &str| screen.matches(PROMPT).count();
        let before = prompts(&self.wait(PROMPT, |screen| screen.contains(PROMPT)));
        self.press(&format!("{text}\r"));
        let screen = self.wait("the next prompt", |screen| prompts(screen) > before && screen.ends_with(PROMPT));
        let exchange = screen.rsplit(PROMPT).nth(1).unwrap();
        exchange.split_once('\n').unwrap().1.trim_end().into()
    }

    /// Waits for the end, checks that the terminal is as it was found, and gives the exit status and the screen.
    #[track_caller]
    pub fn finish(mut self) -> (i32, String) {
        let screen = self.wait_on("its end", |seen| seen.is_closed && !seen.parser.screen().bracketed_paste());
        let flags = tcgetattr(&self.master).unwrap().local_flags;
        assert!(flags.contains(LocalFlags::ECHO | LocalFlags::ICANON | LocalFlags::ISIG), "{flags:?}");
        wait_until("rdtrace has ended", || self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap().code().unwrap(), screen)
    }
}

impl Drop for Terminal {
    /// Asks politely, so that a `-c` command ends too.
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid()), super::Signal::SIGTERM);
        }
    }
}
