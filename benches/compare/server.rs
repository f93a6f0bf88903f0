//! nginx and Redis, each with a client that loads it. A server is the benchmark's own, and listens on loopback only.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::common::*;

/// A program that `scripts/test --bench` has unpacked, or one that is installed.
pub fn program(name: &'static str) -> Result<PathBuf, &'static str> {
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../servers");
    let folders = [unpacked.join("usr/sbin"), unpacked.join("usr/bin"), "/usr/sbin".into()];
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut files = folders.into_iter().chain(std::env::split_paths(&path)).map(|folder| folder.join(name));
    files.find(|file| file.exists()).ok_or(name)
}

pub type Prepare<'a> = &'a dyn Fn(Cmd) -> Cmd;

/// What a run of the client has measured.
pub struct Load {
    pub requests: u64,
    pub per_second: f64,
}

/// A running server, shut down when dropped.
pub struct Server {
    process: Option<Process>,
    /// A copy of its program, so that a uprobe reaches no other process.
    pub file: PathBuf,
    client: Cmd,
    read: fn(&str) -> Option<Load>,
    _folder: TempDir,
}

impl Server {
    /// `arguments` is given the server's folder and port. `prepare` can add to the server's command.
    fn start(
        [name, client]: [&'static str; 2],
        arguments: impl FnOnce(&Path, u16) -> [String; 2],
        read: fn(&str) -> Option<Load>,
        prepare: Prepare,
    ) -> Result<Server, &'static str> {
        let (original, client, folder) = (program(name)?, program(client)?, scratch());
        let (file, port) =
            (folder.path().join(name), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        fs::copy(original, &file).unwrap();
        let [own, clients] = arguments(folder.path(), port);
        let process = prepare(command(&file)).args(own.split(' ')).current_dir(&folder).spawn();
        wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Ok(Server {
            process: Some(process),
            file,
            client: command(client).args(clients.split(' ')),
            read,
            _folder: folder,
        })
    }

    pub fn nginx(workers: usize, connections: u64, prepare: Prepare) -> Result<Server, &'static str> {
        let arguments = |folder: &Path, port| {
            let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path temp;"));
            let server = format!("listen 127.0.0.1:{port} reuseport; location / {{ return 200 hello; }}");
            let http = format!("access_log off; keepalive_requests 1000000; {} server {{ {server} }}", paths.concat());
            let all = format!("daemon off; pid pid; worker_processes {workers}; events {{}} http {{ {http} }}");
            fs::write(folder.join("nginx.conf"), all).unwrap();
            [
                format!("-e stderr -p {} -c nginx.conf", folder.display()),
                format!("-t1 -c{connections} -d1s http://127.0.0.1:{port}/"),
            ]
        };
        let read = |report: &str| {
            let requests = report.split_once(" requests in")?.0.split_whitespace().last()?.parse().ok()?;
            let per_second = report.split_once("Requests/sec:")?.1.split_whitespace().next()?.parse().ok()?;
            (!report.contains("Non-2xx") && !report.contains("errors")).then_some(Load { requests, per_second })
        };
        let server = Server::start(["nginx", "wrk"], arguments, read, prepare)?;
        wait_until("nginx has its workers", || server.process().children().len() == workers);
        Ok(server)
    }

    /// `options` are further ones for the client.
    pub fn redis(connections: u64, options: &str, prepare: Prepare) -> Result<Server, &'static str> {
        const REQUESTS: u64 = 50_000;
        let arguments = |_: &Path, port| {
            [
                format!("--bind 127.0.0.1 --port {port} --save "),
                format!("-h 127.0.0.1 -p {port} -c {connections} -n {REQUESTS} -t set --csv{options}"),
            ]
        };
        let read = |report: &str| {
            let per_second = report.split_once("\"SET\",\"")?.1.split('"').next()?.parse().ok()?;
            Some(Load { requests: REQUESTS, per_second })
        };
        Server::start(["redis-server", "redis-benchmark"], arguments, read, prepare)
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn load(&self) -> Load {
        let out = self.client.clone().run();
        (self.read)(out.success()).unwrap_or_else(|| panic!("{out:?}"))
    }
}

impl Drop for Server {
    /// A kill would leave nginx's workers running.
    fn drop(&mut self) {
        let process = self.process.take().unwrap();
        process.signal(Signal::SIGTERM);
        process.finish();
    }
}
