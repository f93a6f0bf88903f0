//! Which methods and events a description means.

use super::PROVIDER;
use super::events::{Cause, EVENTS, Event};
use crate::probe::description::Glob;
use crate::probe::{Description, Name};
use crate::runtime::hotspot::{Method, Obstacle, type_name};

/// As the class field, this means every class that is not the JDK's, as it means the executable to the `pid` provider.
const APPLICATION: &str = "a.out";
const JDK_PACKAGES: [&str; 5] = ["java/", "javax/", "jdk/", "sun/", "com/sun/"];

/// A probe's name without its provider.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub class: String,
    pub function: String,
    pub name: &'static str,
}

impl Key {
    pub fn of_event(event: &Event) -> Key {
        Key { class: String::new(), function: String::new(), name: event.name }
    }

    pub fn in_process(&self, pid: i32) -> Name {
        let (module, function) = (self.class.clone(), self.function.clone());
        Name { provider: format!("{PROVIDER}{pid}"), module, function, name: self.name.into() }
    }
}

/// A probe that fires in some method.
#[derive(Clone)]
pub struct Point {
    pub key: Key,
    /// It fires on the method's way out.
    pub is_exit: bool,
    pub event: Option<&'static Event>,
}

pub struct Pattern {
    /// It is matched against names with slashes. `None` stands for the application's classes.
    class: Option<Glob>,
    /// What each class that it matches starts with.
    prefix: String,
    function: Glob,
    /// Whether the function field has a list of parameters.
    names_overload: bool,
    /// Those of `entry` and `return` that it matches.
    names: Vec<&'static str>,
    pub events: Vec<&'static Event>,
}

impl Pattern {
    pub fn new(description: &Description) -> Pattern {
        let class =
            (description.module.trim_end_matches('*') != APPLICATION).then(|| description.module.replace('.', "/"));
        let prefix =
            class.as_deref().and_then(|class| class.split(['*', '?', '[', '\\']).next()).unwrap_or_default().into();
        let (class, name) = (class.as_deref().map(Glob::new), description.name_glob());
        let names_overload = description.function.contains('(');
        let function = match description.function.split_once('(') {
            Some((method, parameters)) => Glob::new(&format!("{method}({}", parameters.replace(' ', ""))),
            None => Glob::new(&description.function),
        };
        let has_events = matches!((&class, &function), (Some(Glob::Any), Glob::Any));
        let events = EVENTS.iter().filter(|event| has_events && name.matches(event.name)).collect();
        let names = ["entry", "return"].into_iter().filter(|it| name.matches(it)).collect();
        Pattern { class, prefix, function, names_overload, names, events }
    }

    pub fn has_methods(&self) -> bool {
        !self.names.is_empty()
    }

    /// The one class that it names, if it has no wildcard there.
    pub fn exact_class(&self) -> Option<&str> {
        if let Some(Glob::Literal(class)) = &self.class { Some(class) } else { None }
    }

    /// Each class that it concerns starts with one of these.
    pub fn prefixes(&self) -> impl Iterator<Item = &str> {
        self.has_methods()
            .then_some(&*self.prefix)
            .into_iter()
            .chain(self.events.iter().filter_map(|event| event.class()))
    }

    pub fn matches_class(&self, class: &str) -> bool {
        self.has_methods()
            && class.starts_with(&self.prefix)
            && self
                .class
                .as_ref()
                .map_or_else(|| !JDK_PACKAGES.iter().any(|it| class.starts_with(it)), |it| it.matches(class))
    }

    /// Whether any of its probes could fire in this class.
    pub fn concerns(&self, class: &str) -> bool {
        self.matches_class(class) || self.events.iter().any(|event| event.class() == Some(class))
    }

    /// Whether any could fire in a method of this name.
    pub fn concerns_method(&self, name: &str) -> bool {
        self.names_overload || self.function.matches(name)
    }

    /// The function field of the method's probes, if they match.
    pub fn function(&self, class: &str, method: &Method) -> Option<String> {
        let matches = match self.names_overload {
            true => [true, false].into_iter().any(|is_short| self.function.matches(&overload(method, is_short))),
            false => self.function.matches(&method.name),
        };
        // A bridge only passes the call on to the method that it stands for, which would then count twice.
        (matches && !method.is_bridge && self.matches_class(class))
            .then(|| if self.names_overload { overload(method, true) } else { method.name.clone() })
    }

    /// Its probes that fire in a method.
    pub fn points(&self, class: &str, method: &Method) -> Vec<Point> {
        let mut points = Vec::new();
        if let Some(function) = self.function(class, method).filter(|_| method.obstacle.is_none()) {
            let key = |name| Key { class: class.replace('/', "."), function: function.clone(), name };
            points.extend(self.names.iter().map(|&name| Point {
                key: key(name),
                is_exit: name == "return",
                event: None,
            }));
        }
        for &event in self.events.iter().filter(|event| event.class() == Some(class) && event.is_in(method)) {
            let is_exit = event.cause != Cause::Parking { is_over: false };
            points.push(Point { key: Key::of_event(event), is_exit, event: Some(event) });
        }
        points
    }
}

/// A type without its package.
pub fn short_type(descriptor: &str) -> String {
    type_name(descriptor).rsplit('.').next().unwrap_or_default().into()
}

/// `price(long,String)`, or with the types in full.
pub fn overload(method: &Method, is_short: bool) -> String {
    let spell = if is_short { short_type } else { type_name };
    format!("{}({})", method.name, Vec::from_iter(method.parameters.iter().map(|it| spell(&it.descriptor))).join(","))
}

/// Why a method has no probes.
pub fn reason(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::Abstract => "it is abstract, so probe the classes that implement it",
        Obstacle::Native => "it is native, so probe its C function with the `pid` provider",
        Obstacle::Intrinsic => "the JVM may run its own code in its place, so probe its callers",
        Obstacle::EmptyFinalizer => "it is empty, and the JVM never calls it",
    }
}
