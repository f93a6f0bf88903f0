//! Finds the files over which a program's DWARF is spread. Each counts only if its id is the one that is asked for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gimli::{DwarfPackage, DwoId, SectionId};

use super::{Bytes, Error, Result, Sections, damaged};
use crate::elf::Elf;
use crate::elf::debug_file::paths_by_id;
use crate::elf::files::under;

/// Gives what loads the sections of `elf`, under the names that `name` gives them.
fn loader(elf: &Elf, name: fn(SectionId) -> Option<&'static str>) -> Result<impl Fn(SectionId) -> Result<Bytes>> {
    let file = elf.contents.file().and_then(|file| file.try_clone().ok()).map(Arc::new);
    let file = file.ok_or_else(|| Error::Missing(elf.path.display().to_string()))?;
    Ok(move |id| match name(id).and_then(|name| elf.stored(name)) {
        Some(stored) => Ok(Bytes::new(&file, stored.ok_or_else(|| damaged("a section lies outside the file"))?)),
        None => Ok(Vec::new().into()),
    })
}

/// Opens each of `paths` in the process's root, and then in ours.
fn candidates(root: &Path, paths: Vec<PathBuf>) -> impl Iterator<Item = Elf> {
    paths.into_iter().flat_map(|path| [under(root, &path), path]).filter_map(|path| Elf::open(&path).ok())
}

pub(super) fn open(elf: &Elf) -> Result<Option<Sections>> {
    let has_dwarf = |file: &&Elf| file.stored(".debug_info").is_some();
    let Some(file) = Some(elf).filter(has_dwarf).or_else(|| elf.debug_file().filter(has_dwarf)) else {
        return Ok(None);
    };
    let mut sections = Sections::load(loader(file, |id| Some(id.name()))?)?;
    if let Some((path, id)) = shared_file(file) {
        let beside = file.path.canonicalize().unwrap_or(file.path.clone()).with_file_name("").join(path);
        let paths = [vec![beside], paths_by_id(id)].concat();
        let is_it = |it: &Elf| it.build_id() == Some(id) || link_in_standard(it).is_some_and(|link| link.1 == id);
        let shared = candidates(&elf.root, paths).find(is_it);
        let shared = shared.ok_or_else(|| Error::Missing(path.display().to_string()))?;
        sections.load_sup(loader(&shared, |id| Some(id.name()))?)?;
    }
    Ok(Some(sections))
}

fn path_and_rest(link: &[u8]) -> Option<(&Path, &[u8])> {
    let end = memchr::memchr(0, link)?;
    Some((Path::new(OsStr::from_bytes(&link[..end])), &link[end + 1..]))
}

/// The path and the id of the file to which `dwz` has moved what this one shares with others.
fn shared_file(file: &Elf) -> Option<(&Path, &[u8])> {
    file.section(".gnu_debugaltlink").map_or_else(|| link_in_standard(file), |link| path_and_rest(link.data))
}

/// DWARF 5's form of that link. A version and a flag come before the path, and a length before the id.
fn link_in_standard(file: &Elf) -> Option<(&Path, &[u8])> {
    let (path, rest) = path_and_rest(file.section(".debug_sup")?.data.get(3..)?)?;
    Some((path, rest.get(1..)?))
}

/// The `.dwo` files of a program, or the `.dwp` file into which they are packed.
pub(super) struct SplitFiles {
    program: PathBuf,
    root: PathBuf,
    package: OnceLock<Option<DwarfPackage<Bytes>>>,
}

impl SplitFiles {
    pub fn of(elf: &Elf) -> SplitFiles {
        SplitFiles { program: elf.path.clone(), root: elf.root.clone(), package: OnceLock::new() }
    }

    fn package(&self) -> Option<&DwarfPackage<Bytes>> {
        let read = |file: Elf| DwarfPackage::load(loader(&file, SectionId::dwo_name).ok()?, Vec::new().into()).ok();
        let find = || candidates(&self.root, vec![self.program.with_added_extension("dwp")]).find_map(read);
        self.package.get_or_init(find).as_ref()
    }

    /// `folder` is where the compiler ran, and `name` what it called the file there.
    pub fn open(&self, parent: &Sections, id: DwoId, folder: &str, name: &str) -> Result<Sections> {
        if let Some(packed) = self.package().map(|package| package.find_cu(id, parent)).transpose()?.flatten() {
            return Ok(packed);
        }
        let path = Path::new(folder).join(name);
        let beside = self.program.with_file_name(path.file_name().unwrap_or_default());
        for file in candidates(&self.root, vec![path.clone(), beside]) {
            // A program has more of these than a process may keep open, so each is read at once.
            let read = |id: SectionId| id.dwo_name().and_then(|name| file.debug_section(name)).unwrap_or_default();
            let mut sections = Sections::load(|id| Ok::<_, Error>(read(id).into_owned().into()))?;
            sections.make_dwo(parent);
            let mut units = sections.units().map_while(|header| sections.unit(header.ok()?).ok());
            if units.any(|unit| unit.dwo_id == Some(id)) {
                return Ok(sections);
            }
        }
        Err(Error::Missing(path.display().to_string()))
    }
}
