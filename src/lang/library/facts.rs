//! The names by which scripts and preludes ask for a [`Fact`].

use super::functions::{Does, Function, Parameter};
use crate::lang::tree::Subroutine;
use crate::lang::types::Type;
use crate::vm::Fact;

/// Built-in strings that a script may declare for itself, as it may `fds`. Their names are too common to be reserved.
pub const VARIABLES: [(&str, Fact); 3] =
    [("cwd", Fact::WorkingFolder), ("root", Fact::RootFolder), ("threadname", Fact::ThreadName)];

/// `fds`, and the inline of `files.d` that stands for it.
pub const DESCRIPTORS: (&str, &str) = ("fds", "__fds");

const fn entry(name: &'static str, fact: Fact, parameters: &'static [Parameter]) -> Function {
    Function {
        name,
        does: Does::Subroutine(Subroutine::Fact(fact), Type::STRING),
        parameters,
        required: parameters.len(),
    }
}

const DESCRIPTOR: &[Parameter] = &[Parameter::Integer(Type::INT)];

/// The functions from which the preludes build `fds[]`, `curlwpsinfo` and `curpsinfo`.
pub const FUNCTIONS: &[Function] = &[
    entry("__fi_dirname", Fact::Folder, DESCRIPTOR),
    entry("__fi_fs", Fact::FileSystem, DESCRIPTOR),
    entry("__fi_local", Fact::LocalAddress, DESCRIPTOR),
    entry("__fi_mount", Fact::Mount, DESCRIPTOR),
    entry("__fi_name", Fact::FileName, DESCRIPTOR),
    entry("__fi_offset", Fact::Offset, DESCRIPTOR),
    entry("__fi_oflags", Fact::Flags, DESCRIPTOR),
    entry("__fi_pathname", Fact::Path, DESCRIPTOR),
    entry("__fi_peer", Fact::Peer, DESCRIPTOR),
    entry("__fi_protocol", Fact::Protocol, DESCRIPTOR),
    entry("__fi_remote", Fact::RemoteAddress, DESCRIPTOR),
    entry("__pr_cmdline", Fact::CommandLine, &[]),
    entry("__pr_deadlocked", Fact::Deadlocked, &[]),
    entry("__pr_holder", Fact::Holder, &[]),
    entry("__pr_holdername", Fact::HolderName, &[]),
    entry("__pr_lock", Fact::Lock, &[]),
    entry("__pr_name", Fact::ThreadName, &[]),
    entry("__pr_sname", Fact::State, &[]),
    entry("__pr_status", Fact::Status, &[]),
];
