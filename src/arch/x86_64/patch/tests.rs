//! Plans for real programs, checked against a decoding of all their code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use iced_x86::Mnemonic;

use super::*;
use crate::address::{Address, When};
use crate::arch::code::ends_flow;
use crate::elf::{Module, Modules};
use crate::probe::{Description, Process, find};

fn module(program: impl AsRef<Path>, name: &str) -> Module {
    let modules = Modules::of_program(program.as_ref()).unwrap();
    modules.loaded.into_iter().find(|module| module.name.starts_with(name)).unwrap()
}

fn points(module: &Module, provider: &str, names: &[&str]) -> Vec<Point> {
    let process = Process { pid: 1, named: Some(1) };
    let probes =
        names.iter().flat_map(|name| find(&Description::new(provider, "", "", name), process, module).unwrap());
    let points: BTreeSet<_> =
        probes.flat_map(|probe| probe.sites).filter_map(|site| site.place.point_in(module)).collect();
    points.into_iter().collect()
}

/// The entries of `directory` that have a file at `path`.
fn installed(directory: &str, path: &str) -> BTreeSet<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().flatten();
    let found: BTreeSet<_> = entries.filter_map(|entry| entry.path().join(path).canonicalize().ok()).collect();
    assert!(!found.is_empty(), "nothing in {directory} has {path}");
    found
}

/// Plans `points`, and checks that the program is right after each write of each patch.
fn checked_plan(module: &Module, points: &[Point]) -> Plan {
    let plan = plan(&module.elf, points, true, &mut Memo::default());
    assert_eq!(plan.patches.iter().map(|patch| patch.points.len()).sum::<usize>() + plan.refused.len(), points.len());
    let mut overwritten: Vec<_> = plan.patches.iter().flat_map(Patch::overwrites).collect();
    overwritten.sort_by_key(|range| range.start);
    assert!(overwritten.windows(2).all(|pair| pair[0].end <= pair[1].start));
    let code = Code::new(&module.elf);
    for patch in &plan.patches {
        let indexes = vec![7; patch.points.len()];
        let trampoline = patch.emit(1 << 40, Address((1 << 40) - (1 << 20)), Address(1 << 40), &indexes).unwrap();
        assert!(trampoline.code.len() <= patch.size());
        for written in 1..=patch.jumps.len() {
            check_reachable_code_is_intact(&code, patch, &patch.jumps[..written]);
        }
    }
    plan
}

/// Follows the function's direct flow from its unmoved instructions, stopping at the jumps that are `written`.
fn check_reachable_code_is_intact(code: &Code<'_>, patch: &Patch, written: &[Jump]) {
    let functions = patch.moved.iter().filter_map(|moved| code.function_at(moved.address));
    let functions: BTreeMap<_, _> = functions.map(|function| (function.range.start, function)).collect();
    let instructions = functions.values().flat_map(|function| &function.instructions);
    let instructions: BTreeMap<_, _> = instructions.map(|at| (FileAddress(at.ip()), *at)).collect();
    let moved: BTreeMap<_, _> = patch.moved.iter().map(|moved| (moved.address, moved.is_entry)).collect();
    let is_written = |at: FileAddress| written.iter().any(|jump| at - jump.at < jump.original.len() as u64);
    let live = instructions.values().filter(|at| !matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
    let mut pending: Vec<_> = live.map(|at| FileAddress(at.ip())).filter(|at| moved.get(at) != Some(&false)).collect();
    let mut seen = BTreeSet::new();
    while let Some(at) = pending.pop() {
        let Some(instruction) = instructions.get(&at).copied() else { continue };
        let leads_on = |jump: &Jump| match jump.to {
            Destination::Copy(entry) => entry == at,
            Destination::Island(island) => {
                written.iter().any(|near| near.at == island && near.to == Destination::Copy(at))
            }
        };
        if !seen.insert(at) || written.iter().any(|jump| jump.at == at && leads_on(jump)) {
            continue;
        }
        assert!(!(0..instruction.len() as u64).any(|byte| is_written(at + byte)), "{at} is overwritten: {patch:?}");
        assert!(written.len() < patch.jumps.len() || !moved.contains_key(&at), "{at} is not diverted: {patch:?}");
        pending.extend(direct_target(&instruction).filter(|target| moved.contains_key(target) || is_written(*target)));
        pending.extend((!ends_flow(&instruction)).then_some(FileAddress(instruction.next_ip())));
    }
}

#[test]
fn every_usdt_site_of_the_runtimes_jumps() {
    let jvms = installed("/usr/lib/jvm", "bin/java").into_iter().map(|java| (module(java, "libjvm"), 500));
    let databases = installed("/usr/lib/postgresql", "bin/postgres").into_iter().map(|at| (module(at, "postgres"), 50));
    for (module, at_least) in jvms.chain(databases).chain([(module("/usr/bin/python3", "python"), 5)]) {
        let points = points(&module, "", &[""]);
        assert!(points.len() >= at_least, "{:?} has {} sites", module.path, points.len());
        assert_eq!(checked_plan(&module, &points).refused, [], "{:?}", module.path);
    }
}

#[test]
fn every_system_call_of_glibc_is_hooked_on_both_sides_and_stays_in_place() {
    for module in [module("/bin/sh", "libc.so"), module("/bin/sh", "ld-linux")] {
        let mut sites = Code::new(&module.elf).syscall_sites();
        let unhooked =
            [libc::SYS_rt_sigreturn, libc::SYS_exit, libc::SYS_exit_group].map(|number| Some(vec![number as u32]));
        sites.retain(|site| !unhooked.contains(&site.numbers));
        assert!(sites.len() > 30 && sites.iter().filter(|site| site.numbers.is_none()).count() < 12, "{sites:?}");
        let points = Vec::from_iter(sites.iter().flat_map(|site| [site.before(), site.after(When::Returned)]));
        let plan = checked_plan(&module, &points);
        assert_eq!(plan.refused, []);
        let mut overwritten = plan.patches.iter().flat_map(Patch::overwrites);
        assert!(
            overwritten
                .all(|range| sites.iter().all(|site| range.end <= site.address || range.start >= site.address + 2))
        );
    }
}

#[test]
fn the_dynamic_linkers_hook_jumps() {
    let linker = module("/bin/sh", "ld-linux");
    assert_eq!(checked_plan(&linker, &[linker.linker_hook().unwrap()]).refused, []);
}

#[test]
fn nearly_every_entry_and_return_of_libc_jumps() {
    let libc = module("/bin/sh", "libc.so");
    let points = points(&libc, "pid1", &["entry", "return"]);
    let refused = checked_plan(&libc, &points).refused;
    assert!(points.len() > 4_000 && refused.len() * 500 < points.len(), "of {}: {refused:?}", points.len());
}

#[test]
fn functions_packed_without_padding_borrow_room_from_their_neighbours() {
    let python = module("/usr/bin/python3", "python");
    let points = points(&python, "pid1", &["entry", "return"]);
    let refused = checked_plan(&python, &points).refused;
    assert!(points.len() > 3_000 && refused.len() * 100 < points.len(), "of {}: {refused:?}", points.len());
}

#[test]
fn a_damaged_file_is_planned_without_a_panic() {
    let original = std::fs::read("/bin/true").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut planned = 0;
    for _ in 0..40 {
        let mut bytes = original.clone();
        // The headers are at the two ends of the file.
        for region in [0..800, bytes.len() - 2_000..bytes.len(), 0..bytes.len()] {
            for _ in 0..random.usize(..region.len() / 100) {
                bytes[random.usize(region.clone())] = random.choice([0, 0xff, 0x80, random.clone().u8(..)]).unwrap();
            }
        }
        let Ok(elf) = Elf::from_bytes("damaged", bytes) else { continue };
        let code = Code::new(&elf);
        let functions: Vec<_> = (0..8).filter_map(|_| code.bounds(FileAddress(random.u64(..0x8000)))).collect();
        let mut points: Vec<_> =
            functions.iter().flat_map(|range| code.exits(range, &[])).map(|exit| exit.point).collect();
        points.extend(functions.iter().map(|range| Point { address: range.start, when: When::Entered }));
        for patch in plan(&elf, &points, true, &mut Memo::default()).patches {
            planned += usize::from(patch.emit(0, Address(1 << 20), Address(0), &vec![0; patch.points.len()]).is_ok());
        }
    }
    assert!(planned > 20, "{planned}");
}

impl Stack for BTreeMap<Address, u64> {
    fn read(&mut self, address: Address) -> Option<u64> {
        self.get(&address).copied()
    }

    fn write(&mut self, address: Address, value: u64) -> bool {
        self.get_mut(&address).map(|slot| *slot = value).is_some()
    }
}

#[test]
fn simple_instructions_are_emulated() {
    // The instruction stands at 0x1000, with rax = -1, the zero flag set, and 0x77 on top of the stack.
    let run = |bytes: &[u8], rsp: u64| {
        let zeroed = crate::arch::registers::Registers::default();
        let mut registers =
            crate::arch::registers::Registers { rip: 0x1000, rax: u64::MAX, rsp, eflags: 0x40, ..zeroed };
        let mut stack = BTreeMap::from([(Address(0x100), 0x77), (Address(0xf8), 0)]);
        let done = Instruction::decode(bytes, Address(0x1000)).unwrap().emulate(&mut registers, &mut stack);
        (done, registers.rip, registers.rsp, registers.rbx, stack[&Address(0xf8)])
    };
    assert_eq!(run(&[0x90], 0x100), (true, 0x1001, 0x100, 0, 0)); // nop
    assert_eq!(run(&[0xc3], 0x100), (true, 0x77, 0x108, 0, 0)); // ret
    assert_eq!(run(&[0x50], 0x100), (true, 0x1001, 0xf8, 0, u64::MAX)); // push rax
    assert_eq!(run(&[0x5b], 0x100), (true, 0x1001, 0x108, 0x77, 0)); // pop rbx
    assert_eq!(run(&[0x89, 0xc3], 0x100), (true, 0x1002, 0x100, 0xffff_ffff, 0)); // mov ebx, eax
    assert_eq!(run(&[0x74, 0x10], 0x100), (true, 0x1012, 0x100, 0, 0)); // je
    assert_eq!(run(&[0x0f, 0x8f, 0x10, 0, 0, 0], 0x100), (true, 0x1006, 0x100, 0, 0)); // jg
    assert_eq!(run(&[0xe8, 0x10, 0, 0, 0], 0x100), (true, 0x1015, 0xf8, 0, 0x1005)); // call
    assert_eq!(run(&[0x88, 0xc3], 0x100), (false, 0x1000, 0x100, 0, 0)); // mov bl, al
    assert_eq!(run(&[0x50], 0x900), (false, 0x1000, 0x900, 0, 0)); // push rax, off the stack
}

#[test]
fn displaced_instructions_keep_their_meaning() {
    let displace = |bytes: &[u8], at| Instruction::decode(bytes, Address(0x1000)).unwrap().displace(Address(at));
    // mov eax, [rip + 0x10]
    let load = [0x8b, 0x05, 0x10, 0, 0, 0];
    assert_eq!(displace(&load, 0xf00).unwrap(), [0x8b, 0x05, 0x10, 1, 0, 0, 0xe9, 0xfb, 0, 0, 0]);
    assert!(displace(&load, 1 << 40).is_err());
    // call [rsp + 8] pushes 0x1004, and then finds its operand 8 bytes further up.
    let call = displace(&[0xff, 0x54, 0x24, 0x08], 0xf00).unwrap();
    assert_eq!(call[..20], [0x68, 4, 0x10, 0, 0, 0xc7, 0x44, 0x24, 4, 0, 0, 0, 0, 0xff, 0xa4, 0x24, 0x10, 0, 0, 0]);
    // je, from too far away for a displacement
    let far = |target: u64| [&[0xff, 0x25, 0, 0, 0, 0][..], &target.to_le_bytes()].concat();
    assert_eq!(displace(&[0x74, 0x10], 1 << 40).unwrap(), [vec![0x74, 2, 0xeb, 14], far(0x1012), far(0x1002)].concat());
}
