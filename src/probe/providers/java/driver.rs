//! The provider's side of the helper's loop, for one JVM. All that can take time is left to [`Run`].

use std::sync::Arc;

use super::connection::Listener;
use super::folder::{self, Folder, LIBRARY_NAME, Root};
use super::protocol::SITE_BYTES;
use super::run::Run;
use super::shared::Shared;
use crate::address::{FileAddress, Point};
use crate::arch::code::Convention;
use crate::elf::Module;
use crate::probe::{Demand, Description, Driver, Place, Probe, Process, Progress, Revision, Site, Target};
use crate::procfs;

/// The variable from which every JVM takes options.
pub const OPTIONS: &str = "JAVA_TOOL_OPTIONS";

#[derive(Default)]
pub struct JvmDriver(Option<Arc<Shared>>);

/// The socket for a JVM that is about to load the library by itself.
fn expect(target: &Target) -> Option<Result<Listener, String>> {
    let pid = target.process.pid;
    let is_starting = !target.modules.iter().any(|module| module.name == *LIBRARY_NAME);
    procfs::variable(target.tid, OPTIONS).filter(|options| is_starting && folder::is_expected(options))?;
    Some(
        own_folder()
            .and_then(|folder| Listener::new(folder, pid).map_err(|error| format!("cannot make a socket: {error}"))),
    )
}

pub fn own_folder() -> Result<Folder, String> {
    Folder::prepare(&Root::of(std::process::id() as i32).map_err(|error| error.to_string())?)
}

impl Driver for JvmDriver {
    fn want(&mut self, demand: Demand, target: &Target) {
        if let Some(shared) = &self.0 {
            return shared.demand(demand, true);
        }
        let shared = self.0.insert(Arc::new(Shared::new(target.waker.clone())));
        let started = expect(target).transpose().and_then(|listener| {
            // A JVM that is starting waits for the probes by itself.
            shared.demand(demand, listener.is_none());
            let run =
                Run { shared: shared.clone(), pid: target.process.pid, modules: target.modules.to_vec(), listener };
            let thread = std::thread::Builder::new().spawn(|| run.serve());
            thread.map_err(|error| format!("cannot start a thread: {error}; check `ulimit -u`"))
        });
        started.map(drop).unwrap_or_else(|why| shared.note_trouble(why.into()));
    }

    fn poll(&mut self, _: &Target) -> Progress {
        self.0.as_ref().map(|shared| shared.progress()).unwrap_or_default()
    }

    fn revision(&self) -> Revision {
        self.0.as_ref().map(|shared| shared.lock().registry.revision()).unwrap_or_default()
    }

    fn find(&self, description: &Description, process: Process, module: &Module, since: usize) -> Vec<Probe> {
        let table = (module.name == *LIBRARY_NAME).then(|| module.elf.symbol("rdtrace_sites")).flatten();
        let Some((table, shared)) = table.zip(self.0.as_ref()) else { return Vec::new() };
        let site = |(fetches, number): &(Arc<[_]>, u16)| {
            let point = Point::reached(FileAddress(table.address.0 + u64::from(*number) * SITE_BYTES));
            let operands = Convention::NATIVE.all_arguments().take(fetches.len()).collect();
            Site { fetches: Some(fetches.clone()), ..Site::new(Place::Code(point), operands) }
        };
        let state = shared.lock();
        let probes = state.registry.probes(description, since);
        probes
            .map(|(key, sites)| Probe {
                name: key.in_process(process.pid),
                sites: sites.iter().map(site).collect(),
                signature: None,
            })
            .collect()
    }

    fn installed(&mut self, _: &Target) {
        self.0.iter().for_each(|shared| shared.note_installed());
    }
}

impl Drop for JvmDriver {
    fn drop(&mut self) {
        self.0.iter().for_each(|shared| shared.end());
    }
}
