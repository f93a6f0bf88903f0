//! What the checker is told of the providers, and of the arguments of the probes that a description matches.

use std::borrow::Cow;

use super::listing::signature;
use super::targets::Targets;
use crate::lang;
use crate::probe::Description;
use crate::probe::catalogue::{self, Signature};

/// The probes that a provider file or the catalogue describes, whether or not any process has them.
fn known(declared: &[Signature]) -> impl Iterator<Item = &Signature> {
    declared.iter().chain(catalogue::providers().flat_map(|provider| -> &[_] { catalogue::signatures(provider) }))
}

impl Targets {
    /// Whether a process has the provider, or it is one that a process could bring.
    pub fn has_provider(&mut self, name: &str, declared: &[Signature]) -> bool {
        let description = Description::new(name, "", "", "");
        name == "pid" || name == "profile" || known(declared).any(|it| description.matches_signature(it)) || {
            let survey = self.survey(std::slice::from_ref(&description)).unwrap_or_default();
            survey.list(&description).is_ok_and(|found| !found.is_empty())
        }
    }

    /// The arguments that all probes of a description share. A probe that is not loaded yet is known by its provider.
    pub fn arguments(
        &mut self,
        description: &Description,
        declared: &[Signature],
    ) -> Result<Vec<lang::Argument>, String> {
        let survey = self.survey(std::slice::from_ref(description)).unwrap_or_default();
        let found = survey.list(description).map_err(|error| error.to_string())?;
        let mut signatures: Vec<_> = found.iter().map(|probe| signature(probe, declared)).collect();
        if signatures.is_empty() {
            signatures.extend(known(declared).filter(|it| description.matches_signature(it)).cloned().map(Cow::Owned));
        }
        let typed: Vec<_> = signatures.iter().map(|signature| &signature.typed).collect();
        let Some((first, others)) = typed.split_first() else {
            return Err(format!("`{description}` matches no known probe: {}", survey.explain(description)));
        };
        let shared = |(index, argument): (usize, &lang::Argument)| {
            let twins = || others.iter().map(|other| other.get(index));
            let name = argument.name.clone().filter(|_| twins().flatten().all(|twin| twin.name == argument.name));
            let is_alike =
                |twin: &lang::Argument| lang::Argument { name: argument.name.clone(), ..twin.clone() } == *argument;
            twins().all(|twin| twin.is_some_and(is_alike)).then(|| lang::Argument { name, ..argument.clone() })
        };
        let arguments: Vec<_> = first.iter().enumerate().map_while(shared).collect();
        if arguments.is_empty() && signatures.iter().any(|signature| !signature.args.is_empty()) {
            return Err(format!("the probes of `{description}` differ in their arguments; give each its own clause"));
        }
        Ok(arguments)
    }
}
