//! The `syscall` provider: the entry and the return of each system call.

mod signatures;

use super::{Provider, Searched};
use crate::agent::calls::{GIVEN_NUMBER, GIVEN_RESULT};
use crate::arch::{self, code, registers};
use crate::probe::catalogue::Signature;
use crate::probe::description::Glob;
use crate::probe::wording::{nearest, suggestion};
use crate::probe::{Description, Matcher, Name, Probe, Trigger};
use crate::vm::Location;

/// The function field for every number that has no name.
const UNNAMED: &str = "unknown";
/// `arg0` and `arg1` are both the result.
const RESULT: [Location; 2] = [Location::Given(GIVEN_RESULT); 2];

pub struct Syscall;

impl Provider for Syscall {
    fn names(&self) -> &'static [&'static str] {
        &["syscall"]
    }

    fn standing(&self, description: &Description) -> Vec<Probe> {
        // Oracle's DTrace puts system calls in the module `vmlinux`.
        let module = if description.module == "vmlinux" { "" } else { &description.module };
        let description = Description { module: module.into(), ..description.clone() };
        let has_name = ["entry", "return"].iter().any(|name| description.name_glob().matches(name));
        let Some(matcher) = Matcher::new(&description, "syscall").filter(|_| has_name) else { return Vec::new() };
        let arguments = registers::SYSCALL_ARGUMENTS.map(|number| Location::Register { number, shift: 0 });
        let probes = |(number, call)| {
            let trigger = |entry| Trigger::Syscall { number, entry };
            [
                matcher.probe(call, "entry", trigger(true), &arguments),
                matcher.probe(call, "return", trigger(false), &RESULT),
            ]
        };
        let mut found = Vec::from_iter(code::syscalls().flat_map(probes).flatten());
        for (name, entry, locations) in [("entry", true, &arguments[..]), ("return", false, &RESULT)] {
            let (trigger, number) =
                (Trigger::Syscall { number: Trigger::UNNAMED, entry }, Location::Given(GIVEN_NUMBER));
            found.extend(matcher.probe(UNNAMED, name, trigger, &[locations, &[number]].concat()));
        }
        found
    }

    fn late_signature(&self, name: &Name) -> Option<&'static Signature> {
        signatures::of(name)
    }

    fn explain(&self, Description { function, .. }: &Description, _: &Searched) -> String {
        if code::syscalls().any(|(_, call)| Glob::new(function).matches(call)) {
            return "a system call's probes are `syscall::NAME:entry` and `syscall::NAME:return`".into();
        }
        let near = nearest(function, code::syscalls().map(|(_, call)| call));
        format!("{} Linux has no system call `{function}`{}", arch::elf::NAME, suggestion(&near))
    }
}
