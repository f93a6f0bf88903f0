//! The place in the source that an address stands for, through every call that is inlined there.

use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult};

use super::{Bytes, Dwarf};
use crate::address::FileAddress;
use crate::elf::demangle;

/// How many inlined calls are shown for one address.
const DEEPEST: usize = 256;

/// A line of one function.
#[derive(Clone, Debug)]
pub struct SourcePlace {
    pub function: Option<Arc<str>>,
    pub file: Arc<str>,
    pub line: u32,
}

pub struct Places {
    dwarf: Arc<Dwarf>,
    context: Context<Bytes>,
}

impl Places {
    pub fn new(dwarf: Arc<Dwarf>) -> Option<Places> {
        Some(Places { context: Context::from_arc_dwarf(dwarf.sections.clone()).ok()?, dwarf })
    }

    /// The innermost first. There are none unless all are known.
    pub fn at(&self, address: FileAddress) -> Option<Vec<SourcePlace>> {
        let mut lookup = self.context.find_frames(address.0);
        let mut frames = loop {
            lookup = match lookup {
                LookupResult::Output(frames) => break frames.ok()?,
                LookupResult::Load { load, continuation } => {
                    let split = self.dwarf.split_sections(load.dwo_id, load.comp_dir.as_ref(), load.path.as_ref());
                    continuation.resume(split.ok().map(Arc::new))
                }
            };
        };
        let mut places = Vec::new();
        while let Some(frame) = frames.next().ok()?.filter(|_| places.len() < DEEPEST) {
            let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            // glibc gives its own calls of a function this name for it.
            let function = name.map(|name| demangle(name.trim_start_matches("__GI_")).into());
            let location = frame.location?;
            places.push(SourcePlace { function, file: location.file?.into(), line: location.line.unwrap_or(0) });
        }
        Some(places)
    }
}
