//! What the thread that reads inputs hands to the thread that owns the session.

use std::sync::mpsc::Sender;

use rdtrace::Stopper;

pub const PROMPT: &str = "rdtrace> ";

/// Where the word starts, and a longer one to put there.
pub type Completion = Option<(usize, String)>;

pub enum Input {
    /// A whole clause, declaration, expression or command.
    Text(Vec<u8>),
    /// Tab was pressed after this text.
    Complete(String, Sender<Completion>),
    End,
    Failed(String),
}

/// The way from the reading thread to the session's.
#[derive(Clone)]
pub struct Outlet {
    inputs: Sender<Input>,
    session: Stopper,
}

impl Outlet {
    pub fn new(inputs: Sender<Input>, session: Stopper) -> Outlet {
        Outlet { inputs, session }
    }

    pub fn send(&self, input: Input) {
        let _ = self.inputs.send(input);
        self.session.wake();
    }
}
