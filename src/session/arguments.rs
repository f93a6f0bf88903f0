//! What the checker is told of the providers, and of the arguments of the probes that a description matches.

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

    /// What lies at the end of a path from `args`, if `description` is meant for a runtime that fetches values.
    pub fn held(&mut self, description: &Description, path: &[lang::Step]) -> Option<Result<lang::Held, String>> {
        self.survey(std::slice::from_ref(description)).unwrap_or_default().held(description, path)
    }

    /// The arguments of each probe of a description. A probe that is not loaded yet is known by its provider.
    pub fn arguments(
        &mut self,
        description: &Description,
        declared: &[Signature],
    ) -> Result<Vec<lang::ProbeArguments>, String> {
        let survey = self.survey(std::slice::from_ref(description)).unwrap_or_default();
        let found = survey.list(description).map_err(|error| error.to_string())?;
        let of = |probe: String, signature: &Signature| lang::ProbeArguments {
            probe,
            function: Some(signature.function.clone()).filter(|function| !function.is_empty()),
            arguments: signature.typed.clone(),
        };
        let mut probes = Vec::from_iter(found.iter().map(|it| of(it.name.to_string(), &signature(it, declared))));
        if probes.is_empty() {
            let described = known(declared).filter(|it| description.matches_signature(it));
            probes.extend(described.map(|it| of(format!("{}:::{}", it.provider, it.name), it)));
        }
        if probes.is_empty() {
            return Err(format!("`{description}` matches no known probe: {}", survey.explain(description)));
        }
        Ok(probes)
    }
}
