//! The `rdtrace` command.

fn main() -> std::process::ExitCode {
    rdtrace::cli::main()
}
