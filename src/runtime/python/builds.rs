//! Which Python a process has, from its files alone.

use super::offsets::RELEASES;
use crate::elf::Module;

/// An interpreter that the library can run in.
#[derive(Clone, Copy)]
pub struct Build<'a> {
    /// The module that holds its code.
    pub home: &'a Module,
    /// The `N` of 3.N.
    pub minor: u64,
}

impl Build<'_> {
    /// Gives `None` if there is no Python among `modules`, and an error that names one which is not supported.
    pub fn of(modules: &[Module]) -> Option<Result<Build<'_>, String>> {
        const CANDIDATE: u8 = 0xc0;
        let is_likely = |it: &&Module| it.is_main || it.name.starts_with("libpy");
        let exporting = |symbol| modules.iter().filter(is_likely).find(|it| it.elf.exported(symbol).is_some());
        let (oldest, newest) = RELEASES.into_inner();
        let refuse = |what: String, home: &Module| {
            let path = home.path.display();
            Some(Err(format!(
                "{path} is {what}; rdtrace probes the default builds of CPython 3.{oldest} to 3.{newest}"
            )))
        };
        let Some(home) = exporting("Py_GetVersion") else {
            return refuse("PyPy".into(), exporting("PyPy_GetVersion")?);
        };
        let version = home.elf.exported("Py_Version").map(|symbol| home.elf.bytes(symbol.address, 4));
        let Some(&[level, micro, minor, major]) = version else {
            return refuse(format!("a CPython older than 3.{oldest}"), home);
        };
        let has = |symbol| home.elf.exported(symbol).is_some();
        let kind = match () {
            _ if major != 3 || !RELEASES.contains(&minor.into()) => "",
            _ if level < CANDIDATE => "an alpha or beta release of ",
            _ if has("_Py_DecRefShared") => "a free-threaded build of ",
            _ if has("PyModule_Create2TraceRefs") => "a build `--with-trace-refs` of ",
            _ => return Some(Ok(Build { home, minor: minor.into() })),
        };
        refuse(format!("{kind}CPython {major}.{minor}.{micro}"), home)
    }
}
