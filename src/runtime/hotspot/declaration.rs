//! A Java method as its class declares it, whether that is read from a class file or from a running JVM.

const STATIC: u16 = 0x0008;
const BRIDGE: u16 = 0x0040;
const NATIVE: u16 = 0x0100;
const ABSTRACT: u16 = 0x0400;

#[derive(Clone, Debug)]
pub struct Method {
    pub name: String,
    pub is_static: bool,
    /// The compiler has made it, to pass calls on to a method of the same name.
    pub is_bridge: bool,
    pub parameters: Vec<Parameter>,
    /// The descriptor of its result, such as `V`, `J` or `Ljava/lang/String;`.
    pub result: String,
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug)]
pub struct Parameter {
    pub descriptor: String,
    /// The local variable that it arrives in.
    pub slot: u16,
    /// A class has names only if it was compiled with `-g` or `-parameters`.
    pub name: Option<String>,
}

/// Why code that is added to a method would not run at each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Abstract,
    Native,
    /// The JVM may run code of its own in the method's place.
    Intrinsic,
    /// The JVM never calls it, and would begin to if it had any code.
    EmptyFinalizer,
}

impl Method {
    /// `None` if the descriptor is malformed.
    pub fn new(name: String, descriptor: String, access: u16) -> Option<Method> {
        let (mut rest, result) = descriptor.strip_prefix('(')?.rsplit_once(')')?;
        let is_static = access & STATIC != 0;
        let (mut parameters, mut slot) = (Vec::new(), u16::from(!is_static));
        while !rest.is_empty() {
            let element = rest.trim_start_matches('[');
            let length = if element.starts_with('L') { element.find(';')? + 1 } else { 1 };
            let (descriptor, after) = rest.split_at_checked(rest.len() - element.len() + length)?;
            parameters.push(Parameter { descriptor: descriptor.into(), slot, name: None });
            (rest, slot) = (after, slot.checked_add(if matches!(descriptor, "J" | "D") { 2 } else { 1 })?);
        }
        let obstacle = [(ABSTRACT, Obstacle::Abstract), (NATIVE, Obstacle::Native)].into_iter();
        let obstacle = obstacle.filter(|(flag, _)| access & flag != 0).map(|(_, obstacle)| obstacle).next();
        Some(Method { name, is_static, is_bridge: access & BRIDGE != 0, parameters, result: result.into(), obstacle })
    }

    pub fn is_constructor(&self) -> bool {
        self.name == "<init>"
    }

    /// Takes the names from a `MethodParameters` attribute.
    pub fn name_parameters(&mut self, names: impl ExactSizeIterator<Item = Option<String>>) {
        if names.len() == self.parameters.len() {
            self.parameters.iter_mut().zip(names).for_each(|(parameter, name)| parameter.name = name);
        }
    }

    /// Takes a name from a row of the table of local variables, if the row is that of a parameter.
    pub fn name_local(&mut self, start: u16, slot: u16, name: impl FnOnce() -> Option<String>) {
        if let Some(parameter) =
            self.parameters.iter_mut().find(|it| start == 0 && it.slot == slot && it.name.is_none())
        {
            parameter.name = name();
        }
    }

    pub fn note_code_size(&mut self, bytes: usize) {
        if self.name == "finalize" && self.parameters.is_empty() && bytes == 1 {
            self.obstacle = Some(Obstacle::EmptyFinalizer);
        }
    }
}

/// The type that a descriptor stands for, as Java's source spells it in full: `java.lang.String[]`.
pub fn type_name(descriptor: &str) -> String {
    let element = descriptor.trim_start_matches('[');
    let name = match element {
        "Z" => "boolean",
        "B" => "byte",
        "C" => "char",
        "S" => "short",
        "I" => "int",
        "J" => "long",
        "F" => "float",
        "D" => "double",
        "V" => "void",
        _ => element.strip_prefix('L').and_then(|rest| rest.strip_suffix(';')).unwrap_or(element),
    };
    name.replace('/', ".") + &"[]".repeat(descriptor.len() - element.len())
}
