//! The VM against hostile code and hostile state, and what no D script can show.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;

use super::aggregate::{llquantize, lquantize, quantize};
use super::bytes::Word;
use super::table::Table;
use super::testing::{MEMORY, TestHost, add_site, clause};
use super::*;
use crate::arch::abi::{FIRST_VECTOR, REGISTERS};

fn instruction(op: Op, [a, b, c]: [u8; 3], x: u32, imm: u64) -> Instruction {
    Instruction { op, a, b, c, x, imm }
}

/// A word that is likely to mean something to some operation.
fn telling_word(random: &mut Rng) -> u64 {
    let edges = [0, 8, 64, 256, 512, 512, 1 << 10, 256 << 10, 512 << 10];
    let near = (edges[random.usize(..edges.len())] + random.usize(..400)).saturating_sub(40);
    let kind = Kind::from_number(random.u64(..8)).unwrap();
    match random.u8(..11) {
        0 => random.u64(..),
        1 => random.u64(..64).wrapping_neg(),
        2 => (1 << random.u32(..64)) - random.u64(..2),
        3 => MEMORY + random.u64(..80),
        4 => Region::from_number(random.u64(..6)).unwrap().address(near),
        5 => TextHandle::new(near, random.usize(..100)).0,
        6 => TextHandle::constant(random.usize(..40), random.usize(..26)).0,
        7 => Header::new(random.u32(..3), kind, random.usize(..3), random.u32(..3) * 24).0,
        8 => 0,
        _ => random.u64(..40),
    }
}

fn random_clause(id: u32, random: &mut Rng) -> Bytecode {
    let filler = instruction(Op::Move, [1, 0, 0], 0, 0);
    let mut result = clause(id, vec![filler; random.usize(1..8)]);
    for offset in 0..result.code.len() - 1 {
        let op = Op::ALL[random.usize(..Op::ALL.len())];
        for _ in 0..200 {
            let registers = [(); 3].map(|()| if random.u8(..16) == 0 { random.u8(..) } else { random.u8(..5) });
            let x = [random.u32(..9), 8 * random.u32(..70), random.u32(..)][random.usize(..3)];
            result.code[offset] = instruction(op, registers, x, if random.bool() { 0 } else { telling_word(random) });
            if result.verify().is_ok() {
                break;
            }
            result.code[offset] = filler;
        }
    }
    result
}

fn scribble(words: &[Word], random: &mut Rng) {
    words.get(random.usize(..words.len().clamp(1, 64))).inspect(|word| word.set(telling_word(random)));
}

fn scribble_table(table: &Table, random: &mut Rng) {
    match random.u8(..5) {
        _ if table.heap().is_empty() => {}
        0 => [table.used(), table.wanted(), table.refusals()][random.usize(..3)].set(telling_word(random) % (1 << 14)),
        1 => [table.used(), table.refusals()][random.usize(..2)].set(u64::MAX - random.u64(..9)),
        2 => table.slots().iter().for_each(|slot| slot.store(random.u32(..50), Relaxed)),
        _ => (0..8).for_each(|_| scribble(table.heap(), random)),
    }
}

#[test]
fn verified_code_and_garbage_state_stay_in_bounds_and_end() {
    let (mut ran, mut faults) = (0, 0);
    for seed in 0..24 {
        let random = &mut Rng::with_seed(seed);
        let (thread, globals) = (ThreadStore::default(), GlobalStore::default());
        let mut host = TestHost::new(&thread, &globals);
        host.threaded = seed % 4 >= 2;
        (host.memory, host.dynvarsize) = (b"some text\0and more of it, which has no end".to_vec(), 1 << 18);
        for round in 0..400 {
            let clauses: Vec<_> = (0..4).map(|id| random_clause(id, random)).collect();
            let (mut linker, clauses) = (Linker::default(), clauses.iter().collect::<Vec<_>>());
            let site = add_site(&mut linker, &clauses[..3], &clauses[3..], &[(0, 1)]);
            assert!(clauses.iter().all(|clause| clause.to_string().lines().count() == clause.code.len() + 1));
            host.registers.fill_with(|| telling_word(random));
            let (thread, globals) = (thread.state(), globals.state());
            thread.registers[1..5].iter().for_each(|register| register.set(telling_word(random)));
            if seed % 2 == 1 && round % 8 == 0 {
                if !thread.ring.cells().is_empty() {
                    [thread.ring.head(), thread.ring.tail()][random.usize(..2)].set(telling_word(random));
                }
                let areas = [&thread.memory, &globals.memory, &globals.speculations].map(|area| area.words());
                areas.into_iter().chain([thread.ring.cells(), &thread.error]).for_each(|words| scribble(words, random));
                scribble_table([thread.table(), &thread.arrays, &globals.arrays][random.usize(..3)], random);
                let hints = thread.table().all_hints().iter().take(thread.table().heap().len());
                hints.for_each(|hint| hint.store(random.u32(..) >> random.u32(..20), Relaxed));
            }
            host.fire(&linker, site);
            ran += 1;
        }
        host.drain();
        host.drain();
        faults += host.records.iter().filter_map(|record| Record::parse(record)?.fault).count();
        Deltas::parse(&host.deltas.take()).for_each(drop);
        globals.copy_to(&GlobalStore::default(), &Private).unwrap();
        thread.copy_variables_to(&ThreadStore::default());
        let _ = (thread.make_room(Need::ThreadArrays, 0, 0, &Private), globals.compact(0, 0, &Private));
        let _ = (thread.take_drops(), thread.bytes(telling_word(random)));
        assert!(!thread.has_records() && !thread.has_aggregations());
    }
    assert!(faults > ran / 10 && faults < ran * 4, "{faults} faults in {ran} firings");
}

#[test]
fn the_agent_and_the_tracer_agree_on_random_bytecode() {
    // Without optimisation, the handlers call each other and do not jump.
    stacker::grow(64 << 20, agree_on_random_bytecode);
}

fn agree_on_random_bytecode() {
    let (mut records, mut keys) = (0, 0);
    for seed in 0..600 {
        let random = &mut Rng::with_seed(seed);
        let clauses: Vec<_> = (0..6).map(|id| agreement::clearing_registers(random_clause(id, random))).collect();
        let (mut linker, clauses) = (Linker::default(), clauses.iter().collect::<Vec<_>>());
        let site = add_site(&mut linker, &clauses[..random.usize(1..6)], &clauses[5..], &[(0, 1)]);
        let (outcome, _) = agreement::check(&linker, site, agreement::Reference::Alike, 4, |host, firing| {
            let random = &mut Rng::with_seed(seed << 8 | (firing as u64 / 2));
            host.memory = b"some text\0and more of it, which has no end".to_vec();
            host.registers.fill_with(|| telling_word(random));
        });
        (records, keys) = (records + outcome.records.len(), keys + outcome.aggregations.len());
    }
    assert!(records > 1000 && keys > 10, "{records} records and {keys} keys");
}

#[test]
fn the_verifier_refuses_what_the_interpreter_does_not_check() {
    let reason =
        |op, registers, x, imm| clause(0, vec![instruction(op, registers, x, imm)]).verify().unwrap_err().reason;
    assert_eq!(reason(Op::Jump, [0; 3], 0, 0), "the jump leaves the clause");
    assert_eq!(reason(Op::JumpEqual, [0; 3], 2, 0), "the jump leaves the clause");
    assert_eq!(reason(Op::Move, [0; 3], 0, 1), "it writes r0");
    assert_eq!(reason(Op::Argument, [1, 0, 0], 12, 0), "there is no such argument");
    assert_eq!(reason(Op::Register, [1, 0, 0], REGISTERS.into(), 0), "the thread has no such register");
    assert_eq!(reason(Op::StoreGlobal, [0; 3], 512, 0), "there is no such global");
    assert_eq!(reason(Op::StoreVariableString, [0; 3], 480, 24), "there is no such variable");
    assert_eq!(reason(Op::String, [1, 0, 0], 0, TextHandle::constant(30, 30).0), "there is no such string");
    assert_eq!(Bytecode::default().verify().unwrap_err().reason, "the code runs past its end");
}

#[test]
fn reads_every_form_of_operand() {
    let operand = |location, size, signed| Operand { location, size, signed, float: false };
    let register = |number, shift| Location::Register { number, shift };
    let memory = Location::Memory { base: Some(1), index: Some(2), scale: 4, displacement: -6i64 as u64 };
    let cases = [
        (operand(register(0, 0), 2, true), Ok(-0x7f0ei64 as u64)),
        (operand(register(0, 8), 1, false), Ok(0x80)),
        (operand(Location::Constant(u64::MAX), 4, false), Ok(0xffff_ffff)),
        (operand(Location::Given(2), 4, true), Ok(0x102)),
        (operand(memory, 2, true), Ok(-2i64 as u64)),
        (Operand { float: true, ..operand(register(FIRST_VECTOR, 0), 4, false) }, Ok(1.5f64.to_bits())),
        (operand(memory, 4, true), Err(Fault { kind: FaultKind::BadAddress, value: MEMORY + 4 })),
        (operand(register(REGISTERS, 0), 8, true), Err(Fault { kind: FaultKind::UnreadableArgument, value: 0 })),
    ];
    let (thread, globals) = (ThreadStore::default(), GlobalStore::default());
    let mut host = TestHost::new(&thread, &globals);
    host.registers[..3].copy_from_slice(&[0x1234_80f2, MEMORY, 2]);
    (host.registers[usize::from(FIRST_VECTOR)], host.memory) = (1.5f32.to_bits().into(), vec![0, 0, 0xfe, 0xff]);
    let code = [(Op::Argument, [1, 0, 0]), (Op::RecordInteger, [0, 0, 1]), (Op::Emit, [0; 3])];
    let clause = clause(5, code.map(|(op, registers)| instruction(op, registers, 0, 0)).to_vec());
    let mut linker = Linker::default();
    for (operand, expected) in cases {
        let (operands, clauses) = (&[operand], &[&clause]);
        let spec = SiteSpec {
            probe: 9,
            names: [""; 4],
            operands,
            lengths: &[],
            clauses,
            error_clauses: &[],
            exact_time: false,
        };
        let site = linker.add_site(&spec).unwrap();
        host.fire(&linker, site);
        host.drain();
        let record = Record::parse(host.records.last().unwrap()).unwrap();
        let value = || u64::from_le_bytes(record.data.try_into().unwrap());
        assert_eq!((record.probe, record.clause), (9, 5));
        assert_eq!(record.fault.map_or_else(|| Ok(value()), |fault| Err(fault.fault)), expected, "{operand:?}");
    }
}

#[test]
fn a_structure_from_the_host_is_one_copy_that_every_kind_of_read_can_reach() {
    let code = vec![
        instruction(Op::Argument, [1, 0, 0], 0, 0),
        instruction(Op::Load, [2, 0, 1], 4, 0),
        instruction(Op::RecordInteger, [0, 0, 2], 0, 0),
        instruction(Op::Argument, [2, 0, 0], 1, 0),
        instruction(Op::Subtract, [2, 2, 1], 0, 0),
        instruction(Op::RecordInteger, [0, 0, 2], 0, 0),
        instruction(Op::ArgumentString, [2, 0, 0], 1, u64::MAX),
        instruction(Op::RecordText, [0, 2, 0], 0, 0),
        instruction(Op::Copyin, [2, 1, 0], 0, 200),
        instruction(Op::Load, [2, 0, 2], 1, 4),
        instruction(Op::RecordInteger, [0, 0, 2], 0, 0),
        instruction(Op::Emit, [0; 3], 0, 0),
    ];
    let (thread, globals) = (ThreadStore::default(), GlobalStore::default());
    let (mut host, mut linker) = (TestHost::new(&thread, &globals), Linker::default());
    let (operands, clauses) = (&[0, 4].map(|offset| Operand::word(Location::Structure(offset))), &[&clause(0, code)]);
    let spec =
        SiteSpec { probe: 9, names: [""; 4], operands, lengths: &[], clauses, error_clauses: &[], exact_time: false };
    let site = linker.add_site(&spec).unwrap();
    host.fire(&linker, site);
    host.drain();
    let expected = [7, 4, 6, u64::from_le_bytes(*b"a name\0\0"), b'a'.into()].map(u64::to_le_bytes);
    assert_eq!(Record::parse(&host.records[0]).unwrap().data, expected.as_flattened());
}

#[test]
fn sites_share_their_code() {
    let clause = clause(0, vec![instruction(Op::Move, [1, 0, 0], 0, 0); 1000]);
    let mut linker = Linker::default();
    let (names, clauses) = ([""; 4], &[&clause]);
    let spec =
        |probe| SiteSpec { probe, names, operands: &[], lengths: &[], clauses, error_clauses: &[], exact_time: false };
    let sites: Vec<_> = (0..1000).map(|probe| linker.add_site(&spec(probe)).unwrap()).collect();
    let size = linker.image().len();
    assert!((0..1000).all(|probe| linker.add_site(&spec(probe)) == Ok(sites[probe as usize])));
    assert_eq!(linker.image().len(), size, "equal sites are stored once");
    assert!(linker.image().len() < 120_000, "{} bytes", linker.image().len());
}

#[test]
fn each_value_falls_in_the_bucket_that_is_labelled_for_it() {
    let mut random = Rng::with_seed(3);
    let logarithmic = [(10, 0, 6, 20), (4, 0, 1, 2), (2, 3, 40, 8), (10, 2, 4, 5)]
        .map(|(factor, low, high, steps)| Histogram::Llquantize { factor, low, high, steps });
    let linear = Histogram::Lquantize { base: -70, step: 7, levels: 30 };
    for histogram in [Histogram::Quantize, linear].into_iter().chain(logarithmic) {
        let (buckets, parameters) = (histogram.buckets(), histogram.operation().1);
        assert!(buckets.is_sorted_by(|low, high| low.0 + 1 == high.0 && low.1 < high.1), "{histogram:?}");
        let labels = buckets.iter().flat_map(|&(_, label)| [label - 1, label, label + 1]);
        for value in labels.chain((0..2000).map(|_| random.i64(..) >> random.u32(..64))).chain([i64::MIN, i64::MAX]) {
            let bucket = match histogram {
                Histogram::Quantize => quantize::<TestHost>(value),
                Histogram::Lquantize { .. } => lquantize(value, parameters),
                Histogram::Llquantize { .. } => llquantize(value, parameters),
            };
            let expected = match value < 0 && histogram != linear {
                true => buckets.iter().find(|&&(_, label)| label >= value),
                false => buckets.iter().rfind(|&&(_, label)| label <= value).or(buckets.first()),
            };
            assert_eq!(bucket, expected.unwrap().0, "{value} in {histogram:?}");
        }
    }
}

#[test]
fn regular_keys_do_not_crowd_the_index() {
    let header = |id: u64, bucket: u64| Header::new(id as u32, Kind::Sum, 0, bucket as u32);
    let strides =
        (0..48).step_by(3).map(|shift| Box::new(move |n: u64| (header(1, 0), [n << shift, 0])) as Box<dyn Fn(_) -> _>);
    let others: [Box<dyn Fn(u64) -> _>; 4] = [
        Box::new(|n| (header(n % 64, 0), [n / 64 * 4096, 0])),
        Box::new(|n| (header(0, n % 64), [n / 64, 0])),
        Box::new(|n| (header(0, 0), [n % 128, n / 128])),
        Box::new(|n| (header(0, 0), [n, n])),
    ];
    for (family, key) in strides.chain(others).enumerate() {
        let mut taken = vec![false; 1 << 16];
        for (header, words) in (0..1 << 15).map(key) {
            let home = table::hash(header, words.into_iter());
            let free = (home..home + table::PROBES / 4).map(|slot| slot % (1 << 16)).find(|&slot| !taken[slot]);
            taken[free.unwrap_or_else(|| panic!("a long run in family {family}"))] = true;
        }
    }
}
