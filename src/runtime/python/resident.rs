//! The library as the helper sees it: the embedded image, and a copy of it in a process.

use std::mem::offset_of;
use std::sync::LazyLock;

use object::pod::bytes_of_slice;

use super::protocol::{Control, Layout, SITE_COUNT, SYMBOLS};
use super::{LIBRARY, Python};
use crate::address::{Address, FileAddress, Point};
use crate::elf::{Image, Module};
use crate::os::memory::Memory;
use crate::runtime::exported;
use crate::unwind::Reader;

pub static IMAGE: LazyLock<Image> =
    LazyLock::new(|| Image::new("python", include_bytes!(concat!(env!("OUT_DIR"), "/python.so"))));

/// Where the library's site with this number is in its file.
pub fn site(number: u16) -> Point {
    static SITES: LazyLock<FileAddress> = LazyLock::new(|| IMAGE.symbol("rdtrace_sites"));
    const { assert!(SITE_COUNT == 1 << u16::BITS) };
    Point::reached(*SITES + 8 * u64::from(number))
}

/// The library in a process.
#[derive(Clone)]
pub struct Resident {
    pub module: Module,
    control: u64,
}

impl Resident {
    pub fn new(module: Module) -> Resident {
        Resident { control: module.address(IMAGE.symbol("rdtrace_control")).0, module }
    }

    pub fn address(&self, symbol: &str) -> Address {
        self.module.address(IMAGE.symbol(symbol))
    }

    /// The word at this offset in its [`Control`].
    pub fn read(&self, memory: Memory, offset: usize) -> u64 {
        memory.word(self.control + offset as u64).unwrap_or(0)
    }

    /// A process that cannot be written to has gone.
    pub fn write(&self, memory: Memory, offset: usize, bytes: &[u8]) {
        memory.write(self.control + offset as u64, bytes);
    }

    /// Tells it where the interpreter's functions are, and how its structures are laid out.
    pub fn bind(&self, minor: u64, modules: &[Module], memory: Memory) -> Result<(), String> {
        let in_libc =
            |symbol| ["libc.", "libpthread", "ld-musl"].iter().find_map(|name| exported(modules, name, symbol));
        let address = |names: &&'static str| {
            let found = names.split('|').find_map(|name| exported(modules, LIBRARY, name).or_else(|| in_libc(name)));
            found.map(|(_, address)| address).ok_or(format!("its Python does not export `{names}`"))
        };
        let api: Vec<u64> = SYMBOLS.iter().map(address).collect::<Result<_, _>>()?;
        let python = Python::find(modules, &Reader::new(&memory)).ok_or("its Python's structures cannot be read")?;
        let (offsets, list) = (&python.offsets, python.offsets.list);
        let layout = [
            (offset_of!(Layout, minor), minor),
            (offset_of!(Layout, thread_frame), list.head.into()),
            (offset_of!(Layout, thread_context), offsets.context),
            (offset_of!(Layout, frame_code), list.code.into()),
            (offset_of!(Layout, frame_globals), offsets.globals),
            (offset_of!(Layout, frame_previous), list.previous.into()),
            (offset_of!(Layout, frame_instruction), list.instruction.into()),
            (offset_of!(Layout, frame_locals), offsets.locals),
            (offset_of!(Layout, code_argument_count), offsets.argument_count),
            (offset_of!(Layout, code_instructions), offsets.instructions),
            (offset_of!(Layout, tuple_items), offsets.items),
            (offset_of!(Layout, ascii_header), offsets.ascii_header),
        ];
        layout
            .iter()
            .for_each(|(at, value)| self.write(memory, offset_of!(Control, layout) + at, &value.to_ne_bytes()));
        self.write(memory, offset_of!(Control, api), bytes_of_slice(&api));
        Ok(())
    }
}
