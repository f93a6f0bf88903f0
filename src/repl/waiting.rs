//! The commands that keep the prompt away while tracing goes on: `:wait` and `:watch`. Ctrl-C ends only the command.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use rdtrace::format::{Top, terminal};
use rdtrace::{Error, Result};

use super::commands;
use super::screen::{Screen, draw};
use super::state::Repl;

/// How soon Ctrl-C, or the end of the processes, is noticed.
const GLANCE: Duration = Duration::from_millis(20);
const FRAME: Duration = Duration::from_secs(1);

/// Seconds, or a number with `ms`, `s` or `m`.
fn time(word: &str) -> Result<Duration> {
    let (number, unit) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
    let scale = [("", 1.0), ("s", 1.0), ("ms", 0.001), ("m", 60.0)].into_iter().find(|known| known.0 == unit);
    let seconds = number.parse::<f64>().ok().zip(scale).map(|(number, (_, scale))| number * scale);
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or_else(|| Error::Input(format!("`{word}` is not a time; write one like `5`, `250ms` or `2m`")))
}

/// The terminal, kept for a view that is redrawn in place. Keys are not echoed over it.
struct Live {
    screen: Screen,
    mode: Termios,
    lines: usize,
}

impl Live {
    fn new(screen: Screen) -> io::Result<Live> {
        let mode = tcgetattr(io::stdin())?;
        let mut silent = mode.clone();
        silent.local_flags.remove(LocalFlags::ECHO);
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &silent)?;
        screen.hold(true);
        Ok(Live { screen, mode, lines: 0 })
    }

    /// Replaces the last frame. What has been printed since goes above.
    fn draw(&mut self, frame: &[String]) {
        let mut text =
            format!("{}\r\x1b[J", "\x1b[A".repeat(std::mem::replace(&mut self.lines, frame.len()))).into_bytes();
        let printed = self.screen.take();
        text.extend(printed.iter().chain(printed.last().filter(|&&last| last != b'\n').and(Some(&b'\n'))));
        // A line that wrapped would upset the count.
        text.extend(
            format!("\x1b[?7l{}\x1b[?7h", frame.iter().map(|line| format!("{line}\n")).collect::<String>()).bytes(),
        );
        draw(&text);
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.mode);
        self.screen.hold(false);
    }
}

impl Repl {
    /// Delivers output for `time`. Gives `true` if Ctrl-C, the end of tracing or the end of all `pids` came first.
    fn pass(&mut self, pids: &[i32], time: Option<Duration>) -> Result<bool> {
        let start = Instant::now();
        self.screen.shed(true);
        let is_over = loop {
            let left = time.map_or(GLANCE, |time| time.saturating_sub(start.elapsed()));
            if left.is_zero() {
                break false;
            }
            let have_ended = !pids.is_empty() && !self.session.targets()?.iter().any(|pid| pids.contains(pid));
            if have_ended || self.interrupted.load(SeqCst) || self.poll(left.min(GLANCE))? {
                break true;
            }
        };
        self.screen.shed(false);
        Ok(is_over)
    }

    pub(super) fn wait_for(&mut self, pids: &[i32], time: Option<Duration>) -> Result<()> {
        self.pass(pids, time)?;
        if self.interrupted.swap(false, SeqCst) && self.is_interactive {
            // The terminal has echoed Ctrl-C, so start a new line.
            self.printer.note("")?;
        }
        Ok(())
    }

    pub(super) fn wait(&mut self, argument: &str) -> Result<()> {
        if !argument.is_empty() {
            return self.wait_for(&[], Some(time(argument)?));
        }
        self.has_started()?;
        self.wait_for(&self.named.clone(), None)
    }

    fn has_started(&self) -> Result<()> {
        if self.held.is_empty() {
            Ok(())
        } else {
            Err(Error::Input("the command has not started; `:run` it first".into()))
        }
    }

    pub(super) fn watch(&mut self, argument: &str) -> Result<()> {
        let (times, names): (Vec<_>, Vec<_>) =
            argument.split_whitespace().partition(|word| word.starts_with(|it: char| it.is_ascii_digit()));
        if times.len() > 1 || names.len() > 1 {
            return Err(commands::misuse("watch"));
        } else if self.aggregation_names().is_empty() {
            return Err(Error::Input("there is no aggregation to watch; add a clause that makes one".into()));
        }
        let name = names.first().map(|word| self.aggregation(word)).transpose()?;
        let period = times.first().map_or(Ok(FRAME), |word| time(word))?.max(GLANCE);
        self.has_started()?;
        // Timers go on when there is no process, and a person may want to see them.
        let traced = self.session.targets()?;
        let pids: Vec<i32> =
            self.named.iter().copied().filter(|pid| traced.contains(pid) || !self.is_interactive).collect();

        let mut live = self.screen.is_shared().then(|| Live::new(self.screen.clone())).transpose()?;
        let (mut top, mut is_over) = (Top::default(), false);
        loop {
            self.sync()?;
            let all = self.session.aggregations();
            let watched = name.as_deref().and_then(|name| all.only(name)).unwrap_or(all);
            let height = if live.is_some() { terminal::size().1.saturating_sub(3) } else { terminal::size().1 };
            let mut frame = top.frame(watched, terminal::look(live.is_some()), height);
            match &mut live {
                Some(live) => {
                    let status =
                        if frame.is_empty() { "Nothing yet. Ctrl-C ends the watch." } else { "Ctrl-C ends the watch." };
                    frame.extend([String::new(), status.into()].into_iter().filter(|_| !is_over));
                    live.draw(&frame);
                }
                None => self.printer.answer(&frame.iter().map(|line| format!("{line}\n")).collect::<String>())?,
            }
            if is_over {
                self.interrupted.store(false, SeqCst);
                return Ok(());
            }
            is_over = self.pass(&pids, Some(period))?;
        }
    }
}
