//! What can be known without a traced process: the modules that a program would load, and which processes exist.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use hashbrown::HashSet;
use nix::unistd::{AccessFlags, access};
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH};

use super::files::open_regular;
use super::{Elf, Error, Files, Module, Modules};

const SYSTEM_DIRECTORIES: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];
/// The kernel's limit on scripts whose interpreter is a script.
const MOST_INTERPRETERS: usize = 4;

/// The file that a shell would run for the command `name`.
pub fn find_program(name: &OsStr) -> io::Result<PathBuf> {
    let runnable = |path: PathBuf| {
        access(&path, AccessFlags::X_OK)?;
        if path.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { Ok(path) }
    };
    if name.as_bytes().contains(&b'/') {
        return runnable(name.into());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let found = std::env::split_paths(&directories).find_map(|directory| runnable(directory.join(name)).ok());
    let remedy = if Path::new(name).is_file() { "; for the one in this directory, put `./` before it" } else { "" };
    found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, format!("there is no such command in PATH{remedy}")))
}

/// The program that `command` asks the dynamic linker to run, if it starts with the linker.
pub fn program_behind_linker(command: &[OsString]) -> Option<&OsString> {
    const WITH_VALUE: [&str; 7] = [
        "--library-path",
        "--preload",
        "--argv0",
        "--audit",
        "--inhibit-rpath",
        "--glibc-hwcaps-prepend",
        "--glibc-hwcaps-mask",
    ];
    let mut words = command.iter();
    let linker = words.next()?;
    Elf::open(&find_program(linker).ok()?).ok().filter(Elf::is_dynamic_linker)?;
    loop {
        match words.next()? {
            word if WITH_VALUE.iter().any(|option| word == option) => _ = words.next(),
            word if word.as_bytes().starts_with(b"--") => {}
            program => return Some(program),
        }
    }
}

impl Modules {
    /// The executable at `path`, or its interpreter if it is a script, and the libraries that it needs, as they would
    /// be at their linked addresses. Nothing is run.
    pub fn of_program(path: &Path) -> Result<Self, Error> {
        Files::default().program(path)
    }
}

impl Files {
    /// As [`Modules::of_program`]. What is learnt of the files serves the process that then loads them.
    pub fn program(&mut self, path: &Path) -> Result<Modules, Error> {
        let mut open = |path: &Path, is_main| {
            let path = fs::canonicalize(path).map_err(|source| Error::Read { path: path.into(), source })?;
            Ok::<_, Error>(Module::unloaded(self.preview(&path)?, path, is_main))
        };
        let program = std::iter::successors(Some(path.into()), |path: &PathBuf| interpreter(path));
        let main = open(&program.take(MOST_INTERPRETERS + 1).last().unwrap_or_default(), true)?;
        let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
        let linker = main.elf.interpreter().and_then(|path| open(path, false).ok());
        let mut loaded: Vec<_> = [main].into_iter().chain(linker).collect();
        // As in the linker, a name is looked up once.
        let (mut next, mut names) = (0, HashSet::new());
        while let Some(user) = loaded.get(next).cloned() {
            next += 1;
            let mut wanted: Vec<Vec<PathBuf>> = user
                .elf
                .dynamic_strings(DT_NEEDED)
                .iter()
                .filter(|name| names.insert(name.to_os_string()))
                .map(|name| candidates(name, &user, &loaded[0], &cache))
                .collect();
            // Java's launcher always loads the JVM, but by `dlopen`.
            if user.name == "libjli.so" {
                wanted
                    .push(["server/libjvm.so", "../server/libjvm.so"].map(|jvm| user.path.with_file_name(jvm)).into());
            }
            for library in wanted.iter().filter_map(|paths| paths.iter().find_map(|path| open(path, false).ok())) {
                if !loaded.iter().any(|known| known.path == library.path) {
                    loaded.push(library);
                }
            }
        }
        Ok(Modules { loaded, unreadable: Vec::new() })
    }
}

/// The program that a script's `#!` line names, seeing through `env`.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut line = Vec::new();
    BufReader::new(open_regular(script).ok()?.take(256)).read_until(b'\n', &mut line).ok()?;
    let mut words = line.strip_prefix(b"#!")?.fields().map(OsStr::from_bytes);
    let program = Path::new(words.next()?);
    if !program.ends_with("env") {
        return Some(program.into());
    }
    let name = words.find(|word| !word.as_bytes().starts_with(b"-") && !word.as_bytes().contains(&b'='))?;
    find_program(name).ok()
}

/// Where the dynamic linker looks for the library `name` that `user` needs, in order.
fn candidates(name: &OsStr, user: &Module, main: &Module, cache: &[u8]) -> Vec<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return vec![name.into()];
    }
    let listed = |module: &Module, tag| -> Vec<OsString> {
        let origin = module.path.parent().unwrap_or(&module.path).as_os_str().as_bytes();
        let expand = |list: &OsStr| list.as_bytes().replace("${ORIGIN}", origin).replace("$ORIGIN", origin);
        module.elf.dynamic_strings(tag).into_iter().map(|list| OsStr::from_bytes(&expand(list)).into()).collect()
    };
    let environment = Vec::from_iter(std::env::var_os("LD_LIBRARY_PATH"));
    let lists = [listed(user, DT_RPATH), listed(main, DT_RPATH), environment, listed(user, DT_RUNPATH)].concat();
    let ending = [b"/", name.as_bytes(), b"\0"].concat();
    let cached = cache.find_iter(&ending).map(|at| &cache[cache[..at].rfind_byte(0).map_or(0, |nul| nul + 1)..=at]);
    let cached = cached.map(|directory| Path::new(OsStr::from_bytes(directory)).join(name));
    (lists.iter().flat_map(std::env::split_paths).map(|directory| directory.join(name)))
        .chain(cached.filter(|path| path.is_absolute()))
        .chain(SYSTEM_DIRECTORIES.map(|directory| Path::new(directory).join(name)))
        .collect()
}
