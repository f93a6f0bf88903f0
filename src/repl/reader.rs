//! The thread that reads inputs, as the session's thread sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{io, thread};

use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use rdtrace::Stopper;
use signal_hook::{consts::SIGINT, low_level::raise};

use super::editor::Editor;
use super::input::{Input, Outlet, PROMPT};
use super::lines::Lines;
use super::screen::Screen;

pub struct Reader {
    prompts: Sender<&'static str>,
    inputs: Receiver<Input>,
    screen: Screen,
    /// Tells a reader with no editor that Ctrl-C has discarded the lines so far.
    abandoned: Arc<AtomicBool>,
    /// The terminal's mode, if the editor changes it.
    mode: Option<Termios>,
}

impl Reader {
    pub fn start(screen: &Screen, is_interactive: bool, session: Stopper) -> io::Result<Reader> {
        let ((prompts, asked), (sender, inputs)) = (channel(), channel());
        let (outlet, abandoned) = (Outlet::new(sender, session), Arc::<AtomicBool>::default());
        let mut read: Box<dyn FnMut(&'static str) -> Input + Send> = if screen.is_shared() {
            let mut editor = Editor::new(screen.clone(), outlet.clone()).map_err(io::Error::other)?;
            Box::new(move |prompt| editor.read(prompt))
        } else {
            let mut lines = Lines::new(io::BufReader::new(io::stdin()), is_interactive.then(|| abandoned.clone()));
            Box::new(move |_| lines.read())
        };
        let mode = screen.is_shared().then(|| tcgetattr(io::stdin())).transpose()?;
        thread::Builder::new().spawn(move || asked.iter().for_each(|prompt| outlet.send(read(prompt))))?;
        Ok(Reader { prompts, inputs, screen: screen.clone(), abandoned, mode })
    }

    /// Asks for one input.
    pub fn ask(&self) {
        self.prompt(PROMPT);
    }

    fn prompt(&self, prompt: &'static str) {
        self.screen.expect_prompt();
        let _ = self.prompts.send(prompt);
    }

    pub fn take(&self) -> Option<Input> {
        self.inputs.try_recv().ok()
    }

    /// Follows Ctrl-C at a terminal with no editor.
    pub fn start_over(&self) {
        self.abandoned.store(true, SeqCst);
        self.screen.report(&format!("\n{PROMPT}"));
    }

    /// Takes the prompt off the screen, shows all that waited for it, and leaves the terminal as it was found.
    pub fn close(self) {
        let Some(mode) = &self.mode else { return };
        // Only a running editor prints what it has been handed, and only a key or this signal ends one.
        self.screen.close(|| self.prompt(""), || _ = raise(SIGINT));
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, mode);
    }
}
