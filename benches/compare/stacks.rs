//! The cost that taking a deep stack adds to a firing.

use crate::common::*;
use crate::measure::*;

const NATIVE: &str = "`@[ustack()] = count()`, ten frames (peer: bpftrace, with frame pointers)";
const JAVA: &str = "`@[jstack()] = count()`, 20 compiled Java frames (peer: JFR)";
const INTERPRETED: &str = "`@[jstack()] = count()`, 20 interpreted Java frames (peer: JFR)";
const PYTHON: &str = "`@[jstack()] = count()`, 20 Python frames";

/// With these, each of the workload's methods is compiled before the run and has a frame of its own.
const COMPILED: &[&str] = &["-Xbatch", "-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Deep::*"];
/// These keep the workload's methods in the interpreter, but not the JDK's own.
const NOT_COMPILED: &[&str] = &["-Xbatch", "-XX:CompileCommand=quiet", "-XX:CompileCommand=exclude,Deep::*"];
const ROUNDS: u64 = 500_000;

/// A program that takes its number of rounds as its last argument.
struct Deep {
    program: Cmd,
    /// The file that holds its probes, for a peer.
    file: String,
}

impl Deep {
    fn start(&self, rounds: u64) -> Process {
        let mut target = self.program.clone().arg(rounds.to_string()).spawn();
        target.wait_for("ready");
        target
    }

    fn untraced(&self) -> f64 {
        median(|| run(&mut self.start(ROUNDS)))
    }

    /// The time of a round under `tracer`. Its output must count every round under stacks that have all these
    /// `frames`, innermost first.
    fn traced(&self, tracer: Tracer, rounds: u64, frames: &[String]) -> f64 {
        median(|| {
            let mut target = self.start(rounds);
            let tracing = Tracing::start(tracer, &target, &self.file);
            let (took, output) = (run(&mut target), tracing.finish());
            target.finish().success();
            let has_frames = |stack: &Stack| {
                let mut shown = stack.frames.iter();
                frames.iter().all(|wanted| shown.any(|frame| frame.contains(wanted)))
            };
            // bpftrace puts its count after a bracket.
            assert_eq!(weight(&stacks(&output.replace("]: ", "")), has_frames), rounds as i64, "{output}");
            took
        })
    }

    /// The cost on each engine.
    fn costs(&self, script: &str, frames: &[String]) -> [f64; 2] {
        let base = self.untraced();
        [("auto", ROUNDS), ("breakpoint", 2000)]
            .map(|(engine, rounds)| self.traced(Tracer::Rdtrace(engine, script), rounds, frames) - base)
    }
}

/// rdtrace's cost on each engine, and the peer's cost or why there is none.
type Figures = ([f64; 2], Result<f64, &'static str>);

fn native() -> Figures {
    let built = |flag| Deep { program: command(c("bench/deep.c", &[flag])), file: c("bench/deep.c", &[flag]) };
    let frames =
        ["sixth", "fifth", "fourth", "third", "second", "first", "main", "__libc_start", "_start"].map(String::from);
    let own = built("-fomit-frame-pointer").costs("bench*:::deep { @[ustack()] = count(); }", &frames);
    let (framed, twin) =
        (built("-fno-omit-frame-pointer"), Tracer::Bpftrace("usdt:FILE:bench:deep { @[ustack] = count(); }"));
    // Frame pointers lead no further than libc, which has none.
    let peer = has_bpftrace().then(|| framed.traced(twin, ROUNDS / 2, &frames[..7]) - framed.untraced());
    (own, peer.ok_or("needs bpftrace and root"))
}

fn java(flags: &[&str]) -> Figures {
    let jdk = jdks().pop().unwrap();
    let with =
        |more: &[&str]| Deep { program: jdk.command("bench/Deep.java", &[flags, more].concat()), file: String::new() };
    let levels = (2..20).rev().map(|level| format!("Deep.level{level}"));
    let frames = Vec::from_iter(["Deep.counted".into()].into_iter().chain(levels).chain(["Deep.main".into()]));
    // What the flag costs a JVM counts toward rdtrace's figure.
    let (plain, probed) = (with(&[]).untraced(), with(&["-XX:+DTraceMethodProbes"]));
    let flag = probed.untraced() - plain;
    let own = probed.costs("hotspot*:::method-entry { @[jstack()] = count(); }", &frames).map(|cost| cost + flag);
    if jdk.version < 25 {
        return (own, Err("needs JDK 25"));
    }
    let folder = scratch();
    let file = format!("{}/calls.jfr", folder.path().display());
    let recorded = with(&[&format!("-XX:StartFlightRecording:jdk.MethodTrace#filter=Deep::counted,filename={file}")]);
    let peer = median(|| {
        let mut target = recorded.start(ROUNDS);
        let took = run(&mut target);
        target.finish().success();
        let summary = command(jdk.tool("jfr")).args(["summary", &file]).run();
        let events = summary.success().split_once("jdk.MethodTrace ").unwrap().1.split_whitespace().next();
        // The workload makes 200,000 calls to warm up.
        assert_eq!(events, Some(&*(ROUNDS + 200_000).to_string()));
        took - plain
    });
    (own, Ok(peer))
}

fn python() -> Figures {
    let deep = Deep { program: command("/usr/bin/python3").arg(fixture("bench/deep.py")), file: String::new() };
    let frames = Vec::from_iter((2..=20).rev().map(|level| format!("level{level} (")).chain(["<module>".into()]));
    (deep.costs("pid$target:libc:strerror:entry { @[jstack()] = count(); }", &frames), Err("none"))
}

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    type Row = (&'static str, fn() -> Figures);
    let rows: [Row; _] =
        [(NATIVE, native), (JAVA, || java(COMPILED)), (INTERPRETED, || java(NOT_COMPILED)), (PYTHON, python)];
    println!("| Cost added per stack | rdtrace | Its breakpoints | Peer | Times cheaper |\n|---|---|---|---|---|");
    for (name, measure) in rows.into_iter().filter(|(name, _)| wanted(name)) {
        let ([jump, breakpoint], peer) = measure();
        let peer = peer.map_or_else(|lack| format!("{lack} |"), |peer| format!("{peer:.0} ns | {:.1}", peer / jump));
        println!("| {name} | {jump:.0} ns | {breakpoint:.0} ns | {peer} |");
    }
}
