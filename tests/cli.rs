//! The command line: flags, messages, exit statuses and endings.

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Read};

use common::*;

const BINARY: &str = env!("CARGO_BIN_EXE_rdtrace");

fn speak(words: &[&str]) -> String {
    command_line([&[&*c("speak.c", &[])], words].concat())
}

#[test]
fn flags_cluster_and_programs_keep_their_order() {
    let folder = scratch();
    let script = folder.path().join("second.d");
    fs::write(&script, "\u{feff}BEGIN\r\n{ printf(\"%d %s \", $1, $$2); }").unwrap();
    let first = rdtrace(["-qZn", r#"BEGIN, no:such:probe { printf("first "); }"#, "-xaggsortkey", "-s"]).arg(script);
    let out = first.args(["-2", "-i", r#"1 { printf("third "); }"#, "-qn", "BEGIN { exit(7); }", "two"]).run();
    assert_eq!((&*out.exits(7).stdout, &*out.stderr), ("first -2 two third \n", ""));
}

#[test]
fn descriptions_end_at_the_field_of_their_flag() {
    let count = |flag, description| {
        let out = rdtrace(["-q", flag, &format!("{description} {{ @ = count(); }}"), "-c", &speak(&["a", "b"])]).run();
        counts(out.success())[""]
    };
    let flags = [("-P", "speak$target"), ("-m", "speak*:speak"), ("-f", "speak::say*"), ("-n", "word")];
    assert_eq!(flags.map(|(flag, description)| count(flag, description)), [8, 8, 6, 2]);
}

#[test]
fn says_what_matched_and_how_the_command_ended() {
    let out = rdtrace(["-n", "BEGIN, END { }", "-c", "sh -c 'exit 3'"]).run();
    out.exits(0).says("rdtrace: description 'BEGIN, END ' matched 2 probes\n").says("exited with status 3\n");
    assert!(out.stdout.starts_with("CPU     ID                    FUNCTION:NAME\n"), "{}", out.stdout);
}

#[test]
fn failures_name_their_cause_and_set_the_status() {
    let cases: &[(&[&str], i32, &str)] = &[
        (&["-y"], 2, "'-y'"),
        (&["-p", "one", "-n", "BEGIN"], 2, "'one'"),
        (&["-G"], 2, "-s"),
        (&["-x", "quite", "-n", "BEGIN"], 1, "did you mean `quiet`?"),
        (&["-b", "lots", "-n", "BEGIN"], 1, "`bufsize` takes a number"),
        (&["-s", "/no/such.d"], 1, "cannot read /no/such.d"),
        (&["--tool", "python/imports", "python3", "main.py"], 1, "A command to trace follows -c"),
        (&["-n", "BEGIN", "-p", "java"], 2, "pgrep -n NAME"),
        (&["-n", "BEGIN { exit(0); }", "spare"], 1, "extraneous argument 'spare'"),
        (&["-xerrtags", "-n", "BEGIN { exit(0) exit(1) }"], 1, "[D_SYNTAX]"),
        (&["-n", "int x;"], 1, "no probes matched"),
        (&["-n", "BEGIN", "-c", "sh -c 'oops"], 1, "unclosed quote"),
        (&["-n", "BEGIN", "-c", " "], 1, "the command is empty"),
        (&["-n", "BEGIN", "-o", "/no/such/file"], 1, "cannot open /no/such/file"),
        (&["-n", "BEGIN { exit(0); }", "-o", "/dev/full"], 1, "No space left"),
        (&["-n", r#"BEGIN { system("true"); }"#], 1, "-w"),
        (&["-n", "fbt:::entry"], 1, "kernel provider"),
        (&["-e", "-n", "speak*:::wrod", "-c", &speak(&[])], 1, "`word`"),
        (&["--tool", "java/gc-pause"], 1, "java/gc-pauses"),
    ];
    for &(args, status, cause) in cases {
        assert_eq!(rdtrace(args).run().exits(status).says(cause).stdout, "", "{args:?}");
    }
}

#[test]
fn a_script_runs_as_a_command() {
    let folder = scratch();
    let script = format!("#!{BINARY} -q -x defaultargs -s\nBEGIN {{ printf(\"%s %d\", $$1, $2); }}\n");
    // Written by another process: a descriptor of ours, inherited by a concurrent fork, would make exec fail.
    let run = command("sh").args(["-c", "cat > tool.d && chmod +x tool.d && ./tool.d hello -c true"]);
    assert_eq!(run.current_dir(&folder).stdin(script).run().success(), "hello 0\n");
}

#[test]
fn the_preprocessor_takes_its_flags_in_order() {
    let folder = scratch();
    fs::write(folder.path().join("status.h"), "#ifdef GONE\n#define STATUS 1\n#else\n#define STATUS KEPT\n#endif\n")
        .unwrap();
    fs::write(folder.path().join("main.d"), "#include <status.h>\nBEGIN { exit(STATUS); }\n").unwrap();
    rdtrace(["-qC", "-DGONE", "-I.", "-UGONE", "-UKEPT", "-D", "KEPT=5", "-smain.d"])
        .current_dir(&folder)
        .run()
        .exits(5);
}

#[test]
fn a_library_folder_types_a_programs_arguments() {
    let folder = scratch();
    let library =
        "inline int LIMIT = 1;\nprovider speak {\n/* A word is said. */\nprobe word(char *text, long index); };";
    fs::write(folder.path().join("speak.d"), library).unwrap();
    let run = |args: &[&str]| rdtrace(args).args(["-c", &speak(&["a", "b"]), "-L"]).arg(folder.path()).run();
    assert_eq!(run(&["-qn", "speak*:::word /args->index >= LIMIT/ { trace(args[0]); }"]).success(), "b\n");
    let listing = run(&["-lvn", "speak*:::word"]);
    assert!(
        listing.success().contains("\tA word is said.\n\tArgument Types\n\t\targs[0]: string  (args->text)\n"),
        "{listing:?}"
    );
}

#[test]
fn lists_a_running_process_and_traces_a_probe_by_its_id() {
    let namespace = Namespace::new();
    let mut target = command(c("speak.c", &[])).args(["-", "a", "-"]).inside(&namespace).spawn();
    target.wait_for("waiting");
    let listing = rdtrace(["-l"]).inside(&namespace).run();
    let lines: Vec<&str> = listing.success().lines().collect();
    assert_eq!(lines[0], "   ID   PROVIDER            MODULE                          FUNCTION NAME");
    assert_eq!(lines[1], "    1     dtrace                                                     BEGIN");
    let word: Vec<&str> = lines.iter().find(|line| line.ends_with(" word")).unwrap().split_whitespace().collect();
    assert_eq!(word[1..3], [&format!("speak{}", target.inner_pid()), "speak"]);

    let mut tracer = rdtrace(["-i", &format!("{} {{ @[probename] = count(); }}", word[0])]).inside(&namespace).spawn();
    tracer.wait_for_stderr("matched 1 probe");
    target.send("");
    target.wait_for("waiting");
    assert_eq!(counts(tracer.interrupt().success())["word"], 1);
}

#[test]
fn checking_and_listing_run_nothing() {
    let folder = scratch();
    let run = |flags| rdtrace([flags, "BEGIN { trace(1); }", "-c", "touch ran"]).current_dir(&folder).run();
    let checked = run("-eSn");
    assert!(checked.success().is_empty() && !checked.stderr.is_empty());
    assert_eq!(run("-ln").success().lines().count(), 2);
    assert!(!folder.path().join("ran").exists());
}

#[test]
fn each_signal_ends_tracing_in_good_order() {
    for engine in ENGINES {
        let mut target = command(c("speak.c", &[])).args(["-", "a", "-", "a", "-", "a", "-"]).spawn();
        target.wait_for("waiting");
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            let script = r#"BEGIN { printf("live\n"); } speak*:::word { @ = count(); } END { printf("end\n"); }"#;
            let mut tracer = rdtrace(["-qn", script, "-p", &target.pid().to_string()]).engine(engine).spawn();
            tracer.wait_for("live");
            target.send("");
            target.wait_for("waiting");
            tracer.signal(signal);
            assert_eq!(tracer.finish().success(), "live\nend\n\n                1\n");
        }
        target.finish().success();
    }
}

#[test]
fn a_reader_that_leaves_ends_tracing_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    let tracer = rdtrace(["-qn", r#"tick-1ms { printf("line\n"); }"#]).spawn_to(writer);
    assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), "line");
    assert_eq!(tracer.finish().exits(1).stderr, "");
}

#[test]
fn signals_end_a_run_whose_output_is_stuck() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let script = r#"BEGIN { printf("%1000000d", 1); }"#;
    let mut tracer = rdtrace(["-qn", script, "-c", "true"]).spawn_to(writer);
    reader.read_exact(&mut [0]).unwrap();
    wait_until("it gives up", || {
        tracer.signal(Signal::SIGTERM);
        !tracer.is_running()
    });
    tracer.finish().exits(128 + Signal::SIGTERM as i32);
}

#[test]
fn output_is_appended_to_a_file() {
    let folder = scratch();
    for _ in 0..2 {
        let out = rdtrace(["-qo", "log", "-n", "BEGIN { trace(1); exit(0); }"]).current_dir(&folder).run();
        assert_eq!(out.success(), "");
    }
    assert_eq!(fs::read_to_string(folder.path().join("log")).unwrap(), "1\n1\n");
}

#[test]
fn a_command_gets_the_environment_that_options_give() {
    let args = ["-xsetenv=NEW=1", "-xunsetenv=OLD", "-qn", "END", "-c", r#"sh -c 'echo "$NEW-$OLD"'"#];
    assert_eq!(rdtrace(args).env("OLD", "2").run().success(), "1-\n\n");
}

#[test]
fn describes_itself() {
    let help = rdtrace(["--help"]).run();
    assert!(help.success().starts_with("Examples:") && help.stdout.lines().count() <= 48, "{}", help.stdout);
    assert_eq!(rdtrace(["-h"]).run().success(), help.stdout);
    assert_eq!(rdtrace(["-V"]).run().success(), concat!("rdtrace ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(rdtrace(["--man"]).run().success().contains("Undefine a macro"));
    assert!(rdtrace(["--tools"]).run().success().contains("java/gc-pauses"));
    let completions = rdtrace(["--completions", "bash"]).run();
    let check = format!("{}\ncomplete -p rdtrace", completions.success());
    assert!(command("bash").stdin(check).run().success().contains("_rdtrace"));
}
