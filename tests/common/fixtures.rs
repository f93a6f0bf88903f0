//! Programs built from `tests/fixtures/`. They are cached by content, where an unprivileged user can run them.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::command::{Cmd, command};

pub const GO_CACHE: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/go");

/// The path of a file in `tests/fixtures/`.
pub fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// An empty folder that any user may write to, removed when dropped.
pub fn scratch() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
    folder
}

fn hash(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

/// A folder that `fill` is called on once for each `key`. A new key replaces what the old one made.
fn cached(identity: impl Hash, key: impl Hash, fill: impl FnOnce(&Path)) -> PathBuf {
    let uid = nix::unistd::geteuid().as_raw();
    let root = std::env::temp_dir().join(format!("rdtrace-tests-{uid}-{:x}", hash(env!("CARGO_TARGET_TMPDIR"))));
    fs::create_dir_all(&root).unwrap();
    assert_eq!(fs::symlink_metadata(&root).unwrap().uid(), uid, "{root:?} belongs to another user");
    fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();

    let folder = root.join(format!("{:x}", hash(identity)));
    let lock = File::create(folder.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let (stamp, key) = (folder.with_extension("key"), hash(key).to_string());
    if !fs::read_to_string(&stamp).is_ok_and(|old| old == key) {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        fill(&folder);
        command("chmod").args(["-R", "a+rX"]).arg(&folder).run().success();
        fs::write(stamp, key).unwrap();
    }
    lock.unlock().unwrap();
    folder
}

/// A copy of the binary, as the checkout may be closed to other users.
pub(super) fn public_binary() -> PathBuf {
    let binary = env!("CARGO_BIN_EXE_rdtrace");
    let built = fs::metadata(binary).unwrap().modified().unwrap();
    // Copied by another process: a descriptor of ours, inherited by a concurrent fork, would make exec fail.
    cached(binary, built, |folder| _ = command("cp").arg(binary).arg(folder).run().success()).join("rdtrace")
}

/// The contents of a fixture and of the headers beside it.
fn contents(source: &Path) -> Vec<Vec<u8>> {
    let beside = fs::read_dir(source.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> = beside.filter(|path| path.extension().is_some_and(|end| end == "h")).collect();
    files.sort();
    files.push(source.to_owned());
    files.iter().map(|file| fs::read(file).unwrap_or_else(|error| panic!("{file:?}: {error}"))).collect()
}

/// Runs `COMPILER... -o OUTPUT SOURCE FLAGS...`, and gives the output's path. The output is named after the source:
/// `fire.c` gives `fire`, or `libfire.so` with `-shared`.
pub fn build(compiler: &[&str], name: &str, flags: &[&str]) -> String {
    let source = PathBuf::from(fixture(name));
    let stem = source.file_stem().unwrap().to_str().unwrap();
    let output = if flags.contains(&"-shared") { format!("lib{stem}.so") } else { stem.to_owned() };
    let folder = cached((compiler, name, flags), contents(&source), |folder| {
        let compile = command(compiler[0]).args(&compiler[1..]).arg("-o").arg(folder.join(&output));
        compile.arg(&source).args(flags).env("GOCACHE", GO_CACHE).run().success();
    });
    folder.join(output).to_str().unwrap().to_owned()
}

/// A C fixture, built with `-O2 -pthread` and then `flags`.
pub fn c(name: &str, flags: &[&str]) -> String {
    build(&["cc", "-O2", "-pthread"], name, flags)
}

/// A C++ fixture, built with `-O2 -pthread` and then `flags`.
pub fn cxx(name: &str, flags: &[&str]) -> String {
    build(&["c++", "-O2", "-pthread"], name, flags)
}

pub fn go(name: &str) -> String {
    build(&["go", "build"], name, &[])
}

/// Debian's Python, and those whose paths `RDTRACE_TEST_PYTHONS` lists with colons between.
pub fn pythons() -> Vec<String> {
    let more = std::env::var("RDTRACE_TEST_PYTHONS").unwrap_or_default();
    ["/usr/bin/python3"].into_iter().chain(more.split_terminator(':')).map(String::from).collect()
}

/// An installed JDK.
#[derive(Clone, Debug)]
pub struct Jdk {
    pub version: u32,
    pub home: PathBuf,
}

/// One of each version from 17 on that is installed, the oldest first. There is at least one.
pub fn jdks() -> Vec<Jdk> {
    jdks_with(Vec::new())
}

/// The same, with those whose folders `RDTRACE_TEST_JDKS` lists. Those need not have been built with probes.
pub fn every_jdk() -> Vec<Jdk> {
    jdks_with(std::env::var_os("RDTRACE_TEST_JDKS").iter().flat_map(std::env::split_paths).collect())
}

fn jdks_with(others: Vec<PathBuf>) -> Vec<Jdk> {
    let jdk = |home: PathBuf| {
        let release = fs::read_to_string(home.join("release")).ok()?;
        let version = release.split_once("JAVA_VERSION=\"")?.1.split(['.', '"', '-']).next()?.parse().ok()?;
        (version >= 17 && home.join("bin/javac").exists()).then(|| Jdk { version, home: home.canonicalize().unwrap() })
    };
    let homes = fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten();
    let mut jdks: Vec<_> = homes.map(|entry| entry.path()).chain(others).filter_map(jdk).collect();
    jdks.sort_by_key(|jdk| jdk.version);
    jdks.dedup_by_key(|jdk| jdk.version);
    assert!(!jdks.is_empty(), "there is no JDK: scripts/test installs one");
    jdks
}

impl Jdk {
    pub fn has_probes(&self) -> bool {
        command("readelf").arg("-n").arg(self.home.join("lib/server/libjvm.so")).run().success().contains("stapsdt")
    }

    /// The path of one of its programs, such as `java` or `jstack`.
    pub fn tool(&self, name: &str) -> String {
        format!("{}/bin/{name}", self.home.display())
    }

    /// The words of `java FLAGS... -cp CLASSES Main` for the fixture `Main.java`.
    pub fn argv(&self, name: &str, flags: &[&str]) -> Vec<String> {
        let source = PathBuf::from(fixture(name));
        let classes = cached((name, "-g"), contents(&source), |folder| {
            command(jdks()[0].tool("javac"))
                .args(["-g", "-encoding", "UTF-8", "-d"])
                .arg(folder)
                .arg(&source)
                .run()
                .success();
        });
        let (java, class) = (self.tool("java"), source.file_stem().unwrap().to_str().unwrap());
        [&[&*java], flags, &["-cp", classes.to_str().unwrap(), class]].concat().into_iter().map(String::from).collect()
    }

    /// [`Jdk::argv`] as a command.
    pub fn command(&self, name: &str, flags: &[&str]) -> Cmd {
        let argv = self.argv(name, flags);
        command(&argv[0]).args(&argv[1..])
    }
}
