//! The helper's parts, each of which keeps its own state to itself.

use std::io;
use std::sync::Arc;

use nix::sys::eventfd::EventFd;

use super::departures::Departures;
use super::sampling::Sampler;
use super::wall::Walls;
use crate::tracer::Config;
use crate::tracer::commands::Commands;
use crate::tracer::enabling::{Enabler, Enabling};
use crate::tracer::gathering::{Gatherer, Gathering};
use crate::tracer::globals::Globals;
use crate::tracer::ids::SpaceId;
use crate::tracer::jump::Registrar;
use crate::tracer::outbox::Outbox;
use crate::tracer::requests::Services;
use crate::tracer::script::Script;
use crate::tracer::slot::{Identity, SlotRef};
use crate::tracer::symbols::Symbols;
use crate::tracer::tracees::Tracees;

/// What the handlers of events work on. It has no behaviour of its own: it only lends its parts out.
pub struct Owners {
    pub config: Config,
    pub outbox: Outbox,
    pub script: Script,
    pub tracees: Tracees,
    pub commands: Commands,
    pub enabling: Enabling,
    pub gathering: Gathering,
    pub globals: Globals,
    pub symbols: Symbols,
    pub sampler: Sampler,
    pub walls: Walls,
    /// The space that is being halted for `wall-once`.
    pub awaiting_once: Option<SpaceId>,
    pub departures: Departures,
    /// Those that may still be running in processes that have been let go.
    pub registrars: Vec<Registrar>,
}

impl Owners {
    pub fn new(config: Config, outbox: Outbox, doorbell: Arc<EventFd>) -> io::Result<Owners> {
        let front = Identity::of(nix::unistd::getppid().as_raw());
        let own_slot = SlotRef::private();
        own_slot.assign(&front, front.pid);
        Ok(Owners {
            config,
            outbox,
            script: Script::default(),
            tracees: Tracees::new(front.pid, doorbell),
            commands: Commands::new()?,
            enabling: Enabling::default(),
            gathering: Gathering::new(own_slot),
            globals: Globals::default(),
            symbols: Symbols::default(),
            sampler: Sampler::default(),
            walls: Walls::default(),
            awaiting_once: None,
            departures: Departures::default(),
            registrars: Vec::new(),
        })
    }

    pub fn enabler(&mut self) -> Enabler<'_> {
        let Owners { enabling, tracees, script, commands, outbox, config, .. } = self;
        Enabler { enabling, tracees, script, commands, outbox, config }
    }

    pub fn gatherer(&mut self) -> Gatherer<'_> {
        self.services().gatherer
    }

    pub fn services(&mut self) -> Services<'_> {
        let Owners { gathering, tracees, script, outbox, config, globals, symbols, .. } = self;
        Services { gatherer: Gatherer { gathering, tracees, script, outbox, config }, globals, symbols }
    }
}
