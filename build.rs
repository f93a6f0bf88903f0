//! Compiles the agent, the image that runs the VM inside a target, for the library to embed.

use std::env::{var, var_os};
use std::path::Path;
use std::process::Command;

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-type=cdylib",
    "--crate-name=agent",
    "--cfg=rdtrace_agent",
    "-Copt-level=3",
    "-Cpanic=abort",
    "-Clto=fat",
    "-Ccodegen-units=1",
    "-Cstrip=debuginfo",
    // The entry saves no vector register, so none may be used.
    "-Cllvm-args=-force-attribute=noimplicitfloat",
    "-Cno-vectorize-loops",
    // The agent's loops run only a few times, so unrolling them costs more in set-up than it saves.
    "-Cllvm-args=-unroll-runtime=false",
    "-Cno-vectorize-slp",
    // Otherwise the cost of a short firing moves by a tenth with any change to the code before its handler.
    "-Cllvm-args=-align-all-functions=6",
    "-Clink-arg=-nostdlib",
    // Nothing is linked at run time, and a path that could panic ends in a symbol that is never defined.
    "-Clink-arg=-Wl,--no-undefined,-e,rdtrace_enter",
];

fn main() {
    for source in [
        "src/agent",
        "src/vm",
        "src/unwind/cache",
        "src/arch/x86_64/abi.rs",
        "src/arch/x86_64/calls",
        "src/arch/x86_64/resident",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
    println!("cargo::rustc-check-cfg=cfg(rdtrace_agent, fuzzing)");
    let target = var("TARGET").expect("cargo sets TARGET");
    if !(target.starts_with("x86_64-") && target.contains("-linux-")) {
        return println!("cargo::error=rdtrace runs on x86-64 Linux only, and the target is {target}");
    }
    let image = Path::new(&var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("agent.so");
    let mut rustc = Command::new(var_os("RUSTC").expect("cargo sets RUSTC"));
    let status = rustc.args(FLAGS).args(["--target", &target, "src/agent/root.rs", "-o"]).arg(image).status();
    assert!(status.is_ok_and(|status| status.success()), "the agent did not compile");
}
