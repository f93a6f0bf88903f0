//! The function of a program's dynamic linker at which the tracer itself must be told.

use crate::address::Point;
use crate::arch::code;
use crate::elf::{Module, Symbol};

impl Module {
    /// The empty function that the dynamic linker calls before and after it changes the list of libraries, if this is
    /// the linker or a static executable that has one.
    pub fn linker_hook(&self) -> Option<Point> {
        // Neither needs a library, which spares reading the symbols of every other module.
        self.elf.dynamic_strings(object::elf::DT_NEEDED).is_empty().then(|| self.hook("_dl_debug_state"))?
    }

    fn is_static(&self) -> bool {
        self.is_main && self.elf.interpreter().is_none()
    }

    fn hook(&self, name: &str) -> Option<Point> {
        let Symbol { address, .. } = if self.is_static() { self.elf.symbol(name) } else { self.elf.exported(name) }?;
        Some(Point::reached(code::after_endbr(&self.elf, address)))
    }
}
