//! The cost that one firing adds to its thread.

use crate::measure::{CALL_LATENCY, Tracer, Workload, count_on, count_under, has_bpftrace, median, run, traced};

/// What a tracer's output must show.
#[derive(Clone, Copy)]
enum Check {
    /// The numbers that end its lines add up to this function of the number of firings.
    Total(fn(u64) -> u64),
    /// As `Total`, over the lines that name the workload's Java method.
    Method,
    /// There is a count for each firing under the name or the number of `getppid`.
    Getppid,
    /// There is a line for each firing. Only a peer may lose some.
    Lines,
}

struct Row {
    name: &'static str,
    workload: Workload,
    /// How many rounds the jump engine runs. The slower tracers run fewer.
    rounds: u64,
    d: &'static str,
    /// The same in bpftrace's language; without one, the peer is strace.
    twin: Option<&'static str>,
    check: Check,
}

const EACH: Check = Check::Total(|firings| firings);
const TICK: Workload = Workload::Native("tick", 1);
const CALL: Workload = Workload::Native("call", 1);
const METHODS: Workload = Workload::Java("calls", "-XX:+DTraceMethodProbes");

const fn row(name: &'static str, workload: Workload, d: &'static str, twin: &'static str) -> Row {
    Row { name, workload, rounds: 10_000_000, d, twin: Some(twin), check: EACH }
}

const fn call_row(name: &'static str, [d, twin]: [&'static str; 2]) -> Row {
    Row { rounds: 2_000_000, check: Check::Getppid, ..row(name, Workload::Native("getppid", 1), d, twin) }
}

const ROWS: &[Row] = &[
    row("`@ = count()`", TICK, "bench*:::tick { @ = count(); }", "usdt:FILE:bench:tick { @ = count(); }"),
    row(
        "The same, in two threads at once",
        Workload::Native("tick", 2),
        "bench*:::tick { @ = count(); }",
        "usdt:FILE:bench:tick { @ = count(); }",
    ),
    Row {
        check: Check::Total(|firings| firings * (firings - 1) / 2),
        ..row("`@[arg1] = sum(arg0)`", TICK, "bench*:::tick { @[arg1] = sum(arg0); }", "usdt:FILE:bench:tick { @[arg1] = sum(arg0); }")
    },
    row("`@ = quantize(arg0)`", TICK, "bench*:::tick { @ = quantize(arg0); }", "usdt:FILE:bench:tick { @ = hist(arg0); }"),
    row(
        "`@[copyinstr(arg2)] = count()`",
        TICK,
        "bench*:::tick { @[copyinstr(arg2)] = count(); }",
        "usdt:FILE:bench:tick { @[str(arg2)] = count(); }",
    ),
    Row {
        check: Check::Total(|firings| firings / 2),
        ..row(
            "Latency: `timestamp`, `self->`, `quantize`",
            Workload::Native("pair", 1),
            "bench*:::begin { self->t = timestamp; } bench*:::end /self->t/ { @ = quantize(timestamp - self->t); self->t = 0; }",
            "usdt:FILE:bench:begin { @t[tid] = nsecs; } usdt:FILE:bench:end /@t[tid]/ { @ = hist(nsecs - @t[tid]); delete(@t[tid]); }",
        )
    },
    Row {
        check: Check::Total(|_| 1),
        ..row("A false predicate", TICK, "bench*:::tick /arg0 == 7/ { @ = count(); }", "usdt:FILE:bench:tick /arg0 == 7/ { @ = count(); }")
    },
    Row {
        rounds: 10_000_000,
        check: Check::Lines,
        ..row(
            "`printf` of an integer and a string, to a file",
            TICK,
            r#"bench*:::tick { printf("%d %s\n", arg0, copyinstr(arg2)); }"#,
            r#"usdt:FILE:bench:tick { printf("%d %s\n", arg0, str(arg2)); }"#,
        )
    },
    Row {
        check: Check::Method,
        rounds: 10_000_000,
        ..row(
            "JVM `method-entry`, counted by name",
            METHODS,
            "hotspot*:::method-entry { @[copyinstr(arg3)] = count(); }",
            "usdt:FILE:hotspot:method__entry { @[str(arg3, arg4)] = count(); }",
        )
    },
    Row {
        check: Check::Method,
        rounds: 2_000_000,
        ..row(
            "JVM method times, for each call",
            // Without this, HotSpot leaves out some of the returns.
            Workload::Java("calls", "-XX:+DTraceMethodProbes -XX:-Inline"),
            r#"hotspot*:::method-entry { self->depth++; self->start[self->depth] = timestamp; self->inner[self->depth] = 0; }
            hotspot*:::method-return /self->start[self->depth]/ {
                this->took = timestamp - self->start[self->depth];
                this->name = strjoin(strjoin(copyinstr(arg1), "."), copyinstr(arg3));
                @calls[this->name] = count(); @all[this->name] = sum(this->took); @own[this->name] = sum(this->took - self->inner[self->depth]);
                self->start[self->depth] = 0; self->inner[self->depth] = 0; self->depth--; self->inner[self->depth] += this->took;
            } END { trunc(@all); trunc(@own); }"#,
            "usdt:FILE:hotspot:method__entry { @depth[tid]++; @start[tid, @depth[tid]] = nsecs; @inner[tid, @depth[tid]] = 0; }
            usdt:FILE:hotspot:method__return /@start[tid, @depth[tid]]/ {
                $depth = @depth[tid]; $took = nsecs - @start[tid, $depth]; $class = str(arg1, arg2); $method = str(arg3, arg4);
                @calls[$class, $method] = count(); @all[$class, $method] = sum($took); @own[$class, $method] = sum($took - @inner[tid, $depth]);
                delete(@start[tid, $depth]); delete(@inner[tid, $depth]); @depth[tid]--; @inner[tid, @depth[tid]] += $took;
            }",
        )
    },
    row("Function entry", CALL, "pid$target:a.out:leaf:entry { @ = count(); }", "uprobe:FILE:leaf { @ = count(); }"),
    Row {
        check: Check::Total(|calls| 2 * calls),
        ..row(
            "Function entry and return, for each call",
            CALL,
            "pid$target:a.out:leaf:entry, pid$target:a.out:leaf:return { @ = count(); }",
            "uprobe:FILE:leaf, uretprobe:FILE:leaf { @ = count(); }",
        )
    },
    Row {
        rounds: 2_000_000,
        ..row("`@[ustack()] = count()`", TICK, "bench*:::tick { @[ustack()] = count(); }", "usdt:FILE:bench:tick { @[ustack] = count(); }")
    },
    Row {
        name: "A system call, counted (peer: `strace -fc`)",
        workload: Workload::Native("syscall", 1),
        rounds: 50_000,
        d: "syscall::getppid:entry { @ = count(); }",
        twin: None,
        check: EACH,
    },
    call_row(
        "`syscall:::entry { @[probefunc] = count(); }`",
        ["syscall:::entry { @[probefunc] = count(); }", "tracepoint:raw_syscalls:sys_enter /OURS/ { @[args->id] = count(); }"],
    ),
    call_row("The latency of each system call, by name", CALL_LATENCY),
    Row {
        // The workload writes once, to print its figure.
        check: Check::Total(|_| 1),
        ..call_row(
            "A system call that the script does not name",
            ["syscall::write:entry { @ = count(); }", "tracepoint:syscalls:sys_enter_write /OURS/ { @ = count(); }"],
        )
    },
];

/// The cost of a round under `tracer`, with the share of lines lost if there was any.
fn cost(row: &Row, tracer: Tracer, rounds: u64) -> (f64, String) {
    let (firings, mut note) = (row.workload.firings(rounds), String::new());
    let cost = median(|| {
        // The machine's speed drifts by more than some firings cost, so each run has an untraced one just before it.
        let base = run(&mut row.workload.start(row.rounds));
        let (took, output) = traced(row.workload, rounds, tracer);
        let total = |wanted: fn(&&str) -> bool| output.lines().filter(wanted).filter_map(count_on).sum::<u64>();
        let shown = || output.lines().take(40).collect::<Vec<_>>().join("\n");
        match row.check {
            Check::Total(expected) => assert_eq!(total(|_| true), expected(firings), "{}:\n{}", row.name, shown()),
            Check::Method => {
                let calls =
                    total(|line| line.contains("counted") && !line.starts_with("@all") && !line.starts_with("@own"));
                assert_eq!(calls, firings, "{}:\n{}", row.name, shown());
            }
            Check::Getppid => assert_eq!(count_under(&["getppid", "110"], &output), firings, "{}:\n{output}", row.name),
            Check::Lines => {
                let lost = firings - output.lines().filter(|line| line.contains(" java/util/")).count() as u64;
                assert!(lost == 0 || matches!(tracer, Tracer::Bpftrace(_)), "{} lost {lost} lines", row.name);
                note = if lost == 0 {
                    String::new()
                } else {
                    format!(", {:.0}% lost", 100.0 * lost as f64 / firings as f64)
                };
            }
        }
        took - base
    });
    (cost, note)
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| Cost added per firing | rdtrace | Its breakpoints | Peer | Times cheaper |\n|---|---|---|---|---|");
    if wanted("floor") {
        let untraced = |workload: Workload| run(&mut workload.start(50_000_000));
        let floor = median(|| untraced(Workload::Native("floor", 1)) - untraced(TICK));
        println!("| The floor: save the flags and scratch registers, call, add | {floor:.1} ns | | | |");
    }
    let has_bpftrace = has_bpftrace();
    for row in ROWS.iter().filter(|row| wanted(row.name)) {
        let (jump, _) = cost(row, Tracer::Rdtrace("auto", row.d), row.rounds);
        let (breakpoint, _) = cost(row, Tracer::Rdtrace("breakpoint", row.d), 5000);
        let peer = row.twin.map_or(Some(Tracer::Strace), |twin| has_bpftrace.then_some(Tracer::Bpftrace(twin)));
        let peer = match peer.map(|peer| cost(row, peer, row.rounds.min(200_000))) {
            // The ratio to a cost that is lost in the noise would mean nothing.
            Some((peer, note)) if jump < 1.0 => format!("{peer:.0} ns{note} | over {peer:.0}"),
            Some((peer, note)) => format!("{peer:.0} ns{note} | {:.1}", peer / jump),
            None => "needs bpftrace and root |".into(),
        };
        println!("| {} | {jump:.1} ns | {breakpoint:.0} ns | {peer} |", row.name);
    }
}
