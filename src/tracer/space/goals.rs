//! Deciding between a jump and a breakpoint for each point of a parked address space, and making the code that each needs.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

use super::slots::borrow;
use super::{Breakpoint, Loaded, Space};
use crate::address::{Address, Point, When};
use crate::arch::code::Code;
use crate::arch::patch::{DISPLACED_SIZE, Patch, Refusal, Trampoline, Write, back_edges};
use crate::elf::Module;
use crate::os::memory::CodeMemory;
use crate::probe::Name;
use crate::tracer::jump::{Area, Batch, Leftovers, NO_MEMORY_NEARBY, Span};
use crate::tracer::thread::Thread;

const CHANGED_CODE: &str =
    "its code is not what its file holds; another tracer, such as bpftrace, may have a probe there";

/// A site that did not get a jump, though one was wanted.
pub struct Shortfall {
    /// `None` for a hook of the helper's own, such as the dynamic linker's.
    pub probe: Option<Rc<Name>>,
    pub reason: String,
    pub fallback: Fallback,
    /// Whether a description names it without a wildcard.
    pub is_named: bool,
}

/// What has become of a site that has no jump.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fallback {
    Breakpoint,
    /// It does not fire, though it would with a breakpoint.
    LeftOut,
    /// It does not fire, and no engine can make it.
    Impossible,
}

/// What one module is to have.
#[derive(Default)]
pub(super) struct Goal {
    /// Those that it is to have besides its settled ones.
    pub patches: Vec<Rc<(Patch, Trampoline)>>,
    pub breakpoints: BTreeMap<u64, Breakpoint>,
    /// The semaphores to raise, with their values now.
    pub raisable: Vec<(Address, u16)>,
}

/// A change to a parked space.
pub(super) struct Installation<'a, 'b> {
    pub threads: &'a mut [&'b mut Thread],
    pub allows_breakpoints: bool,
    /// Whether the program has yet to run its first instruction.
    pub is_new: bool,
    /// The load bias of each module near which no more memory is to be had.
    pub cramped: HashSet<u64>,
    /// What earlier runs have left, if this change has looked for it.
    pub leftovers: Option<Leftovers>,
    pub batch: Batch,
    pub shortfalls: Vec<Shortfall>,
}

impl Installation<'_, '_> {
    /// What `place` gives, once there is an area of `size` bytes near `module` if it needs one.
    fn placed<T>(
        &mut self,
        (span, text, module, size): (&mut Span, &CodeMemory, &Module, usize),
        place: impl Fn(&mut Span, &mut Batch) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        if let Some(placed) = place(span, &mut self.batch)? {
            return Ok(placed);
        }
        if self.cramped.insert(module.bias) {
            let is_new = self.is_new;
            span.add_area(
                text,
                borrow(self.threads, text, |injector| Area::map(injector, module, size as u64, is_new))?,
            )?;
        }
        let placed = place(span, &mut self.batch)?.ok_or_else(|| io::Error::other(NO_MEMORY_NEARBY))?;
        self.cramped.remove(&module.bias);
        Ok(placed)
    }
}

impl Space {
    pub(super) fn require_span(&mut self, installation: &mut Installation) -> Result<(), String> {
        if self.span.is_none() && self.barred.is_none() {
            self.map_span(installation.threads, installation.leftovers.take()).unwrap_or_else(|error| self.bar(&error));
        }
        self.barred.clone().map_or(Ok(()), Err)
    }

    /// Whether the bytes under `write` are the file's, or were put there by us.
    fn is_untouched(&self, write: &Write, ours: &HashSet<u64>) -> bool {
        let is_ours = |address| ours.contains(&address) || self.breakpoints.contains_key(&address);
        self.text.read(write.address.0, write.original.len()).is_ok_and(|bytes| {
            (write.address.0..)
                .zip(bytes)
                .zip(&write.original)
                .all(|((address, byte), &original)| byte == original || is_ours(address))
        })
    }

    /// Decides between a jump and a breakpoint for each point of a module, and makes the code that each needs.
    pub(super) fn goal(&mut self, index: usize, installation: &mut Installation) -> Goal {
        let Loaded { module, wanted, patches, settled, .. } = &self.modules[index];
        let (module, wanted, patches, settled) = (module.clone(), wanted.clone(), &patches[*settled..], *settled);
        let installed: HashMap<_, _> =
            patches.iter().map(|installed| (installed.0.points()[0], installed.clone())).collect();
        let writes = patches.iter().flat_map(|installed| &installed.1.writes);
        let ours: HashSet<u64> = writes.flat_map(|write| (write.address.0..).take(write.patched.len())).collect();

        let raisable = self.modules[index].raisable(self.memory());
        let (mut goal, mut left) = (Goal { raisable, ..Goal::default() }, Vec::<(Point, Option<String>)>::new());
        match &wanted.plan {
            None => left.extend(wanted.hooks.keys().map(|&point| (point, None))),
            Some(plan) => left.extend(plan.refused.iter().map(|(point, refusal)| (*point, Some(refusal.to_string())))),
        }
        let planned = wanted.plan.iter().flat_map(|plan| &plan.patches[settled..]);
        let mut room: usize = planned.clone().map(|patch| patch.size() + 16).sum();
        for patch in planned {
            let made = self.require_span(installation).and_then(|()| {
                if let Some(kept) = installed.get(&patch.points()[0]).filter(|installed| installed.0 == *patch) {
                    return Ok(kept.clone());
                }
                let place = (self.span.as_mut().expect("it was required"), &self.text, &module, room);
                let trampoline = installation.placed(place, |span, batch| span.trampoline(&module, patch, batch));
                let trampoline = trampoline.map_err(|error| error.to_string())?;
                let untouched = trampoline.writes.iter().all(|write| self.is_untouched(write, &ours));
                if untouched { Ok(Rc::new((patch.clone(), trampoline))) } else { Err(CHANGED_CODE.into()) }
            });
            room -= patch.size() + 16;
            match made {
                Ok(installed) => goal.patches.push(installed),
                Err(reason) => left.extend(patch.points().iter().map(|&point| (point, Some(reason.clone())))),
            }
        }

        for (point, reason) in left.extract_if(.., |(point, _)| wanted.optional.contains_key(point)) {
            let reason =
                format!("{} cannot be hooked at {}: {}", module.name, point.address, reason.unwrap_or_default());
            log::debug!("{reason}");
            if wanted.optional.get(&point) == Some(&true) {
                self.syscalls.obstruct(reason);
            }
        }
        left.sort();
        let room = left.len() * DISPLACED_SIZE;
        let code = LazyCell::new(|| Code::new(&module.elf));
        let refusals = HashMap::<_, _>::from_iter(wanted.plan.iter().flat_map(|plan| &plan.refused).copied());
        for (point, reason) in left {
            let address = module.address(point.address);
            let refusal = refusals.get(&point).copied().or_else(|| Refusal::if_fixed(&code, point));
            let ban = refusal.filter(|refusal| !refusal.allows_breakpoint());
            let made = match (goal.breakpoints.remove(&address.0), &reason) {
                (Some(shared), _) => Ok(shared),
                (None, _) if let Some(ban) = ban => Err(ban.to_string()),
                (None, Some(reason)) if !installation.allows_breakpoints => Err(reason.clone()),
                (None, _) => self.breakpoint((&module, point, room), &ours, installation),
            };
            let (probe, breakpoint) = (wanted.names.get(&point).cloned(), made.is_ok());
            let reason = made.map_or_else(Some, |mut made| {
                made.hooks.push((point.when, wanted.hooks[&point].clone()));
                goal.breakpoints.insert(address.0, made);
                reason
            });
            let edges = if breakpoint && point.when == When::Entered { back_edges(&code, point) } else { Vec::new() };
            for edge in edges {
                let at = module.address(edge).0;
                let shared = goal.breakpoints.remove(&at);
                let made =
                    shared.or_else(|| self.breakpoint((&module, Point::reached(edge), room), &ours, installation).ok());
                goal.breakpoints.extend(made.map(|made| (at, Breakpoint { loops_to: Some(address.0), ..made })));
            }
            let fallback = match breakpoint {
                true => Fallback::Breakpoint,
                false if ban.is_some() || installation.allows_breakpoints => Fallback::Impossible,
                false => Fallback::LeftOut,
            };
            let is_named = wanted.named.contains(&point);
            installation.shortfalls.extend(reason.map(|reason| Shortfall { probe, reason, fallback, is_named }));
        }
        goal
    }

    fn breakpoint(
        &mut self,
        (module, point, room): (&Module, Point, usize),
        ours: &HashSet<u64>,
        installation: &mut Installation,
    ) -> Result<Breakpoint, String> {
        let mut breakpoint = Breakpoint::at(module, point.address).ok_or("its instruction cannot be decoded")?;
        let instruction = breakpoint.instruction;
        let write = Write {
            address: module.address(point.address),
            original: instruction.bytes()[..1].into(),
            patched: Vec::new(),
        };
        if !self.is_untouched(&write, ours) {
            return Err(CHANGED_CODE.into());
        }
        if !breakpoint.can_be_emulated() {
            // A forked child that can have no span still has its parent's copies.
            let known = self.breakpoints.get(&write.address.0).and_then(|known| known.displaced);
            breakpoint.displaced = Some(known.map_or_else(
                || {
                    self.require_span(installation)?;
                    let place = (self.span.as_mut().expect("it was required"), &self.text, module, room);
                    installation
                        .placed(place, |span, batch| span.displaced(module, &instruction, batch))
                        .map_err(|error| error.to_string())
                },
                Ok,
            )?);
        }
        Ok(breakpoint)
    }
}
