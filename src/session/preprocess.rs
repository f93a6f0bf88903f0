//! `-C`: the system's `cpp`.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use bstr::ByteSlice;

use crate::lang::{MAX_SCRIPT_BYTES, Source};

/// DTrace's own macros, and a script is free to call a variable `linux` or `unix`.
///
/// It claims to be an old GCC, so that system headers keep to the C that D can read. If it claimed to be no GCC at
/// all, they would drop `packed` too.
const PREDEFINED: &[&str] = &[
    "-xc",
    "-std=gnu99",
    "-U__GNUC__",
    "-D__GNUC__=1",
    "-U__SIZEOF_INT128__",
    "-D__STDC_NO_VLA__=1",
    "-D__asm__(name)=",
    "-D__extension__=",
    "-D__signed__=signed",
    "-D__inline=",
    "-D__inline__=",
    "-Ulinux",
    "-Uunix",
    "-D__SVR4=1",
    "-D__SUNW_D=1",
    "-D__SUNW_D_64=1",
    "-D__SUNW_D_VERSION=0x02000000",
    "-D__RDTRACE__=1",
];

/// The same script after the system's `cpp`, run with `arguments` (`-DX=1`, `-UX`, `-Idir`). The error is ready to
/// print.
pub(super) fn preprocess(source: &Source, arguments: &[String]) -> Result<Source, String> {
    let mut command = Command::new("cpp");
    command.args(PREDEFINED).arg("-w").args(arguments);
    if let Some(folder) = Path::new(source.name()).parent().filter(|folder| !folder.as_os_str().is_empty()) {
        command.arg("-iquote").arg(folder);
    }
    let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn())
        .map_err(|error| format!("cannot run `cpp` for -C: {error}; install a C preprocessor (package `cpp`)"))?;

    let mut body = source.bytes();
    if body.starts_with(b"#!") {
        body = &body[body.find_byte(b'\n').unwrap_or(body.len())..];
    }
    let marker = format!("#line 1 \"{}\"\n", source.name().replace(['"', '\\', '\n'], "?"));
    let (Some(mut stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        unreachable!("all three were piped")
    };
    let (output, complaints) = std::thread::scope(|scope| {
        // A write fails only if cpp has gone, and then its exit status gives the reason.
        scope.spawn(move || stdin.write_all(marker.as_bytes()).and_then(|()| stdin.write_all(body)));
        let complaints = scope.spawn(|| read_at_most(stderr, 1 << 14));
        (read_at_most(stdout, MAX_SCRIPT_BYTES + 1), complaints.join().unwrap_or_default())
    });
    let succeeded = child.wait().is_ok_and(|status| status.success());
    if output.len() > MAX_SCRIPT_BYTES {
        Err(format!("{} grows past the limit of {} MB in `cpp`", source.name(), MAX_SCRIPT_BYTES >> 20))
    } else if succeeded {
        Ok(source.preprocessed(output))
    } else {
        Err(format!("the preprocessor failed on {}:\n{}", source.name(), complaints.trim_end().as_bstr()))
    }
}

/// Closes the pipe at `limit`, which ends a `cpp` that has more to say.
fn read_at_most(pipe: impl Read, limit: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = pipe.take(limit as u64).read_to_end(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lang::{Environment, Settings};

    #[test]
    fn the_preprocessor_keeps_the_users_lines() {
        let script = "#!/usr/bin/env rdtrace -Cs\n#include <stdint.h>\n#include <stdio.h>\n#include <stdlib.h>\n#include <signal.h>\n\
        #include <sys/socket.h>\n#include <netinet/in.h>\n#include <sys/stat.h>\n#define TWICE(x) ((x) + (x))\n\
        BEGIN { trace(TWICE(sizeof (struct sockaddr_in6))  +  missing); }\n";
        let source = preprocess(&Source::new("user.d", script), &[]).unwrap();
        let report = Environment::default().check(&source, &mut Settings::default()).unwrap_err().to_string();
        assert!(report.contains("user.d:10:55") && report.contains("10 │ BEGIN { trace(TWICE("), "{report}");
        assert!(preprocess(&Source::new("user.d", "\n#if\n"), &[]).unwrap_err().contains("user.d:2"));
    }
}
