//! The methods that a JVM has now, for listing probes, checking a script and explaining. Nothing is loaded into it.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::PROVIDER;
use super::events::Event;
use super::pattern::{Key, Pattern, overload, short_type};
use crate::elf::Module;
use crate::os::memory::Memory;
use crate::probe::Probe;
use crate::probe::catalogue::{Argument, Signature};
use crate::runtime::hotspot::{Class, Classes, Method};
use crate::unwind::Reader;

/// One script asks many questions in a row, and a JVM can have a hundred thousand classes.
const KEPT_FOR: Duration = Duration::from_millis(100);

thread_local! {
    static LATEST: RefCell<Option<(Instant, Rc<Loaded>)>> = const { RefCell::new(None) };
}

pub struct Loaded {
    pub memory: Memory,
    pub jvm: Classes,
    pub classes: Vec<Class>,
}

impl Loaded {
    /// `None` unless the process is a JVM that has started.
    pub fn of(pid: i32, modules: &[Module]) -> Option<Rc<Loaded>> {
        let latest = LATEST.take().filter(|(since, loaded)| since.elapsed() < KEPT_FOR && loaded.memory.0 == pid);
        let (since, loaded) = latest.or_else(|| {
            let memory = Memory(pid);
            let reader = Reader::new(&memory);
            let jvm = Classes::load(modules, &reader)?;
            let loaded = Loaded { classes: jvm.all(&reader)?, jvm, memory };
            Some((Instant::now(), Rc::new(loaded)))
        })?;
        LATEST.set(Some((since, loaded.clone())));
        Some(loaded)
    }

    /// The methods that `pattern` names, whether or not they can have probes.
    pub fn methods<'a>(&'a self, pattern: &Pattern) -> Vec<(&'a Class, Method)> {
        let reader = Reader::new(&self.memory);
        let of_class = |class: &'a Class| {
            let methods = self.jvm.methods(class, |name| pattern.concerns_method(name), &reader).into_iter();
            methods.filter(|method| pattern.function(&class.name, method).is_some()).map(move |method| (class, method))
        };
        self.classes.iter().filter(|class| pattern.matches_class(&class.name)).flat_map(of_class).collect()
    }

    /// The probes of those methods. They have no sites.
    pub fn probes(&self, pattern: &Pattern) -> Vec<Probe> {
        let (methods, mut overloads) = (self.methods(pattern), BTreeMap::<Key, BTreeMap<String, &Method>>::new());
        for (class, method) in &methods {
            for point in pattern.points(&class.name, method).into_iter().filter(|point| point.event.is_none()) {
                overloads.entry(point.key).or_default().insert(overload(method, true), method);
            }
        }
        let probe = |(key, methods): (Key, _)| listed(&key, self.memory.0, method_signature(&key, &methods));
        overloads.into_iter().map(probe).collect()
    }
}

fn listed(key: &Key, pid: i32, (args, about): (Vec<Argument>, String)) -> Probe {
    let signature = Signature { provider: PROVIDER.into(), name: key.name.into(), args, about, ..Signature::default() };
    Probe { name: key.in_process(pid), sites: Vec::new(), signature: Some(Cow::Owned(signature)) }
}

fn argument(name: &str, descriptor: &str) -> Argument {
    let declared = short_type(descriptor);
    Argument {
        name: name.into(),
        c_type: if declared == "String" { "string".into() } else { declared.clone() },
        declared,
    }
}

pub fn event_probe(event: &Event, pid: i32) -> Probe {
    let arguments = event.arguments.iter().map(|it| argument(it.name, it.descriptor)).collect();
    listed(&Key::of_event(event), pid, (arguments, event.about.into()))
}

/// The parameters of the longest overload, and the rest in words.
fn method_signature(key: &Key, overloads: &BTreeMap<String, &Method>) -> (Vec<Argument>, String) {
    let Some((shown, method)) = overloads.iter().max_by_key(|(_, method)| method.parameters.len()) else {
        return Default::default();
    };
    let is_return = key.name == "return";
    let mut about =
        format!("{} {shown} is {}.", short_type(&method.result), if is_return { "left" } else { "entered" });
    let others = [("this", !method.is_static), ("result", is_return && method.result != "V"), ("exception", is_return)];
    let others = Vec::from_iter(others.into_iter().filter(|(_, has)| *has).map(|(name, _)| format!("args->{name}")));
    if !others.is_empty() {
        about += &format!(" It also has {}.", others.join(", "));
    }
    if overloads.len() > 1 {
        about += &format!(
            " It fires for {} too.",
            Vec::from_iter(overloads.keys().filter(|it| *it != shown).cloned()).join(", ")
        );
    }
    (
        method.parameters.iter().map(|it| argument(it.name.as_deref().unwrap_or_default(), &it.descriptor)).collect(),
        about,
    )
}
