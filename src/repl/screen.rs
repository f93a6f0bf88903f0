//! The terminal, shared by the line editor and all that prints.
//!
//! Text appears in the order in which it was written, and above the prompt if there is one. A writer never waits for the
//! editor, which may itself be waiting for the session: text is queued, and a thread of its own hands it over.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bstr::ByteSlice;
use rustyline::ExternalPrinter;

/// How much of a flood is queued before lines are left out.
const BACKLOG: usize = 512 << 10;
/// How much the editor prints between keys, and how long it then rests.
const PORTION: usize = 32 << 10;
const REST: Duration = Duration::from_millis(10);
/// Moves up a line and down again. The editor holds one text at a time, so when it accepts this, it has taken the last.
const NOTHING: &str = "\x1b[A\n";
/// An editor that is searching the history heeds nothing but keys.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
struct State {
    queue: Vec<u8>,
    /// Whether lines may be left out of a flood, and how many have been.
    sheds: bool,
    skipped: usize,
    /// This is set from the request for an input until the editor has left the terminal.
    is_reading: bool,
    /// Whether the editor may be handed text now.
    takes_text: bool,
    /// Whether the editor holds text that it may not have printed yet. If the editor has left the terminal, that text
    /// and all that follows it wait for the next prompt.
    is_handed: bool,
    /// Whether a live view has the screen.
    is_held: bool,
    is_closing: bool,
    is_mid_line: bool,
}

impl State {
    /// Whole lines from the front of the queue, as far as there are any.
    fn take(&mut self, most: usize) -> Vec<u8> {
        let end = match self.queue.get(most..) {
            Some(rest) => rest.find_byte(b'\n').map_or(self.queue.len(), |at| most + at + 1),
            None => self.queue.len(),
        };
        let mut text: Vec<u8> = self.queue.drain(..end).collect();
        if self.queue.is_empty() && self.skipped > 0 {
            let count = std::mem::take(&mut self.skipped);
            let _ = writeln!(text, "rdtrace: {count} lines came too fast to be shown; aggregate, or keep them with -o");
        }
        text
    }

    fn is_free(&self) -> bool {
        !(self.is_reading || self.is_handed || self.is_held)
    }

    fn flush(&mut self) {
        if self.is_free() {
            let text = self.take(usize::MAX);
            self.is_mid_line = text.last().map_or(self.is_mid_line, |&last| last != b'\n');
            draw(&text);
        }
    }
}

/// Writes at the cursor. Errors are ignored: if the terminal has gone, reading from it fails and ends the session.
pub fn draw(text: &[u8]) {
    let _ = io::stdout().write_all(text).and_then(|()| io::stdout().flush());
}

#[derive(Clone)]
pub struct Screen {
    state: Arc<(Mutex<State>, Condvar)>,
    is_shared: bool,
}

impl Screen {
    pub fn new(is_shared: bool) -> Screen {
        Screen { state: Arc::default(), is_shared }
    }

    /// Whether there is an editor. If not, standard output is written directly.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.flush();
        self.state.1.notify_all();
        result
    }

    /// Waits until `is_done` holds or `time` has passed, and says whether it holds.
    fn wait(&self, time: Duration, is_done: impl Fn(&State) -> bool) -> bool {
        self.state.1.wait_timeout_while(self.lock(), time, |state| !is_done(state)).is_ok_and(|it| !it.1.timed_out())
    }

    /// Writes to standard error. This is never left out.
    pub fn report(&self, text: &str) {
        if self.is_shared && io::stderr().is_terminal() {
            self.change(|state| state.queue.extend(text.bytes()));
        } else {
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }

    /// Sets whether what is written may be left out, when the terminal is far behind.
    pub fn shed(&self, sheds: bool) {
        self.lock().sheds = sheds;
    }

    pub fn expect_prompt(&self) {
        self.change(|state| {
            state.is_reading = self.is_shared;
            // The editor clears the line that it starts on.
            if std::mem::take(&mut state.is_mid_line) {
                draw(b"\n");
            }
        });
    }

    pub fn prompt_shown(&self) {
        self.change(|state| state.takes_text = !state.is_closing);
    }

    /// Lets a hand-over finish if it can, so that the answer to this input need not wait for the next prompt.
    pub fn prompt_leaving(&self) {
        let waited = self.state.1.wait_timeout_while(self.lock(), PATIENCE / 2, |state| state.is_handed);
        waited.unwrap_or_else(PoisonError::into_inner).0.takes_text = false;
    }

    pub fn prompt_gone(&self) {
        self.change(|state| (state.is_reading, state.takes_text) = (false, false));
    }

    /// While the screen is held, text waits for [`Screen::take`].
    pub fn hold(&self, is_held: bool) {
        self.change(|state| state.is_held = is_held);
    }

    /// All that may be drawn now.
    pub fn take(&self) -> Vec<u8> {
        self.change(|state| if state.is_handed { Vec::new() } else { state.take(usize::MAX) })
    }

    /// Starts the thread that hands text to the editor.
    pub fn print_through(&self, mut editor: impl ExternalPrinter + Send + 'static) -> io::Result<()> {
        let screen = self.clone();
        let hand_over = move || {
            let is_idle = |state: &mut State| !state.takes_text || state.queue.is_empty();
            while let Ok(mut state) = screen.state.1.wait_while(screen.lock(), is_idle) {
                let text = state.take(PORTION).to_str_lossy().into_owned();
                state.is_handed = true;
                drop(state);
                let _ = editor.print(text).and_then(|()| editor.print(NOTHING.into()));
                // An editor that has left the terminal accepts text without printing it, so ask again at its next prompt.
                let has_left = |state: &mut State| !state.takes_text && !state.is_closing;
                while has_left(&mut screen.lock()) {
                    drop(screen.state.1.wait_while(screen.lock(), has_left));
                    let _ = editor.print(NOTHING.into());
                }
                screen.change(|state| state.is_handed = false);
                thread::sleep(REST);
            }
        };
        thread::Builder::new().spawn(hand_over).map(drop)
    }

    /// Gets the editor to print what it has and to leave. From then on, text is written at once.
    pub fn close(&self, start_editor: impl FnOnce(), interrupt_editor: impl Fn()) {
        let is_stuck = self.change(|state| {
            (state.is_closing, state.takes_text, state.sheds) = (true, false, false);
            state.is_handed && !state.is_reading
        });
        if is_stuck {
            start_editor();
        }
        self.wait(PATIENCE, |state| !state.is_handed);
        // An editor that is just starting misses the signal.
        for _ in 0..PATIENCE.div_duration_f32(REST) as u32 {
            if self.wait(REST, |state| !state.is_reading) {
                break;
            }
            interrupt_editor();
        }
        self.change(|state| {
            if state.is_reading {
                draw(b"\x1b[?2004l\n");
            }
            (state.is_reading, state.is_handed) = (false, false);
        });
    }
}

impl Write for Screen {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        self.change(|state| {
            if state.sheds && (state.skipped > 0 || state.queue.len() > BACKLOG) {
                state.skipped += text.find_iter("\n").count().max(1);
            } else {
                state.queue.extend(text);
            }
        });
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
