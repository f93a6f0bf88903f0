//! The counters that tell a program that a probe is enabled. Other tracers count in them too, so each is only ever
//! incremented and decremented, while every thread is parked.

use super::Loaded;
use crate::address::Address;
use crate::os::memory::{CodeMemory, Memory};
use crate::runtime;
use crate::tracer::jump::Change;
use crate::tracer::script::Script;

fn add(text: &CodeMemory, Address(address): Address, change: impl Fn(u16) -> u16) {
    if let Ok(&[low, high]) = text.read(address, 2).as_deref() {
        let _ = text.write(address, &change(u16::from_le_bytes([low, high])).to_le_bytes());
    }
}

/// The undo log's entry for a semaphore that was raised from `before`.
pub fn change((address, before): (&Address, &u16)) -> Change {
    Change {
        address: address.0,
        original: before.to_ne_bytes().into(),
        patched: before.wrapping_add(1).to_ne_bytes().into(),
    }
}

impl Loaded {
    /// The flags of its runtime that `script` needs, which are raised as semaphores are. One that is true already is left alone.
    pub(super) fn switches(&self, script: &Script, pid: i32, memory: Memory) -> Vec<Address> {
        let enables = |(provider, name): (&str, &str)| {
            script.descriptions().iter().any(|it| it.0.could_match(provider, pid, name))
        };
        let mut switches = script.for_runtime(pid, &enables, |script| runtime::switches(&self.module, &memory, script));
        switches.retain(|address| self.raised.contains_key(address) || memory.bytes(address.0) == Some([0]));
        switches
    }

    fn unraised(&self) -> impl Iterator<Item = Address> {
        self.wanted.semaphores.iter().copied().filter(|address| !self.raised.contains_key(address))
    }

    /// The semaphores that are to be raised and can be, with their values now.
    pub(super) fn raisable(&self, memory: Memory) -> Vec<(Address, u16)> {
        let value = |Address(address)| memory.bytes(address).filter(|bytes| memory.write(address, bytes));
        self.unraised().filter_map(|address| Some((address, u16::from_ne_bytes(value(address)?)))).collect()
    }

    /// Raises `raisable` and lowers those no longer wanted. Returns whether all that are wanted are now raised.
    pub(super) fn set_semaphores(&mut self, raisable: Vec<(Address, u16)>, text: &CodeMemory) -> bool {
        let lowered = self.raised.extract_if(.., |address, _| !self.wanted.semaphores.contains(address));
        lowered.for_each(|(address, _)| add(text, address, |count| count.saturating_sub(1)));
        raisable.iter().for_each(|&(address, _)| add(text, address, |count| count.wrapping_add(1)));
        self.raised.extend(raisable);
        self.unraised().next().is_none()
    }
}
