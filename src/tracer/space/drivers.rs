//! The drivers of one address space: what each has been asked for, and whether it has got there.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};

use nix::sys::eventfd::EventFd;

use crate::address::{Address, Point};
use crate::elf::Module;
use crate::os::{MILLISECOND, now};
use crate::probe::{self, Demand, Description, Driver, Parked, Probe, Process, Progress, Request, Revision, Target};
use crate::tracer::script::Script;

const BUSY_INTERVAL: u64 = MILLISECOND;
const IDLE_INTERVAL: u64 = 100 * MILLISECOND;

/// Wakes the helper's loop, and tells it whose turn it is.
struct Alarm {
    doorbell: Arc<EventFd>,
    has_rung: AtomicBool,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, SeqCst);
        let _ = self.doorbell.write(1);
    }
}

struct Driven {
    /// The provider's place in its table.
    provider: usize,
    driver: Box<dyn Driver>,
    /// `None` in a forked child until it has been told.
    demand: Option<Demand>,
    /// How many demands it has been given.
    demands: u32,
    /// Whether it has changed, and has yet to hear that its sites are patched.
    awaits_patches: bool,
}

/// How far each driver had come at some moment, and how many demands it had been given.
#[derive(Clone, Default)]
pub(super) struct Revisions(Vec<(u32, Revision)>);

impl Revisions {
    /// Whether no driver can have taken anything away since `earlier`.
    pub fn continue_from(&self, earlier: &Revisions) -> bool {
        let era = |&(demands, revision): &(u32, Revision)| (demands, revision.era);
        self.0.iter().map(era).eq(earlier.0.iter().map(era))
    }
}

/// What a driver's [`Target`] is made from.
pub struct Scene {
    pub process: Process,
    pub tid: i32,
    pub modules: Vec<Module>,
    pub doorbell: Arc<EventFd>,
}

#[derive(Default)]
pub struct Drivers {
    each: Vec<Driven>,
    alarm: Option<Arc<Alarm>>,
    next_poll: u64,
    is_busy: bool,
    wants_halt: bool,
    /// Whether one has changed since the modules last took their probes from them.
    has_news: bool,
    /// Set once the space is about to be let go, after which nothing is wanted of them.
    is_retired: bool,
}

impl Drivers {
    pub fn forked(&self) -> Drivers {
        let copy = |it: &Driven| {
            Some(Driven {
                provider: it.provider,
                driver: it.driver.forked()?,
                demand: None,
                demands: 0,
                awaits_patches: true,
            })
        };
        Drivers {
            each: self.each.iter().filter_map(copy).collect(),
            has_news: true,
            is_retired: self.is_retired,
            ..Drivers::default()
        }
    }

    fn visit(&mut self, scene: &Scene, mut action: impl FnMut(&mut Driven, &Target)) {
        let new = || Arc::new(Alarm { doorbell: scene.doorbell.clone(), has_rung: AtomicBool::new(false) });
        let waker = Waker::from(self.alarm.get_or_insert_with(new).clone());
        let target = Target { process: scene.process, tid: scene.tid, modules: &scene.modules, waker: &waker };
        self.each.iter_mut().for_each(|driven| action(driven, &target));
        self.next_poll = 0;
    }

    /// Tells each driver what `script` wants of it, and makes those that are missing.
    pub fn follow(&mut self, script: &Script, scene: &Scene) {
        let mut requests = Vec::new();
        for (description, clauses) in script.descriptions().iter().filter(|_| !self.is_retired) {
            for provider in probe::driving(description, scene.process, &scene.modules) {
                requests
                    .push((provider, Request { description: description.clone(), fetches: script.fetches(clauses) }));
                if self.each.iter().all(|driven| driven.provider != provider) {
                    let new = |driver| Driven { provider, driver, demand: None, demands: 0, awaits_patches: false };
                    self.each.extend(probe::driver(provider).map(new));
                }
            }
        }
        self.visit(scene, |driven, target| {
            let own = requests.iter().filter(|(provider, _)| *provider == driven.provider);
            let demand = match Vec::from_iter(own.map(|(_, request)| request.clone())) {
                requests if requests.is_empty() => Demand::default(),
                requests => Demand { requests, strsize: script.strsize(), follows_tasks: script.follows_tasks() },
            };
            if driven.demand.as_ref() != Some(&demand) {
                driven.demands += 1;
                driven.driver.want(driven.demand.insert(demand).clone(), target);
            }
        });
    }

    /// Has the next [`Self::follow`] ask them to take everything out.
    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    /// What they have to tell, together.
    pub fn poll(&mut self, scene: &Scene) -> Progress {
        self.alarm.iter().for_each(|alarm| alarm.has_rung.store(false, SeqCst));
        let mut all = Progress::default();
        self.visit(scene, |driven, target| {
            let Progress { has_changed, is_busy, wants_halt, notices, failure } = driven.driver.poll(target);
            driven.awaits_patches |= has_changed;
            all.has_changed |= has_changed;
            all.is_busy |= is_busy;
            all.wants_halt |= wants_halt;
            all.notices.extend(notices);
            all.failure = all.failure.take().or(failure);
        });
        (self.is_busy, self.wants_halt) = (all.is_busy, all.wants_halt);
        self.has_news |= all.has_changed;
        self.next_poll = now() + if all.is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
        all
    }

    /// When they are next to be polled, if there are any.
    pub fn due(&self) -> Option<u64> {
        let has_rung = || self.alarm.as_ref().is_some_and(|alarm| alarm.has_rung.load(SeqCst));
        (!self.each.is_empty()).then(|| if has_rung() { 0 } else { self.next_poll })
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn wants_halt(&self) -> bool {
        self.wants_halt
    }

    pub fn awaits_patches(&self) -> bool {
        self.each.iter().any(|driven| driven.awaits_patches)
    }

    pub(super) fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Tells those that have changed that their sites are patched.
    pub fn note_installed(&mut self, scene: &Scene) {
        if !self.has_news {
            self.visit(scene, |driven, target| {
                if std::mem::take(&mut driven.awaits_patches) {
                    driven.driver.installed(target);
                }
            });
        }
    }

    pub fn answer(&mut self, tid: i32, at: Address, scene: &Scene) {
        self.visit(scene, |driven, target| driven.driver.answer(tid, at, target));
    }

    pub fn while_parked(&mut self, parked: &mut dyn Parked, scene: &Scene) {
        self.wants_halt = false;
        self.visit(scene, |driven, target| driven.driver.while_parked(parked, target));
    }

    pub(super) fn revisions(&self) -> Revisions {
        Revisions(self.each.iter().map(|driven| (driven.demands, driven.driver.revision())).collect())
    }

    /// The probes in `module` that `description` matches, but perhaps not those that are as they were `since`.
    pub(super) fn find(
        &self,
        description: &Description,
        process: Process,
        module: &Module,
        since: &Revisions,
    ) -> Vec<Probe> {
        let is_asked = |(driven, _): &(&Driven, usize)| {
            driven.demand.iter().flat_map(|it| &it.requests).any(|request| request.description == *description)
        };
        let changes = since.0.iter().map(|(_, revision)| revision.changes).chain(std::iter::repeat(0));
        let asked = self.each.iter().zip(changes).filter(is_asked);
        asked.flat_map(|(driven, since)| driven.driver.find(description, process, module, since)).collect()
    }

    pub(super) fn questions(&self, module: &Module) -> Vec<Point> {
        self.each.iter().flat_map(|driven| driven.driver.questions(module)).collect()
    }

    pub(super) fn libraries(&self) -> impl Iterator<Item = Module> {
        self.each.iter().filter_map(|driven| driven.driver.library())
    }
}
