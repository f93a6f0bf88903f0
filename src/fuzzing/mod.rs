//! What the targets in `fuzz/` call. Each function takes any bytes, and panics only if it has found a bug.

use crate::address::Address;
use crate::arch::code;
use crate::compile::{Compiled, Compiler, Options};
use crate::lang::{Environment, Settings, Source};
use crate::vm::agreement::{self, Reference};
use crate::vm::testing::{MEMORY, add_site, clause};
use crate::vm::{Instruction, Linker, Op, Record, SiteSpec};

#[cfg(test)]
mod tests;

/// Links all the clauses of a script at one site. Returns `None` if the script is refused, with a printable report.
fn link(text: &[u8]) -> Option<(Vec<Compiled>, Linker, u32)> {
    let mut environment = Environment::default();
    let settings = &mut Settings { destructive: true, defaultargs: true, ..Settings::default() };
    let program = match environment.check(&Source::new("script", text), settings) {
        Ok(program) => program,
        Err(errors) => {
            assert!(!errors.render(false, true).contains(|c: char| c.is_control() && c != '\n'));
            return None;
        }
    };
    let mut compiler = Compiler::default();
    let compile = |(id, clause)| compiler.clause(id, clause, environment.aggregations(), &Options::default()).ok();
    let compiled = (0..).zip(&program.clauses).map(compile).collect::<Option<Vec<_>>>()?;
    let mut linker = Linker::default();
    let site = add_site(&mut linker, &compiled.iter().map(|clause| &clause.code).collect::<Vec<_>>(), &[], &[(4, 5)]);
    Some((compiled, linker, site))
}

/// A script is refused, or compiles to code that verifies and whose records fit their layouts.
pub fn script(text: &[u8]) {
    let Some((compiled, linker, site)) = link(text) else { return };
    for record in run(&linker, site) {
        let Record { clause, mut data, .. } = Record::parse(&record).expect("a record");
        while !data.is_empty() {
            compiled[clause as usize].layout.read(&mut data, &mut Vec::new()).expect("data that fits the layout");
        }
    }
}

/// Any text gives operands, or reasons why not, and a firing can read them.
pub fn operands(text: &[u8]) {
    let symbols = |name: &str| if name.len() < 8 { Ok(Address(MEMORY)) } else { Err("it has no symbol".into()) };
    let operands: Vec<_> =
        code::parse_operands(&String::from_utf8_lossy(text), &symbols).into_iter().flatten().take(12).collect();
    let read = |x| Instruction { op: Op::Argument, a: 1, b: 0, c: 0, x, imm: 0 };
    let clauses = &[&clause(0, (0..operands.len() as u32).map(read).collect())];
    let spec = SiteSpec {
        probe: 7,
        names: [""; 4],
        operands: &operands,
        lengths: &[],
        clauses,
        error_clauses: &[],
        exact_time: false,
    };
    let mut linker = Linker::default();
    let site = linker.add_site(&spec).expect("valid");
    run(&linker, site);
}

/// Instructions of 16 bytes each are refused by the verifier, or stay in bounds, end, and do the same in the agent
/// as in the tracer.
pub fn bytecode(bytes: &[u8]) {
    let decode = |&[op, a, b, c, x0, x1, x2, x3, imm @ ..]: &[u8; 16]| {
        let op = Op::ALL[usize::from(op) % Op::ALL.len()];
        Instruction { op, a, b, c, x: u32::from_le_bytes([x0, x1, x2, x3]), imm: u64::from_le_bytes(imm) }
    };
    let clause = clause(0, bytes.as_chunks().0.iter().map(decode).collect());
    if clause.verify().is_ok() {
        let _ = (clause.facts(), clause.to_string());
        let (mut linker, clause) = (Linker::default(), agreement::clearing_registers(clause));
        let site = add_site(&mut linker, &[&clause], &[&clause], &[(4, 5)]);
        run(&linker, site).iter().for_each(|record| _ = Record::parse(record));
    }
}

/// Fires three times with each interpreter, so that later firings meet what earlier ones left, and returns the records.
fn run(linker: &Linker, site: u32) -> Vec<Vec<u8>> {
    let (outcome, _) = agreement::check(linker, site, Reference::Alike, 3, |host, _| {
        host.memory = b"some text\0and more of it, which has no end".to_vec();
        host.registers[..6].copy_from_slice(&[MEMORY, 7, u64::MAX, 0, MEMORY + 10, 16]);
    });
    outcome.records
}
