//! The record, kept in the target, of what has been done to it.
//!
//! It is written before the changes that it lists, so whatever instant the helper is killed at, the next run can undo
//! them. A later run reads it as untrusted input, which can direct writes only at the process that supplied it.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::agent::layout::{HOOKS, JOURNAL};
use crate::os::memory::CodeMemory;

/// Changes whenever the encoding does.
const FORMAT: u64 = 1;
/// The format, the agent's version, which copy is current, and its length.
type Head = [u64; 4];
const COPY: u64 = (HOOKS - JOURNAL - 4096) as u64 / 2;

/// Bytes of code or a semaphore, before and after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub address: u64,
    pub original: Vec<u8>,
    pub patched: Vec<u8>,
}

/// The changes to one module, in the order made. They mean nothing once it is unloaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undo {
    #[serde(with = "path_bytes")]
    pub path: PathBuf,
    pub bias: u64,
    pub changes: Vec<Change>,
}

mod path_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

/// A mapping that holds trampolines, after the address of the agent's entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Area {
    pub start: u64,
    pub size: u64,
    pub used: u64,
}

/// A trampoline that has been written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Written {
    pub at: u64,
    pub digest: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    pub undo: Vec<Undo>,
    pub areas: Vec<Area>,
    /// By the address that each serves first.
    pub written: std::collections::BTreeMap<u64, Vec<Written>>,
    /// The index of each hook, by its address and kind. Trampolines have them built in, so they never change.
    pub indexes: std::collections::BTreeMap<(u64, u8), u32>,
}

fn read_head(text: &CodeMemory, base: u64) -> Option<Head> {
    let bytes = text.read(base + JOURNAL as u64, size_of::<Head>()).ok()?;
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect::<Vec<_>>().try_into().ok()
}

fn copy_address(base: u64, copy: u64) -> u64 {
    base + JOURNAL as u64 + 4096 + copy % 2 * COPY
}

impl Journal {
    pub fn has_trampoline_at(&self, pc: u64) -> bool {
        self.areas.iter().any(|area| pc.wrapping_sub(area.start) < area.size)
    }

    /// The journal in the span at `base`, with the version of the agent there. None has been written in a span whose
    /// maker was killed early.
    pub fn read(text: &CodeMemory, base: u64) -> Option<(u64, Journal)> {
        let [FORMAT, version, copy, length @ ..=COPY] = read_head(text, base)? else { return None };
        Some((version, postcard::from_bytes(&text.read(copy_address(base, copy), length as usize).ok()?).ok()?))
    }

    pub fn write(&self, text: &CodeMemory, base: u64, version: u64) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        if bytes.len() as u64 > COPY {
            return Err(io::Error::other("too many sites are enabled"));
        }
        let copy = read_head(text, base).map_or(0, |head| (head[2] ^ 1) % 2);
        text.write(copy_address(base, copy), &bytes)?;
        let head: Head = [FORMAT, version, copy, bytes.len() as u64];
        text.write(base + JOURNAL as u64, object::pod::bytes_of_slice(&head))
    }
}
