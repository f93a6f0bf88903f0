//! What stands in for the probes of a JVM that was built without them: functions that run at the same moments, and the
//! arguments that the helper works out there.

use super::heap::Heap;
use super::roster::JavaThreads;
use super::tables::Tables;
use crate::elf::{Module, demangle};
use crate::unwind::Reader;

/// One argument of a probe. Text is followed by its length.
pub enum Passed {
    Number(u64),
    Text(String),
}

/// What a function's first two arguments tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Nothing,
    /// A class, and whether it is from the archive.
    Class,
    Thread,
    /// They are not needed to find the VM thread's operation.
    Operation,
}

pub struct StandIn {
    pub provider: &'static str,
    pub name: &'static str,
    pub function: &'static str,
    /// `entry` or `return`.
    pub at: &'static str,
    pub subject: Subject,
}

const fn row(
    provider: &'static str,
    name: &'static str,
    function: &'static str,
    at: &'static str,
    subject: Subject,
) -> StandIn {
    StandIn { provider, name, function, at, subject }
}

pub const STAND_INS: &[StandIn] = &[
    row("hotspot", "class-loaded", "ClassLoadingService::notify_class_loaded", "entry", Subject::Class),
    row("hotspot", "gc-begin", "JvmtiGCMarker::JvmtiGCMarker", "entry", Subject::Nothing),
    row("hotspot", "gc-end", "JvmtiGCMarker::~JvmtiGCMarker", "entry", Subject::Nothing),
    row("hotspot", "thread-start", "JavaThread::run", "entry", Subject::Thread),
    row("hotspot", "thread-stop", "JavaThread::post_run", "entry", Subject::Thread),
    row("hotspot", "vmops-begin", "VM_Operation::evaluate", "entry", Subject::Operation),
    row("hotspot", "vmops-end", "VM_Operation::evaluate", "return", Subject::Operation),
    row("hs_private", "safepoint-begin", "SafepointSynchronize::begin", "entry", Subject::Nothing),
    row("hs_private", "safepoint-end", "SafepointSynchronize::end", "return", Subject::Nothing),
];

/// Works out arguments in one JVM. It reads the JVM's tables when it first needs them.
pub struct Arguments {
    library: Module,
    heap: Option<Heap>,
    threads: Option<JavaThreads>,
    /// The addresses of the VM thread's operation, and of the state of the safepoint.
    variables: Option<(u64, u64)>,
}

impl Arguments {
    pub fn new(library: Module) -> Arguments {
        Arguments { library, heap: None, threads: None, variables: None }
    }

    /// The arguments that the catalogue lists for a probe with this `subject`.
    pub fn of(&mut self, subject: Subject, [first, second]: [u64; 2], reader: &Reader) -> Option<Vec<Passed>> {
        let modules = std::slice::from_ref(&self.library);
        match subject {
            Subject::Nothing => Some(Vec::new()),
            Subject::Class => {
                if self.heap.is_none() {
                    self.heap = Heap::new(Tables::load(modules, reader).ok()?, reader);
                }
                let heap = self.heap.as_ref()?;
                let loader = heap.tables.field("Klass::_class_loader_data")?.of(first, reader)?;
                let name = heap.class_name(first, reader)?.to_string();
                Some(vec![Passed::Text(name), Passed::Number(loader), Passed::Number(second & 1)])
            }
            Subject::Thread => {
                if self.threads.is_none() {
                    self.threads = JavaThreads::new(modules, reader).ok();
                }
                let (name, numbers) = self.threads.as_mut()?.identity(first, reader)?;
                Some([Passed::Text(name)].into_iter().chain(numbers.map(Passed::Number)).collect())
            }
            Subject::Operation => self.operation(reader),
        }
    }

    /// An operation is named after its class, which its table of virtual functions gives away.
    fn operation(&mut self, reader: &Reader) -> Option<Vec<Passed>> {
        let library = &self.library;
        let address = |name| Some(library.address(library.elf.symbol(name)?.address).0);
        let find = || address("_ZN8VMThread17_cur_vm_operationE").zip(address("_ZN20SafepointSynchronize6_stateE"));
        let (current, state) = *self.variables.insert(self.variables.or_else(find)?);
        let table = reader.pointer(reader.pointer(current, 0)?, 0)?;
        let symbol = library.elf.symbol_at(library.file_address(crate::address::Address(table)))?;
        let class = demangle(symbol.name.replacen("_ZTV", "_Z", 1).as_str()).into_owned();
        let is_concurrent = reader.unsigned(state, 4)? == 0;
        Some(vec![Passed::Text(class.trim_start_matches("VM_").into()), Passed::Number(is_concurrent.into())])
    }
}
