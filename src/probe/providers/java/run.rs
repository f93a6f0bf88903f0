//! The two threads that serve one JVM, so that the helper's loop never waits for it.
//!
//! One takes the script's demands in turn and commands the library. The other answers the library's offers of classes.
//! Neither lets the JVM run new code before the helper has patched the sites that the code calls.

use std::collections::BTreeSet;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Listener};
use super::registry::Prints;
use super::shared::{Shared, Trouble};
use super::{attach, class_file, folder, protocol};
use crate::elf::Module;
use crate::os::memory::Memory;
use crate::probe::Demand;
use crate::runtime::hotspot::{Classes, modified_utf8};
use crate::unwind::Reader;

const UNKNOWN: &str = "this JVM's structures are not those of JDK 17 to 25";
/// How long a class may take from the point at which it would have been offered until the JVM lists it.
const LOADING_TIME: Duration = Duration::from_millis(200);

/// What the commanding thread knows of its JVM.
pub struct Run {
    pub shared: Arc<Shared>,
    pub pid: i32,
    pub modules: Vec<Module>,
    /// For a JVM that loads the library as it starts.
    pub listener: Option<Listener>,
}

/// A JVM whose library is connected.
struct Link {
    commands: Connection,
    jvm: Classes,
}

fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<u8> {
    names.into_iter().flat_map(|name| modified_utf8::encode(name).into_iter().chain([0])).collect()
}

impl Run {
    pub fn serve(mut self) {
        let mut link = None;
        while let Some(demand) = self.shared.next_demand() {
            let outcome = match (demand.requests.is_empty(), link.take()) {
                (true, old) => {
                    old.inspect(|link: &Link| link.close());
                    self.shared.lock().registry.begin();
                    Ok(())
                }
                (false, old) => {
                    old.map_or_else(|| self.open(&demand), Ok).and_then(|it| self.apply(link.insert(it), demand))
                }
            };
            let has_failed = outcome.is_err();
            self.shared.finish_demand(outcome);
            if let Some(link) = link.as_ref().filter(|_| !has_failed && self.shared.stays_idle(LOADING_TIME)) {
                self.catch_up(link).unwrap_or_else(|trouble| self.shared.note_trouble(trouble));
            }
        }
    }

    fn jvm(&self) -> Result<Classes, Trouble> {
        let load = || Classes::load(&self.modules, &Reader::new(&Memory(self.pid)));
        Ok(attach::wait_for(&|| self.shared.is_over(), load).ok_or(UNKNOWN.to_owned())?)
    }

    fn open(&mut self, demand: &Demand) -> Result<Link, Trouble> {
        let shared = self.shared.clone();
        let is_over = || shared.is_over();
        shared.lock().registry.begin();
        let (listener, jvm) = match self.listener.take() {
            Some(listener) => (listener, None),
            None => {
                let (jvm, memory) = (self.jvm()?, Memory(self.pid));
                let reader = Reader::new(&memory);
                attach::refusal(&jvm, &reader).map_or(Ok(()), Err)?;
                // A demand that is too large is refused before anything is loaded.
                shared.lock().registry.want(demand.clone());
                self.survey(&jvm)?;
                let is_loaded = self.modules.iter().any(|module| module.name == *folder::LIBRARY_NAME);
                attach::forewarning(&jvm, &reader).filter(|_| !is_loaded).inspect(|text| shared.notice(text.clone()));
                (attach::load(self.pid, &is_over)?, Some(jvm))
            }
        };
        let connect = || {
            let (commands, offers, shared) = (listener.accept(is_over)?, listener.accept(is_over)?, shared.clone());
            shared.note_connections([commands.0.try_clone()?, offers.0.try_clone()?]);
            std::thread::Builder::new().spawn(move || answer_offers(&shared, &offers)).and(Ok(commands))
        };
        let commands = connect().map_err(|error: std::io::Error| format!("cannot hear from the JVM: {error}"))?;
        let link = Link { commands, jvm: jvm.map_or_else(|| self.jvm(), Ok)? };
        let layout = link.jvm.string_layout(&Reader::new(&Memory(self.pid)));
        let natives = link.commands.ask(protocol::NAME, &[])?;
        shared.lock().registry.natives = natives.as_str().into();
        link.command(
            protocol::OPEN,
            &class_file::class_of_natives(&natives, layout),
            "define the class of the probes",
        )?;
        Ok(link)
    }

    /// Gives sites to the probes of the loaded classes. Gives the classes that have any.
    fn survey(&self, jvm: &Classes) -> Result<Prints, Trouble> {
        let (memory, patterns) = (Memory(self.pid), self.shared.lock().registry.patterns.clone());
        let (reader, mut prints) = (Reader::new(&memory), Prints::new());
        let all = jvm.all(&reader).ok_or(UNKNOWN.to_owned())?;
        for class in all.iter().filter(|class| patterns.iter().any(|pattern| pattern.concerns(&class.name))) {
            let methods = jvm.methods(class, |name| patterns.iter().any(|it| it.concerns_method(name)), &reader);
            let print = self.shared.lock().registry.print(&class.name, &methods)?;
            prints.entry(class.name.to_string()).or_default().extend(print);
        }
        prints.retain(|_, print| !print.is_empty());
        Ok(prints)
    }

    fn apply(&self, link: &Link, demand: Demand) -> Result<(), Trouble> {
        let (before, patterns) = {
            let registry = &mut self.shared.lock().registry;
            registry.want(demand);
            (std::mem::take(&mut registry.rewritten), registry.patterns.clone())
        };
        // A class that is loaded from now on is offered, and one that has been is in the survey.
        let prefixes = BTreeSet::from_iter(patterns.iter().flat_map(|pattern| pattern.prefixes()));
        link.command(protocol::WATCH, &list(prefixes), "watch for classes")?;
        let wanted = self.survey(&link.jvm)?;
        let (token, plans) = self.shared.lock().registry.sample_token()?;
        self.shared.await_sites();
        let stale = wanted.keys().chain(before.keys()).filter(|&class| wanted.get(class) != before.get(class));
        self.retransform(link, stale.map(String::as_str).collect())?;
        self.shared.lock().registry.rewritten.extend(wanted);
        link.commands.send(protocol::PLANS, &plans)?;
        link.command(protocol::SAMPLE, &token.to_le_bytes(), "sample allocations, which only one agent at a time can")?;
        link.command(protocol::GO, &[], "start")
    }

    /// Rewrites the classes that were being loaded as the demand came, and so were neither offered nor surveyed.
    fn catch_up(&self, link: &Link) -> Result<(), Trouble> {
        let mut missed = self.survey(&link.jvm)?;
        self.shared.lock().registry.rewritten.keys().for_each(|class| _ = missed.remove(class));
        self.retransform(link, missed.keys().map(String::as_str).collect())
    }

    fn retransform(&self, link: &Link, classes: BTreeSet<&str>) -> Result<(), Trouble> {
        if classes.is_empty() {
            return Ok(());
        }
        let failures = link.commands.ask(protocol::RETRANSFORM, &list(classes.iter().copied()))?;
        for [class, error] in Vec::from_iter(failures.split(';')).as_chunks().0 {
            if classes.contains(class) && !is_ending(error) {
                let class = class.replace('/', ".");
                self.shared.notice(format!(
                    "leaving out {class:?}, whose firings will be missing: the JVM refuses to change it ({error:?})"
                ));
            }
        }
        Ok(())
    }
}

/// Whether an error of JVMTI's only says that the JVM is exiting.
fn is_ending(error: &str) -> bool {
    error.ends_with("WRONG_PHASE")
}

impl Link {
    fn command(&self, kind: u32, bytes: &[u8], purpose: &str) -> Result<(), Trouble> {
        match self.commands.ask(kind, bytes)? {
            error if error.is_empty() || is_ending(&error) => Ok(()),
            error => Err(format!("the JVM cannot {purpose}: {error:?}").into()),
        }
    }

    /// Returns when the library has restored the classes.
    fn close(&self) {
        _ = self.commands.0.shutdown(Shutdown::Write);
        while self.commands.receive().is_ok() {}
    }
}

fn answer_offers(shared: &Shared, offers: &Connection) {
    let answer = |(kind, bytes): (u32, Vec<u8>)| {
        if kind == protocol::BLIND {
            let class = String::from_utf8_lossy(&bytes).replace('/', ".");
            shared.notice(format!(
                "leaving out {class:?}, whose firings will be missing: its loader hides the JDK's classes from it"
            ));
            return Ok(());
        }
        let rewritten = shared.lock().registry.rewrite(&bytes);
        let (rewritten, plans) = rewritten.map_err(|why| shared.note_trouble(why.into())).unwrap_or_default();
        shared.await_sites();
        offers.send(protocol::PLANS, &plans)?;
        offers.send(protocol::OFFER, &rewritten)
    };
    while offers.receive().and_then(answer).is_ok() {}
    shared.note_trouble(Trouble::Disconnected);
}
