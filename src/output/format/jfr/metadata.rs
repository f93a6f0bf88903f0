//! The types of a chunk: those that the JDK has too, and one for each kind of event.
//!
//! The JDK's types have its fields in its order, since some readers take them by position.

use hashbrown::HashMap;

use super::wire::Wire;

/// The types that are not events, by id. The ids 0 and 1 belong to the metadata event and to the event of constants.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(clippy::enum_variant_names, reason = "they are the JDK's names")]
pub(super) enum Type {
    Boolean = 2,
    Int,
    Long,
    Double,
    String,
    Symbol,
    Class,
    ClassLoader,
    Package,
    Method,
    FrameType,
    StackFrame,
    StackTrace,
    Thread,
    ThreadState,
    Label,
    Category,
    Timestamp,
    Timespan,
    Unsigned,
    ContentType,
}

/// The id of `jdk.ExecutionSample`. The other events come after it.
pub(super) const EXECUTION_SAMPLE: u64 = 100;

/// Each type's name and fields. A field whose name ends in `[]` is an array.
type Declaration = (Type, &'static str, &'static [(&'static str, Type)]);

const TYPES: &[Declaration] = {
    use Type::*;
    &[
        (Boolean, "boolean", &[]),
        (Int, "int", &[]),
        (Long, "long", &[]),
        (Double, "double", &[]),
        (String, "java.lang.String", &[]),
        (Symbol, "jdk.types.Symbol", &[("string", String)]),
        (
            Class,
            "java.lang.Class",
            &[
                ("classLoader", ClassLoader),
                ("name", Symbol),
                ("package", Package),
                ("modifiers", Int),
                ("hidden", Boolean),
            ],
        ),
        (ClassLoader, "jdk.types.ClassLoader", &[("type", Class), ("name", Symbol)]),
        (Package, "jdk.types.Package", &[("name", Symbol)]),
        (
            Method,
            "jdk.types.Method",
            &[("type", Class), ("name", Symbol), ("descriptor", Symbol), ("modifiers", Int), ("hidden", Boolean)],
        ),
        (FrameType, "jdk.types.FrameType", &[("description", String)]),
        (
            StackFrame,
            "jdk.types.StackFrame",
            &[("method", Method), ("lineNumber", Int), ("bytecodeIndex", Int), ("type", FrameType)],
        ),
        (StackTrace, "jdk.types.StackTrace", &[("truncated", Boolean), ("frames[]", StackFrame)]),
        (
            Thread,
            "java.lang.Thread",
            &[("osName", String), ("osThreadId", Long), ("javaName", String), ("javaThreadId", Long)],
        ),
        (ThreadState, "jdk.types.ThreadState", &[("name", String)]),
        (Label, "jdk.jfr.Label", &[("value", String)]),
        (Category, "jdk.jfr.Category", &[("value[]", String)]),
        (Timestamp, "jdk.jfr.Timestamp", &[("value", String)]),
        (Timespan, "jdk.jfr.Timespan", &[("value", String)]),
        (Unsigned, "jdk.jfr.Unsigned", &[]),
        (ContentType, "jdk.jfr.ContentType", &[]),
    ]
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Field {
    pub name: String,
    pub of: Type,
    pub is_unsigned: bool,
}

pub(super) struct EventType {
    pub id: u64,
    pub name: String,
    pub label: String,
    pub category: String,
    /// Those that follow [`COMMON`]. They are only ever added to.
    pub fields: Vec<Field>,
    /// How many fields it had when it was first written. Every event of the type has at least those.
    pub first_fields: Option<usize>,
}

/// The fields that every event of rdtrace's own has, after its start time.
pub(super) const COMMON: [(&str, Type); 3] =
    [("duration", Type::Long), ("eventThread", Type::Thread), ("stackTrace", Type::StackTrace)];

/// The metadata is a tree like XML's.
struct Element {
    name: &'static str,
    attributes: Vec<(&'static str, String)>,
    children: Vec<Element>,
}

impl Element {
    fn new(name: &'static str) -> Element {
        Element { name, attributes: Vec::new(), children: Vec::new() }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Element {
        self.attributes.push((name, value.to_string()));
        self
    }

    fn with_if(self, condition: bool, name: &'static str, value: &str) -> Element {
        if condition { self.with(name, value) } else { self }
    }

    fn holding(mut self, children: impl IntoIterator<Item = Element>) -> Element {
        self.children.extend(children);
        self
    }

    /// Every string is written as its index in a pool that precedes the tree.
    fn write<'a>(&'a self, out: &mut Wire, pool: &mut Wire, indices: &mut HashMap<&'a str, u64>) {
        let mut index = |text: &'a str| {
            let next = indices.len() as u64;
            *indices.entry(text).or_insert_with(|| {
                pool.string(text);
                next
            })
        };
        out.number(index(self.name)).number(self.attributes.len() as u64);
        out.numbers(self.attributes.iter().flat_map(|(name, value)| [index(name), index(value)]));
        out.number(self.children.len() as u64);
        self.children.iter().for_each(|child| child.write(out, pool, indices));
    }
}

fn annotation(of: Type) -> Element {
    Element::new("annotation").with("class", of as u64)
}

fn field(name: &str, of: Type) -> Element {
    let is_pooled = (Type::Symbol..=Type::ThreadState).contains(&of) && of != Type::StackFrame;
    let element = Element::new("field").with("name", name.trim_end_matches("[]")).with("class", of as u64);
    element.with_if(is_pooled, "constantPool", "true").with_if(name.ends_with("[]"), "dimension", "1")
}

fn labelled(name: &str, of: Type) -> Element {
    let (label, unit) = match name {
        "startTime" => ("Start Time", Some(Type::Timestamp)),
        "duration" => ("Duration", Some(Type::Timespan)),
        "eventThread" | "sampledThread" => ("Thread", None),
        "stackTrace" => ("Stack Trace", None),
        _ => (name, None),
    };
    let unit = unit.map(|unit| annotation(unit).with("value", "TICKS"));
    field(name, of).holding([annotation(Type::Label).with("value", label)]).holding(unit)
}

fn declared(&(id, name, fields): &Declaration) -> Element {
    let class = Element::new("class").with("id", id as u64).with("name", name);
    let is_content_type = matches!(id, Type::Timestamp | Type::Timespan | Type::Unsigned);
    class
        .with_if(id >= Type::Label, "superType", "java.lang.annotation.Annotation")
        .with_if(matches!(id, Type::Symbol | Type::FrameType | Type::ThreadState), "simpleType", "true")
        .holding(fields.iter().map(|&(name, of)| field(name, of)))
        .holding(is_content_type.then(|| annotation(Type::ContentType)))
}

fn event(id: u64, name: &str, label: &str, category: [&str; 2], fields: [(&str, Type); 3]) -> Element {
    let class = Element::new("class").with("id", id).with("name", name).with("superType", "jdk.jfr.Event");
    let category = annotation(Type::Category).with("value-0", category[0]).with("value-1", category[1]);
    let fields = [("startTime", Type::Long)].into_iter().chain(fields).map(|(name, of)| labelled(name, of));
    class.holding([annotation(Type::Label).with("value", label), category]).holding(fields)
}

/// The pool of strings and the tree, as the metadata event holds them. Each type comes with a number of its fields.
pub(super) fn describe<'a>(events: impl Iterator<Item = (&'a EventType, usize)>) -> Wire {
    let sample = [("sampledThread", Type::Thread), ("stackTrace", Type::StackTrace), ("state", Type::ThreadState)];
    let category = ["Java Virtual Machine", "Profiling"];
    let sample = event(EXECUTION_SAMPLE, "jdk.ExecutionSample", "Method Profiling Sample", category, sample);
    let own_field = |it: &Field| labelled(&it.name, it.of).holding(it.is_unsigned.then(|| annotation(Type::Unsigned)));
    let own = |(it, count): (&EventType, usize)| {
        event(it.id, &it.name, &it.label, ["rdtrace", &it.category], COMMON)
            .holding(it.fields[..count].iter().map(own_field))
    };
    let classes = Element::new("metadata").holding(TYPES.iter().map(declared).chain([sample]).chain(events.map(own)));
    let region = Element::new("region").with("locale", "en_US").with("gmtOffset", 0);
    let root = Element::new("root").holding([classes, region]);

    let (mut tree, mut pool, mut indices) = (Wire::default(), Wire::default(), HashMap::new());
    root.write(&mut tree, &mut pool, &mut indices);
    let mut whole = Wire::default();
    whole.number(indices.len() as u64).bytes(&pool.0).bytes(&tree.0);
    whole
}
