//! Namespaces, which give each tool variables and aggregations of its own. `#pragma D tool` opens one.
//!
//! Types are common to all namespaces. Aggregations need one set of names all the same, as output and the prompt refer to
//! them by name. One in a namespace therefore keeps its plain name only until another aggregation wants that name.

use super::ast::Name;
use super::environment::Environment;
use super::tree::{Aggregation, AggregationId};
use super::types::Type;

/// A position in the environment's list of namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Namespace(usize);

impl Namespace {
    /// Where everything is that belongs to no tool.
    pub const SHARED: Namespace = Namespace(0);
    /// Where the preludes' inlines are. Every other namespace can see them.
    pub const LIBRARY: Namespace = Namespace(1);
    /// The names of those two.
    pub const STANDING: [&str; 2] = ["", "library"];
}

/// What the checker knows of an aggregation that has not been forgotten.
#[derive(Clone, Debug)]
pub(super) struct KnownAggregation {
    pub namespace: Namespace,
    pub key_types: Vec<Type>,
}

impl Environment {
    /// Makes a namespace. It is new even if another has the same name.
    pub(super) fn add_namespace(&mut self, name: &str) -> Namespace {
        self.namespaces.push(name.into());
        Namespace(self.namespaces.len() - 1)
    }

    /// The name of the tool whose namespace is the current one.
    pub(super) fn tool(&self) -> Option<String> {
        (self.namespace != Namespace::SHARED).then(|| self.namespaces[self.namespace.0].to_string())
    }

    /// The aggregation that `@name = ...` adds to here.
    pub(super) fn own_aggregation(&self, name: &Name) -> Option<AggregationId> {
        self.aggregation_ids.get(&(self.namespace, name.clone())).copied()
    }

    /// The aggregation that an action means by `@name`. Outside namespaces, that may be one of any namespace.
    pub(super) fn visible_aggregation(&self, name: &Name) -> Option<AggregationId> {
        self.own_aggregation(name).or_else(|| self.shown_as(name).filter(|_| self.namespace == Namespace::SHARED))
    }

    /// Adds an aggregation to the current namespace, under the name that `aggregation` has.
    pub(super) fn add_aggregation(&mut self, aggregation: Aggregation, key_types: Vec<Type>) {
        let (id, name) = (aggregation.id, Name::from(&*aggregation.name));
        let written_in = |index| self.aggregation_ids.contains_key(&(Namespace(index), name.clone()));
        let has_namespaces = self.namespaces.len() > Namespace::STANDING.len();
        let rival = has_namespaces.then(|| self.shown_as(&name)).flatten();
        let is_contested = rival.is_some() || (0..self.namespaces.len()).any(written_in);
        self.aggregations.push(aggregation);
        self.known_aggregations.insert(id, KnownAggregation { namespace: self.namespace, key_types });
        self.aggregation_ids.insert((self.namespace, name), id);
        for id in rival.into_iter().chain(is_contested.then_some(id)) {
            self.qualify(id);
        }
    }

    /// Frees the name. The id is not used again.
    pub fn forget_aggregation(&mut self, name: &str) {
        if let Some(id) = self.shown_as(name) {
            self.known_aggregations.remove(&id);
            self.aggregation_ids.retain(|_, known| *known != id);
        }
    }

    fn shown_as(&self, name: &str) -> Option<AggregationId> {
        self.known_aggregations.keys().copied().find(|&id| self.aggregations[id as usize].name == name)
    }

    /// Puts the name of an aggregation's namespace before its own, with a number if that is taken too.
    fn qualify(&mut self, id: AggregationId) {
        let namespace = self.known_aggregations[&id].namespace;
        if namespace != Namespace::SHARED {
            let stem = format!("{}_{}", self.namespaces[namespace.0], self.aggregations[id as usize].name);
            let stem = stem.replace(['/', '-'], "_");
            let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}_{number}")));
            self.aggregations[id as usize].name = names.find(|name| self.shown_as(name).is_none()).unwrap_or_default();
        }
    }
}
