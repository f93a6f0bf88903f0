//! Putting the library into an interpreter, having it run there, and answering its questions.
//!
//! The library must run under the GIL, which a thread may hold for any length of time. In a running interpreter, one of
//! the program's threads is sent on a detour that only starts another, and that one waits for the GIL. In one that is
//! starting, the first thread to run Python code does the work itself, so that nothing is missed.

use std::mem::offset_of;

use object::pod::bytes_of_slice;

use super::registry::Registry;
use super::{functions, supplied};
use crate::address::{Address, Point};
use crate::arch::code;
use crate::elf::Module;
use crate::os::memory::Memory;
use crate::os::{MILLISECOND, now};
use crate::probe::{Demand, Description, Driver, Parked, Probe, Process, Progress, Revision, Standing, Target};
use crate::runtime::python::protocol::*;
use crate::runtime::python::resident::{self, IMAGE, Resident};
use crate::runtime::python::{Build, Functions, INTERPRETER};

/// How long rdtrace waits for the GIL before it goes on without.
const PATIENCE: u64 = 2000 * MILLISECOND;
/// The longest time between two halts in search of a thread that can make a detour.
const LONGEST_RETRY: u64 = 100 * MILLISECOND;

/// How far the library is with the last demand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    /// It has nothing to do.
    #[default]
    Met,
    /// A thread is to be sent at the next halt after this time.
    Due(u64),
    /// The interpreter is not running. Threads are being watched as they start to run Python code, and so many have.
    Watching(u32),
    /// This thread has, and is to be sent at the halt that it waits for.
    Caught(i32),
    /// A thread is on its way.
    Sent,
}

#[derive(Clone, Default)]
pub struct PythonDriver {
    resident: Option<Resident>,
    /// The interpreter's module and the `N` of its 3.N.
    home: Option<(Module, u64)>,
    /// The modules as of the last demand.
    modules: Vec<Module>,
    registry: Registry,
    demand: Demand,
    wishes: Wishes,
    stage: Stage,
    /// Whether there is a question at the start of the interpreter's main function.
    has_watch: bool,
    /// Whether the library's sites are patched as they were last named.
    is_installed: bool,
    /// Whether the library may have changed the interpreter for this run.
    has_run: bool,
    /// Whether a probe has fired in a task.
    has_tasks: bool,
    /// When the last demand came, until it has been met or given up on.
    since: Option<u64>,
    has_changed: bool,
    notices: Vec<String>,
    failure: Option<String>,
}

/// Whether a thread holds no lock that starting another would need, and has a stack with room to spare.
fn can_start_thread(thread: &Standing, modules: &[Module]) -> bool {
    let module = modules.iter().find(|module| module.executable.iter().any(|range| range.contains(&thread.pc)));
    let has_locks = |it: &Module| {
        it.elf.is_dynamic_linker() || ["malloc", "pthread_create"].iter().any(|name| it.elf.exported(name).is_some())
    };
    module.is_some_and(|it| {
        !it.elf.is_go() && !it.is_own_library() && (thread.is_waiting || !thread.is_in_handler && !has_locks(it))
    })
}

impl PythonDriver {
    fn is_wanted(&self) -> bool {
        !self.demand.requests.is_empty() && self.home.is_some()
    }

    fn change(&mut self) {
        (self.has_changed, self.is_installed) = (true, false);
    }

    /// A process that a wildcard or a fork has brought in is no reason to give up on the others.
    fn refuse(&mut self, why: String, process: Process) {
        match process.named == Some(process.pid) {
            true => self.failure = Some(why),
            false => self.notices.push(format!("its Python functions are not traced: {why}")),
        }
        (self.stage, self.since) = (Stage::Met, None);
    }

    fn watch(&mut self) {
        (self.stage, self.has_watch) = (Stage::Watching(0), true);
        self.change();
    }

    fn take_demand(&mut self, target: &Target) -> Result<(), String> {
        let Demand { requests, strsize, follows_tasks } = &self.demand;
        self.registry.want(requests)?;
        let has_functions = self.registry.has_requests();
        let follows_tasks = (*follows_tasks && has_functions).into();
        self.wishes =
            Wishes { supplied: [0; 8], strsize: *strsize, has_functions: has_functions.into(), follows_tasks };
        for (probe, _) in
            requests.iter().flat_map(|it| supplied::matching(&it.description, target.process, target.modules))
        {
            self.wishes.supplied[probe as usize] = self.registry.supply(probe)?;
        }
        if has_functions {
            // One change for all that there are costs far less than one as each is first called.
            self.registry.add(&functions(target.process, target.modules))?;
        }
        Ok(())
    }

    /// Keeps in the library what the helper's other parts, and its later runs, look for there.
    fn leave_notes(&self, memory: Memory) {
        let next_site = self.registry.taken_before.wrapping_add(self.registry.taken);
        let notes = [next_site, self.has_tasks.into()];
        self.resident.iter().for_each(|it| it.write(memory, offset_of!(Control, next_site), bytes_of_slice(&notes)));
    }

    /// Once the library has undone everything under the GIL, no firing is under way. The next run can then take the first
    /// sites again, and with them the trampolines that would otherwise pile up.
    fn free_sites(&self, memory: Memory) {
        self.resident.iter().for_each(|it| it.write(memory, offset_of!(Control, next_site), &0u64.to_ne_bytes()));
    }

    /// Whether a thread that was sent has done its work, and if so with what problem.
    fn outcome(&self, memory: Memory) -> Option<u64> {
        let read = |offset| self.resident.as_ref().map(|resident| resident.read(memory, offset));
        let is_met = read(offset_of!(Control, met)) == read(offset_of!(Control, generation));
        read(offset_of!(Control, problem)).filter(|_| is_met)
    }

    fn conclude(&mut self, problem: u64, process: Process) {
        if std::mem::take(&mut self.has_watch) {
            self.change();
        }
        (self.stage, self.since) = (Stage::Met, None);
        let why = match problem {
            CANNOT_RUN_YET if self.is_wanted() => return self.watch(),
            CANNOT_START_THREAD => "it cannot start a thread; check its `ulimit -u` and its cgroup's `pids.max`",
            CANNOT_GET_TOOL_ID => {
                "other tools have every id of `sys.monitoring` that rdtrace could take; stop one of them"
            }
            CANNOT_SET_UP => "its Python has refused the probes; an audit hook may forbid them, or memory may be short",
            _ => return,
        };
        if self.is_wanted() {
            self.refuse(why.into(), process);
        }
    }

    /// Has the library look at the demand, by way of a parked thread if one will do.
    fn send(
        &mut self,
        resident: &Resident,
        minor: u64,
        parked: &mut dyn Parked,
        target: &Target,
    ) -> Result<(), String> {
        let (memory, cannot) =
            (Memory(target.tid), |error| format!("its Python cannot be made to switch probes: {error}"));
        resident.bind(minor, target.modules, memory)?;
        // A thread that is running a probed function sees this by itself.
        let generation = resident.read(memory, offset_of!(Control, generation)).wrapping_add(1);
        resident.write(memory, offset_of!(Control, generation), &generation.to_ne_bytes());
        self.has_run = true;
        let (tid, function) = match self.stage {
            Stage::Caught(tid) => (Some(tid), "rdtrace_change_here"),
            _ => {
                let able =
                    parked.threads().map_err(cannot)?.into_iter().filter(|it| can_start_thread(it, target.modules));
                (able.min_by_key(|it| it.tid != target.process.pid).map(|it| it.tid), "rdtrace_start_thread")
            }
        };
        self.stage = match tid {
            Some(tid) => {
                parked.detour(tid, resident.address("rdtrace_detour"), resident.address(function)).map_err(cannot)?;
                Stage::Sent
            }
            None => {
                Stage::Due(now() + self.since.map_or(LONGEST_RETRY, |since| (now() - since) / 8).min(LONGEST_RETRY))
            }
        };
        Ok(())
    }

    /// The value of `is_answered`, once the answer itself has been written.
    fn reply(&mut self, resident: &Resident, target: &Target) -> Option<u64> {
        let memory = Memory(target.tid);
        let asked = |member| resident.read(memory, offset_of!(Control, question) + member);
        let kind = asked(offset_of!(Question, kind));
        if kind == ASKS_WISHES {
            let Wishes { supplied, strsize, has_functions, follows_tasks } = self.wishes;
            let flags = [has_functions, follows_tasks];
            let bytes = [bytes_of_slice(&supplied), &strsize.to_ne_bytes(), bytes_of_slice(&flags)];
            resident.write(memory, offset_of!(Control, wishes), &bytes.concat());
            return self.is_wanted().then_some(1);
        } else if kind == ASKS_TASKS {
            if !std::mem::replace(&mut self.has_tasks, true) {
                self.leave_notes(memory);
                self.change();
            }
            return Some(1);
        }
        let reader = Functions::new(target.modules, &memory)?;
        let (module, code) =
            (reader.string(asked(offset_of!(Question, module))).unwrap_or_default(), asked(offset_of!(Question, code)));
        if kind == ASKS_MODULE {
            return Some(if self.registry.concerns(&module) { MODULE_MATTERS } else { 1 });
        }
        // A module's code brings all of its functions, so that they take one change together.
        let function = reader.of_code(code, &module);
        match self.registry.meet(function.as_ref(), reader.within(code, &module)) {
            Ok(false) => {}
            Ok(true) => self.change(),
            Err(why) => return self.failure.replace(why).and(None),
        }
        self.leave_notes(memory);
        for end in 0..2 {
            let order = self.registry.order(function.as_ref(), end);
            resident.write(memory, offset_of!(Control, choice) + end * size_of::<Order>(), &order);
        }
        Some(1)
    }
}

impl Driver for PythonDriver {
    fn want(&mut self, demand: Demand, target: &Target) {
        let (memory, is_same) = (Memory(target.tid), demand == self.demand);
        (self.demand, self.modules) = (demand, target.modules.to_vec());
        if is_same {
            // A forked child has all that its parent had.
            return;
        }
        match Build::of(target.modules).filter(|_| self.home.is_none()) {
            Some(Ok(build)) => {
                self.home = Some((build.home.clone(), build.minor));
                self.resident = IMAGE.find(target.tid).map(Resident::new);
                let next_site = self.resident.as_ref().map(|it| it.read(memory, offset_of!(Control, next_site)));
                self.registry.taken_before = next_site.unwrap_or(0);
            }
            Some(Err(why)) if !self.demand.requests.is_empty() => return self.refuse(why, target.process),
            _ => {}
        }
        self.change();
        if let Err(why) = self.take_demand(target) {
            // The clauses are about to be taken out again, and the library is told then.
            return self.failure = Some(why);
        }
        self.leave_notes(memory);
        let interpreters = Functions::new(target.modules, &memory).map_or(0, |reader| reader.interpreters());
        if interpreters > 1 && self.is_wanted() {
            self.notices.push("it has subinterpreters, whose functions are not traced".into());
        }
        match (self.is_wanted(), interpreters) {
            (true, 0) => self.watch(),
            (is_wanted, 1..) if is_wanted || self.has_run => (self.stage, self.since) = (Stage::Due(0), Some(now())),
            _ => (self.stage, self.since, self.has_watch) = (Stage::Met, None, false),
        }
    }

    fn poll(&mut self, target: &Target) -> Progress {
        match (self.stage, self.outcome(Memory(target.tid))) {
            (Stage::Sent, Some(problem)) => {
                if problem == 0 && !self.is_wanted() {
                    self.free_sites(Memory(target.tid));
                }
                self.conclude(problem, target.process)
            }
            // A program that embeds Python may end one interpreter and start another.
            (Stage::Met, Some(CANNOT_RUN_YET)) if self.is_wanted() => self.watch(),
            _ => {}
        }
        if self.since.take_if(|since| now() > *since + PATIENCE).is_some() {
            let outcome = if self.is_wanted() { "its Python probes come on" } else { "its functions are restored" };
            self.notices.push(format!("it is stopped, or a thread is keeping the GIL; {outcome} when it runs again"));
        }
        Progress {
            has_changed: std::mem::take(&mut self.has_changed),
            is_busy: self.since.is_some(),
            wants_halt: matches!(self.stage, Stage::Caught(_))
                || matches!(self.stage, Stage::Due(time) if time <= now()),
            notices: std::mem::take(&mut self.notices),
            failure: self.failure.take(),
        }
    }

    fn revision(&self) -> Revision {
        Revision { era: 0, changes: self.registry.changes() }
    }

    fn find(&self, description: &Description, process: Process, module: &Module, since: usize) -> Vec<Probe> {
        if !IMAGE.is(module) {
            return Vec::new();
        }
        let with_site = |(supplied, probe): (Supplied, Probe)| {
            Some(Probe { sites: vec![self.registry.supplied_site(supplied, &probe)?], ..probe })
        };
        // These change only with the demand.
        let supplied = (since == 0).then(|| supplied::matching(description, process, &self.modules));
        let supplied = supplied.into_iter().flatten().filter_map(with_site);
        supplied.chain(self.registry.find(description, process, since)).collect()
    }

    fn installed(&mut self, _: &Target) {
        self.is_installed = !self.has_changed;
    }

    fn forked(&self) -> Option<Box<dyn Driver>> {
        // A thread that was on its way has been left behind.
        let stage = if matches!(self.stage, Stage::Sent | Stage::Caught(_)) { Stage::Due(0) } else { self.stage };
        Some(Box::new(PythonDriver { stage, is_installed: false, ..self.clone() }))
    }

    fn library(&self) -> Option<Module> {
        self.resident.as_ref().map(|resident| resident.module.clone())
    }

    fn questions(&self, module: &Module) -> Vec<Point> {
        let is_home = self.home.as_ref().is_some_and(|(home, _)| home.same(module));
        let interpreter = (is_home && self.has_watch).then(|| module.elf.exported(INTERPRETER)).flatten();
        let watch = interpreter.map(|symbol| Point::reached(code::after_endbr(&module.elf, symbol.address)));
        watch.into_iter().chain((IMAGE.is(module) && self.is_wanted()).then(|| resident::site(QUESTION_SITE))).collect()
    }

    fn answer(&mut self, tid: i32, at: Address, target: &Target) {
        let Some(resident) = self.resident.clone() else { return };
        if resident.module.extent().contains(&at) {
            let answer = self.reply(&resident, target).unwrap_or(0);
            resident.write(Memory(tid), offset_of!(Control, is_answered), &answer.to_ne_bytes());
        } else if let Stage::Watching(seen) = self.stage {
            // The first code is the import system's own. On 3.11, its functions can be found only once it has a frame.
            let has_frames = Functions::new(target.modules, &Memory(tid)).is_some_and(|reader| reader.has_frames());
            self.stage = if has_frames || seen >= 2 { Stage::Caught(tid) } else { Stage::Watching(seen + 1) };
        }
    }

    fn while_parked(&mut self, parked: &mut dyn Parked, target: &Target) {
        let Some(&(_, minor)) = self.home.as_ref().filter(|_| self.stage != Stage::Met) else { return };
        let outcome = match self.resident.clone() {
            None => {
                let mapped =
                    parked.map(&IMAGE).map_err(|error| format!("rdtrace's library cannot be put into it: {error}"));
                mapped.map(|module| {
                    self.resident = Some(Resident::new(module));
                    self.leave_notes(Memory(target.tid));
                    self.change();
                })
            }
            Some(it) if self.is_installed && matches!(self.stage, Stage::Due(_) | Stage::Caught(_)) => {
                self.send(&it, minor, parked, target)
            }
            Some(_) => Ok(()),
        };
        outcome.unwrap_or_else(|why| self.refuse(why, target.process));
    }
}
