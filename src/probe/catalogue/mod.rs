//! What is known of a probe beyond its SDT note: the names and types of its arguments, and what makes it fire.
//!
//! The knowledge is data, in the text format of [`parse`]. Each built-in provider is a `.probes` file here, read on
//! first use; `-h` and `-G` put the same text into a binary's [`SECTION`].

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::Name;
use super::source::Scope;
use crate::lang::tree::{Parameter, ProbeDefinition};
use crate::lang::{self, ProbeType, TypeForm, TypeReader};

/// The ELF section in which a binary carries the signatures of its own probes.
pub const SECTION: &str = ".rdtrace.probes";

/// One argument of a probe. `args[N]` and `argN` are the same argument.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Argument {
    /// The name that follows `args->`. It is empty if the provider gave no name.
    pub name: String,
    /// The type as the provider spelt it, for people.
    pub declared: String,
    /// The same type without the provider's own names: `int64_t`, or `struct { int id; } *`.
    pub c_type: String,
}

impl Argument {
    /// Whether `args[]` gives the text that the argument points to, as a `string`.
    pub fn is_string(&self) -> bool {
        matches!(self.c_type.as_str(), "char *" | "const char *" | "string")
    }

    /// This argument as an element of `args[]` that is made from `arg{index}`.
    fn typed(&self, index: usize, ty: ProbeType) -> lang::Argument {
        lang::Argument {
            name: Some(self.name.clone()).filter(|name| !name.is_empty()),
            index: index as u8,
            ty: if self.is_string() { TypeForm::String.into() } else { ty },
            translated: None,
        }
    }
}

/// What a provider declares about one probe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The provider's name without a pid, such as `hotspot`.
    pub provider: String,
    /// The probe's name with dashes, such as `class-loaded`.
    pub name: String,
    /// What the site passes.
    pub args: Vec<Argument>,
    /// If there are any of these, they make up `args[]`. A translator makes each from the argument of its index.
    pub translated: Vec<(usize, Argument)>,
    /// When the probe fires, in a sentence. It may be empty.
    pub about: String,
    /// The boolean JVM flag without which it never fires, such as `DTraceMethodProbes`.
    pub flag: Option<String>,
    /// Another probe of the provider whose semaphore must be raised for this one to fire, or its own `flag`.
    pub companion: Option<String>,
    /// The function field, for a provider whose arguments depend on it. It is empty for any other.
    #[serde(skip)]
    pub(crate) function: String,
    /// `args[]`, as the checker takes it. The public fields say the same in words.
    #[serde(skip)]
    pub(crate) typed: Vec<lang::Argument>,
    /// The variables that are no arguments, each as its name in a script and its type.
    #[serde(skip)]
    pub(crate) locals: Vec<String>,
    #[serde(skip)]
    pub(crate) source: Source,
}

/// Where more can be read of a probe. It takes no part in comparisons.
#[derive(Clone, Debug, Default)]
pub(crate) struct Source(pub Option<Arc<Scope>>);

impl PartialEq for Source {
    fn eq(&self, _: &Source) -> bool {
        true
    }
}

impl Eq for Source {}

impl Signature {
    /// The same with what DWARF says of the probe, which takes time to read. `about` is then the function's prototype.
    pub fn detailed(&self) -> Cow<'_, Signature> {
        self.source.0.as_ref().and_then(|scope| scope.signature()).map_or(Cow::Borrowed(self), Cow::Owned)
    }

    /// The variables at a line that are no arguments, each as its name in a script, a colon and its type.
    pub fn locals(&self) -> &[String] {
        &self.locals
    }

    /// What a provider file says of a probe. The first paragraph of the comment before it tells when it fires.
    pub(crate) fn declared(provider: &str, probe: &ProbeDefinition) -> Self {
        let argument = |parameter: &Parameter| Argument {
            name: parameter.name.clone().unwrap_or_default(),
            declared: parameter.c_type.clone(),
            c_type: parameter.standalone.clone(),
        };
        let lines = probe.comment.trim().lines().take_while(|line| !line.trim().is_empty());
        let words = lines.flat_map(|line| line.split(|c: char| c.is_whitespace() || c.is_control()));
        let signature = Self {
            provider: provider.into(),
            name: probe.name.replace("__", "-"),
            args: probe.parameters.iter().map(argument).collect(),
            translated: probe.translated.iter().flatten().map(|(to, from)| (*from, argument(to))).collect(),
            about: words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "),
            ..Self::default()
        };
        let parameters = probe.parameters.iter().chain(probe.translated.iter().flatten().map(|(to, _)| to));
        signature.with_types(parameters.map(|parameter| parameter.ty.clone()).collect(), &mut TypeReader::default())
    }

    /// The signature of a probe whose provider has the types themselves, each with the words for it.
    pub(crate) fn of_types(arguments: impl IntoIterator<Item = (Argument, ProbeType)>) -> Self {
        let (args, types): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        let typed = args.iter().zip(types).enumerate().map(|(index, (shown, ty))| shown.typed(index, ty)).collect();
        Self { args, typed, ..Self::default() }
    }

    /// Works out `args[]`, given the type of each of `args` and then of each of `translated`.
    fn with_types(mut self, types: Vec<ProbeType>, reader: &mut TypeReader) -> Self {
        let plain = |((index, shown), ty): ((usize, &Argument), ProbeType)| shown.typed(index, ty);
        let translated = |((index, to), ty): (&(usize, Argument), ProbeType)| match &self.args[*index] {
            from if from.c_type == to.c_type || from.is_string() && to.is_string() => to.typed(*index, ty),
            // A script's translator is found by the names of its types, so these are left for the script to define.
            from => lang::Argument {
                ty: reader.read(&from.declared),
                translated: Some(reader.read(&to.declared)),
                ..to.typed(*index, ty)
            },
        };
        self.typed = match self.translated.is_empty() {
            true => self.args.iter().enumerate().zip(types).map(plain).collect(),
            false => self.translated.iter().zip(types.into_iter().skip(self.args.len())).map(translated).collect(),
        };
        self
    }

    /// A declared probe as [`parse`] reads it.
    pub(crate) fn to_record(&self) -> String {
        let argument = |arg: &Argument| match arg.declared == arg.c_type {
            true => format!("{} {}", arg.c_type, arg.name),
            false => format!("{} = {} {}", arg.declared, arg.c_type, arg.name),
        };
        let translated = self.translated.iter().map(|(from, to)| format!("{from} -> {}", argument(to)));
        let args: Vec<_> = self.args.iter().map(argument).chain(translated).collect();
        format!("provider {}\n{}({}) # {}", self.provider, self.name, args.join(", "), self.about)
    }

    /// Its flag, if the JVM tests that each time, so that rdtrace can raise it like a semaphore while the JVM runs.
    pub fn raised_flag(&self) -> Option<&str> {
        self.flag.as_deref().filter(|_| self.flag == self.companion)
    }

    /// The index of the argument that holds the length of string `index`: `NAME_length` or `NAME_len` for `NAME`.
    pub fn length_of(&self, index: usize) -> Option<usize> {
        let text = self.args.get(index).filter(|arg| arg.is_string() && !arg.name.is_empty())?;
        self.args.iter().position(|arg| matches!(arg.name.strip_prefix(&text.name), Some("_length" | "_len")))
    }

    /// The index of each string that has a length, with the index of that length.
    pub(crate) fn string_bounds(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.args.len()).filter_map(|index| Some((index, self.length_of(index)?)))
    }

    /// Whether this is the probe `name`, spelt with dashes or with double underscores.
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.name == name
            || name.len() > self.name.len() && name.contains("__") && self.name.split('-').eq(name.split("__"))
    }

    /// Whether this is the probe `name`, whose provider has a pid.
    pub(crate) fn describes(&self, name: &Name) -> bool {
        let is_pid = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_digit());
        name.provider.strip_prefix(&self.provider).is_some_and(is_pid)
            && self.is_named(&name.name)
            && (self.function.is_empty() || self.function == name.function)
    }

    fn parse(provider: &str, line: &str, reader: &mut TypeReader) -> Option<Self> {
        let line @ Line { function, name, args, about, .. } = Line::split(line)?;
        let argument = |text: &str| {
            let types = text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
            let (declared, c_type) = types.split_once(" = ").unwrap_or((types, types));
            Argument {
                name: text[types.len()..].into(),
                declared: declared.trim().into(),
                c_type: c_type.trim().into(),
            }
        };
        let (mut passed, mut translated) = (Vec::new(), Vec::new());
        for text in args.split_terminator(',') {
            match text.split_once(" -> ") {
                Some((from, to)) => {
                    translated.push((from.trim().parse().ok().filter(|from| *from < passed.len())?, argument(to)));
                }
                None => passed.push(argument(text)),
            }
        }
        let types =
            passed.iter().chain(translated.iter().map(|(_, to)| to)).map(|it| reader.read(&it.c_type)).collect();
        let signature = Self {
            function: function.into(),
            provider: provider.into(),
            name: name.into(),
            args: passed,
            translated,
            about: about.into(),
            flag: line.flag().map(String::from),
            companion: line.attribute("with").map(String::from),
            ..Self::default()
        };
        Some(signature.with_types(types, reader))
    }
}

/// The parts of a probe's line, as [`parse`] describes them.
#[derive(Clone, Copy)]
struct Line<'a> {
    function: &'a str,
    name: &'a str,
    args: &'a str,
    attributes: &'a str,
    about: &'a str,
}

impl<'a> Line<'a> {
    fn split(line: &'a str) -> Option<Self> {
        let (line, about) = line.split_once(" # ").unwrap_or((line, ""));
        let (name, rest) = line.split_once('(')?;
        let (function, name) = name.split_once(':').unwrap_or(("", name));
        let (args, attributes) = rest.rsplit_once(')')?;
        Some(Line { function, name, args, attributes, about })
    }

    fn attribute(&self, key: &str) -> Option<&'a str> {
        self.attributes.split(' ').skip_while(|word| *word != key).nth(1)
    }

    fn flag(&self) -> Option<&'a str> {
        self.attribute("needs")
    }
}

/// Reads signatures, skipping any line that is not one. A line `provider NAME` is followed by one for each probe:
///
/// ```text
/// [FUNCTION:]NAME(TYPE NAME, ...) [needs JVM_FLAG] [with OTHER_PROBE] [# WHEN IT FIRES]
/// ```
///
/// An argument without a name is its type and a space. A type may be `AS DECLARED = FOR THE CHECKER`.
/// Translated arguments come last, as `INDEX -> TYPE NAME`. A line `declare DECLARATIONS` defines types, in C, for the
/// lines after it.
pub fn parse(text: &str) -> Vec<Signature> {
    let mut provider = "";
    let mut signatures = Vec::new();
    let mut reader = TypeReader::default();
    // The text may come from a target, and is shown on a terminal.
    for line in text.split(['\n', '\0']).filter(|line| !line.contains(char::is_control)) {
        match line.split_once(' ') {
            Some(("provider", name)) => provider = name,
            Some(("declare", declarations)) => reader.declare(declarations),
            _ => signatures.extend(Signature::parse(provider, line, &mut reader)),
        }
    }
    signatures
}

const BUILT_IN: [(&str, &str); 6] = [
    ("hotspot", include_str!("hotspot.probes")),
    ("hotspot_jni", include_str!("hotspot_jni.probes")),
    ("hs_private", include_str!("hs_private.probes")),
    ("postgresql", include_str!("postgresql.probes")),
    ("proc", include_str!("proc.probes")),
    ("python", include_str!("python.probes")),
];

/// The names of the built-in providers.
pub fn providers() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|(name, _)| *name)
}

/// Every probe of a built-in provider, which is named without a pid. Any other provider has none.
pub fn signatures(provider: &str) -> &'static [Signature] {
    static PARSED: [OnceLock<Vec<Signature>>; BUILT_IN.len()] = [const { OnceLock::new() }; BUILT_IN.len()];
    match providers().position(|name| name == provider) {
        Some(index) => PARSED[index].get_or_init(|| parse(BUILT_IN[index].1)),
        None => &[],
    }
}

/// The probes of a built-in provider that need a flag, each with it. Unlike [`signatures`], this reads no types.
pub fn flagged(provider: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let lines = BUILT_IN.into_iter().filter(move |(name, _)| *name == provider).flat_map(|(_, text)| text.lines());
    lines.filter_map(Line::split).filter_map(|line| Some((line.name, line.flag()?)))
}

/// One probe of a built-in provider, in either spelling. A probe that changed between versions is listed once for
/// each, and the number of `arguments` that its site has tells which is meant.
pub fn lookup(provider: &str, name: &str, arguments: usize) -> Option<&'static Signature> {
    static BY_NAME: [OnceLock<HashMap<&str, Vec<&Signature>>>; BUILT_IN.len()] = [const { OnceLock::new() }; _];
    let by_name = BY_NAME[providers().position(|name| name == provider)?].get_or_init(|| {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        signatures(provider).iter().for_each(|it| by_name.entry(it.name.as_str()).or_default().push(it));
        by_name
    });
    let versions = by_name.get(name.replace("__", "-").as_str())?.iter().copied();
    versions.min_by_key(|signature| signature.args.len().abs_diff(arguments))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flagged_probes_are_those_whose_signatures_have_flags() {
        let parsed = signatures("hotspot").iter().filter_map(|it| Some((it.name.as_str(), it.flag.as_deref()?)));
        assert_eq!(Vec::from_iter(flagged("hotspot")), Vec::from_iter(parsed));
    }

    #[test]
    fn every_built_in_line_is_a_described_probe_with_named_arguments() {
        for (provider, text) in BUILT_IN {
            assert_eq!(
                signatures(provider).len(),
                text.lines().filter(|line| !line.starts_with("declare ")).count() - 1,
                "{provider}"
            );
            for signature in signatures(provider) {
                assert_eq!(signature.provider, provider);
                assert!(signature.about.ends_with('.'), "{signature:?}");
                assert!(std::ptr::eq(
                    lookup(provider, &signature.name.replace('-', "__"), signature.args.len()).unwrap(),
                    signature
                ));
                let is_known = |name: &String| signature.raised_flag().is_some() || lookup(provider, name, 0).is_some();
                assert!(signature.companion.iter().all(is_known));
                for (index, arg) in signature.args.iter().enumerate() {
                    assert!(!arg.name.is_empty() && !arg.c_type.is_empty(), "{signature:?}");
                    assert_eq!(signature.args.iter().position(|other| other.name == arg.name), Some(index));
                }
            }
        }
    }

    #[test]
    fn every_string_of_hotspot_has_a_length() {
        for signature in signatures("hotspot") {
            assert_eq!(signature.string_bounds().count(), signature.args.iter().filter(|arg| arg.is_string()).count());
        }
        let entry = lookup("hotspot", "method-entry", 7).unwrap();
        assert_eq!(entry.string_bounds().collect::<Vec<_>>(), [(1, 2), (3, 4), (5, 6)]);
        assert_eq!(entry.flag.as_deref(), Some("DTraceMethodProbes"));
    }

    #[test]
    fn a_signature_may_depend_on_the_function_and_use_declared_types() {
        let text =
            "provider sys\ndeclare struct pair { int a; long b; };\nget:entry(char *path, struct pair *out, mine_t *p)";
        let [get] = &parse(text)[..] else { panic!() };
        let name = |function: &str| Name {
            provider: "sys".into(),
            module: String::new(),
            function: function.into(),
            name: "entry".into(),
        };
        assert!(get.describes(&name("get")) && !get.describes(&name("put")));
        let forms: Vec<_> = get.typed.iter().map(|argument| argument.ty.form.clone()).collect();
        let pointer = |form: TypeForm| TypeForm::Pointer(form.into());
        assert_eq!(forms, [TypeForm::String, pointer(TypeForm::Record(0)), pointer(TypeForm::Named("mine_t".into()))]);
        assert_eq!(get.typed[1].ty.records[0].members[1].offset, 8);
    }

    #[test]
    fn a_record_is_read_back_unchanged() {
        let record = "provider shop\nsold(order_t * = struct { int id; } * order, int , char * , 2 -> string text) # Sold (once) # ever.";
        let signatures = parse(&format!("{record}\0no probe\0loud() # \x1b[2J\0"));
        let [sold] = &signatures[..] else { panic!("{signatures:?}") };
        assert_eq!((&*sold.args[0].declared, &*sold.args[0].c_type), ("order_t *", "struct { int id; } *"));
        assert_eq!((&*sold.args[1].name, sold.args[2].is_string()), ("", true));
        assert_eq!((sold.translated[0].0, &*sold.translated[0].1.name), (2, "text"));
        assert_eq!(sold.to_record(), record);
    }
}
