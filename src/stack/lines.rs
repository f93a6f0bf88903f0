//! Gives native frames their files and lines, and adds the frames of inlined calls, for `-x stacklines`.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::address::{Address, FileAddress};
use crate::elf::dwarf::{Places, SourcePlace};
use crate::elf::{Elf, Module};
use crate::events::Frame;

/// What has been read of one file.
struct Known {
    elf: Arc<Elf>,
    places: Option<Places>,
    addresses: HashMap<FileAddress, Vec<SourcePlace>>,
}

#[derive(Default)]
pub struct Lines {
    files: Vec<Known>,
}

impl Lines {
    /// The frames that stand for `frame`, which is running the instruction at `inside`. The innermost comes first.
    pub fn expand(&mut self, frame: &Frame, inside: u64, modules: &[Module]) -> Vec<Frame> {
        let module = modules.iter().find(|module| module.extent().contains(&Address(inside)));
        let (Frame::Native { module: name, function, offset }, Some(module)) = (frame, module) else {
            return vec![frame.clone()];
        };
        let Some((own, inlined)) = self.places(module, module.file_address(Address(inside))).split_last() else {
            return vec![frame.clone()];
        };
        let located = |function, offset, SourcePlace { file, line, .. }: &SourcePlace| Frame::Source {
            module: name.clone(),
            function,
            offset,
            file: file.clone(),
            line: *line,
        };
        let inlined = inlined.iter().filter_map(|place| Some(located(place.function.clone()?, None, place)));
        inlined.chain([located(function.clone(), Some(*offset), own)]).collect()
    }

    fn places(&mut self, module: &Module, address: FileAddress) -> &[SourcePlace] {
        let index = self.files.iter().position(|known| Arc::ptr_eq(&known.elf, &module.elf)).unwrap_or_else(|| {
            // A file that no process has any longer is held by nothing else.
            self.files.retain(|known| Arc::strong_count(&known.elf) > 1);
            let places = module.elf.dwarf().ok().flatten().and_then(Places::new);
            self.files.push(Known { elf: module.elf.clone(), places, addresses: HashMap::new() });
            self.files.len() - 1
        });
        let Known { places, addresses, .. } = &mut self.files[index];
        addresses.entry(address).or_insert_with(|| places.as_ref().and_then(|it| it.at(address)).unwrap_or_default())
    }
}
