//! Bytecode as text, for `-S`.

use std::fmt::{self, Display};

use super::bytecode::Bytecode;
use super::code::{Field, Instruction, TextHandle};
use super::table::Header;

/// Small numbers read best in decimal, and addresses and masks in hexadecimal.
fn number(value: u64) -> String {
    if (value as i64).unsigned_abs() < 1 << 31 { (value as i64).to_string() } else { format!("{value:#x}") }
}

impl Bytecode {
    fn operand(&self, offset: usize, instruction: &Instruction, field: Field) -> String {
        let &Instruction { a, b, c, x, imm, .. } = instruction;
        match field {
            Field::Out | Field::A => format!("r{a}"),
            Field::B => format!("r{b}"),
            Field::C => format!("r{c}"),
            Field::X => format!("r{x}"),
            Field::V if c == 0 => number(imm),
            Field::V if imm == 0 => format!("r{c}"),
            Field::V => format!("r{c}+{}", number(imm)),
            Field::Number | Field::Count | Field::Size => x.to_string(),
            Field::Immediate | Field::Capacity => number(imm),
            Field::Width => format!("{}{}", if imm == u64::MAX { 'i' } else { 'u' }, 64 - i32::from(c)),
            Field::Target => format!("-> {}", offset + x as usize),
            Field::Argument => format!("arg{x}"),
            Field::Variable => format!("thread[{x}]"),
            Field::Global => format!("global[{x}]"),
            Field::Constant => {
                let bytes =
                    self.constants.get(TextHandle(imm).offset()..).and_then(|rest| rest.get(..TextHandle(imm).size()));
                format!("\"{}\"", bytes.unwrap_or_default().escape_ascii())
            }
            Field::Keys => {
                let key = |index: usize| {
                    let text = x.checked_shr(index as u32).unwrap_or(0) & 1 != 0;
                    format!("r{}{}", usize::from(b) + index, if text { ":text" } else { "" })
                };
                let (header, keys) = (Header(imm), (0..Header(imm).key_words()).map(key).collect::<Vec<_>>());
                format!("#{}[{}] {:?}", header.id(), keys.join(", "), header.kind())
            }
            Field::Aggregation => format!("#{} {:?}", Header(imm).id(), Header(imm).kind()),
            Field::Scope => if c == 0 { "thread" } else { "global" }.to_owned(),
        }
    }
}

/// One line for each instruction: its number, its statement's, the operation and the operands.
impl Display for Bytecode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "INSN STMT OPERATION")?;
        for (offset, (instruction, statement)) in self.code.iter().zip(&self.statements).enumerate() {
            let operands = instruction.op.operands().iter().map(|&field| self.operand(offset, instruction, field));
            let text = format!("{:<19} {}", format!("{:?}", instruction.op), operands.collect::<Vec<_>>().join(", "));
            writeln!(f, "{offset:4} {statement:4} {}", text.trim_end())?;
        }
        Ok(())
    }
}
