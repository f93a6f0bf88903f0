//! What the helper's loop and the two threads that serve a JVM tell one another.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::registry::Registry;
use crate::probe::wording::quoted;
use crate::probe::{Demand, Progress};

/// The library's connections close when the JVM exits, a moment before the helper learns of that.
const EXIT_TIME: Duration = Duration::from_secs(1);

pub enum Trouble {
    /// With the cause and the remedy.
    Failure(String),
    Disconnected,
}

impl From<String> for Trouble {
    fn from(why: String) -> Trouble {
        Trouble::Failure(why)
    }
}

impl From<std::io::Error> for Trouble {
    fn from(_: std::io::Error) -> Trouble {
        Trouble::Disconnected
    }
}

#[derive(Default)]
pub struct State {
    pub registry: Registry,
    /// The demand that has yet to be taken up.
    demand: Option<Demand>,
    is_busy: bool,
    /// The last versions of the registry that the helper has been told of, and has patched.
    reported: u64,
    installed: u64,
    notices: Vec<String>,
    failure: Option<String>,
    /// The library's connections, for as long as they are meant to be open.
    connections: Option<[UnixStream; 2]>,
    disconnected: Option<Instant>,
    /// The driver has been dropped.
    is_over: bool,
}

pub struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    waker: Waker,
}

impl Shared {
    pub fn new(waker: Waker) -> Shared {
        Shared { state: Mutex::default(), changed: Condvar::new(), waker }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    fn tell(&self, change: impl FnOnce(&mut State)) {
        self.change(change);
        self.waker.wake_by_ref();
    }

    fn wait_until(&self, is_so: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.lock(), |it| !it.is_over && !is_so(it)).unwrap_or_else(PoisonError::into_inner)
    }

    // These are for the helper's loop.

    /// `is_awaited` says whether the helper is to wait until the demand is met.
    pub fn demand(&self, demand: Demand, is_awaited: bool) {
        self.change(|state| (state.demand, state.is_busy) = (Some(demand), is_awaited));
    }

    pub fn progress(&self) -> Progress {
        let state = &mut *self.lock();
        for (why, methods) in if state.is_busy { Default::default() } else { state.registry.take_left_out() } {
            state.notices.push(format!(
                "leaving out each method such as {}, whose firings will be missing: {why}",
                quoted(methods.iter().take(3))
            ));
        }
        if state.disconnected.take_if(|since| since.elapsed() > EXIT_TIME).is_some() {
            state
                .failure
                .get_or_insert("rdtrace's library in the JVM has stopped answering; start rdtrace again".into());
        }
        Progress {
            has_changed: std::mem::replace(&mut state.reported, state.registry.version) != state.reported,
            is_busy: state.is_busy,
            wants_halt: false,
            notices: std::mem::take(&mut state.notices),
            failure: state.failure.take(),
        }
    }

    pub fn note_installed(&self) {
        self.change(|state| state.installed = state.reported);
    }

    /// Ends both threads, and has the library restore the classes.
    pub fn end(&self) {
        self.change(|state| {
            state.is_over = true;
            state.connections.take().iter().flatten().for_each(|it| _ = it.shutdown(Shutdown::Both));
        });
    }

    // These are for the two threads.

    pub fn is_over(&self) -> bool {
        self.lock().is_over
    }

    pub fn next_demand(&self) -> Option<Demand> {
        let mut state = self.wait_until(|state| state.demand.is_some());
        let demand = state.demand.take().filter(|_| !state.is_over)?;
        if demand.requests.is_empty() {
            (state.connections, state.disconnected) = (None, None);
        }
        Some(demand)
    }

    /// Whether no demand comes for this long.
    pub fn stays_idle(&self, time: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(self.lock(), time, |it| !it.is_over && it.demand.is_none());
        waited.is_ok_and(|(_, result)| result.timed_out())
    }

    pub fn finish_demand(&self, outcome: Result<(), Trouble>) {
        outcome.unwrap_or_else(|trouble| self.note_trouble(trouble));
        self.tell(|state| state.is_busy &= state.demand.is_some());
    }

    pub fn note_connections(&self, connections: [UnixStream; 2]) {
        // The library's sites can be found only now that it is loaded.
        self.change(|state| {
            (state.connections, state.registry.version) = (Some(connections), state.registry.version + 1)
        });
    }

    pub fn note_trouble(&self, trouble: Trouble) {
        self.tell(|state| match trouble {
            Trouble::Failure(why) => _ = state.failure.get_or_insert(why),
            Trouble::Disconnected if state.connections.is_some() => {
                _ = state.disconnected.get_or_insert(Instant::now())
            }
            Trouble::Disconnected => {}
        });
    }

    pub fn notice(&self, text: String) {
        self.tell(|state| state.notices.push(text));
    }

    /// Returns when every site that has been given out so far is patched.
    pub fn await_sites(&self) {
        let (version, installed) = {
            let state = self.lock();
            (state.registry.version, state.installed)
        };
        if installed < version {
            self.waker.wake_by_ref();
            drop(self.wait_until(|state| state.installed >= version));
        }
    }
}
