//! `:list` and the probes that a description matches.

use std::collections::BTreeMap;

use rdtrace::{Error, Listed, ProbeInfo, Result, Script};

use super::state::Repl;
use super::words::count;
use crate::signature::{Shown, arguments, notes};

/// With more probes than this, only their names are shown.
const MOST_DESCRIBED: usize = 12;

fn describe(Listed { signature, .. }: &Listed) -> String {
    let signature = signature.detailed();
    // A function's arguments in the source need not be numbered as its registers are.
    let is_numbered = matches!(signature, std::borrow::Cow::Borrowed(_));
    let argument = |Shown { index, from, name, c_type }| {
        let raw = if is_numbered { format!("arg{from}  ") } else { String::new() };
        format!("{raw}{}: {c_type}", name.map_or(format!("args[{index}]"), |name| format!("args->{name}")))
    };
    let lines = notes(&signature).chain(arguments(&signature).map(argument)).chain(signature.locals().iter().cloned());
    lines.map(|line| format!("    {line}\n")).collect()
}

impl Repl {
    /// The probes that descriptions match now. Nothing is enabled or declared.
    pub(super) fn matching(&mut self, descriptions: &str) -> Result<Vec<Listed>> {
        if descriptions.contains(['{', '/', ';', '#', '<']) {
            return Err(Error::Input("`:list` takes only a probe description, such as `hotspot:::gc-*`".into()));
        }
        Ok(self.session.inspect(&Script::new("input", descriptions))?.1)
    }

    pub(super) fn list(&mut self, argument: &str) -> Result<()> {
        if argument.is_empty() {
            return self.list_providers();
        }
        let probes = match self.matching(argument) {
            Ok(probes) if !probes.is_empty() => probes,
            // One word is a probe's name to D, but as likely a provider's to someone who is looking around.
            none => self.matching(&format!("{argument}:::")).ok().filter(|it| !it.is_empty()).map_or(none, Ok)?,
        };
        let mut text = String::new();
        for listed in &probes {
            let ProbeInfo { provider, module, function, name, .. } = &listed.probe;
            text += &format!("{provider}:{module}:{function}:{name}\n");
            text.extend((probes.len() <= MOST_DESCRIBED).then(|| describe(listed)));
        }
        self.printer.answer(&text)?;
        match probes.len() {
            0 => self.confirm("no probe matches"),
            1..=MOST_DESCRIBED => Ok(()),
            many => self.confirm(&format!("{many} probes; list {MOST_DESCRIBED} or fewer to see their arguments")),
        }
    }

    fn list_providers(&mut self) -> Result<()> {
        let mut counts: BTreeMap<String, usize> = BTreeMap::new();
        self.session.probes()?.into_iter().for_each(|listed| *counts.entry(listed.probe.provider).or_default() += 1);
        let mut rows: Vec<_> =
            counts.into_iter().map(|(provider, probes)| (provider, count(probes, "probe"))).collect();
        let traced = self.session.targets()?;
        let named = self.named.iter().filter(|pid| traced.contains(pid));
        rows.extend(named.map(|pid| (format!("pid{pid}"), "every function's entry and return".into())));
        let width = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
        self.printer.answer(&rows.iter().map(|(name, what)| format!("{name:width$}  {what}\n")).collect::<String>())?;
        self.confirm("`:list PROVIDER` shows its probes")
    }
}
