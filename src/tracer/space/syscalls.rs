//! What is wanted of the system calls of one address space, and which `syscall` instructions must be hooked for it.
//!
//! The instruction itself never moves, because C libraries, unwinders and the kernel's restarts all know its address.
//! Hooks stand just before and just after it. They serve five ends:
//!
//! - The `syscall` provider's probes. Where the hook after a call cannot be made, the helper follows that call to its
//!   return. If a hook before one cannot, the space's threads stop at every call, so that no firing is missed.
//! - Guards, which show the helper a call that would change the rules before it is made.
//! - Descriptors, which the agent can remember only while it sees each call that changes one.
//! - Waits. Under ptrace a signal that is ignored can cut a thread's wait short even though another thread takes it.
//!   The hook after the wait tells the helper, which has it run again.
//! - Brackets, which keep a thread's pulse for the `profile` probes.

use std::rc::Rc;

use hashbrown::HashMap;

use crate::address::{Address, Point, When};
use crate::agent::calls::{CHANGES_DESCRIPTOR, GUARD, NOTE, NOTE_RETURN, ROW_SHIFT, ROWS};
use crate::arch::calls::{DESCRIPTOR_CALLS, GUARDED};
use crate::arch::code::SyscallSite;
use crate::arch::patch::FILTER_SIZE;
use crate::arch::waits::Wait;
use crate::elf::Module;
use crate::probe::{Proc, Trigger};
use crate::tracer::script::{Hook, LinkedProbes, Script, SyscallHook};
use crate::vm::VerifyError;

/// The helper fires these calls' probes from stops. The first is made by code whose very bytes unwinders look for, and
/// the others may be made by a thread that no longer has a stack.
const NEVER_HOOKED: [i64; 3] = [libc::SYS_rt_sigreturn, libc::SYS_exit, libc::SYS_exit_group];
/// A library with more code than this is searched only for the script's probes, as that delays the program's start.
const LARGE_LIBRARY: u64 = 4 << 20;

/// The ends for which `syscall` instructions are hooked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    pub probes: bool,
    pub guards: bool,
    pub waits: bool,
    pub descriptors: bool,
    pub brackets: bool,
}

#[derive(Default)]
pub struct Syscalls {
    needs: Needs,
    /// That of the script when the probes were linked.
    generation: u64,
    /// What runs at the entry and at the return of each call, by the number in its trigger.
    entries: HashMap<u32, Rc<Hook>>,
    returns: HashMap<u32, Rc<Hook>>,
    /// Why the probes cannot fire at sites here.
    obstacle: Option<String>,
}

/// The tables by which the hooks before and after every `syscall` instruction find what to do.
pub struct Tables {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
    /// Whether the hook before is worth calling, by the low bits of the number.
    pub filter: [u8; FILTER_SIZE],
}

/// Whether the script has a probe that fires at some system call.
pub fn has_probes(script: &Script) -> bool {
    script.triggers().any(is_at_a_call)
}

pub fn is_large(module: &Module) -> bool {
    module.executable.iter().map(|range| range.end - range.start).sum::<u64>() > LARGE_LIBRARY
}

fn is_at_a_call(trigger: Trigger) -> bool {
    matches!(trigger, Trigger::Syscall { .. } | Trigger::Proc(Proc::ExecFailure))
}

fn is_hookable(number: u32) -> bool {
    !NEVER_HOOKED.contains(&number.into())
}

impl Syscalls {
    /// What a forked child starts with. Its probes have yet to be linked.
    pub fn forked(&self) -> Syscalls {
        Syscalls { obstacle: self.obstacle.clone(), ..Syscalls::default() }
    }

    /// What a space comes to want under a script that has probes in modules, but none on system calls.
    pub fn without_probes(is_threaded: bool) -> Syscalls {
        Syscalls { needs: Needs { guards: true, waits: is_threaded, ..Needs::default() }, ..Syscalls::default() }
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }

    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    /// Whether the script's probes fire at sites, rather than at stops.
    pub fn are_sites(&self) -> bool {
        self.needs.probes && self.obstacle.is_none()
    }

    /// Whether every call that changes a descriptor is hooked.
    pub fn sees_descriptors_change(&self) -> bool {
        self.needs.descriptors && self.obstacle.is_none()
    }

    /// Whether every call has hooks on both sides, once the space is no longer behind.
    pub fn are_bracketed(&self) -> bool {
        self.needs.brackets && self.obstacle.is_none()
    }

    /// Has the next [`Self::prepare`] link the probes again.
    pub fn unlink(&mut self) {
        self.generation = 0;
    }

    /// Gives up sites for the script's probes, for good.
    pub fn obstruct(&mut self, reason: String) {
        self.obstacle.get_or_insert(reason);
    }

    /// Takes on new `needs`, and links the script's probes if they are among them. Returns whether anything changed.
    pub fn prepare(&mut self, needs: Needs, script: &Script, linked: &mut LinkedProbes) -> Result<bool, VerifyError> {
        if (needs, script.generation()) == (self.needs, self.generation) {
            return Ok(false);
        }
        self.generation = script.generation();
        (self.needs, self.entries, self.returns) = (needs, HashMap::new(), HashMap::new());
        let mut hooks = script.link_events(linked, 0, |trigger| needs.probes && is_at_a_call(trigger))?;
        let failure = hooks.remove(&Trigger::Proc(Proc::ExecFailure));
        for (trigger, hook) in hooks {
            let Trigger::Syscall { number, entry } = trigger else { continue };
            if entry { &mut self.entries } else { &mut self.returns }.insert(number, hook);
        }
        // An exec that succeeds does not return to its site.
        for (number, failure) in [libc::SYS_execve, libc::SYS_execveat].into_iter().zip(failure.iter().cycle()) {
            Rc::make_mut(self.returns.entry(number as u32).or_default()).append(failure);
        }
        Ok(true)
    }

    fn hooks(&self, number: u32) -> [Option<&Rc<Hook>>; 2] {
        let number = Some(Trigger::named_number(number)).filter(|&number| self.are_sites() && is_hookable(number));
        [&self.entries, &self.returns].map(|hooks| hooks.get(&number?))
    }

    /// Whether `module` is to be searched for `syscall` instructions.
    pub fn concern(&self, module: &Module) -> bool {
        self.are_sites()
            || (self.needs.descriptors || self.needs.brackets) && !module.is_vdso()
            || self.needs.guards && !module.is_vdso() && (module.is_main || !is_large(module))
    }

    /// The hooks that `site` needs, each with whether a probe depends on it. Go makes its calls again by itself, so
    /// a site `in_go` needs none for waits.
    pub fn wanted_at(&self, site: &SyscallSite, in_go: bool) -> impl Iterator<Item = (Point, Hook, bool)> {
        let may = |is: &dyn Fn(u32) -> bool| match &site.numbers {
            Some(numbers) => numbers.iter().copied().any(is),
            None => (0..ROWS as u32).any(is),
        };
        let [enters, returns] =
            [0, 1].map(|side| self.are_sites() && may(&|number| self.hooks(number)[side].is_some()));
        let guards = self.needs.guards && may(&|number| GUARDED.contains(&number));
        let waits = self.needs.waits && !in_go && may(&|number| Wait::of_call(number.into()).is_some());
        let changes = self.needs.descriptors && may(&|number| DESCRIPTOR_CALLS.contains(&number));
        let both_sides = changes || self.needs.brackets && may(&is_hookable);
        let number = site.numbers.as_deref().and_then(|numbers| <[u32; 1]>::try_from(numbers).ok()).map(|[only]| only);
        let hook = |syscall| Hook { syscall: Some(syscall), ..Hook::default() };
        let before = (enters || returns || guards || both_sides || waits && number.is_none()).then(|| {
            (site.before(), hook(SyscallHook::Before { lacks_return: false }), enters || returns || both_sides)
        });
        let when = if returns || both_sides { When::Returned } else { When::Interrupted };
        let after = (!site.loses_stack && (returns || waits || both_sides))
            .then(|| (site.after(when), hook(SyscallHook::After { number, watches_eintr: waits }), false));
        before.into_iter().chain(after)
    }

    /// `index` gives a hook its index, given a key that no other has.
    pub fn tables<E>(&self, mut index: impl FnMut((Address, When), &Rc<Hook>) -> Result<u32, E>) -> Result<Tables, E> {
        let mut tables = Tables { before: Vec::new(), after: Vec::new(), filter: [0; FILTER_SIZE] };
        for number in 0..ROWS as u32 {
            let mut cell = |hook: Option<&Rc<Hook>>, when| {
                // No code lies this low, so the number can stand for an address.
                let key = (Address(Trigger::named_number(number).into()), when);
                hook.map_or(Ok(0), |hook| Ok((index(key, hook)? + 1) << ROW_SHIFT))
            };
            let [entry, exit] = self.hooks(number);
            let flags = [
                (self.needs.guards && GUARDED.contains(&number), GUARD),
                (self.needs.waits && Wait::of_call(number.into()).is_some(), NOTE),
                (exit.is_some(), NOTE_RETURN),
                (self.needs.descriptors && DESCRIPTOR_CALLS.contains(&number), CHANGES_DESCRIPTOR),
            ];
            let before =
                flags.iter().filter(|(is_set, _)| *is_set).fold(cell(entry, When::Calling)?, |row, it| row | it.1);
            tables.filter[number as usize % FILTER_SIZE] |= u8::from(before != 0);
            tables.before.push(before);
            tables.after.push(cell(exit, When::Returned)?);
        }
        // The last row stands for numbers with any low bits.
        if tables.before.last() != Some(&0) || self.needs.brackets {
            tables.filter.fill(1);
        }
        Ok(tables)
    }
}
