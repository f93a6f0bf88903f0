//! What tracing costs a server under load. Each server is the benchmark's own, and listens on loopback only.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::common::*;
use crate::measure::*;

const CONNECTIONS: u64 = 32;

struct Row {
    name: &'static str,
    /// Gives the name of a program that is missing.
    server: fn() -> Result<Server, &'static str>,
    d: &'static str,
    twin: &'static str,
    check: Check,
}

/// What a tracer's output must show.
enum Check {
    /// There is one count for each request, under one of these keys: D's and bpftrace's.
    Requests(&'static [&'static str]),
    /// Exactly so many blocks of this size are left, and they all come from one stack.
    Outstanding { blocks: u64, size: u64 },
}

const fn every_call(name: &'static str, server: fn() -> Result<Server, &'static str>, keys: &'static [&str]) -> Row {
    Row { name, server, d: CALL_LATENCY[0], twin: CALL_LATENCY[1], check: Check::Requests(keys) }
}

const ROWS: &[Row] = &[
    every_call("nginx, every system call timed", || Server::nginx(1), &["writev", "20"]),
    every_call("Redis, every system call timed", || Server::redis(""), &["write", "1"]),
    Row {
        name: "nginx's two workers, requests timed in `t[pid, arg0]`",
        server: || Server::nginx(2),
        d: r#"pid$target:a.out:ngx_http_process_request:entry { t[pid, arg0] = timestamp; }
            pid$target:a.out:ngx_http_free_request:entry /t[pid, arg0]/ {
                @["request"] = quantize(timestamp - t[pid, arg0]); t[pid, arg0] = 0;
            }"#,
        twin: r#"uprobe:FILE:ngx_http_process_request { @t[pid, arg0] = nsecs; }
            uprobe:FILE:ngx_http_free_request /@t[pid, arg0]/ {
                @["request"] = hist(nsecs - @t[pid, arg0]); delete(@t[pid, arg0]);
            }"#,
        check: Check::Requests(&["request"]),
    },
    Row {
        name: "Redis, outstanding `malloc`s by stack",
        server: || Server::redis(" -r 1000 -d 1000"),
        // These are the names under which Redis calls `malloc` and `free`.
        d: "pid$target:a.out:zmalloc:entry, pid$target:a.out:zmalloc_usable:entry {
                self->size = arg0; self->stack = ustack();
            }
            pid$target:a.out:zmalloc:return, pid$target:a.out:zmalloc_usable:return {
                stacks[arg1] = self->stack; sizes[arg1] = self->size; @[self->stack] = sum(self->size);
            }
            pid$target:a.out:zfree:entry /sizes[arg0]/ {
                @[stacks[arg0]] = sum(-sizes[arg0]); sizes[arg0] = 0; stacks[arg0] = 0;
            }",
        twin: "uprobe:FILE:zmalloc, uprobe:FILE:zmalloc_usable { @size[tid] = arg0; @stack[tid] = ustack; }
            uretprobe:FILE:zmalloc, uretprobe:FILE:zmalloc_usable {
                @stacks[retval] = @stack[tid]; @sizes[retval] = @size[tid]; @[@stack[tid]] = sum(@size[tid]);
            }
            uprobe:FILE:zfree /@sizes[arg0]/ {
                @[@stacks[arg0]] = sum(-@sizes[arg0]); delete(@sizes[arg0]); delete(@stacks[arg0]);
            }",
        // Each of 1000 keys ends with a value of 1000 bytes, to which Redis adds a header of five and a NUL.
        check: Check::Outstanding { blocks: 1000, size: 1006 },
    },
];

/// A program that `scripts/test --bench` has unpacked, or one that is installed.
fn program(name: &'static str) -> Result<PathBuf, &'static str> {
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join("../servers");
    let folders = [unpacked.join("usr/sbin"), unpacked.join("usr/bin"), "/usr/sbin".into()];
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut files = folders.into_iter().chain(std::env::split_paths(&path)).map(|folder| folder.join(name));
    files.find(|file| file.exists()).ok_or(name)
}

/// What a run of the client has measured.
struct Load {
    requests: u64,
    per_second: f64,
}

/// A running server, shut down when dropped.
struct Server {
    process: Option<Process>,
    /// A copy of its program, so that a uprobe reaches no other process.
    file: PathBuf,
    client: Cmd,
    read: fn(&str) -> Option<Load>,
    _folder: TempDir,
}

impl Server {
    /// `arguments` is given the server's folder and port.
    fn start(
        [name, client]: [&'static str; 2],
        arguments: impl FnOnce(&Path, u16) -> [String; 2],
        read: fn(&str) -> Option<Load>,
    ) -> Result<Server, &'static str> {
        let (original, client, folder) = (program(name)?, program(client)?, scratch());
        let (file, port) =
            (folder.path().join(name), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port());
        fs::copy(original, &file).unwrap();
        let [own, clients] = arguments(folder.path(), port);
        let process = command(&file).args(own.split(' ')).current_dir(&folder).spawn();
        wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Ok(Server {
            process: Some(process),
            file,
            client: command(client).args(clients.split(' ')),
            read,
            _folder: folder,
        })
    }

    fn nginx(workers: usize) -> Result<Server, &'static str> {
        let arguments = |folder: &Path, port| {
            let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path temp;"));
            let server = format!("listen 127.0.0.1:{port} reuseport; location / {{ return 200 hello; }}");
            let http = format!("access_log off; keepalive_requests 1000000; {} server {{ {server} }}", paths.concat());
            let all = format!("daemon off; pid pid; worker_processes {workers}; events {{}} http {{ {http} }}");
            fs::write(folder.join("nginx.conf"), all).unwrap();
            [
                format!("-e stderr -p {} -c nginx.conf", folder.display()),
                format!("-t1 -c{CONNECTIONS} -d1s http://127.0.0.1:{port}/"),
            ]
        };
        let server = Server::start(["nginx", "wrk"], arguments, |report| {
            let requests = report.split_once(" requests in")?.0.split_whitespace().last()?.parse().ok()?;
            let per_second = report.split_once("Requests/sec:")?.1.split_whitespace().next()?.parse().ok()?;
            (!report.contains("Non-2xx") && !report.contains("errors")).then_some(Load { requests, per_second })
        })?;
        wait_until("nginx has its workers", || server.process().children().len() == workers);
        Ok(server)
    }

    /// `options` are further ones for the client.
    fn redis(options: &str) -> Result<Server, &'static str> {
        const REQUESTS: u64 = 50_000;
        let arguments = |_: &Path, port| {
            [
                format!("--bind 127.0.0.1 --port {port} --save "),
                format!("-h 127.0.0.1 -p {port} -c {CONNECTIONS} -n {REQUESTS} -t set --csv{options}"),
            ]
        };
        Server::start(["redis-server", "redis-benchmark"], arguments, |report| {
            let per_second = report.split_once("\"SET\",\"")?.1.split('"').next()?.parse().ok()?;
            Some(Load { requests: REQUESTS, per_second })
        })
    }

    fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    fn load(&self) -> Load {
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

/// The requests that a server answers in a second under `tracer`.
fn traced_rate(row: &Row, server: &Server, tracer: Tracer) -> f64 {
    let tracing = Tracing::start(tracer, server.process(), &server.file.to_string_lossy());
    let Load { requests, per_second } = server.load();
    let output = tracing.finish();
    let is_right = match row.check {
        // Each connection may have a request under way at the end, and a client may ask for the server's settings.
        Check::Requests(keys) => (requests..=requests + 2 * CONNECTIONS).contains(&count_under(keys, &output)),
        // Redis has no frame pointers, so bpftrace cannot find its stacks, and only its table of blocks is checked.
        Check::Outstanding { blocks, size } if matches!(tracer, Tracer::Bpftrace(_)) => {
            let is_block = |line: &&str| line.starts_with("@sizes[") && count_on(line) == Some(size);
            output.lines().filter(is_block).count() as u64 == blocks
        }
        Check::Outstanding { blocks, size } => output.lines().any(|line| count_on(line) == Some(blocks * size)),
    };
    assert!(is_right, "{}: {requests} requests\n{output}", row.name);
    per_second
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| A server under load | Requests a second, untraced | rdtrace | bpftrace |\n|---|---|---|---|");
    let has_bpftrace = has_bpftrace();
    for row in ROWS.iter().filter(|row| wanted(row.name)) {
        let server = match (row.server)() {
            Ok(server) => server,
            Err(missing) => {
                println!("| {} | needs {missing}, which `scripts/test --bench` fetches | | |", row.name);
                continue;
            }
        };
        let mut after = server.load().per_second;
        let [plain, own, peer] = medians(RUNS, || {
            let own = traced_rate(row, &server, Tracer::Rdtrace("auto", row.d));
            let peer = if has_bpftrace { traced_rate(row, &server, Tracer::Bpftrace(row.twin)) } else { f64::NAN };
            let plain = (std::mem::replace(&mut after, server.load().per_second) + after) / 2.0;
            [plain, 100.0 * (plain / own - 1.0), 100.0 * (plain / peer - 1.0)]
        });
        let peer = if has_bpftrace { format!("{peer:+.1}% in time") } else { "needs bpftrace and root".into() };
        println!("| {} | {plain:.0} | {own:+.1}% in time | {peer} |", row.name);
    }
}
