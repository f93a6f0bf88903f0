//! The sites and plans that one run has given out in one JVM, and the rewriting of a class to reach them.
//!
//! A site stands for a probe together with the values that it passes. When the clauses come to read others, the probe
//! gets one more site. The old one stays enabled, since calls that are under way still run the old code.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::class_file::{Call, Calls, ClassFile};
use super::events::Cause;
use super::pattern::{Key, Pattern, Point, overload, reason};
use super::plan::{Owner, plan};
use super::protocol::{PLAN_COUNT, Plan, VALUES};
use crate::lang::Fetch;
use crate::probe::{Demand, Description, Request, Revision};
use crate::runtime::hotspot::{Method, Obstacle, modified_utf8};

/// The most methods that are rewritten in one JVM.
const MAX_METHODS: usize = 5000;

/// What a site passes, and its place in the library's table.
pub type NumberedSite = (Arc<[Fetch]>, u16);

/// The sites of one class's methods, by which its code is known to be as the script wants it.
type Print = BTreeSet<u16>;
pub type Prints = BTreeMap<String, Print>;

#[derive(Default)]
pub struct Registry {
    requests: Vec<Request>,
    /// One for each request.
    pub patterns: Arc<[Pattern]>,
    strsize: u32,
    /// The class of the library's native methods.
    pub natives: Arc<str>,
    /// The high bits of each token.
    run: u32,
    /// The sites of each probe.
    sites: BTreeMap<Key, Vec<NumberedSite>>,
    site_count: usize,
    /// The probes that each description has matched.
    matched: HashMap<Description, BTreeSet<Key>>,
    /// The probe that each change to `sites` or `matched` was for, in order.
    changed: Vec<Key>,
    /// The token of each plan, by its bytes.
    tokens: HashMap<Vec<u8>, u32>,
    /// The plans that the library has not been given yet.
    unsent: Vec<u8>,
    /// How each class has been rewritten.
    pub rewritten: Prints,
    /// The methods that the requests have matched, to be counted.
    methods: HashSet<(String, String)>,
    /// This grows whenever [`Registry::probes`] would answer differently.
    pub version: u64,
    /// The methods that match and have no probes, by the reason.
    left_out: BTreeMap<&'static str, BTreeSet<String>>,
    /// The reasons that have been given. Those that a wildcard meets in every package are given only once.
    told: HashSet<&'static str>,
}

impl Registry {
    /// Forgets the last run, and begins one whose tokens are most unlikely to be those of another.
    pub fn begin(&mut self) {
        let run = (crate::os::now() >> 20) as u32 % ((1 << 30) / PLAN_COUNT as u32 - 1) + 1;
        *self = Registry { run, version: self.version + 1, ..Registry::default() };
    }

    pub fn want(&mut self, demand: Demand) {
        self.patterns = demand.requests.iter().map(|request| Pattern::new(&request.description)).collect();
        (self.requests, self.strsize) = (demand.requests, demand.strsize);
        self.methods.clear();
        self.told.clear();
    }

    pub fn revision(&self) -> Revision {
        Revision { era: self.run, changes: self.changed.len() }
    }

    /// The probes that `description` has matched, each with its sites. Only those are given that have changed after the
    /// first `since` changes.
    pub fn probes(&self, description: &Description, since: usize) -> impl Iterator<Item = (&Key, &[NumberedSite])> {
        let matched = self.matched.get(description);
        let changed = BTreeSet::from_iter(self.changed.iter().skip(since)).into_iter();
        changed
            .filter(move |key| matched.is_some_and(|matched| matched.contains(key)))
            .filter_map(|key| Some((key, &**self.sites.get(key)?)))
    }

    /// The site of a probe that the requests at these positions match, and what it passes.
    fn site(&mut self, key: &Key, requests: &[usize]) -> Result<NumberedSite, String> {
        let mut fetches = BTreeSet::new();
        for request in requests.iter().map(|&index| &self.requests[index]) {
            fetches.extend(request.fetches.iter().cloned());
            if self.matched.entry(request.description.clone()).or_default().insert(key.clone()) {
                self.changed.push(key.clone());
                self.version += 1;
            }
        }
        let fetches: Arc<[Fetch]> = fetches.into_iter().collect();
        if fetches.len() > VALUES {
            let Key { class, function, name } = key;
            return Err(format!(
                "the clauses of `{class}:{function}:{name}` read more than {VALUES} values from `args`; read fewer"
            ));
        }
        if let Some(known) = self.sites.get(key).into_iter().flatten().find(|(passed, _)| *passed == fetches) {
            return Ok(known.clone());
        }
        let site = (fetches, numbered(self.site_count)? as u16);
        self.sites.entry(key.clone()).or_default().push(site.clone());
        self.changed.push(key.clone());
        (self.site_count, self.version) = (self.site_count + 1, self.version + 1);
        Ok(site)
    }

    fn token(&mut self, plan: Plan) -> Result<u32, String> {
        let bytes = plan.to_bytes();
        if !self.tokens.contains_key(&bytes) {
            let token = self.run * PLAN_COUNT as u32 + numbered(self.tokens.len())? as u32;
            self.unsent.extend(Plan { token, ..plan }.to_bytes());
            self.tokens.insert(bytes.clone(), token);
        }
        Ok(self.tokens[&bytes])
    }

    fn take_plans(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.unsent)
    }

    /// The probes that fire in a method, each with the positions of the requests that match it.
    fn points(&mut self, class: &str, method: &Method) -> Result<Vec<(Point, Vec<usize>)>, String> {
        let mut points = BTreeMap::<Key, (Point, Vec<usize>)>::new();
        for (index, pattern) in self.patterns.iter().enumerate() {
            for point in pattern.points(class, method) {
                points.entry(point.key.clone()).or_insert((point, Vec::new())).1.push(index);
            }
        }
        let is_matched = || self.patterns.iter().any(|pattern| pattern.function(class, method).is_some());
        if let Some(obstacle @ (Obstacle::Intrinsic | Obstacle::Native)) = method.obstacle
            && !self.told.contains(reason(obstacle))
            && is_matched()
        {
            self.leave_out(class, method, reason(obstacle));
        }
        self.methods.extend((!points.is_empty()).then(|| (class.into(), overload(method, false))));
        if self.methods.len() > MAX_METHODS {
            return Err(format!(
                "the script's `java` probes are in more than {MAX_METHODS} methods, which is the most that rdtrace \
                 rewrites; name a package, a class or a method"
            ));
        }
        Ok(points.into_values().collect())
    }

    fn leave_out(&mut self, class: &str, method: &Method, why: &'static str) {
        self.left_out.entry(why).or_default().insert(format!("{}.{}", class.replace('/', "."), overload(method, true)));
    }

    /// The methods that have been left out since the last call, by the reason.
    pub fn take_left_out(&mut self) -> BTreeMap<&'static str, BTreeSet<String>> {
        self.told.extend(self.left_out.keys());
        std::mem::take(&mut self.left_out)
    }

    /// Gives sites to the probes of a class that has these methods.
    pub fn print(&mut self, class: &str, methods: &[Method]) -> Result<Print, String> {
        let points = methods.iter().map(|method| self.points(class, method)).collect::<Result<Vec<_>, _>>()?;
        points.iter().flatten().map(|(point, requests)| Ok(self.site(&point.key, requests)?.1)).collect()
    }

    /// The token that samples of allocations are to fire, or 0, and the plans that the library lacks.
    pub fn sample_token(&mut self) -> Result<(u32, Vec<u8>), String> {
        let sample = |pattern: &Pattern| pattern.events.iter().copied().find(|event| event.cause == Cause::Sample);
        let sampling = self.patterns.iter().enumerate().filter_map(|(index, pattern)| Some((index, sample(pattern)?)));
        let (requests, events): (Vec<_>, Vec<_>) = sampling.unzip();
        let Some(&event) = events.first() else { return Ok((0, Vec::new())) };
        let (fetches, site) = self.site(&Key::of_event(event), &requests)?;
        Ok((self.token(plan(Owner::Event(event), site, &fetches, self.strsize)?.0)?, self.take_plans()))
    }

    /// The answer to an offer of the class in `bytes`, and the plans that the library lacks.
    pub fn rewrite(&mut self, bytes: &[u8]) -> Result<(Vec<u8>, Vec<u8>), String> {
        let parsed =
            ClassFile::parse(bytes).and_then(|file| Some((file.name()?, modified_utf8::decode(file.name()?)?, file)));
        let concerned = parsed.filter(|(_, class, _)| self.patterns.iter().any(|pattern| pattern.concerns(class)));
        let Some((raw_name, class, mut file)) = concerned else { return Ok(Default::default()) };
        for (index, method) in file.methods().unwrap_or_default().iter().enumerate() {
            let (points, mut calls) = (
                self.points(&class, method)?,
                Calls { class: self.natives.clone(), entry: Vec::new(), exit: Vec::new() },
            );
            for (point, requests) in &points {
                let (fetches, site) = self.site(&point.key, requests)?;
                let (plan, call) = plan(Owner::of(point, method), site, &fetches, self.strsize)?;
                let call = Call { token: self.token(plan)?, ..call };
                if point.is_exit { &mut calls.exit } else { &mut calls.entry }.push(call);
                self.rewritten.entry(class.clone()).or_default().insert(site);
            }
            if let Some(Err(why)) = (!points.is_empty()).then(|| file.insert(index, method, &calls)) {
                self.leave_out(&class, method, why);
            }
        }
        Ok((file.finish().map_or(Vec::new(), |bytes| [raw_name, &[0], &bytes].concat()), self.take_plans()))
    }
}

fn numbered(index: usize) -> Result<usize, String> {
    let full = || format!("one run can enable {PLAN_COUNT} `java` probes in all; start rdtrace again");
    Some(index).filter(|&index| index < PLAN_COUNT).ok_or_else(full)
}
