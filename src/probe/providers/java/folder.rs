//! The folder in a JVM's file system that holds the library and the helper's socket.
//!
//! It is `.rdtrace-UID` in the first temporary folder from which code may be loaded. The library stays there: a JVM
//! refuses to start if `JAVA_TOOL_OPTIONS` names one that has gone, and the daemons of a command can outlive rdtrace.
//! The file system may be a container's, so each folder is held open, and no link in it is followed out of it.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::statvfs::{FsFlags, fstatvfs};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/rdtrace_java.so"));
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);
const CANDIDATES: [&str; 3] = ["tmp", "var/tmp", "dev/shm"];

/// A JVM loads a library of one name only once, so each build of it has its own.
pub static LIBRARY_NAME: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    format!("librdtrace-java-{:08x}.so", hasher.finish() as u32)
});

/// What the names of this helper's sockets start with.
static STEM: LazyLock<String> = LazyLock::new(|| format!("{:016x}", RandomState::new().hash_one(0)));

/// The path by which `name` is reached in a folder that is held open.
pub fn within(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

pub fn open_path(path: &Path, flags: i32) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH | flags).open(path)
}

/// The root of a process's file system.
pub struct Root {
    folder: File,
    is_foreign: bool,
}

impl Root {
    pub fn of(pid: i32) -> io::Result<Root> {
        let folder = open_path(Path::new(&format!("/proc/{pid}/root")), libc::O_DIRECTORY)?;
        let (theirs, ours) = (folder.metadata()?, fs::metadata("/")?);
        Ok(Root { folder, is_foreign: (theirs.dev(), theirs.ino()) != (ours.dev(), ours.ino()) })
    }

    pub fn open(&self, path: &str) -> io::Result<File> {
        let flags = libc::O_DIRECTORY | if self.is_foreign { libc::O_NOFOLLOW } else { 0 };
        path.split('/').try_fold(self.folder.try_clone()?, |folder, name| open_path(&within(&folder, name), flags))
    }
}

pub struct Folder {
    held: File,
    /// As the JVM knows it.
    path: String,
}

impl Folder {
    /// Makes the folder for the user whom this thread acts as, and puts the library there.
    pub fn prepare(root: &Root) -> Result<Folder, String> {
        let mut errors = Vec::new();
        let attempt =
            |parent| Folder::under(root, parent).map_err(|error| errors.push(format!("/{parent}: {error}"))).ok();
        CANDIDATES.into_iter().find_map(attempt).ok_or_else(|| {
            format!(
                "there is no folder for the library that the JVM must load ({}); make one of these usable",
                errors.join(", ")
            )
        })
    }

    fn under(root: &Root, parent: &str) -> io::Result<Folder> {
        let (user, above) = (nix::unistd::geteuid().as_raw(), root.open(parent)?);
        if fstatvfs(&above)?.flags().contains(FsFlags::ST_NOEXEC) {
            return Err(io::Error::other("it is mounted with noexec"));
        }
        let name = format!(".rdtrace-{user}");
        let made = DirBuilder::new().mode(0o700).create(within(&above, &name));
        let held = open_path(&within(&above, &name), libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .map_err(|it| made.err().unwrap_or(it))?;
        let metadata = held.metadata()?;
        if metadata.uid() != user || metadata.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("another user can write to {name}")));
        }
        // A command may start its JVM as another user.
        fs::set_permissions(within(&held, "."), Permissions::from_mode(0o711))?;
        let folder = Folder { held, path: format!("/{parent}/{name}") };
        folder.sweep();
        folder.put_library()?;
        Ok(folder)
    }

    /// Removes the sockets and drafts of runs that were killed while they were attaching.
    fn sweep(&self) {
        for entry in fs::read_dir(within(&self.held, ".")).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(ABANDONED_AFTER) && entry.path().extension().is_none() {
                _ = fs::remove_file(entry.path());
            }
        }
    }

    fn put_library(&self) -> io::Result<()> {
        let (path, mut found) = (within(&self.held, &LIBRARY_NAME), Vec::new());
        let there =
            crate::elf::open_regular(&path).and_then(|it| it.take(LIBRARY.len() as u64 + 1).read_to_end(&mut found));
        if there.is_ok() && found == LIBRARY {
            return Ok(());
        }
        let draft = within(&self.held, &format!("{}-{}", *STEM, nix::unistd::gettid()));
        let mut file = File::create_new(&draft)?;
        let written = file.write_all(LIBRARY).and_then(|()| file.set_permissions(Permissions::from_mode(0o555)));
        // If another run has put it there meanwhile, a JVM may have mapped that one already.
        let placed =
            written.and_then(|()| if there.is_ok() { fs::rename(&draft, &path) } else { fs::hard_link(&draft, &path) });
        _ = fs::remove_file(&draft);
        placed.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
    }

    /// The library's path and its option, which it completes with the JVM's pid to find the socket.
    pub fn agent(&self) -> (String, String) {
        (format!("{}/{}", self.path, *LIBRARY_NAME), format!("{}/{}", self.path, *STEM))
    }

    /// The socket for the JVM that knows itself as `pid`, and the path by which to remove it.
    pub fn listen(&self, pid: i32) -> io::Result<(UnixListener, PathBuf)> {
        let path = within(&self.held, &format!("{}-{pid}", *STEM));
        _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        let handle = open_path(&path, libc::O_NOFOLLOW)?;
        fs::set_permissions(format!("/proc/self/fd/{}", handle.as_raw_fd()), Permissions::from_mode(0o666))?;
        Ok((socket, path))
    }
}

/// Whether a JVM that has these options will connect to this helper by itself.
pub fn is_expected(options: &str) -> bool {
    options.contains(&*STEM)
}
