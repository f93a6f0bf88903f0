//! Finds the C library's `errno`, which is what `errno` means in a probe in a program's own code.

use crate::arch::code::Code;
use crate::elf::Module;
use crate::os::memory::Memory;

const LOCATOR: &str = "__errno_location";

/// Where `errno` lies from the thread pointer in a process that has these modules. It is 0 while the C library has yet to
/// be loaded and relocated.
pub fn errno_offset<'a>(modules: impl Iterator<Item = &'a Module>, memory: Memory) -> Result<u64, String> {
    for module in modules {
        let is_static = module.is_main && module.elf.interpreter().is_none();
        if !is_static && !module.names().any(|name| name == "libc") {
            continue;
        }
        let load = |address| memory.word(module.address(address).0);
        let by_function = || Code::new(&module.elf).thread_offset(module.elf.symbol(LOCATOR)?.address, load);
        // A static program that does not use `errno` itself lacks the function.
        let by_variable = || {
            let place = *module.elf.thread_locals("errno").first().filter(|_| is_static)?;
            Some(place.wrapping_add(module.elf.thread_block_offset()?))
        };
        return by_function().or_else(by_variable).ok_or_else(|| {
            let path = module.path.display();
            format!("{path} has no C library, or is stripped; take the error from a `syscall:::return` probe")
        });
    }
    Ok(0)
}
