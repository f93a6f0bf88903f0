//! What the checker is told of the traced program's variables and types, and what the prompt is told of their members.

use super::targets::Targets;
use super::{Error, Script, Session};
use crate::lang::{Scoped, Sought, Typed, Untyped};
use crate::probe::Description;
use crate::probe::source::Lack;
use crate::vm::Selector;

impl Targets {
    /// The type that a variable has at every site of `description`, if it is meant for probes that DWARF can describe.
    pub fn variable(&mut self, description: &Description, selector: &Selector) -> Option<Result<Typed, Untyped>> {
        description.has_variables().then_some(())?;
        let found = self.survey(std::slice::from_ref(description)).ok()?.list(description).ok()?;
        let refuse = |why, is_undescribed| Some(Err(Untyped { why, is_undescribed }));
        let (mut common, mut lacking) = (None::<(&_, Typed)>, None);
        let mut sites = found.iter().flat_map(|probe| probe.scopes.iter().map(move |scope| (&probe.name, scope)));
        if let Some(probe) = found.iter().find(|probe| probe.scopes.is_empty()) {
            return refuse(format!("`{}` has no typed arguments; use `entry`, `return` or `line`", probe.name), true);
        }
        // Whether any site is undescribed decides what `args[N]` means, so that comes before any other error.
        if let Some((name, why)) = sites.clone().find_map(|(name, scope)| match scope.variables() {
            Err(Lack::Undescribed(why)) => Some((name, why)),
            _ => None,
        }) {
            return refuse(format!("the arguments of `{name}` are not known, because {why}"), true);
        }
        for (name, scope) in &mut sites {
            let (form, digest) = match scope.variable(selector).map_err(|lack| lack.to_string()) {
                Ok(Ok(variable)) => match scope.form(variable) {
                    Ok(typed) => typed,
                    Err(why) => return refuse(why, false),
                },
                Ok(Err(instead)) => {
                    lacking
                        .get_or_insert_with(Vec::new)
                        .push((name, format!("`{name}` has no `{selector}`; {instead}")));
                    continue;
                }
                Err(why) => return refuse(why, false),
            };
            let (first, typed) = common.get_or_insert_with(|| (name, Typed { form: form.clone(), digest: *digest }));
            if typed.digest != *digest {
                let (places, remedy) = match *first == name {
                    true => (format!("at the sites of `{name}`"), "name one function by its mangled name"),
                    false => (format!("in `{first}` and in `{name}`"), "give each probe a clause of its own"),
                };
                return refuse(
                    format!("`{selector}` has different types {places}; {remedy}, or read `arg0` and its kind"),
                    false,
                );
            }
        }
        // The compiler may drop all mention of a variable at some sites of a probe, which the helper then tells of.
        let has_it = |name| {
            let scopes = found.iter().filter(|probe| probe.name == name).flat_map(|probe| &probe.scopes);
            { scopes }.any(|scope| matches!(scope.variable(selector), Ok(Ok(_))))
        };
        match lacking.into_iter().flatten().find(|(name, _)| !has_it((*name).clone())) {
            Some((_, why)) => refuse(why, false),
            None => common.map(|(_, typed)| Ok(typed)),
        }
    }

    /// What ``module`name`` means in the first of the named processes that has such a module.
    pub fn scoped(&mut self, module: &str, name: &str, sought: Sought) -> Option<Result<Scoped, String>> {
        self.first()?;
        let survey = self.survey(&[Description::default()]).map_err(|error| error.to_string());
        Some(survey.and_then(|survey| crate::probe::source::look_up(survey.module(module)?, name, sought)))
    }
}

impl Session {
    /// The members that may follow `expression`, which ends in `->` or `.`, in a clause with these `descriptions`.
    pub fn members(&mut self, descriptions: &str, expression: &str) -> Vec<String> {
        // The checker says what there is when it is asked for what there is not.
        match self.draft(&Script::new("input", format!("{descriptions} {{ {expression}_no_such_member_; }}"))) {
            Err(Error::Script { diagnostics, .. }) => {
                diagnostics.errors.into_iter().flat_map(|it| it.choices).collect()
            }
            _ => Vec::new(),
        }
    }
}
