//! Lists probes from what their files tell, with no process stopped.

use std::borrow::Cow;

use hashbrown::HashMap;

use super::draft::unmatched;
use super::targets::{Targets, to_probe};
use super::{Clause, Error, Result, Script, Session};
use crate::events::ProbeInfo;
use crate::lang::tree::Int;
use crate::lang::{ProbeType, TypeForm};
use crate::probe::catalogue::{self, Argument, Signature};
use crate::probe::{self, Description, Name};
use crate::vm::Operand;

/// A probe, as `-l` shows it.
#[derive(Clone, Debug)]
pub struct Listed {
    /// The probe. Its id is its place in the list of all probes, and holds while the processes stay the same.
    pub probe: ProbeInfo,
    /// Its arguments, and when it fires. If nothing declares the probe, only the sizes of its arguments are known.
    pub signature: Cow<'static, Signature>,
}

impl Session {
    /// Compiles a script and keeps its declarations, but enables nothing and stops no process. Gives its clauses, and the
    /// probes that they match.
    pub fn inspect(&mut self, script: &Script) -> Result<(Vec<Clause>, Vec<Listed>)> {
        let mut draft = self.draft(script)?;
        let descriptions: Vec<_> = draft.clauses.iter().flat_map(|clause| &clause.descriptions).collect();
        let optional = draft.clauses.iter().filter(|clause| clause.is_optional).flat_map(|clause| &clause.descriptions);
        let optional: Vec<_> = optional.map(|description| description.span).collect();
        let (mut listed, mut errors) = (Vec::new(), Vec::new());
        let found = self
            .targets
            .list(&descriptions.iter().map(|it| to_probe(it)).collect::<Vec<_>>(), &draft.declared.signatures)?;
        for (description, found) in descriptions.into_iter().zip(found) {
            match found {
                Ok(probes) => listed.extend(probes),
                Err(_) if draft.options.zdefs || optional.contains(&description.span) => {}
                Err(hint) => errors.push(unmatched(description, Some(hint))),
            }
        }
        if !errors.is_empty() {
            return Err(draft.error(errors));
        }
        let clauses = std::mem::take(&mut draft.clauses);
        self.commit(draft);
        Ok((clauses, listed))
    }

    /// Every probe of the named processes or, with none, of every process that the user may read. No process is stopped.
    pub fn probes(&mut self) -> Result<Vec<Listed>> {
        self.targets.drop_survey();
        Ok(self
            .targets
            .list(&[Default::default()], &self.declared.signatures)?
            .into_iter()
            .flatten()
            .flatten()
            .collect())
    }
}

impl Targets {
    /// Gives the probes of each description, or the reason why it has none.
    fn list(
        &mut self,
        descriptions: &[Description],
        declared: &[Signature],
    ) -> Result<Vec<std::result::Result<Vec<Listed>, String>>> {
        let survey = self.survey(descriptions).map_err(|error| Error::Tracing(error.to_string()))?;
        let everything = survey.list(&Description::default()).unwrap_or_default();
        let mut next_id = everything.len() as u32 + 1..;
        let mut ids: HashMap<Name, u32> = everything.into_iter().map(|probe| probe.name).zip(1..).collect();
        let mut listed = |probe: probe::Listed| {
            let id = *ids.entry(probe.name.clone()).or_insert_with(|| next_id.next().unwrap_or_default());
            let (signature, Name { provider, module, function, name }) = (signature(&probe, declared), probe.name);
            Listed { probe: ProbeInfo { id, provider, module, function, name }, signature }
        };
        let list = |description| match survey.list(description).map_err(|error| error.to_string())? {
            found if found.is_empty() => Err(survey.explain(description)),
            found => Ok(found.into_iter().map(&mut listed).collect()),
        };
        Ok(descriptions.iter().map(list).collect())
    }
}

/// The signature of a probe. One from a provider file is preferred to one from the binary or the catalogue.
pub(super) fn signature(probe: &probe::Listed, declared: &[Signature]) -> Cow<'static, Signature> {
    let is_it = |it: &&Signature| it.describes(&probe.name);
    let source = || catalogue::Source(probe.scopes.first().cloned());
    let sizes = || Cow::Owned(Signature { source: source(), ..Signature::of_types(probe.operands.iter().map(sized)) });
    let own = || probe.signature.clone().or_else(|| probe::late_signature(&probe.name).map(Cow::Borrowed));
    declared.iter().find(is_it).cloned().map(Cow::Owned).or_else(own).unwrap_or_else(sizes)
}

/// An argument of which only the size and the sign are known, from the probe's note.
fn sized(operand: &Operand) -> (Argument, ProbeType) {
    let &Operand { signed, size, float, .. } = operand;
    let (c_type, form) = match float {
        true => ("double".into(), TypeForm::Float(8)),
        false => (
            format!("{}int{}_t", if signed { "" } else { "u" }, 8 * u32::from(size)),
            TypeForm::Int(Int { bytes: size, signed }),
        ),
    };
    (Argument { name: String::new(), declared: c_type.clone(), c_type }, form.into())
}
