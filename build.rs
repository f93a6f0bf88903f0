//! Compiles the images that run inside a target, for the library to embed: the agent, which runs the VM, and the
//! libraries that go into runtimes.

use std::env::{var, var_os};
use std::path::Path;
use std::process::Command;

struct Image {
    name: &'static str,
    root: &'static str,
    /// All that it is made from.
    sources: &'static [&'static str],
    flags: &'static [&'static str],
}

const FLAGS: &[&str] = &[
    "--edition=2024",
    "--crate-type=cdylib",
    "-Copt-level=3",
    "-Cpanic=abort",
    "-Clto=fat",
    "-Ccodegen-units=1",
    "-Cstrip=debuginfo",
    "-Clink-arg=-nostdlib",
];

const IMAGES: &[Image] = &[AGENT, JAVA, PYTHON];

const AGENT: Image = Image {
    name: "agent",
    root: "src/agent/root.rs",
    sources: &[
        "src/agent",
        "src/vm",
        "src/unwind/cache",
        "src/arch/x86_64/abi.rs",
        "src/arch/x86_64/calls",
        "src/arch/x86_64/resident",
    ],
    flags: &[
        "--cfg=rdtrace_agent",
        // The entry saves no vector register, so none may be used.
        "-Cllvm-args=-force-attribute=noimplicitfloat",
        "-Cno-vectorize-loops",
        // The agent's loops run only a few times, so unrolling them costs more in set-up than it saves.
        "-Cllvm-args=-unroll-runtime=false",
        "-Cno-vectorize-slp",
        // Otherwise the cost of a short firing moves by a tenth with any change to the code before its handler.
        "-Cllvm-args=-align-all-functions=6",
        // Nothing is linked at run time, and a path that could panic ends in a symbol that is never defined.
        "-Clink-arg=-Wl,--no-undefined,-e,rdtrace_enter",
    ],
};

const JAVA: Image = Image {
    name: "rdtrace_java",
    root: "src/probe/providers/java/library/root.rs",
    sources: &["src/probe/providers/java/library", "src/vm/fetched.rs", "src/arch/x86_64/sites.rs"],
    flags: &[],
};

const PYTHON: Image = Image {
    name: "python",
    root: "src/runtime/python/library/root.rs",
    sources: &["src/runtime/python/library", "src/vm/fetched.rs", "src/arch/x86_64"],
    flags: &[
        // Stacks are walked through it.
        "-Cforce-unwind-tables",
        // The helper loads it as it does the agent, and knows a copy again by its build id.
        "-Clink-arg=-Wl,--no-undefined,-Bsymbolic,--build-id",
    ],
};

fn main() {
    println!("cargo::rustc-check-cfg=cfg(rdtrace_agent, fuzzing)");
    let target = var("TARGET").expect("cargo sets TARGET");
    if !(target.starts_with("x86_64-") && target.contains("-linux-")) {
        return println!("cargo::error=rdtrace runs on x86-64 Linux only, and the target is {target}");
    }
    for Image { name, root, sources, flags } in IMAGES {
        sources.iter().for_each(|source| println!("cargo::rerun-if-changed={source}"));
        let image = Path::new(&var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(format!("{name}.so"));
        let mut rustc = Command::new(var_os("RUSTC").expect("cargo sets RUSTC"));
        rustc.args(FLAGS).args(*flags).args(["--crate-name", name, "--target", &target, root, "-o"]).arg(image);
        assert!(rustc.status().is_ok_and(|status| status.success()), "the image `{name}` did not compile");
    }
}
