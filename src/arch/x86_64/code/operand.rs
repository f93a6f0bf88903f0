//! The operands of an SDT note: `SIZE@LOCATION` as the compiler printed them, in AT&T's or Intel's syntax.
//!
//! A negative size means signed, and an `f` after it a float. Whatever is not understood in full is unreadable.

use crate::address::Address;
use crate::arch::abi::THREAD_POINTER;
use crate::vm::{Location, Operand};

/// The general registers by DWARF number, each with its 32-, 16- and 8-bit names; `r8` to `r15` follow a pattern.
const REGISTERS: [[&str; 4]; 8] = [
    ["rax", "eax", "ax", "al"],
    ["rdx", "edx", "dx", "dl"],
    ["rcx", "ecx", "cx", "cl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsp", "esp", "sp", "spl"],
];
const XMM0: u8 = 17;

/// Gives a symbol's address in the process, or the reason why it cannot. For `NAME@tpoff` it gives the offset of a
/// thread-local variable from the thread pointer, and for `NAME@dtpoff` its offset in its file's block.
pub type Symbols<'a> = &'a dyn Fn(&str) -> Result<Address, String>;

/// Whether a note's operands are in Intel's syntax. A bare number is a constant there and an address in AT&T's, so if
/// nothing else tells, it counts as a constant only where it is too small for an address.
fn is_intel(text: &str) -> bool {
    let words = || text.split([' ', '@']);
    let is_small = |word: &str| word.parse().is_ok_and(|number: i64| number < 1 << 16);
    let has_marks = words().any(|word| register(word).is_some() || ["PTR", "OFFSET"].contains(&word));
    !text.contains(['%', '$']) && (has_marks || words().all(is_small))
}

/// Each operand in `text`, or the reason why it cannot be read.
pub fn parse_operands(text: &str, symbols: Symbols<'_>) -> Vec<Result<Operand, String>> {
    let is_intel = is_intel(text);
    // An operand may have spaces in it, so the next begins only at a size. The first notes had no sizes.
    let sized = text.contains('@');
    let mut operands: Vec<String> = Vec::new();
    for word in text.split_ascii_whitespace() {
        match operands.last_mut() {
            Some(last) if sized && split_size(word).is_none() => last.push_str(word),
            _ => operands.push(word.into()),
        }
    }
    let explain = |text: &String, problem: Option<String>| match problem {
        Some(problem) => format!("it is at `{text}`, and {problem}"),
        None => format!("its location, `{text}`, is in a form that rdtrace cannot read"),
    };
    operands.iter().map(|text| parse(text, is_intel, symbols).map_err(|problem| explain(text, problem))).collect()
}

/// The error is `None` for text that is not understood.
type Parsed<T> = Result<T, Option<String>>;

fn split_size(text: &str) -> Option<(i8, bool, &str)> {
    let (size, location) = text.split_once('@')?;
    Some((size.trim_end_matches('f').parse().ok()?, size.ends_with('f'), location))
}

fn parse(text: &str, is_intel: bool, symbols: Symbols<'_>) -> Parsed<Operand> {
    let (size, float, text) = split_size(text).unwrap_or((-8, false, text));
    if !matches!((size.unsigned_abs(), float), (1 | 2, false) | (4 | 8, _)) {
        return Err(None);
    }
    let text = &if is_intel { from_intel(text).ok_or(None)? } else { text.into() };
    if let Some(bits) = decimal_float(text.trim_start_matches('$'), size.unsigned_abs()) {
        return Ok(Operand {
            location: Location::Constant(bits),
            size: size.unsigned_abs(),
            signed: false,
            float: true,
        });
    }
    let location = match (text.strip_prefix('$'), text.strip_prefix('%')) {
        (Some(""), _) => return Err(None),
        (Some(constant), _) => Location::Constant(sum(constant, symbols)?.0),
        (_, Some(name)) if let Some(place) = name.strip_prefix("fs:") => thread_local(place, symbols)?,
        (_, Some(name)) => register(name).ok_or(None)?,
        _ => memory(text, symbols)?,
    };
    Ok(Operand { location, size: size.unsigned_abs(), signed: size < 0, float })
}

/// A location in Intel's syntax, whose spaces have been removed, in AT&T's.
fn from_intel(text: &str) -> Option<String> {
    if register(text).is_some() {
        return Some(format!("%{text}"));
    }
    let Some((_, place)) = text.split_once("PTR").filter(|(width, _)| *width == "BYTE" || width.ends_with("WORD"))
    else {
        return Some(format!("${}", text.strip_prefix("OFFSETFLAT:").unwrap_or(text)));
    };
    let (segment, place) = place.strip_prefix("fs:").map_or(("", place), |place| ("%fs:", place));
    let sum = place.replace('[', "+").replace(']', "").replace('-', "+-");
    let (mut displacement, mut base, mut index) = (String::new(), None, None);
    for term in sum.split('+').filter(|term| !term.is_empty()) {
        let is_register = |name: &str| name == "rip" || register(name).is_some();
        let displaced = match term.split_once('*') {
            Some((scale, name)) if is_register(name) => index.replace((name, scale)),
            Some(scaled) => index.replace(scaled),
            None if is_register(term) && base.is_none() => base.replace(term).and(None),
            None if is_register(term) => index.replace((term, "1")),
            None => {
                displacement += &format!("{}{term}", if term.starts_with('-') { "" } else { "+" });
                None
            }
        };
        if displaced.is_some() {
            return None;
        }
    }
    let base = base.map_or(String::new(), |name| format!("%{name}"));
    let index = index.map_or(String::new(), |(name, scale)| format!(",%{name},{scale}"));
    Some(format!("{segment}{displacement}({base}{index})"))
}

fn register(name: &str) -> Option<Location> {
    if let Some(number) = ["ah", "dh", "ch", "bh"].iter().position(|&high| high == name) {
        return Some(Location::Register { number: number as u8, shift: 8 });
    }
    let number = match name.strip_prefix("xmm") {
        Some(number) => XMM0 + number.parse().ok().filter(|&number: &u8| number < 16)?,
        None => match REGISTERS.iter().position(|names| names.contains(&name)) {
            Some(number) => number as u8,
            None => numbered(name.strip_suffix(['d', 'w', 'b', 'l']).unwrap_or(name))?,
        },
    };
    Some(Location::Register { number, shift: 0 })
}

/// The bits of a constant such as `1.5e+0`, as a floating-point number of `size` bytes.
fn decimal_float(text: &str, size: u8) -> Option<u64> {
    let value: f64 = text.parse().ok().filter(|_| text.contains('.'))?;
    Some(if size == 4 { (value as f32).to_bits().into() } else { value.to_bits() })
}

fn numbered(name: &str) -> Option<u8> {
    name.strip_prefix('r')?.parse().ok().filter(|number| (8..16).contains(number))
}

/// A place in memory that is counted from the thread pointer. That takes the part of the base register.
fn thread_local(text: &str, symbols: Symbols<'_>) -> Parsed<Location> {
    let base = Some(THREAD_POINTER);
    if !text.trim_end_matches("()").ends_with(')') {
        let displacement = sum(text.trim_end_matches("()"), symbols)?.0;
        return Ok(Location::Memory { base, index: None, scale: 1, displacement });
    }
    match memory(text, symbols)? {
        Location::Memory { base: None, index: index @ Some(_), scale, displacement } => {
            Ok(Location::Memory { base, index, scale, displacement })
        }
        Location::Memory { base: index @ Some(_), index: None, displacement, .. } => {
            Ok(Location::Memory { base, index, scale: 1, displacement })
        }
        _ => Err(None),
    }
}

/// `DISPLACEMENT(BASE,INDEX,SCALE)`, of which every part is optional.
fn memory(text: &str, symbols: Symbols<'_>) -> Parsed<Location> {
    let (displacement, registers) = match text.strip_suffix(')') {
        Some(text) => text.rsplit_once('(').ok_or(None)?,
        None => (text, ""),
    };
    let (displacement, has_symbol) = sum(displacement, symbols)?;
    // `symbol(%rip)` means the symbol itself. A bare number is not taken for an address.
    if registers == "%rip" || registers.is_empty() {
        return has_symbol.then_some(Location::Memory { base: None, index: None, scale: 1, displacement }).ok_or(None);
    }
    let whole = |name: &str| -> Parsed<Option<u8>> {
        let Some(name) = name.strip_prefix('%') else { return name.is_empty().then_some(None).ok_or(None) };
        let classic = REGISTERS.iter().position(|names| names[0] == name).map(|number| number as u8);
        classic.or_else(|| numbered(name)).map(Some).ok_or(None)
    };
    let mut parts = registers.splitn(3, ',');
    let (base, index) = (whole(parts.next().unwrap_or(""))?, whole(parts.next().unwrap_or(""))?);
    let scale =
        parts.next().map_or(Ok(1), str::parse).ok().filter(|scale| matches!(scale, 1 | 2 | 4 | 8)).ok_or(None)?;
    Ok(Location::Memory { base, index, scale, displacement })
}

/// The value of numbers and at most one symbol joined by `+` and `-`, and whether there was a symbol.
fn sum(text: &str, symbols: Symbols<'_>) -> Parsed<(u64, bool)> {
    let (mut total, mut has_symbol) = (0u64, false);
    let mut rest = text;
    while !rest.is_empty() {
        let negative = rest.starts_with('-');
        rest = rest.strip_prefix(['+', '-']).unwrap_or(rest);
        let term;
        (term, rest) = rest.split_at(rest.find(['+', '-']).unwrap_or(rest.len()));
        let name = term.strip_suffix("@tpoff").or(term.strip_suffix("@dtpoff")).unwrap_or(term);
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c));
        let value = if term.starts_with(|c: char| c.is_ascii_digit()) {
            number(term).ok_or(None)?
        } else if is_name && !negative && !std::mem::replace(&mut has_symbol, true) {
            symbols(term)?.0
        } else {
            return Err(None);
        };
        total = if negative { total.wrapping_sub(value) } else { total.wrapping_add(value) };
    }
    Ok((total, has_symbol))
}

fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn operands(text: &str) -> Vec<Result<Operand, String>> {
        parse_operands(text, &|name| if name == "sym.0" { Ok(Address(0x1000)) } else { Err(format!("no {name}")) })
    }

    fn memory(base: Option<u8>, index: Option<u8>, scale: u8, displacement: i64) -> Location {
        Location::Memory { base, index, scale, displacement: displacement as u64 }
    }

    #[test]
    fn every_form_of_location() {
        let cases = [
            ("1@-96(%rbp,%rax,8)", memory(Some(6), Some(0), 8, -96)),
            ("8@(%rsp)", memory(Some(7), None, 1, 0)),
            ("8@(,%rax,4)", memory(None, Some(0), 4, 0)),
            ("8@0x10(%r12, %r13)", memory(Some(12), Some(13), 1, 16)),
            ("-4@40+sym.0(%rip)", memory(None, None, 1, 0x1028)),
            ("4@sym.0-8(%rip)", memory(None, None, 1, 0xff8)),
            ("4@sym.0(,%rdi,4)", memory(None, Some(5), 4, 0x1000)),
            ("4@sym.0 1@%al", memory(None, None, 1, 0x1000)),
            ("8@%fs:16", memory(Some(THREAD_POINTER), None, 1, 16)),
            ("8@%fs:(%rax)", memory(Some(THREAD_POINTER), Some(0), 1, 0)),
            ("1@%dil", Location::Register { number: 5, shift: 0 }),
            ("1@%bh", Location::Register { number: 3, shift: 8 }),
            ("-2@%r15w", Location::Register { number: 15, shift: 0 }),
            ("4f@%xmm1", Location::Register { number: 18, shift: 0 }),
            ("-4@$-1", Location::Constant(u64::MAX)),
            ("8@$0x100000000", Location::Constant(1 << 32)),
            ("8@$sym.0+1", Location::Constant(0x1001)),
            ("8f@$1.5e+0", Location::Constant(1.5f64.to_bits())),
            ("4f@-2.5e-1", Location::Constant((-0.25f32).to_bits().into())),
            ("-4@edi", Location::Register { number: 5, shift: 0 }),
            ("-4@-7", Location::Constant(-7i64 as u64)),
            ("8@OFFSET FLAT:sym.0+4", Location::Constant(0x1004)),
            ("8@QWORD PTR -8[rbp]", memory(Some(6), None, 1, -8)),
            ("1@BYTE PTR [rbp - 96 + 8*rax]", memory(Some(6), Some(0), 8, -96)),
            ("4@DWORD PTR sym.0[rip+12]", memory(None, None, 1, 0x100c)),
            ("4@DWORD PTR sym.0[0+rcx*4]", memory(None, Some(2), 4, 0x1000)),
        ];
        for (text, location) in cases {
            assert_eq!(operands(text)[0].as_ref().map(|operand| operand.location), Ok(location), "{text}");
        }
    }

    #[test]
    fn sizes_signs_and_floats() {
        let types = operands("-2@%ax 8f@%rax 1@$1").into_iter().flatten().map(|at| (at.size, at.signed, at.float));
        assert_eq!(types.collect::<Vec<_>>(), [(2, true, false), (8, false, true), (1, false, false)]);
        assert_eq!(operands("%rax %rdx").into_iter().flatten().count(), 2);
    }

    #[test]
    fn what_is_not_understood_spoils_only_itself() {
        let odd = ["16@%xmm0", "8@%st", "8@%gs:8", "8@16(%rip)", "8@(%eax)", "8@(,%rax,3)", "4@5"];
        for text in odd.into_iter().chain(["8@sym.0@GOTPCREL(%rip)", "8@-sym.0(%rip)", "8@%xmm16", "8@", "8@$"]) {
            let parsed = operands(&format!("{text} 8@%rdi"));
            assert!(matches!(parsed[..], [Err(_), Ok(_)]), "{text}");
        }
        assert_eq!(operands("4@gone(%rip)"), [Err("it is at `4@gone(%rip)`, and no gone".into())]);
    }
}
