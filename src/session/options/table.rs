//! Every option, in one table that serves `-x`, `#pragma D option` and `setopt`.

use super::kind::Kind::{Choice, Flag, Ignored, Number, Rate, Refused, Text, Version};
use super::kind::{ANY, Kind};
use crate::output::delivery::Policy;
use crate::tracer::Engine;
use crate::vm;

const IGNORED_NUMBER: Kind = Number(0, ANY, |_, _| ());
pub(super) const MAX_STACK_INDENT: u64 = 1024;
const MAX_FRAMES: u64 = 1 << 16;

/// The options that `setopt` can change.
pub(super) const LIVE: &[(&str, Kind)] = &[
    ("agghist", Flag(|it, on| it.style.agghist = on)),
    ("aggpack", Flag(|it, on| it.style.aggpack = on)),
    ("aggrate", Rate),
    ("aggskipzero", Flag(|it, on| it.style.aggskipzero = on)),
    ("aggsortkey", Flag(|it, on| it.style.aggsortkey = on)),
    ("aggsortkeypos", Number(0, ANY, |it, at| it.style.aggsortkeypos = at as usize)),
    ("aggsortpos", Number(0, ANY, |it, at| it.style.aggsortpos = at as usize)),
    ("aggsortrev", Flag(|it, on| it.style.aggsortrev = on)),
    ("aggzoom", Flag(|it, on| it.style.aggzoom = on)),
    ("encoding", Choice(&["ascii", "utf8"], |it, at| it.style.utf8 = Some(at == 1))),
    ("flowindent", Flag(|it, on| it.style.flowindent = on)),
    ("hottest", Number(0, ANY, |it, count| it.style.hottest = Some(count as usize))),
    ("printsize", IGNORED_NUMBER),
    ("quiet", Flag(|it, on| it.style.quiet = on)),
    ("quietresize", Flag(|_, _| ())),
    ("rawbytes", Flag(|it, on| it.style.rawbytes = on)),
    ("stackindent", Number(0, MAX_STACK_INDENT, |it, width| it.style.stackindent = Some(width as usize))),
    ("switchrate", Rate),
];

/// The options that bear on compiling and enabling.
pub(super) const FIXED: &[(&str, Kind)] = &[
    ("aggpercpu", Ignored),
    ("aggsize", Number(0, ANY, |it, size| it.buffers.aggsize = Some(size))),
    ("amin", Ignored),
    ("argref", Flag(|it, on| it.argref = on)),
    ("bpflog", Ignored),
    ("bpflogsize", IGNORED_NUMBER),
    ("btfpath", Ignored),
    (
        "bufpolicy",
        Choice(&["switch", "fill", "ring"], |it, at| {
            it.buffers.policy = [Policy::Switch, Policy::Fill, Policy::Ring][at]
        }),
    ),
    ("bufresize", Choice(&["auto", "manual"], |_, _| ())),
    ("bufsize", Number(1, ANY, |it, size| it.buffers.bufsize = Some(size))),
    ("cleanrate", Rate),
    ("core", Ignored),
    ("cpp", Flag(|it, on| it.cpp = on)),
    ("cppargs", Text(|it, words| it.cpp_arguments.extend(words.split_whitespace().map(String::from)))),
    ("cpphdrs", Flag(|it, on| it.cpp_arguments.extend(on.then(|| "-H".into())))),
    ("cpppath", Ignored),
    ("cpu", Refused("use a predicate such as `/cpu == 0/`")),
    ("ctfpath", Ignored),
    ("ctypes", Ignored),
    ("debug", Ignored),
    ("debugassert", Ignored),
    ("defaultarg", Text(|it, text| it.defaultarg = Some(text.into()))),
    ("defaultargs", Flag(|it, on| it.defaultargs = on)),
    ("define", Text(|it, name| it.cpp_arguments.push(format!("-D{name}")))),
    ("destructive", Flag(|it, on| it.destructive = on)),
    ("disasm", Ignored),
    ("droptags", Ignored),
    ("dtypes", Ignored),
    ("dynvarsize", Number(0, ANY, |it, size| it.dynvarsize = Some(size))),
    ("empty", Flag(|it, on| it.empty = on)),
    (
        "engine",
        Choice(&["auto", "jump", "breakpoint"], |it, at| {
            it.engine = [Engine::Auto, Engine::Jump, Engine::Breakpoint][at]
        }),
    ),
    ("errtags", Flag(|it, on| it.errtags = on)),
    ("evaltime", Choice(&["exec", "preinit", "postinit", "main"], |_, _| ())),
    ("grabanon", Ignored),
    ("hideruntime", Flag(|it, on| it.hideruntime = on)),
    ("incdir", Text(|it, folder| it.cpp_arguments.push(format!("-I{folder}")))),
    ("iregs", IGNORED_NUMBER),
    ("jstackframes", Number(1, MAX_FRAMES, |it, frames| it.jstackframes = Some(frames as u32))),
    ("jstackstrsize", IGNORED_NUMBER),
    ("kdefs", Ignored),
    ("knodefs", Ignored),
    ("late", Choice(&["dynamic", "static"], |_, _| ())),
    ("lazyload", Ignored),
    ("ldpath", Ignored),
    ("libdir", Text(|it, folder| it.libdirs.push(folder.into()))),
    ("linkmode", Choice(&["dynamic", "kernel", "primary", "static"], |_, _| ())),
    ("linknommap", Ignored),
    ("linktype", Choice(&["dof", "elf"], |_, _| ())),
    ("lockmem", Ignored),
    ("maxframes", IGNORED_NUMBER),
    ("modpath", Ignored),
    ("nolibs", Ignored),
    ("noresolve", Ignored),
    ("nspec", Number(0, vm::SPECULATIONS as u64, |it, count| it.nspec = Some(count as u32))),
    ("oformat", Text(|it, name| it.oformat = Some(name.into()))),
    ("pcapsize", IGNORED_NUMBER),
    ("pgmax", IGNORED_NUMBER),
    ("preallocate", IGNORED_NUMBER),
    ("procfspath", Ignored),
    ("pspec", Flag(|it, on| it.pspec = on)),
    ("scratchsize", Number(0, vm::ALLOCA_BYTES as u64, |it, size| it.scratchsize = Some(size as u32))),
    ("setenv", Text(|it, setting| it.setenv.push(setting.into()))),
    ("specsize", Number(0, ANY, |it, size| it.buffers.specsize = Some(size))),
    ("stackframes", IGNORED_NUMBER),
    ("stacklines", Flag(|it, on| it.stacklines = on)),
    ("statusrate", Rate),
    (
        "stdc",
        Choice(&["s", "a", "c", "t"], |it, at| it.cpp_arguments.extend((at == 0).then(|| "-traditional-cpp".into()))),
    ),
    ("strip", Ignored),
    ("strsize", Number(1, vm::MAX_STRSIZE as u64, |it, size| it.strsize = Some(size as u32))),
    ("syslibdir", Ignored),
    ("sysslice", Ignored),
    ("temporal", Ignored),
    ("tree", IGNORED_NUMBER),
    ("tregs", IGNORED_NUMBER),
    ("udefs", Ignored),
    ("undef", Text(|it, name| it.cpp_arguments.push(format!("-U{name}")))),
    ("unodefs", Ignored),
    ("unsetenv", Text(|it, name| it.setenv.push(name.into()))),
    ("useruid", Ignored),
    ("ustackframes", Number(1, MAX_FRAMES, |it, frames| it.ustackframes = Some(frames as u32))),
    ("verbose", Flag(|it, on| it.verbose = on)),
    ("version", Version),
    ("zdefs", Flag(|it, on| it.zdefs = on)),
];

/// The options that have done their work before a script's pragmas are read.
pub(super) const EARLY: [&str; 5] = ["define", "libdir", "setenv", "undef", "unsetenv"];
