//! The debug log that `RDTRACE_LOG=FILE` asks for, which both processes append to.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::now;

/// Whether the logger is rdtrace's own, and not that of a program which uses the library.
static IS_OURS: AtomicBool = AtomicBool::new(false);

/// Opens the file for each line, since the helper closes the descriptors that it inherits.
struct Appender(PathBuf);

impl Write for Appender {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        File::options().create(true).append(true).open(&self.0)?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the log if it is asked for, unless there is a logger already. Fails if its file cannot be written.
pub fn start() -> Result<(), String> {
    let Some(path) = std::env::var_os("RDTRACE_LOG").filter(|path| !path.is_empty()) else { return Ok(()) };
    let mut appender = Appender(std::path::absolute(&path).unwrap_or(path.into()));
    let refusal =
        |error, path: &PathBuf| format!("cannot write the log {path:?}: {error}; change or unset RDTRACE_LOG");
    appender.write(&[]).map_err(|error| refusal(error, &appender.0))?;
    let started = env_logger::Builder::new()
        .filter_module(env!("CARGO_CRATE_NAME"), log::LevelFilter::Debug)
        .target(env_logger::Target::Pipe(Box::new(appender)))
        .format(|out, record| {
            let (seconds, pid) = (now() as f64 / 1e9, std::process::id());
            writeln!(out, "{seconds:.6} {pid} {} {}: {}", record.level(), record.target(), record.args())
        })
        .try_init();
    IS_OURS.fetch_or(started.is_ok(), Relaxed);
    Ok(())
}

/// Silences another program's logger in the helper, where it could write to the terminal or to a closed descriptor.
pub fn after_fork() {
    if !IS_OURS.load(Relaxed) {
        log::set_max_level(log::LevelFilter::Off);
    }
}
