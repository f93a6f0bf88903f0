//! The type at the end of a path from `args`, as far as the classes that are loaded can tell.
//!
//! The library looks fields up by each object's own class, so what is not known here is still read rightly.

use super::class_file::Input;
use super::loaded::Loaded;
use super::pattern::{Pattern, short_type};
use super::plan::{Owner, Route, Start};
use crate::lang::tree::Int;
use crate::lang::{Held, Step};
use crate::probe::wording::quoted;
use crate::runtime::hotspot::Method;
use crate::unwind::Reader;

const INTEGER: Held = Held::Integer(Int::I64);

/// How a value of a declared type reads.
fn held_in(descriptor: &str) -> Held {
    match descriptor.strip_prefix("Ljava/lang/").unwrap_or(descriptor) {
        "Z" | "B" | "C" | "S" | "I" | "J" | "Boolean;" | "Byte;" | "Character;" | "Short;" | "Integer;" | "Long;" => {
            INTEGER
        }
        "F" | "D" | "Float;" | "Double;" => Held::Float,
        // These may hold a boxed number.
        "Object;" | "Number;" | "Comparable;" | "Ljava/io/Serializable;" => Held::Unknown,
        _ => Held::Text,
    }
}

/// Follows `fields` from a value of the type `descriptor`.
fn follow(loaded: &Loaded, descriptor: &str, fields: &[&str]) -> Result<Held, String> {
    let Some((&name, rest)) = fields.split_first() else { return Ok(held_in(descriptor)) };
    let lacks = |remedy: String| Err(format!("`{}` has no field `{name}`; {remedy}", short_type(descriptor)));
    let class = match (name, descriptor.as_bytes()) {
        (_, [_]) => return lacks("it is a number".into()),
        ("class", _) => return follow(loaded, "Ljava/lang/String;", rest),
        ("length", [b'[', ..] | b"Ljava/lang/String;") => return follow(loaded, "I", rest),
        (_, [b'[', ..]) => return lacks("an array has `length`".into()),
        _ => descriptor.strip_prefix('L').and_then(|it| it.strip_suffix(';')),
    };
    let reader = Reader::new(&loaded.memory);
    let of_class = |class| match &loaded.jvm.fields(class, &reader) {
        Some(all) if let Some(field) = all.iter().find(|field| *field.name == *name) => {
            follow(loaded, &field.descriptor, rest)
        }
        Some(all) if !loaded.jvm.is_extended(class, &reader) => {
            lacks(format!("it has {}", quoted(all.iter().map(|field| &*field.name).chain(["class"]))))
        }
        _ => Ok(Held::Unknown),
    };
    merge(loaded.classes.iter().filter(|it| Some(&*it.name) == class).map(of_class))
}

/// A path is wrong only if it is wrong everywhere. Where it is, the firing fails.
fn merge(answers: impl IntoIterator<Item = Result<Held, String>>) -> Result<Held, String> {
    let either = |one, other| match (one, other) {
        (Ok(one), Ok(other)) => Ok(if one == other { one } else { Held::Unknown }),
        (one @ Ok(_), _) | (Err(_), one @ Ok(_)) | (one, _) => one,
    };
    answers.into_iter().reduce(either).unwrap_or(Ok(Held::Unknown))
}

fn lacking(class: &str, method: &Method, is_exit: bool, step: &Step) -> String {
    let cause = format!("`{}.{}` has no `args{step}`", class.replace('/', "."), method.name);
    let names = method.parameters.iter().filter_map(|parameter| parameter.name.as_deref());
    let others = [("this", !method.is_static), ("result", is_exit && method.result != "V"), ("exception", is_exit)];
    let names = Vec::from_iter(names.chain(others.into_iter().filter(|(_, has)| *has).map(|(name, _)| name)));
    match step {
        Step::Name(name) if !is_exit && matches!(&**name, "result" | "exception") => {
            format!("{cause}; read it at `return`")
        }
        Step::Name(_) if method.parameters.iter().any(|parameter| parameter.name.is_none()) => {
            format!("{cause}; its class was compiled without the names of parameters, so use `args[N]`")
        }
        Step::Name(_) if !names.is_empty() => format!("{cause}; it has {}", quoted(names)),
        _ => format!("{cause}; -lv lists its parameters"),
    }
}

/// What lies at the end of `path` in the probes that `pattern` matches in these JVMs.
pub fn held(pattern: &Pattern, jvms: &[std::rc::Rc<Loaded>], path: &[Step]) -> Result<Held, String> {
    let mut answers = Vec::new();
    for &event in &pattern.events {
        answers.push(match Owner::Event(event).route(path) {
            Some(Route { descriptor, .. }) if path.len() == 1 => Ok(held_in(descriptor)),
            Some(_) => Ok(Held::Unknown),
            None => Err(format!(
                "`{}` has no `args{}`; it has {}",
                event.name,
                path[0],
                quoted(event.arguments.iter().map(|it| it.name))
            )),
        });
    }
    let mut followed = hashbrown::HashSet::new();
    for (loaded, (class, method)) in
        jvms.iter().flat_map(|it| it.methods(pattern).into_iter().map(move |found| (it, found)))
    {
        for point in pattern.points(&class.name, &method).iter().filter(|point| point.event.is_none()) {
            let Some(Route { start, descriptor, fields }) = Owner::of(point, &method).route(path) else {
                answers.push(Err(lacking(&class.name, &method, point.is_exit, &path[0])));
                continue;
            };
            let descriptor = match start {
                Start::Input(Input::Receiver) => format!("L{};", class.name),
                Start::Input(Input::Exception) => "Ljava/lang/Throwable;".into(),
                _ => descriptor.into(),
            };
            answers.extend(followed.insert(descriptor.clone()).then(|| follow(loaded, &descriptor, &fields)));
        }
    }
    match path {
        [Step::Name(name)] if answers.is_empty() && name == "exception" => Ok(Held::Text),
        _ => merge(answers),
    }
}
