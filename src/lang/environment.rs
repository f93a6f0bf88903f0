//! What has been declared so far. Ids given to variables and aggregations never change.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::ast::{self, Name};
use super::lex::TypeNames;
use super::library::{self, constants, functions, kernel};
use super::namespaces::{KnownAggregation, Namespace};
use super::probe_type::RecordType;
use super::program::ProgramTypes;
use super::tree::{Aggregation, AggregationId, Int, Scope, Variable};
use super::types::{Type, Types};

/// A table of records that a probe's arguments have brought, with the type made for each record so far.
type Imported = (Arc<[RecordType]>, Vec<Option<Type>>);

/// The types, variables and aggregations of a session. To undo an input that fails at a later stage, keep a clone.
#[derive(Clone, Debug)]
pub struct Environment {
    pub(super) types: Types,
    pub(super) typedefs: HashMap<Name, NamedType>,
    /// Structures, unions and enumerations by their full names, such as `struct point`.
    pub(super) tags: HashMap<Name, NamedType>,
    pub(super) imported: Vec<Imported>,
    pub(super) program: ProgramTypes,
    pub(super) symbols: HashMap<(Namespace, Scope, Name), Symbol>,
    pub(super) namespaces: Vec<Name>,
    /// The namespace of the item that is being checked.
    pub(super) namespace: Namespace,
    /// Functions and `extern` objects, which headers declare and D cannot reach.
    pub(super) externals: HashSet<Name>,
    pub(super) variable_count: u32,
    /// The ids of the variables that an assignment has declared.
    pub(super) undeclared_variables: HashSet<u32>,
    /// The ids of the variables that the clauses of earlier inputs print or aggregate, at their present widths.
    pub(super) recorded_variables: HashSet<u32>,
    pub(super) translators: HashMap<Type, Vec<Arc<Translator>>>,
    pub(super) aggregations: Vec<Aggregation>,
    /// The aggregations by the names that scripts write.
    pub(super) aggregation_ids: HashMap<(Namespace, Name), AggregationId>,
    pub(super) known_aggregations: HashMap<AggregationId, KnownAggregation>,
    pub(super) used_arguments: BTreeSet<usize>,
    pub(super) preludes_read: [bool; library::PRELUDES.len()],
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NamedType {
    pub ty: Type,
    /// A script, or a header that it includes, may define the name anew.
    pub predefined: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Symbol {
    Variable { variable: Arc<Variable>, ty: Type, keys: Vec<Type> },
    Enumerator(i64, Int),
    Inline(Arc<Inline>),
}

/// An inline is checked where it is defined and again at each use, since `args` means something else in each clause.
#[derive(Debug)]
pub(super) struct Inline {
    pub ty: Type,
    pub parameters: Vec<(Name, Type)>,
    pub value: ast::Expr,
}

#[derive(Debug)]
pub(super) struct Translator {
    pub output: Type,
    pub input: Type,
    pub parameter: Option<Name>,
    pub members: Vec<(ast::Ident, ast::Expr)>,
}

impl Default for Environment {
    fn default() -> Environment {
        Environment {
            types: Types::default(),
            typedefs: library::typedefs().map(|(name, ty)| (name.into(), NamedType { ty, predefined: true })).collect(),
            tags: HashMap::new(),
            imported: Vec::new(),
            program: ProgramTypes::default(),
            symbols: HashMap::new(),
            externals: HashSet::new(),
            variable_count: 0,
            translators: HashMap::new(),
            aggregations: Vec::new(),
            aggregation_ids: HashMap::new(),
            known_aggregations: HashMap::new(),
            namespaces: Namespace::STANDING.map(Name::from).into(),
            namespace: Namespace::SHARED,
            undeclared_variables: HashSet::new(),
            recorded_variables: HashSet::new(),
            used_arguments: BTreeSet::new(),
            preludes_read: Default::default(),
        }
    }
}

impl Environment {
    pub fn aggregations(&self) -> &[Aggregation] {
        &self.aggregations
    }

    /// How many variables and aggregations there have been.
    pub fn name_count(&self) -> usize {
        self.variable_count as usize + self.aggregations.len()
    }

    /// The first of `count` macro arguments that no input has used, which DTrace calls extraneous. The count includes
    /// `$0`.
    pub fn unused_argument(&self, count: usize) -> Option<usize> {
        (1..count).find(|index| !self.used_arguments.contains(index))
    }

    /// Every name that an expression may use, sorted, for completion: `strlen(`, `pid`, `self->x`, `@a`.
    pub fn names(&self) -> Vec<String> {
        let functions = functions::FUNCTIONS.iter().map(|function| format!("{}(", function.name));
        let aggregations =
            self.known_aggregations.keys().map(|&id| format!("@{}", self.aggregations[id as usize].name));
        let mut names: Vec<String> = self.variable_names().chain(functions).chain(aggregations).collect();
        names.sort();
        names.dedup();
        names
    }

    pub(super) fn variable_names(&self) -> impl Iterator<Item = String> {
        let declared =
            self.symbols.keys().filter(|(namespace, ..)| [self.namespace, Namespace::LIBRARY].contains(namespace));
        let declared = declared.filter(|key| key.0 == self.namespace || !key.2.starts_with("__"));
        let declared = declared.map(|(_, scope, name)| spelt(*scope, name));
        let built_in = library::VARIABLES.iter().map(|(name, ..)| *name).chain(["args", "uregs", "curpsinfo", "fds"]);
        let built_in = built_in.chain(library::facts::VARIABLES.map(|(name, _)| name));
        let arguments = (0..10).map(|index| format!("arg{index}"));
        declared.chain(built_in.map(String::from)).chain(arguments).chain(constants::all().map(|(name, _)| name))
    }

    pub(super) fn symbol(&self, scope: Scope, name: &Name) -> Option<&Symbol> {
        [self.namespace, Namespace::LIBRARY].into_iter().find_map(|at| self.symbols.get(&(at, scope, name.clone())))
    }

    pub(super) fn add_symbol(&mut self, scope: Scope, name: &Name, symbol: Symbol) {
        self.symbols.insert((self.namespace, scope, name.clone()), symbol);
    }
}

impl TypeNames for Environment {
    fn is_type(&self, name: &str) -> bool {
        (self.typedefs.contains_key(name) || kernel::TYPES.contains(&name))
            && self.symbol(Scope::Global, &name.into()).is_none()
    }
}

/// A variable's name as a script writes it.
pub(super) fn spelt(scope: Scope, name: &str) -> String {
    match scope {
        Scope::Global => name.into(),
        Scope::Thread => format!("self->{name}"),
        Scope::Clause => format!("this->{name}"),
    }
}
