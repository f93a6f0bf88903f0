//! Spells a type so that it can be read where none of its declarations are known, as in a probe's signature.
//!
//! Records are written out in full and packed, with unnamed bit-fields for every gap, so each member keeps its offset.

use super::types::{Def, Member, Type, Types};

/// Records are written out in full up to this many pointers deep. Deeper ones are only named.
const POINTERS_FOLLOWED: u32 = 3;

/// The most members and gaps written for one type.
const MAX_MEMBERS: u32 = 512;

/// The type of a probe's parameter, where an array is a pointer.
pub fn parameter(types: &Types, ty: Type) -> String {
    let spell = |pointers| {
        let mut speller = Speller { types, room: MAX_MEMBERS };
        match types.def(ty) {
            Def::Array(element, _) => speller.pointer(*element, "", pointers),
            _ if ty == Type::STRING => Some("string".into()),
            _ => speller.declaration(ty, "", pointers),
        }
    };
    (0..=POINTERS_FOLLOWED).rev().find_map(spell).unwrap_or_else(|| types.name(ty))
}

/// Writes types out. Its methods give `None` once `room` members and gaps have been written.
struct Speller<'a> {
    types: &'a Types,
    room: u32,
}

impl Speller<'_> {
    fn declaration(&mut self, ty: Type, declarator: &str, pointers: u32) -> Option<String> {
        let base = match self.types.def(ty) {
            Def::Pointer(target) => return self.pointer(*target, declarator, pointers),
            Def::Array(element, 0) => return self.declaration(*element, &format!("{declarator}[]"), pointers),
            Def::Array(element, n) => return self.declaration(*element, &format!("{declarator}[{n}]"), pointers),
            _ if ty == Type::STRING => return Some(format!("char {declarator}[{}]", self.types.size(ty))),
            Def::Record(_, Some(members)) => self.record(members, self.types.size(ty), pointers)?,
            Def::Enum(.., int) => self.types.name(Type::of(*int)),
            Def::Foreign(_) => "long".into(),
            Def::Simple(..) | Def::Record(_, None) => self.types.name(ty),
        };
        Some(format!("{base} {declarator}").trim_end().into())
    }

    fn pointer(&mut self, target: Type, declarator: &str, pointers: u32) -> Option<String> {
        let name = self.types.name(target);
        match self.types.def(target) {
            Def::Record(_, Some(_)) if pointers > 0 => {
                self.declaration(target, &format!("*{declarator}"), pointers - 1)
            }
            Def::Record(..) if !name.contains('{') => Some(format!("{name} *{declarator}")),
            Def::Pointer(_) | Def::Enum(..) => self.declaration(target, &format!("*{declarator}"), pointers),
            Def::Simple(..) if target != Type::FUNCTION => Some(format!("{name} *{declarator}")),
            _ => Some(format!("void *{declarator}")),
        }
    }

    /// Members that overlap, as those of a union do, go into separate structures that all start at 0.
    fn record(&mut self, members: &[Member], size: u32, pointers: u32) -> Option<String> {
        let (mut layers, mut layer, mut end) = (Vec::new(), String::new(), 0);
        for member in members {
            self.room = self.room.checked_sub(1)?;
            let start = 8 * u64::from(member.offset) + member.bits.map_or(0, |(first, _)| u64::from(first));
            if start < end {
                layers.push(std::mem::take(&mut layer));
                end = 0;
            }
            layer += &self.gap(end, start)?;
            // An enumeration's bit-field may have no sign.
            let ty = member.bits.and(self.types.bit_field(member.ty)).map_or(member.ty, Type::of);
            layer += &self.declaration(ty, &member.name, pointers)?;
            layer += &member.bits.map_or("; ".into(), |(_, width)| format!(" : {width}; "));
            end = start + member.bits.map_or(8 * u64::from(self.types.size(member.ty)), |(_, width)| width.into());
        }
        layers.push(layer + &self.gap(end, 8 * u64::from(size))?);
        let layers: Vec<_> =
            layers.iter().map(|layer| format!("struct __attribute__((packed)) {{ {layer}}}")).collect();
        Some(if let [only] = &layers[..] { only.clone() } else { format!("union {{ {}; }}", layers.join("; ")) })
    }

    /// Fills the bits from `start` to `end`.
    fn gap(&mut self, mut start: u64, end: u64) -> Option<String> {
        let mut text = String::new();
        while start < end {
            self.room = self.room.checked_sub(1)?;
            let width = (end - start).min(64 - start % 64);
            text += &format!("long : {width}; ");
            start += width;
        }
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use crate::lang::{Environment, Settings, Source};

    fn check(text: &str) -> crate::lang::tree::Program {
        let mut settings = Settings { allow_empty: true, foreign_types: true, ..Settings::default() };
        let checked = Environment::default().check(&Source::new("test", text), &mut settings);
        checked.unwrap_or_else(|errors| panic!("{}", errors.render(false, false)))
    }

    fn spelt(declarations: &str, parameter: &str) -> String {
        let program = check(&format!("{declarations} provider p {{ probe a({parameter}); }};"));
        program.providers[0].probes[0].parameters[0].standalone.clone()
    }

    #[test]
    fn names_are_resolved_away() {
        assert_eq!(spelt("typedef const char *name_t;", "name_t"), "char *");
        assert_eq!(spelt("enum e { A };", "enum e list[]"), "int *");
        assert_eq!(spelt("", "struct opaque **"), "struct opaque **");
        assert_eq!(spelt("", "unknown_t *"), "void *");
        assert_eq!(spelt("", "int (*callback)(int, int)"), "void *");
    }

    #[test]
    fn every_member_keeps_its_place() {
        let record = "struct s { char c; union { int i; char b[3]; }; int : 5; int f : 3; struct s *next; };";
        let once = spelt(record, "struct s *");
        let short = once.replace("__attribute__((packed)) ", "");
        let layers =
            "union { struct { char c; long : 24; int i; }; struct { long : 32; char b[3]; long : 8; long : 5; ";
        assert!(short.starts_with(layers) && once.contains("struct s *next"), "{once}");
        assert_eq!(spelt("", &once), once);
    }

    #[test]
    fn a_huge_type_is_only_named() {
        let level = |n: usize| format!("struct s{} {{ struct s{n} a, b; }};", n + 1);
        let records = (0..20).map(level).fold("struct s0 { char c; };".to_owned(), |all, next| all + &next);
        assert_eq!(spelt(&records, "struct s20 *"), "struct s20 *");
    }
}
