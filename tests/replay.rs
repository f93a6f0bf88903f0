//! `--replay` against the live run, and recordings that are old, cut, damaged or no recordings at all.

mod common;

use std::fs;
use std::io::{self, Cursor};

use common::*;
use rdtrace::format::{Format, Metrics, Outline, Output as Destination};
use rdtrace::{Action, Consumer, Firing, Message, Options, Replay, Snapshot};

/// Every function, type of key and action that shows something. Nothing in it depends on the time.
const EVERYTHING: &str = r#"
    BEGIN { printf("%-8s %s\n", "WORD", "AT"); }
    speak$target:::word {
        this->word = copyinstr(arg0);
        @stacks[this->word, ustack(2)] = count(); @sum[(char)-arg1, (uint64_t)-1] = sum(arg1); @min[this->word] = min(-arg1);
        @max[ufunc(uregs[R_PC]), umod(uregs[R_PC])] = max(arg1); @avg[this->word] = avg(arg1 * 7);
        @stddev = stddev(arg1 * 1000000007); @q[this->word] = quantize(arg1 - 3, 5); @l = lquantize(arg1, 2, 8, 2);
        @ll = llquantize(arg1 * 37, 10, 1, 2, 20); @cleared[this->word] = min(arg1 + 1);
    }
    speak$target:::word /arg1 == 2/ {
        printf("%-8s %#x %5.2s|", this->word, arg1, "abc"); trace((short)-2); trace(this->word); ustack(1);
        tracemem(arg0, 2); print((char *)arg0);
    }
    speak$target:::word /0/ { @never = count(); }
    END { printf("before"); printa("%s\t100%% %@6d %@-4x|\n", @min, @avg); printf("after\n"); setopt("aggsortrev"); }
    END { normalize(@q, 2); normalize(@avg, 3); normalize(@stacks, 2); clear(@cleared); }"#;

fn speak(words: &str) -> std::ffi::OsString {
    // `?` stands for a byte that is not UTF-8.
    let line = format!("{} {words}", c("speak.c", &[])).into_bytes();
    std::os::unix::ffi::OsStringExt::from_vec(bstr::ByteSlice::replace(&line[..], "?", b"\xff"))
}

#[track_caller]
fn live(flags: &[&str], script: &str, words: &str) -> Vec<u8> {
    let out = rdtrace(flags).args(["-n", script, "-c"]).arg(speak(words)).run();
    out.exits(0).raw_stdout.clone()
}

fn record(script: &str, words: &str) -> Vec<u8> {
    live(&["-q", "--format=json"], script, words)
}

fn replay(flags: &[&str], recordings: &[&[u8]]) -> Output {
    let (folder, names) = (scratch(), ["a.json", "b.json", "c.json"]);
    recordings.iter().zip(names).for_each(|(bytes, name)| fs::write(folder.path().join(name), bytes).unwrap());
    rdtrace(flags).arg("--replay").args(&names[..recordings.len()]).current_dir(&folder).unprivileged().run()
}

#[track_caller]
fn assert_same(replayed: &Output, live: &[u8]) {
    assert_eq!(replayed.exits(0).raw_stdout.escape_ascii().to_string(), live.escape_ascii().to_string());
}

fn sorted_lines(bytes: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = String::from_utf8_lossy(bytes).lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn a_replay_equals_the_live_run_in_each_format() {
    let words = r"-4 'bad?' -6 'bad\xff' -2 é";
    let recording = live(&["-q", "--format=json", "-xengine=breakpoint"], EVERYTHING, words);
    let copy = replay(&["--format=json"], &[&recording]).raw_stdout;
    for format in ["text", "table", "folded", "flamegraph"] {
        let expected = live(&["-q", "--format", format], EVERYTHING, words);
        assert_same(&replay(&["--format", format], &[&recording]), &expected);
        assert_same(&replay(&["--format", format], &[&copy]), &expected);
    }
    let metrics = live(&["-q", "--format=prometheus"], EVERYTHING, words);
    assert_eq!(sorted_lines(&replay(&["--format=prometheus"], &[&recording]).raw_stdout), sorted_lines(&metrics));
}

#[test]
fn headings_and_indentation_are_replayed() {
    let script = r#"speak$target:::say-*, speak$target:::word { trace(7); } speak$target:::say-return { printf("again"); }
                    speak$target:::word { @ = count(); } END { printa(@); trace(1); }"#;
    // The first column is the CPU, which differs from run to run.
    let without_cpu =
        |bytes: &[u8]| Vec::from_iter(str::from_utf8(bytes).unwrap().lines().map(|it| it.get(3..).map(String::from)));
    for flag in ["-F", "-xagghist"] {
        let replayed = replay(&[], &[&live(&[flag, "--format=json"], script, "a b")]);
        assert_eq!(without_cpu(&replayed.says("has exited").raw_stdout), without_cpu(&live(&[flag], script, "a b")));
    }
}

#[test]
fn runs_add_up_to_what_one_run_of_all_the_firings_gives() {
    let script = r#"speak$target:::word {
            this->n = strlen(copyinstr(arg0)); @stacks[ustack(2)] = count(); @avg = avg(this->n * 100); @least = min(this->n);
            @spread = quantize(this->n); @stddev = stddev(this->n * 100); @words[copyinstr(arg0)] = count();
        }
        END { printf("%-9s %s\n", "WORD", "COUNT"); printa("%-9s %@d\n", @words); }"#;
    let (one, other) = (record(script, "-5 aa -2 bbbbbbbb"), record(script, "aa -9 c"));
    for format in ["text", "folded"] {
        let expected = live(&["-q", "--format", format], script, "-6 aa -2 bbbbbbbb -9 c");
        assert_same(&replay(&["--format", format], &[&one, &other]), &expected);
        assert_same(&replay(&["--format", format], &[&[&one[..], &other].concat()]), &expected);
        let joined = replay(&["--format=json"], &[&one, &other]).raw_stdout;
        assert_same(&replay(&["--format", format], &[&joined]), &expected);
    }
    assert!(replay(&["--format=prometheus"], &[&one, &other]).success().contains("\nrdtrace_spread_sum 37\n"));
    let unlike = record("BEGIN { @least[1] = sum(4); }", "");
    replay(&[], &[&one, &unlike]).exits(0).says("@least has other keys or another function");
}

#[test]
fn intervals_that_were_printed_and_emptied_add_up_in_a_flame_graph() {
    let script = "speak$target:::word { @[copyinstr(arg0)] = count(); } speak$target:::word /arg1 % 4 == 3/ { printa(@); trunc(@); }";
    assert_eq!(replay(&["--format=folded"], &[&record(script, "-7 a -3 b")]).success(), "a 7\nb 3\n");
}

#[test]
fn the_json_of_the_first_release_replays() {
    let [json, text] = ["json", "txt"].map(|end| fs::read(fixture(&format!("formats/first-release.{end}"))).unwrap());
    assert_same(&replay(&["-q"], &[&json]), &text);
    let twice = replay(&["--format=prometheus"], &[&json, &json]);
    let metrics = twice.says("@mean is left out").success();
    assert!(metrics.contains("rdtrace_linear_count 20\n") && !metrics.contains("_sum "), "{metrics}");
    assert_eq!(replay(&["--format=folded"], &[&json, &json]).success(), "speak`main;speak`say 20\n");
}

#[test]
fn line_ends_a_bom_and_blank_lines_change_nothing() {
    let recording = String::from_utf8(record(EVERYTHING, "-4 a")).unwrap();
    let expected = replay(&[], &[recording.as_bytes()]);
    let resaved = format!("\u{feff}\r\n{}", recording.trim_end().replace('\n', "\r\n \r\n"));
    let out = rdtrace(["--replay", "-"]).stdin(resaved).run();
    assert_eq!((out.success(), &*out.stderr), (expected.success(), ""));
}

#[test]
fn a_cut_or_damaged_file_gives_what_is_whole_and_says_so() {
    let recording = String::from_utf8(record(r#"speak$target:::word { printf("%d\n", arg1); }"#, "-3 a")).unwrap();
    let third = recording.find(r#""text":"2"#).unwrap();
    for cut in [third, recording[..third].rfind('{').unwrap(), recording[..third].rfind('\n').unwrap() + 1] {
        assert_eq!(replay(&[], &[&recording.as_bytes()[..cut]]).says("a.json is cut short").success(), "0\n1\n\n");
    }
    let appended = recording[..third].to_owned() + &recording;
    assert_eq!(replay(&[], &[appended.as_bytes()]).says("cut short").success(), "0\n1\n0\n1\n2\n\n");
    let damaged = recording.replace(r#""text":"1"#, "oops");
    assert_eq!(replay(&[], &[damaged.as_bytes()]).says("1 in all, the first at line").success(), "0\n2\n\n");
}

#[test]
fn what_is_no_recording_is_refused_by_name() {
    let recording = record("BEGIN { trace(1); }", "");
    for foreign in [&b"hello\n"[..], b"{\"type\":\"FeatureCollection\"}\n", b"\x1f\x8b\x08\0", b"{\"traceEvents\":[\n"]
    {
        assert_eq!(replay(&[], &[&recording, foreign]).exits(1).says("b.json is not a recording").stdout, "");
    }
    rdtrace(["--replay", "/dev/zero"]).run().exits(1).says("is not a recording");
    replay(&[], &[br#"{"type":"version","version":3}"#]).exits(1).says("install a newer release");
    replay(&["--format=folded"], &[&recording]).exits(1).says("keyed by a stack");
    replay(&["--format=trace", "-o", "a.json"], &[&recording]).exits(1).says("would go into the recording");
}

#[test]
fn a_replay_runs_no_command() {
    let folder = scratch();
    let mark = folder.path().join("ran");
    let recording = live(&["-wq", "--format=json"], &format!("BEGIN {{ system(\"touch {}\"); }}", mark.display()), "");
    fs::remove_file(&mark).unwrap();
    let action = format!(r#""actions":[{{"type":"system","text":"touch {}"}}]"#, mark.display());
    let forged = String::from_utf8(recording).unwrap().replace(r#""actions":[]"#, &action);
    assert!(forged.contains("touch"));
    replay(&["-w"], &[forged.as_bytes()]).success();
    assert!(!mark.exists());
}

#[test]
fn the_library_replays_and_no_damage_makes_it_panic() {
    let recording = record(EVERYTHING, "-4 a b");
    let read = |bytes: Vec<u8>, consumer: &mut dyn Consumer| {
        let mut replay = Replay::new(Options::default());
        replay.add("test", Cursor::new(bytes)).and_then(|()| replay.run(consumer)).map(|()| replay)
    };
    let mut messages: Vec<Message> = Vec::new();
    let replay = read(recording.clone(), &mut messages).unwrap();
    assert_eq!(replay.aggregations().get("@l").unwrap().rows().next().unwrap().measure(0).total(), 5);
    assert_eq!(messages, []);

    let (old, mut random) = (fs::read(fixture("formats/first-release.json")).unwrap(), fastrand::Rng::with_seed(1));
    let numbers = ["0", "-1", "1", "65535", "4294967295", "9223372036854775807", "-9223372036854775808", "null", "[]"];
    for round in 0..150 {
        let mut bytes = [&recording, &old][round % 2].repeat(1 + round % 3 / 2);
        for _ in 0..4 {
            let digits: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
            let at = random.choice(digits).unwrap();
            bytes.splice(at..at + 1, random.choice(numbers).unwrap().bytes());
        }
        let format = [Format::Text, Format::Table, Format::Json][round / 2 % 3];
        let mut consumer = Silent(format.consumer(Destination::writer(io::sink(), true), &Outline::default()));
        if let Ok(replay) = read(bytes, &mut consumer) {
            Metrics::default().write(&mut io::sink(), replay.aggregations()).unwrap();
        }
    }
}

/// Passes the results on, and keeps the messages off the test's standard error.
struct Silent(Box<dyn Consumer>);

impl Consumer for Silent {
    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        self.0.action(firing, action)
    }

    fn message(&mut self, _: Message) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.0.finish(results)
    }
}
