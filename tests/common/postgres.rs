//! A PostgreSQL server of the test's own: unprivileged, on a unix socket in a temporary folder, with no TCP port.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::command::{Cmd, command};
use super::fixtures::scratch;
use super::process::Process;

/// A running server, shut down when dropped.
pub struct Postgres {
    postmaster: Option<Process>,
    folder: TempDir,
}

/// The path of one of the oldest installed PostgreSQL's programs.
pub fn postgres_program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is missing: scripts/test installs it");
    versions.flatten().map(|version| version.path().join("bin").join(name)).filter(|path| path.exists()).min().unwrap()
}

impl Postgres {
    pub fn start() -> Postgres {
        let folder = scratch();
        let data = folder.path().join("data");
        let options = ["--no-sync", "--no-locale", "--encoding=UTF8", "--auth=trust", "--username=postgres"];
        command(postgres_program("initdb")).args(options).arg(&data).unprivileged().run().success();
        let settings = ["--listen_addresses=", "--port=5432", "--fsync=off", "--autovacuum=off", "--jit=off"];
        let server = command(postgres_program("postgres")).arg("-D").arg(&data).arg("-k").arg(folder.path());
        let mut postmaster = server.args(settings).unprivileged().spawn();
        postmaster.wait_for_stderr("ready to accept connections");
        Postgres { postmaster: Some(postmaster), folder }
    }

    /// The postmaster's pid.
    pub fn pid(&self) -> i32 {
        self.postmaster.as_ref().unwrap().pid()
    }

    /// One of PostgreSQL's clients, such as `pgbench`, aimed at this server.
    pub fn client(&self, name: &str) -> Cmd {
        let client = command(postgres_program(name)).env("PGHOST", self.folder.path()).env("PGPORT", "5432");
        client.env("PGUSER", "postgres").env("PGDATABASE", "postgres")
    }

    /// A `psql` that prints bare values.
    pub fn psql(&self) -> Cmd {
        self.client("psql").args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"])
    }

    /// Runs SQL in a connection of its own, and gives what it printed.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.psql().args(["--command", sql]).run().success().trim_end().to_owned()
    }
}

impl Drop for Postgres {
    /// An immediate shutdown, unlike a kill, ends the backends and frees the shared memory.
    fn drop(&mut self) {
        let mut postmaster = self.postmaster.take().unwrap();
        if postmaster.is_running() {
            postmaster.signal(Signal::SIGQUIT);
            postmaster.finish();
        }
    }
}
