//! `-C`: the system's `cpp`. This is the only I/O in the front end.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use bstr::ByteSlice;

use super::limits::MAX_SCRIPT_BYTES;
use super::source::Source;

/// DTrace's own macros. Without `__GNUC__`, system headers keep to the C that D can read, and a script is free to call
/// a variable `linux` or `unix`.
const PREDEFINED: [&str; 10] = [
    "-xc",
    "-std=gnu99",
    "-U__GNUC__",
    "-Ulinux",
    "-Uunix",
    "-D__SVR4=1",
    "-D__SUNW_D=1",
    "-D__SUNW_D_64=1",
    "-D__SUNW_D_VERSION=0x02000000",
    "-D__RDTRACE__=1",
];

impl Source {
    /// The same script after the system's `cpp`, run with `arguments` (`-DX=1`, `-UX`, `-Idir`). The error is ready to
    /// print.
    pub fn preprocess(&self, arguments: &[String]) -> Result<Source, String> {
        let mut command = Command::new("cpp");
        command.args(PREDEFINED).arg("-w").args(arguments);
        if let Some(folder) = Path::new(self.name()).parent().filter(|folder| !folder.as_os_str().is_empty()) {
            command.arg("-iquote").arg(folder);
        }
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn())
            .map_err(|error| format!("cannot run `cpp` for -C: {error}; install a C preprocessor (package `cpp`)"))?;

        let mut body = self.bytes();
        if body.starts_with(b"#!") {
            body = &body[body.find_byte(b'\n').unwrap_or(body.len())..];
        }
        let marker = format!("#line 1 \"{}\"\n", self.name().replace(['"', '\\', '\n'], "?"));
        let (Some(mut stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three were piped")
        };
        let (output, complaints) = std::thread::scope(|scope| {
            // A write fails only if cpp has gone, and then its status tells.
            scope.spawn(move || stdin.write_all(marker.as_bytes()).and_then(|()| stdin.write_all(body)));
            let complaints = scope.spawn(|| read_at_most(stderr, 1 << 14));
            (read_at_most(stdout, MAX_SCRIPT_BYTES + 1), complaints.join().unwrap_or_default())
        });
        let succeeded = child.wait().is_ok_and(|status| status.success());
        if output.len() > MAX_SCRIPT_BYTES {
            Err(format!("{} grows past the limit of {} MB in `cpp`", self.name(), MAX_SCRIPT_BYTES >> 20))
        } else if succeeded {
            Ok(self.preprocessed(output))
        } else {
            let complaints: Vec<String> = complaints.lines().map(super::diagnostic::printable).collect();
            Err(format!("the preprocessor failed on {}:\n{}", self.name(), complaints.join("\n")))
        }
    }
}

/// Closes the pipe at `limit`, which ends a `cpp` that has more to say.
fn read_at_most(pipe: impl Read, limit: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = pipe.take(limit as u64).read_to_end(&mut bytes);
    bytes
}
