//! Checks the agent's way of running bytecode against the tracer's.
//!
//! One side fires through `threaded`, with its sequences, its hints and its attempts that may give up. The other runs
//! the plain loop of the machine. Whatever a script could observe must be the same.

use std::collections::{BTreeMap, BTreeSet};

use super::code::Field;
use super::store::Drops;
use super::testing::TestHost;
use super::{Bytecode, Data, Deltas, GlobalStore, Header, Instruction, Linker, Op, Request, ThreadStore};

/// The host that the plain loop runs on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reference {
    /// It offers no short cut, so that hints and quick reads are checked too. Strings then lie elsewhere in scratch
    /// memory, so the code must not look at their addresses.
    #[cfg(test)]
    Independent,
    /// It offers the same short cuts as the other side, which makes the two agree on any code at all.
    Alike,
}

/// Makes arbitrary bytecode zero every register that it names before it starts.
///
/// A sequence does not store a result if its clause ends there. Compiled code cannot tell, since it never reads a
/// register that the same clause has not written.
pub fn clearing_registers(mut clause: Bytecode) -> Bytecode {
    let named = |&Instruction { op, a, b, c, x, imm }: &Instruction| {
        let count = |field: &Field| match field {
            Field::Keys => Header(imm).key_words(),
            Field::Count => x as usize,
            _ => 1,
        };
        (b..=u8::MAX).take(op.operands().iter().map(count).max().unwrap_or(0)).chain([a, b, c, x as u8])
    };
    let registers = BTreeSet::from_iter(clause.code.iter().flat_map(named).filter(|&register| register != 0));
    clause.code.splice(..0, registers.into_iter().map(|a| Instruction { op: Op::Move, a, b: 0, c: 0, x: 0, imm: 0 }));
    clause.statements.resize(clause.code.len(), 1);
    clause
}

/// All that a series of firings has produced.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub records: Vec<Vec<u8>>,
    /// By aggregation, kind, bucket and key.
    pub aggregations: BTreeMap<(u32, u8, i32, Vec<u8>), Data>,
    requests: Vec<Request>,
    drops: Drops,
    /// The words of the thread's variables, and then of the globals.
    variables: Vec<u64>,
}

/// Fires `site` `firings` times on each side, and panics if the two differ. `prepare` sets the host up for the firing
/// of a given number, and must do the same both times. Returns the outcome, and how often a hint was followed.
pub fn check(
    linker: &Linker,
    site: u32,
    reference: Reference,
    firings: usize,
    prepare: impl Fn(&mut TestHost, usize),
) -> (Outcome, usize) {
    let [(plain, _), (threaded, scans)] = [false, true].map(|threaded| {
        let (thread, globals) = (ThreadStore::default(), GlobalStore::default());
        let mut host = TestHost::new(&thread, &globals);
        (host.threaded, host.dynvarsize) = (threaded, 1 << 18);
        host.short_cuts = threaded || reference == Reference::Alike;
        for number in 0..firings {
            prepare(&mut host, number);
            host.fire(linker, site);
        }
        host.drain();
        let deltas = host.deltas.take();
        let aggregations = Deltas::parse(&deltas)
            .map(|delta| ((delta.aggregation, delta.kind as u8, delta.bucket, delta.key.to_vec()), delta.data));
        let variables = (thread.state().memory.words().iter().take(linker.sizes().variable_bytes / 8))
            .chain(globals.state().memory.words())
            .map(|word| word.get());
        let outcome = Outcome {
            records: host.records,
            aggregations: aggregations.collect(),
            requests: host.requests,
            drops: thread.take_drops(),
            variables: variables.collect(),
        };
        (outcome, host.scans)
    });
    assert_eq!(threaded, plain, "the agent's interpreter, on the left, disagrees with the tracer's");
    (plain, scans)
}
