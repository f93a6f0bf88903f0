//! Runs a session, and serves `--top`, `--listen` and SIGUSR1 while it does. They work beside any format.
//!
//! A failure to draw is ignored: a terminal that has gone must not cost the results.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rdtrace::format::{Metrics, say};
use rdtrace::{Action, Clause, Consumer, Ended, Firing, Message, Result, Session, Snapshot};

use super::screen::Screen;
use super::server::Server;

/// The longest wait before a scrape is answered, or before a view that records have erased is drawn again.
const STEP: Duration = Duration::from_millis(100);
/// How often a format gets the chance to write what it has held back, when nothing else happens.
const QUIET_STEP: Duration = Duration::from_millis(500);
/// How often the view's numbers change.
const REFRESH: Duration = Duration::from_secs(1);

pub(super) struct Live {
    format: Box<dyn Consumer>,
    /// Whether records appear on standard output as they come.
    shows_records: bool,
    screen: Option<Screen>,
    server: Option<Server>,
    metrics: Metrics,
}

impl Live {
    pub fn new(format: Box<dyn Consumer>, shows_records: bool, screen: Option<Screen>, server: Option<Server>) -> Live {
        Live { format, shows_records, screen, server, metrics: Metrics::default() }
    }

    /// Traces to the end. Whenever `checkpoints` is set, it writes out the results so far.
    pub fn run(mut self, session: &mut Session, checkpoints: &AtomicBool) -> Result<Ended> {
        self.server.iter().for_each(|server| say(format_args!("serving metrics at {}", server.url())));
        let shows_life =
            self.screen.is_some() || self.shows_records && session.clauses().any(Clause::prints_while_tracing);
        if io::stderr().is_terminal() && !shows_life {
            say("tracing; press Ctrl-C to stop and see the results");
        }
        // What `BEGIN` prints or runs comes before anything that a command does.
        session.sync(&mut self)?;
        if session.poll(&mut self, Duration::ZERO)?.is_none() {
            session.start_commands()?;
        }
        let step = if self.screen.is_none() && self.server.is_none() { QUIET_STEP } else { STEP };
        let mut refresh = Instant::now();
        loop {
            if let Some(ended) =
                session.poll(&mut self, if checkpoints.load(SeqCst) { Duration::ZERO } else { step })?
            {
                return Ok(ended);
            }
            if checkpoints.swap(false, SeqCst) {
                session.checkpoint(&mut self)?;
            }
            let scrapes = self.server.as_ref().map(Server::waiting).unwrap_or_default();
            let refreshes = self.screen.is_some() && Instant::now() >= refresh;
            if refreshes || !scrapes.is_empty() {
                session.sync(&mut self)?;
            }
            if !scrapes.is_empty() {
                let mut body = Vec::new();
                self.metrics.write(&mut body, session.aggregations())?;
                Server::answer(scrapes, body);
            }
            if let Some(screen) = &mut self.screen {
                if refreshes {
                    screen.update(session.aggregations());
                    refresh = Instant::now() + REFRESH - STEP / 2;
                }
                let _ = screen.draw();
            }
        }
    }

    fn make_way(&mut self) {
        let _ = self.screen.as_mut().map(Screen::erase);
    }
}

impl Consumer for Live {
    fn thread(&mut self, pid: i32, tid: i32, name: &str) -> io::Result<()> {
        self.format.thread(pid, tid, name)
    }

    fn begin(&mut self, firing: &Firing) -> io::Result<()> {
        self.make_way();
        self.format.begin(firing)
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        self.format.action(firing, action)
    }

    fn end(&mut self, firing: &Firing) -> io::Result<()> {
        self.format.end(firing)
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        self.make_way();
        self.metrics.note(&message);
        self.format.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.format.idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        self.make_way();
        self.format.checkpoint(results)?;
        say("checkpoint done; tracing goes on");
        Ok(())
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.make_way();
        let screen = self.screen.take();
        self.format.finish(results)?;
        let _ = screen.map(|screen| screen.leave(results));
        Ok(())
    }
}
