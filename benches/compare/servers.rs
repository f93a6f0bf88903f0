//! What tracing costs a server under load.

use std::convert::identity;

use crate::measure::*;
use crate::server::{Load, Server};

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
    every_call("nginx, every system call timed", || Server::nginx(1, CONNECTIONS, &identity), &["writev", "20"]),
    every_call("Redis, every system call timed", || Server::redis(CONNECTIONS, "", &identity), &["write", "1"]),
    Row {
        name: "nginx's two workers, requests timed in `t[pid, arg0]`",
        server: || Server::nginx(2, CONNECTIONS, &identity),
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
        server: || Server::redis(CONNECTIONS, " -r 1000 -d 1000", &identity),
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
