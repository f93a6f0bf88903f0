//! The providers. Each fills in one table of operations, [`Provider`], and nothing else knows any of them by name.
//!
//! A new provider is a folder here, and a line in [`PROVIDERS`].

mod dtrace;
mod java;
mod kernel;
mod pid;
mod proc;
mod profile;
mod py;
mod stand_in;
mod syscall;
mod usdt;

use std::ffi::OsString;

use super::catalogue::Signature;
use super::description::Glob;
use super::{Description, Driver, Name, Probe, Process, wording};
use crate::elf::{Error, Module, Modules};
use crate::lang::{Held, Step};
pub(crate) use usdt::STUB;

/// A description is explained by the first of these that it is meant for. Probes that share a place fire in this order.
const PROVIDERS: &[&dyn Provider] = &[
    &dtrace::Dtrace,
    &proc::Proc,
    &profile::Profile,
    &syscall::Syscall,
    &kernel::Kernel,
    &java::Java,
    &py::Py,
    &usdt::Usdt,
    &stand_in::StandIns,
    &pid::Pid,
];

/// The processes in which a description has been looked for, with their modules.
pub type Searched<'a> = [(Process, &'a Modules)];

trait Provider {
    /// The names that a user could write to mean it.
    fn names(&self) -> &'static [&'static str];

    /// Whether the description is meant for this provider and for no other.
    fn is_meant(&self, description: &Description) -> bool {
        self.names().contains(&description.provider.as_str())
    }

    /// Whether the description spells out one of its probes, and does not sweep up whatever there is.
    fn is_exact(&self, description: &Description) -> bool {
        matches!(description.name_glob(), Glob::Literal(_))
    }

    /// The matching probes that exist whatever is traced. Their sites are events.
    fn standing(&self, _: &Description) -> Vec<Probe> {
        Vec::new()
    }

    /// The signature of a standing probe that was given without one, because only the checker and listings need it.
    fn late_signature(&self, _: &Name) -> Option<&'static Signature> {
        None
    }

    /// Whether DWARF may describe the variables at its sites.
    fn has_variables(&self) -> bool {
        false
    }

    /// Whether a module can hold probes of this provider.
    fn searches_modules(&self) -> bool {
        false
    }

    /// Whether a module that shows no sign of having probes is worth searching for this description.
    fn searches_every_module(&self, _: &Description, _: Process) -> bool {
        false
    }

    /// The matching probes of one module, whose name the description has matched.
    fn in_module(&self, _: &Description, _: Process, _: &Module) -> Result<Vec<Probe>, Error> {
        Ok(Vec::new())
    }

    /// Whether it is to have a [`Driver`] in a process with these modules, for this description's sake. A driver
    /// changes its process, so a description that only sweeps the provider up never leads to one.
    fn drives(&self, _: &Description, _: Process, _: &[Module]) -> bool {
        false
    }

    fn driver(&self) -> Option<Box<dyn Driver>> {
        None
    }

    /// The matching probes that its driver could give a process now. They need have no sites, and the process is only
    /// read. A command that has not started has the modules that its files show, and none of their memory.
    fn in_process(&self, _: &Description, _: Process, _: &[Module]) -> Vec<Probe> {
        Vec::new()
    }

    /// Whether a description that its driver could give no probe now may get one later.
    fn foresees(&self, _: &Description, _: Process, _: &[Module]) -> bool {
        false
    }

    /// If its sites pass what a runtime fetches on request: what lies at the end of a path from `args` in the probes
    /// that a description matches. An error is a cause, a semicolon and a remedy.
    fn held(&self, _: &Description, _: &Searched, _: &[Step]) -> Option<Result<Held, String>> {
        None
    }

    /// Whether `jstack()` on its probes is to leave out the runtime's frames, which lie between the program and a site.
    fn hides_runtime(&self) -> bool {
        false
    }

    /// A variable to set in a command that is about to start, if a description is meant for it. It is told the value
    /// that each variable would otherwise have.
    fn environment(&self, _: &dyn Fn(&str) -> Option<OsString>) -> Option<(&'static str, OsString)> {
        None
    }

    /// The probe of its own that a description seems to mean, which is for another provider and matches nothing.
    fn instead(&self, _: &Description, _: &Searched) -> Option<String> {
        None
    }

    /// Why a description that is meant for this provider matches nothing, and what would.
    fn explain(&self, description: &Description, _: &Searched) -> String {
        misplaced(description).unwrap_or_else(|| {
            let all = standing(&Description::new(&description.provider, "", "", ""));
            let names = wording::quoted(all.iter().map(|probe| &probe.name.name));
            format!("the `{}` provider has {names}", description.provider)
        })
    }
}

/// A description that is meant for no provider in particular is taken for one of a program's own.
fn meant_for(description: &Description) -> &'static dyn Provider {
    PROVIDERS.iter().copied().find(|provider| provider.is_meant(description)).unwrap_or(&usdt::Usdt)
}

/// The names of the providers whose probes exist in any process.
fn standing_names() -> impl Iterator<Item = &'static str> {
    let has_probes = |name: &&str| !standing(&Description::new(name, "", "", "")).is_empty();
    PROVIDERS.iter().flat_map(|provider| provider.names()).copied().filter(has_probes)
}

/// The hint for a description that gives a module or a function to a probe which has neither.
fn misplaced(description: &Description) -> Option<String> {
    let probes = standing(&Description::new("", "", "", &description.name));
    probes.first().map(|probe| format!("that probe has no module or function: it is `{}`", probe.name))
}

impl Description {
    /// Whether a file that is loaded later could hold a probe that this matches.
    pub fn could_match_a_module(&self) -> bool {
        meant_for(self).searches_modules()
    }

    /// Whether DWARF may describe the variables at the probes that this is meant for.
    pub fn has_variables(&self) -> bool {
        meant_for(self).has_variables()
    }

    pub fn hides_runtime(&self) -> bool {
        meant_for(self).hides_runtime()
    }

    /// Whether this names a probe without a wildcard, so that its user counts on every site of it.
    pub fn is_exact(&self) -> bool {
        meant_for(self).is_exact(self)
    }

    /// Whether this could match in any module of `process`, and not only in those that [`Modules::keep_likely`] keeps.
    pub(super) fn could_match_any_module(&self, process: Process) -> bool {
        PROVIDERS.iter().any(|provider| provider.searches_every_module(self, process))
    }
}

impl Modules {
    /// Keeps the modules that have USDT probes, and those of which a user would expect it.
    pub fn keep_likely(&mut self) {
        self.loaded.retain(|module| !module.elf.sdt_notes().is_empty() || usdt::should_have_probes(module));
    }
}

/// The probes that `description` matches among those that belong to no module.
pub fn standing(description: &Description) -> Vec<Probe> {
    PROVIDERS.iter().flat_map(|provider| provider.standing(description)).collect()
}

/// The signature of a probe that carries none itself.
pub fn late_signature(name: &Name) -> Option<&'static Signature> {
    PROVIDERS.iter().find(|provider| provider.names().contains(&name.provider.as_str()))?.late_signature(name)
}

/// The probes of `module` that `description` matches.
pub fn find(description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
    let mut probes = Vec::new();
    if description.matches_module(module) && !module.is_own_library() {
        for provider in PROVIDERS {
            probes.append(&mut provider.in_module(description, process, module)?);
        }
    }
    for probe in &mut probes {
        probe.sites.retain(|site| site.place.point_in(module).is_some_and(|point| module.maps_code(point.address)));
    }
    probes.retain(|probe| !probe.sites.is_empty());
    Ok(probes)
}

/// The places in the table of the providers that want a driver in a process for the sake of `description`.
pub fn driving(description: &Description, process: Process, modules: &[Module]) -> impl Iterator<Item = usize> {
    (0..PROVIDERS.len()).filter(move |&place| PROVIDERS[place].drives(description, process, modules))
}

/// A new driver for the provider at this place in the table.
pub fn driver(place: usize) -> Option<Box<dyn Driver>> {
    PROVIDERS[place].driver()
}

/// The probes that `description` matches among those that drivers could give a process.
pub fn in_process(description: &Description, process: Process, modules: &[Module]) -> Vec<Probe> {
    let each = driving(description, process, modules);
    each.flat_map(|place| PROVIDERS[place].in_process(description, process, modules)).collect()
}

/// Whether a driver may later have probes for `description` in a process that has none now.
pub fn foresees(description: &Description, process: Process, modules: &[Module]) -> bool {
    driving(description, process, modules).any(|place| PROVIDERS[place].foresees(description, process, modules))
}

/// Asks [`Provider::held`] of the provider that `description` is meant for.
pub fn held(description: &Description, searched: &Searched, path: &[Step]) -> Option<Result<Held, String>> {
    meant_for(description).held(description, searched, path)
}

/// What the providers that `descriptions` are meant for need in the environment of a command.
pub fn environment(
    descriptions: &[&Description],
    inherited: &dyn Fn(&str) -> Option<OsString>,
) -> Vec<(&'static str, OsString)> {
    let meant = PROVIDERS.iter().filter(|provider| descriptions.iter().any(|it| provider.is_meant(it)));
    meant.filter_map(|provider| provider.environment(inherited)).collect()
}

/// Why `description` matches nothing among the standing probes and in the processes that were `searched`.
pub fn explain(description: &Description, searched: &Searched) -> String {
    let provider = meant_for(description);
    let instead = PROVIDERS.iter().find_map(|other| other.instead(description, searched));
    let hint = instead.unwrap_or_else(|| provider.explain(description, searched));
    match searched.iter().flat_map(|(_, modules)| &modules.unreadable).next() {
        Some(error) if provider.searches_modules() => format!("{hint}; one file was not searched: {error}"),
        _ => hint,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::probe::{Proc, Trigger};

    fn triggers(provider: &str, function: &str, name: &str) -> Vec<Trigger> {
        standing(&Description::new(provider, "", function, name)).iter().flat_map(Probe::triggers).collect()
    }

    #[test]
    fn timers_take_a_rate_or_a_period_of_200_microseconds_or_more() {
        let good = [("5000", 200), ("10hz", 100_000), ("200us", 200), ("3MSEC", 3_000), ("2min", 120_000_000)];
        for (rate, period) in good {
            assert_eq!(triggers("", "", &format!("tick-{rate}")), [Trigger::Tick(Duration::from_micros(period))]);
        }
        for rate in ["5001", "199us", "1ns", "0", "0s", "n", "", "1x", "1.5s", "-1", "99999999999day"] {
            assert_eq!(triggers("profile", "", &format!("profile-{rate}")), [], "{rate}");
        }
        assert_eq!(triggers("", "profile", "tick-1sec"), []);
    }

    #[test]
    fn fixed_probes_and_system_calls() {
        let ids: Vec<_> = triggers("dtrace", "", "").into_iter().map(Trigger::fixed_id).collect();
        assert_eq!(ids, [Some(1), Some(2), Some(3)]);
        assert_eq!(triggers("proc", "", "exec__success"), [Trigger::Proc(Proc::ExecSuccess)]);
        assert_eq!(
            triggers("syscall", "openat", "return"),
            [Trigger::Syscall { number: libc::SYS_openat as u32, entry: false }]
        );
        assert_eq!(triggers("syscall", "read?", "").len(), 2);
    }
}
