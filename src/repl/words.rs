//! The words for counts and processes.

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A command that has not started has no name of its own yet.
pub fn processes(pids: &[i32], have_started: bool) -> String {
    let describe = |pid: &i32| match std::fs::read(format!("/proc/{pid}/comm")) {
        Ok(name) if have_started => format!("{pid} ({})", String::from_utf8_lossy(&name).trim_end().escape_debug()),
        _ if have_started => pid.to_string(),
        _ => format!("Process {pid}"),
    };
    pids.iter().map(describe).collect::<Vec<_>>().join(", ")
}
