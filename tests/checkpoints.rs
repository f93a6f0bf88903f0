//! Writing the results out while tracing goes on: SIGUSR1, and `:write` at the prompt.

mod common;

use std::fs;

use common::*;

const DONE: &str = "checkpoint done";

fn speak(words: &str) -> String {
    format!("{} {words}", c("speak.c", &[]))
}

#[test]
fn sigusr1_empties_the_ring_and_shows_the_aggregations() {
    let script = r#"speak$target:::word { printf("at %d\n", arg1); @["all"] = count(); }"#;
    for engine in ENGINES {
        // Each record is charged 16 bytes, so the ring holds two.
        let flags = ["-qxbufpolicy=ring", "-b32", "-n", script, "-c", &speak("-100 a - b -")];
        let mut tracer = rdtrace(flags).engine(engine).spawn();
        tracer.wait_for("waiting");
        // `pkill -USR1 rdtrace` reaches the helper too.
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(tracer.children()[0]), Signal::SIGUSR1).unwrap();
        tracer.signal(Signal::SIGUSR1);
        tracer.wait_for_stderr(DONE);
        let expected = [("at", 98), ("at", 99), ("all", 100), ("at", 100), ("all", 101)];
        tracer.send("");
        assert_eq!(rows(tracer.finish().success()), expected.map(|(key, value)| (key.to_owned(), value)));
    }
}

#[test]
fn a_checkpoint_leaves_a_whole_file_in_every_kind_of_format() {
    let script = "speak$target:::word { @[copyinstr(arg0)] = count(); trace(arg1); }";
    let folder = scratch();
    let events =
        |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap()["traceEvents"].as_array().unwrap().len();
    for format in ["folded", "trace", "json"] {
        let path = folder.path().join(format);
        let mut tracer =
            rdtrace(["-q", "--format", format, "-n", script, "-c", &speak("-3 a - b -"), "-o"]).arg(&path).spawn();
        tracer.wait_for("waiting");
        tracer.signal(Signal::SIGUSR1);
        tracer.wait_for_stderr(DONE);
        let early = fs::read_to_string(&path).unwrap();
        tracer.send("");
        tracer.finish().success();
        let late = fs::read_to_string(&path).unwrap();
        match format {
            "folded" => assert_eq!([early, late], ["a 3\n", "a 3\nb 1\n"]),
            "trace" => assert_eq!([events(&early), events(&late)], [3, 4]),
            _ => {
                let folded = |json| rdtrace(["--format=folded", "--replay", "-"]).stdin(json).run();
                assert_eq!(folded(early).says("cut short").success(), "a 3\n");
                assert_eq!(folded(late).success(), "a 3\nb 1\n");
            }
        }
    }
}

#[test]
fn write_saves_the_results_in_the_format_of_the_name() {
    let folder = scratch();
    let input = ":set quiet\nspeak*:::word { @[copyinstr(arg0)] = count(); printf(\"at %d\\n\", arg1); }\n\
                 END { printa(@); } speak*:::word { trace(1 / (arg1 * 0)); }\n:run\n:write a.prom\n:write a.folded\n:write a.json\n:write a.jfr\n:write a.doc\n:write a.pb.gz\n@";
    let out = rdtrace(["-c", &speak("-2 a b")]).stdin(input).current_dir(&folder).run();
    out.exits(1).says("a.doc does not say which format").says("the format of a.pb.gz does not fit");
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(read("a.folded"), b"a 2\nb 1\n");
    assert!(String::from_utf8(read("a.prom")).unwrap().contains("rdtrace_tracer_errors_total 3\n"));
    assert!(read("a.jfr").starts_with(b"FLR\0"));
    let replayed = rdtrace(["--replay", "-"]).stdin(read("a.json")).run();
    let expected = [("at", 0), ("at", 1), ("at", 2), ("b", 1), ("a", 2)];
    assert_eq!(rows(replayed.success()), expected.map(|(key, value)| (key.to_owned(), value)));
    assert_eq!((out.stdout.clone() + &out.stderr).matches("at 2").count(), 1);
}
