//! The `rdtrace` command. It is a crate of its own, so it can use only the library's public face.

#![deny(unsafe_code)]

mod cli;
mod repl;
mod signature;

fn main() -> std::process::ExitCode {
    cli::main()
}
