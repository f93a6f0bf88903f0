//! The tables that tell the agent what each hook runs: the hooks' heads, their lists and the linker's image.

use std::io;
use std::mem::offset_of;

use hashbrown::HashMap;
use object::pod::bytes_of_slice;

use super::shelves::{Mapper, Shelf};
use super::span::Span;
use crate::agent::layout::{CONSTANTS, Constants, FENCED, HookHead, ONE_SITE, STEP, WHOLE_FRAME};
use crate::arch::abi::ALWAYS_SAVED;
use crate::arch::agent::AGENT;
use crate::os::memory::CodeMemory;
use crate::vm::Linker;

/// What has been written of the two tables that only grow.
pub struct Tables {
    image_written: usize,
    /// Each list is a count and then that many numbers. The first is empty.
    lists: Vec<u32>,
    lists_written: usize,
    /// The offset of each list.
    offsets: HashMap<Vec<u32>, u32>,
    /// The heads as they were last written, and the address of the image that they point into.
    heads: (Vec<[u64; 4]>, u64),
}

impl Default for Tables {
    fn default() -> Tables {
        Tables {
            image_written: 0,
            lists: vec![0],
            lists_written: 0,
            offsets: HashMap::new(),
            heads: Default::default(),
        }
    }
}

impl Tables {
    fn list(&mut self, numbers: &[u32]) -> u32 {
        *self.offsets.entry_ref(numbers).or_insert_with(|| {
            let offset = size_of_val(&self.lists[..]) as u32;
            self.lists.extend([numbers.len() as u32].iter().chain(numbers));
            offset
        })
    }
}

impl Span {
    /// Writes the bytes of a table from `written` on, or all of them if its shelf has to move. Returns its address.
    fn shelve(
        &mut self,
        (text, map): (&CodeMemory, Mapper),
        shelf: Shelf,
        bytes: &[u8],
        written: usize,
    ) -> io::Result<u64> {
        let has_moved = self.journal.shelves.reserve(self.base, shelf, bytes.len(), (text, map))?;
        if has_moved {
            // Were the helper killed before the journal listed it, no later run would unmap it.
            self.write_journal(text, map)?;
        }
        let (start, written) = (self.journal.shelves.get(self.base, shelf).start, if has_moved { 0 } else { written });
        text.write(start.wrapping_add(written as u64), &bytes[written..]).map(|()| start)
    }

    /// Copies what is new of the linker's image, and says what each hook is to run. `hooks` gives the index, the
    /// address, the traits and the sites of each. If they `only_add`, the others stay as they were.
    pub fn write_tables<'a>(
        &mut self,
        (text, map): (&CodeMemory, Mapper),
        (linker, steps): (&Linker, &[u64]),
        (hooks, only_add): (impl Iterator<Item = (u32, u64, u32, &'a [u32])>, bool),
    ) -> io::Result<()> {
        let image = self.shelve((text, map), Shelf::Image, linker.image(), self.tables.image_written)?;
        self.tables.image_written = linker.image().len();
        let (mut heads, former) = Some(std::mem::take(&mut self.tables.heads)).filter(|_| only_add).unwrap_or_default();
        let mut unchanged = if former == image { heads.len() } else { 0 };
        for [_, site, first, _] in heads[unchanged..].iter_mut().filter(|head| **head != [0; 4]) {
            [*site, *first] = [*site, *first].map(|address| address.wrapping_sub(former).wrapping_add(image));
        }
        heads.resize(self.journal.hook_count(), [0; 4]);
        const _: () = assert!(size_of::<HookHead>() == size_of::<[u64; 4]>());
        for (index, pc, traits, sites) in hooks {
            let linked = || sites.iter().filter_map(|&offset| linker.site(offset));
            let whole = if linked().any(|site| site.registers() & !ALWAYS_SAVED != 0) { WHOLE_FRAME } else { 0 };
            let (site, first, one, list) = match *sites {
                [] => (0, 0, 0, 0),
                [only] if let Some(site) = linked().next().filter(|_| traits & STEP == 0) => {
                    (only, site.first_offset(), ONE_SITE, AGENT.handler(site.first_handler()))
                }
                _ => (0, 0, 0, self.tables.list(sites)),
            };
            let [site, first] = [site, first].map(|offset| image.wrapping_add(offset.into()));
            unchanged = unchanged.min(index as usize);
            heads[index as usize] = [pc, site, first, u64::from(list) << 32 | u64::from(traits | FENCED | whole | one)];
        }
        let bytes = bytes_of_slice(&self.tables.lists).to_vec();
        let lists = self.shelve((text, map), Shelf::Lists, &bytes, self.tables.lists_written)?;
        self.tables.lists_written = bytes.len();
        let steps_at = self.shelve((text, map), Shelf::Steps, bytes_of_slice(steps), 0)?;
        let hooks = self.shelve(
            (text, map),
            Shelf::Hooks,
            bytes_of_slice(heads.as_flattened()),
            unchanged * size_of::<HookHead>(),
        )?;
        self.tables.heads = (heads, image);
        text.write(
            self.base + (CONSTANTS + offset_of!(Constants, hooks)) as u64,
            bytes_of_slice(&[hooks, lists, image, steps_at, steps.len() as u64]),
        )
    }
}
