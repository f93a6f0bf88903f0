//! Ctrl-C, `kill` and a hang-up end tracing in good order: `END` runs and the results are printed. SIGUSR1 asks for
//! the results so far.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rdtrace::Stopper;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// One keypress or `timeout` can arrive as several signals. After this long, another means "give up on the output".
const PATIENCE: Duration = Duration::from_secs(1);

/// Ends tracing when a signal asks for that. A prompt has its own use for Ctrl-C, and passes `false` for it.
pub(super) fn stop_on_signals(stopper: Stopper, on_ctrl_c: bool) -> io::Result<()> {
    let heeded = [on_ctrl_c.then_some(SIGINT), Some(SIGTERM), (!is_ignored(SIGHUP)).then_some(SIGHUP)];
    let mut signals = Signals::new(heeded.into_iter().flatten())?;
    thread::Builder::new().spawn(move || {
        let mut first = None;
        for signal in &mut signals {
            if first.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                // The helper process releases the targets.
                let _ = emulate_default_handler(signal);
            }
            stopper.stop();
        }
    })?;
    Ok(())
}

/// Gives a flag that each SIGUSR1 sets. The signal also wakes the session, so that the flag is seen at once.
pub(super) fn checkpoint_requests(stopper: Stopper) -> io::Result<Arc<AtomicBool>> {
    let (is_requested, mut signals) = (Arc::default(), Signals::new([SIGUSR1])?);
    let flag: Arc<AtomicBool> = Arc::clone(&is_requested);
    thread::Builder::new().spawn(move || {
        for _ in &mut signals {
            flag.store(true, SeqCst);
            stopper.wake();
        }
    })?;
    Ok(is_requested)
}

/// Whether the signal was ignored when rdtrace started, as SIGHUP is under `nohup`.
fn is_ignored(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
