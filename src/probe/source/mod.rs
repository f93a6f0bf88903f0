//! A program as its source has it, from DWARF: the variables at a site, the globals, and the types of both.
//!
//! The front asks for types, to check a script. The helper asks where the values are, and fills the holes of each clause
//! with the answer. A digest of the type goes from one to the other, so a value is never read as another build's type.

#![allow(non_upper_case_globals, reason = "the constants of DWARF have the names that it gives them")]

mod contents;
mod entry;
mod expression;
mod globals;
mod holes;
mod location;
mod members;
mod passed;
mod scope;
mod types;
mod variables;

use std::sync::{Arc, OnceLock};

pub use self::globals::{address_of, look_up};
pub use self::holes::{fill, shortfalls};
pub use self::location::LAST_VIEW;
pub use self::scope::{Call, Lack, Occasion, Scope};
use crate::elf::Module;
use crate::elf::dwarf::{self, Dwarf};
use crate::unwind::cfi::DebugFrames;

/// A module, with what the scopes in it share.
pub struct Program {
    pub module: Module,
    frames: OnceLock<DebugFrames>,
}

impl Program {
    pub fn new(module: &Module) -> Arc<Program> {
        Arc::new(Program { module: module.clone(), frames: OnceLock::new() })
    }

    pub fn dwarf(&self) -> Result<Arc<Dwarf>, Lack> {
        let dwarf = self.module.elf.dwarf().map_err(|error| self.trouble(&error))?;
        dwarf.ok_or_else(|| Lack::Undescribed(format!("{} has no DWARF; {}", self.module.name, self.remedy())))
    }

    pub fn trouble(&self, error: &dwarf::Error) -> Lack {
        Lack::Unreadable(format!("cannot read {}: {error}", self.module.name))
    }

    /// What would give the module its DWARF.
    fn remedy(&self) -> String {
        let Module { elf, name, path, .. } = &self.module;
        let id: String = elf.build_id().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
        let is_packaged = ["/usr", "/lib", "/bin", "/sbin"].iter().any(|folder| path.starts_with(folder));
        match name.as_str() {
            "libc.so.6" | "libm.so.6" | crate::arch::elf::DYNAMIC_LINKER => {
                "install libc6-dbg on Debian or Ubuntu, or glibc-debuginfo on Fedora".into()
            }
            _ if is_packaged && !path.starts_with("/usr/local") && !id.is_empty() => format!(
                "install the -dbgsym or -debuginfo package of the package that has {}, or run `debuginfod-find \
                 debuginfo {id}`",
                path.display()
            ),
            _ if elf.is_go() => "build it without -w and -s in its -ldflags".into(),
            _ => "build it with -g, or with `debug = true` in Cargo's profile, and do not strip it".into(),
        }
    }
}
