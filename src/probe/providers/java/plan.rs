//! From what the clauses of a probe read to what a method must pass, and what the library must do with it.

use super::class_file::{Call, Input};
use super::events::{Cause, Event, Root, STRING};
use super::pattern::Point;
use super::protocol::{self, PATH_BYTES, Plan, SHAPES, STRING_SHAPE, Value};
use crate::lang::{Fetch, Reading, Step};
use crate::runtime::hotspot::Method;

/// Where a path from `args` starts.
#[derive(Clone, Copy)]
pub enum Start {
    Input(Input),
    Event(Root),
    /// All the parameters, as one text.
    List,
}

/// The start of a path in a method's own probe.
fn input(step: &Step, method: &Method, is_exit: bool) -> Option<Input> {
    match step {
        Step::Position(position) => {
            Some(*position as usize).filter(|&it| it < method.parameters.len()).map(Input::Parameter)
        }
        Step::Name(name) => match name.as_str() {
            "this" => (!method.is_static).then_some(Input::Receiver),
            "result" if is_exit => (method.result != "V").then_some(Input::Result),
            "exception" if is_exit => Some(Input::Exception),
            _ => method.parameters.iter().position(|it| it.name.as_ref() == Some(name)).map(Input::Parameter),
        },
    }
}

/// What a probe's `args` are those of.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Method { method: &'a Method, is_exit: bool },
    Event(&'static Event),
}

/// A path whose first step has been looked up.
pub struct Route<'a> {
    pub start: Start,
    /// The type of what the script's first step leads to.
    pub descriptor: &'a str,
    /// The fields to follow from the start.
    pub fields: Vec<&'a str>,
}

impl<'a> Owner<'a> {
    pub fn of(point: &Point, method: &'a Method) -> Owner<'a> {
        point.event.map_or(Owner::Method { method, is_exit: point.is_exit }, Owner::Event)
    }

    /// `None` if it has no such argument.
    pub fn route(self, path: &'a [Step]) -> Option<Route<'a>> {
        let (first, rest) = path.split_first()?;
        let rest = rest.iter().filter_map(|step| if let Step::Name(name) = step { Some(name.as_str()) } else { None });
        Some(match self {
            Owner::Method { method, is_exit } => {
                let Some(input) = input(first, method, is_exit) else {
                    let is_list = matches!(path, [Step::Name(name)] if name == "arguments");
                    return is_list.then_some(Route { start: Start::List, descriptor: STRING, fields: Vec::new() });
                };
                Route { start: Start::Input(input), descriptor: input.descriptor(method), fields: rest.collect() }
            }
            Owner::Event(event) => {
                let argument = match first {
                    Step::Position(position) => event.arguments.get(*position as usize),
                    Step::Name(name) => event.arguments.iter().find(|argument| argument.name == name),
                }?;
                let fields = argument.field.into_iter().chain(rest).collect();
                Route { start: Start::Event(argument.root), descriptor: argument.descriptor, fields }
            }
        })
    }
}

/// What one site is to pass, from one method or from a sample. The tokens are left at 0.
pub fn plan(owner: Owner, site: u16, fetches: &[Fetch], strsize: u32) -> Result<(Plan, Call), String> {
    let cause = if let Owner::Event(event) = owner { Some(&event.cause) } else { None };
    let on_throw = !matches!(cause, Some(Cause::Constructed(_)));
    let mut call = Call { token: 0, shape: SHAPES[0], numbers: Vec::new(), objects: Vec::new(), on_throw };
    // An event's object is always the first.
    call.objects.extend(cause.map(|_| if on_throw { Input::Parameter(0) } else { Input::Receiver }));
    let (mut values, mut paths, mut is_one_string) = ([Value::default(); protocol::VALUES], Vec::new(), false);
    // The values of a list follow those of the site. If there are too many, the last is missing.
    let parameters = if let Owner::Method { method, .. } = owner { method.parameters.len() } else { 0 };
    let is_list = |fetch: &Fetch| owner.route(&fetch.path).is_some_and(|route| matches!(route.start, Start::List));
    let listed = if fetches.iter().any(is_list) { parameters.min(protocol::VALUES - fetches.len()) } else { 0 };
    let part = |index| Fetch { path: vec![Step::Position(index as u32)], reading: Reading::Text };
    let parts = Vec::from_iter((0..listed.saturating_sub(usize::from(listed < parameters))).map(part));
    for (value, fetch) in values.iter_mut().zip(fetches.iter().chain(&parts)) {
        value.length = listed as u8;
        let Some(Route { start, descriptor, fields }) = owner.route(&fetch.path) else { continue };
        let place = |inputs: &mut Vec<Input>, input| {
            inputs.extend((!inputs.contains(&input)).then_some(input));
            inputs.iter().position(|&it| it == input).unwrap_or(0) as u8
        };
        (value.source, value.index) = match (start, descriptor) {
            _ if descriptor.len() == 1 && !fields.is_empty() => (protocol::MISSING, 0),
            (Start::List, _) if fetch.reading == Reading::Text => (protocol::LIST, fetches.len() as u8),
            (Start::List, _) => (protocol::MISSING, 0),
            (Start::Event(Root::Object), _) => (protocol::OBJECT, 0),
            (Start::Event(Root::Number(index)), _) => (protocol::INTEGER, index),
            (Start::Input(input), "F") => (protocol::FLOAT, place(&mut call.numbers, input)),
            (Start::Input(input), "D") => (protocol::DOUBLE, place(&mut call.numbers, input)),
            (Start::Input(input), _) if descriptor.len() == 1 => (protocol::INTEGER, place(&mut call.numbers, input)),
            (Start::Input(input), _) => (protocol::OBJECT, place(&mut call.objects, input)),
        };
        value.reading = match fetch.reading {
            Reading::Integer(fraction) => fraction,
            Reading::Float => protocol::DOUBLE,
            Reading::Text => protocol::TEXT,
        };
        value.path = paths.len() as u16;
        paths.extend(fields.iter().flat_map(|field| field.bytes().chain([0])).chain([0]));
        is_one_string = (fetches.len(), listed, value.source) == (1, 0, protocol::OBJECT)
            && (descriptor, fetch.reading) == (STRING, Reading::Text)
            && fields.is_empty();
    }
    if paths.len() > PATH_BYTES {
        return Err(format!(
            "the names of the fields that one probe reads take more than {PATH_BYTES} bytes; read fewer"
        ));
    }
    let fits = |shape: &protocol::Shape| shape.1 >= call.numbers.len() && shape.2 >= call.objects.len();
    call.shape = if is_one_string { STRING_SHAPE } else { SHAPES.into_iter().find(fits).unwrap_or(call.shape) };
    let plan = Plan {
        token: 0,
        // One byte more than fits shows the script that the text has been cut.
        text_limit: strsize + 1,
        site,
        count: fetches.len() as u8,
        needs_lock: matches!(cause, Some(Cause::Parking { .. })).into(),
        values,
        paths: std::array::from_fn(|index| paths.get(index).copied().unwrap_or(0)),
    };
    Ok((plan, call))
}

impl Plan {
    /// As it lies in the library's memory.
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = [self.token.to_ne_bytes(), self.text_limit.to_ne_bytes()].concat();
        bytes.extend(self.site.to_ne_bytes().into_iter().chain([self.count, self.needs_lock]));
        for Value { source, index, reading, length, path } in self.values {
            bytes.extend([source, index, reading, length].into_iter().chain(path.to_ne_bytes()));
        }
        bytes.extend(self.paths);
        bytes
    }
}
