//! What `-lv` and `:list` say of a probe.

use rdtrace::Signature;

/// One element of `args[]`.
pub struct Shown<'a> {
    pub index: usize,
    /// The `argN` that it is made from.
    pub from: usize,
    pub name: Option<&'a str>,
    pub c_type: &'a str,
}

/// When the probe fires, a sentence at a time.
pub fn notes(signature: &Signature) -> impl Iterator<Item = String> {
    let flag = signature
        .flag
        .iter()
        .filter(|_| signature.raised_flag().is_none())
        .map(|flag| format!("Fires only in a JVM run with -XX:+{flag}."));
    Some(signature.about.clone()).filter(|about| !about.is_empty()).into_iter().chain(flag)
}

pub fn arguments(signature: &Signature) -> impl Iterator<Item = Shown<'_>> {
    let shown: Vec<_> = match &signature.translated[..] {
        [] => signature.args.iter().enumerate().collect(),
        translated => translated.iter().map(|(from, to)| (*from, to)).collect(),
    };
    shown.into_iter().enumerate().map(|(index, (from, argument))| Shown {
        index,
        from,
        name: Some(&*argument.name).filter(|name| !name.is_empty()),
        c_type: if argument.is_string() { "string" } else { &argument.declared },
    })
}
