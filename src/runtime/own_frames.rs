//! Leaving a runtime's own frames out of a stack, for `-x hideruntime`.

use super::RUNTIMES;
use crate::events::Frame;

/// The starts of the names under which glibc and musl are loaded.
const C_LIBRARY: [&str; 5] = ["libc.so", "libc-", "libpthread", "ld-musl", "ld-linux"];

/// Whether `frame` is native code in a module whose name starts with one of `names`.
pub(super) fn is_in(frame: &Frame, names: &[&str]) -> bool {
    let (Frame::Native { module, .. } | Frame::Unnamed { module, .. }) = frame else { return false };
    names.iter().any(|name| module.starts_with(name))
}

/// `frames` without those of the runtimes, and without those of the C library that a runtime has called or that have
/// started the thread. A stack with no Java or Python function in it, such as a collector's, stays whole.
pub fn without_own_frames(frames: &[Frame]) -> Vec<Frame> {
    if !frames.iter().any(|frame| matches!(frame, Frame::Java { .. } | Frame::Python { .. })) {
        return frames.to_vec();
    }
    let mut caller_is_shown = false;
    let is_shown = |frame: &&Frame| {
        let is_own = RUNTIMES.iter().any(|runtime| (runtime.is_own)(frame));
        let starts_program = matches!(frame, Frame::Native { function, .. } if &**function == "_start");
        caller_is_shown = !is_own && (caller_is_shown || !starts_program && !is_in(frame, &C_LIBRARY));
        caller_is_shown
    };
    let mut shown = Vec::from_iter(frames.iter().rev().filter(is_shown).cloned());
    shown.reverse();
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_c_library_stays_only_where_the_programs_own_code_has_called_it() {
        let frame = |name: &str| match name {
            "java" => Frame::Java { class: "Main".into(), method: "run".into(), place: None },
            module => Frame::Unnamed { module: module.into(), address: 0 },
        };
        let stack = |names: &str| Vec::from_iter(names.split(' ').map(frame));
        for (whole, shown) in [
            ("libc.so.6 libc.so.6 libjvm.so [hotspot] java [hotspot] libjvm.so libc.so.6", "java"),
            ("libc.so.6 libnio.so java libjvm.so libc.so.6", "libc.so.6 libnio.so java"),
            ("libc.so.6 libjvm.so libc.so.6", "libc.so.6 libjvm.so libc.so.6"),
        ] {
            assert_eq!(without_own_frames(&stack(whole)), stack(shown));
        }
    }
}
