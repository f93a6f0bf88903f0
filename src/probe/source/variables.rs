//! The parameters, results and local variables of a function, each with its place at one site.

use std::sync::OnceLock;

use gimli::constants::*;

use super::location::Body;
use super::passed::passed;
use super::types;
use crate::arch::code::Passed;
use crate::elf::dwarf::{self, Entry, Language};
use crate::lang::TypeForm;
use crate::vm::{Formula, Piece, Selector, Storage};

/// A parameter or a result, as its function declares it.
pub struct Parameter {
    pub declared: Entry,
    /// The entry that says where it is in this copy of the function.
    pub concrete: Option<Entry>,
    pub passed: Passed,
}

pub struct Variable {
    /// The first is the one that is listed.
    pub names: Vec<String>,
    pub position: Option<u32>,
    /// What has its type. There is none for the offset of a return.
    pub declared: Option<Entry>,
    pub size: u32,
    pub storage: Option<Storage>,
    pub form: OnceLock<Result<(TypeForm, u64), String>>,
}

/// The parameters of a function or of an inlined call in the order of the source, and its results.
pub fn parameters(function: &Entry) -> dwarf::Result<[Vec<Parameter>; 2]> {
    let listed = |function: &Entry| {
        let mut all = Vec::new();
        for child in function.children()? {
            all.extend(if child.tag() == DW_TAG_GNU_formal_parameter_pack { child.children()? } else { vec![child] });
        }
        all.retain(|child| child.tag() == DW_TAG_formal_parameter);
        dwarf::Result::Ok(all)
    };
    // An optimised copy may have fewer, in any order. In Go it is the origin that has fewer.
    let is_whole = function.unit.language == Language::Go && function.tag() == DW_TAG_subprogram;
    let own = listed(function)?.into_iter().map(|it| Ok((it.origin()?.id(), it))).collect::<dwarf::Result<Vec<_>>>()?;
    let [mut parameters, mut results] = [Vec::new(), Vec::new()];
    for declared in listed(&if is_whole { function.clone() } else { function.origin()? })? {
        let origin = declared.origin()?.id();
        let concrete = own.iter().find(|(id, _)| *id == origin).map(|(_, entry)| entry.clone());
        // gcc declares these for all the forms of a constructor, and only some have them.
        if concrete.is_some() || !matches!(declared.name()?.as_deref(), Some("__in_chrg" | "__vtt_parm")) {
            let list = if declared.inherited_flag(DW_AT_variable_parameter)? { &mut results } else { &mut parameters };
            list.push(Parameter { passed: passed(declared.ty()?)?, declared, concrete });
        }
    }
    if types::plain(function.ty()?)?.is_some() {
        results.push(Parameter { passed: passed(function.ty()?)?, declared: function.clone(), concrete: None });
    }
    Ok([parameters, results])
}

/// Makes zeroes of the bytes that belong to no member, which a compiler need not keep.
fn padded(storage: Storage, ty: &Passed) -> Storage {
    let Storage::Pieces(mut pieces) = storage else { return storage };
    if !ty.is_large && !ty.is_pinned && !pieces.is_empty() {
        let is_used = |at: &u32| ty.leaves.iter().any(|leaf| (leaf.offset..leaf.offset + leaf.size).contains(at));
        // The integer that is read for a bit-field may reach past the end.
        let unused = (0..ty.size + 8).filter(|at| !is_used(at));
        pieces.extend(unused.map(|offset| Piece { offset, size: 1, value: Formula::Constant(0) }));
    }
    Storage::Pieces(pieces)
}

impl Variable {
    pub fn new(
        declared: &Entry,
        ty: &Passed,
        position: Option<u32>,
        storage: Option<Storage>,
    ) -> dwarf::Result<Variable> {
        let name = declared.name()?.filter(|_| declared.tag() != DW_TAG_subprogram);
        // Go calls a variable `&x` when it has moved `x` to the heap.
        let names = Vec::from_iter(name.filter(|name| !name.starts_with('~')).map(|name| name.replace('&', "")));
        let storage = storage.map(|storage| padded(storage, ty));
        Ok(Variable {
            names,
            position,
            declared: Some(declared.clone()),
            size: ty.size,
            storage,
            form: OnceLock::new(),
        })
    }

    pub fn is(&self, selector: &Selector) -> bool {
        match selector {
            Selector::Position(position) => self.position == Some(*position),
            Selector::Name(name) => self.names.contains(name),
        }
    }

    /// Its type as the source spells it.
    pub fn spelling(&self) -> String {
        let spell = |declared: &Entry| declared.ty().and_then(|ty| types::spelling(ty, 0)).unwrap_or("?".into());
        self.declared.as_ref().map_or("int64_t".into(), spell)
    }

    /// Whether the compiler has kept any of it.
    pub fn is_kept(&self) -> bool {
        self.storage.as_ref().is_some_and(|storage| *storage != Storage::Pieces(Vec::new()))
    }
}

pub fn numbered(parameters: &[Parameter], places: Vec<Option<Storage>>, first: u32) -> dwarf::Result<Vec<Variable>> {
    let variable =
        |((it, place), position): ((&Parameter, _), _)| Variable::new(&it.declared, &it.passed, Some(position), place);
    parameters.iter().zip(places).zip(first..).map(variable).collect()
}

/// As `arg0` and `arg1` are, `args[0]` is the offset of the return and `args[1]` the result.
pub fn returned(mut results: Vec<Variable>, offset: u64) -> Vec<Variable> {
    for (result, number) in results.iter_mut().zip(0..) {
        result.names.push(if number == 0 { "result".into() } else { format!("result{number}") });
    }
    let (storage, form) = (Some(Storage::whole(Formula::Constant(offset), 8)), OnceLock::new());
    results.insert(0, Variable { names: Vec::new(), position: Some(0), declared: None, size: 8, storage, form });
    results
}

/// The variables of a function or a block that have been declared by `line`, those of inner blocks first.
pub fn locals(body: &Body<'_>, block: &Entry, line: u64, depth: u32) -> dwarf::Result<Vec<Variable>> {
    let mut all = Vec::new();
    for inner in block.children_of(DW_TAG_lexical_block)? {
        if inner.ranges()?.iter().any(|range| range.contains(&body.at.address) || range.start == body.at.address) {
            all.extend(locals(body, &inner, line, types::deeper(depth)?)?);
        }
    }
    let mut own = block.children_of(DW_TAG_variable)?;
    let copied = own.iter().map(|it| Ok(it.origin()?.id())).collect::<dwarf::Result<Vec<_>>>()?;
    own.extend(block.origin()?.children_of(DW_TAG_variable)?.into_iter().filter(|it| !copied.contains(&it.id())));
    // A variable that its line declares has no value yet. Rust lets a later one take the name of an earlier one.
    for variable in own.iter().rev() {
        if variable.inherited_number(DW_AT_decl_line)?.is_some_and(|declared| declared < line) {
            let ty = passed(variable.ty()?)?;
            all.push(Variable::new(variable, &ty, None, body.storage(variable, ty.size)?)?);
        }
    }
    Ok(all)
}
