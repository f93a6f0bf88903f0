//! Each output format, read back by something other than rdtrace: Python's parsers, Prometheus and tmux.

mod common;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use common::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const WORDS: &str = "speak$target:::word { @words[copyinstr(arg0)] = count(); }";

/// Each key, and its spelling in the formats that escape with `\xNN`.
const HOSTILE: [(&[u8], &str); 9] = [
    (b"say \"hi\" 'x'\\", r#"say "hi" 'x'\"#),
    (b"</title><script>alert(1)</script>]]>&amp", "</title><script>alert(1)</script>]]>&amp"),
    (b"a;b", "a;b"),
    (b"two\nlines\r", r"two\x0alines\x0d"),
    (b"\x1b[2J\xc2\x9b\x7f", r"\x1b[2J\xc2\x9b\x7f"),
    (b"bad\xff", r"bad\xff"),
    (br"bad\xff", r"bad\x5cxff"),
    ("\u{202e}\u{2028}\u{ffff}".as_bytes(), r"\xe2\x80\xae\xe2\x80\xa8\xef\xbf\xbf"),
    ("日本語}".as_bytes(), "日本語}"),
];

fn speak(words: &str) -> String {
    format!("{} {words}", c("speak.c", &[]))
}

fn run(format: &str, script: &str, words: &str) -> Output {
    rdtrace(["--format", format, "-n", script, "-c", &speak(words)]).run()
}

/// Says the first hostile key once, the second twice, and so on.
fn hostile(flags: &[&str], script: &str, then: &str) -> Cmd {
    let mut line = speak("").into_bytes();
    for (times, (key, _)) in (1..).zip(HOSTILE) {
        line.extend(format!(" -{times} ").bytes().chain(shlex::bytes::try_quote(key).unwrap().iter().copied()));
    }
    line.extend(format!(" {then}").bytes());
    rdtrace(flags).args(["-n", script, "-c"]).arg(OsString::from_vec(line))
}

fn hostile_counts(times: i64) -> BTreeMap<String, i64> {
    (1..).zip(HOSTILE).map(|(count, (_, spelt))| (spelt.to_owned(), count * times)).collect()
}

/// Standard output, which must be UTF-8 with nothing in it that a terminal obeys.
#[track_caller]
fn inert(out: &Output) -> &str {
    let text = str::from_utf8(&out.exits(0).raw_stdout).unwrap();
    assert!(!text.contains(|it: char| it.is_control() && !"\n\t".contains(it) || it == '\u{202e}'), "{text:?}");
    text
}

#[track_caller]
fn read(format: &str, text: &str) -> Vec<Value> {
    let out = command("/usr/bin/python3").args([&fixture("formats/read.py"), format]).stdin(text).run();
    serde_json::from_str(out.success()).unwrap()
}

/// The weight of each stack, with ` > ` between its frames.
#[track_caller]
fn weights(format: &str, text: &str) -> BTreeMap<String, i64> {
    let pairs: Vec<(Vec<String>, i64)> = serde_json::from_value(read(format, text).into()).unwrap();
    let weights: BTreeMap<_, _> = pairs.iter().map(|(frames, weight)| (frames.join(" > "), *weight)).collect();
    assert_eq!(weights.len(), pairs.len(), "a stack appears twice in {pairs:?}");
    weights
}

/// Cells are at least two spaces apart.
fn cells(line: &str) -> Vec<&str> {
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

#[test]
fn a_table_has_headers_shares_and_percentiles() {
    let script = "speak$target:::word { @words[copyinstr(arg0)] = count(); @least = min(arg1);
                  @at[copyinstr(arg0)] = quantize(arg1); @all = lquantize(arg1, 0, 3000, 1000); }";
    for engine in ENGINES {
        let out = rdtrace(["-qxoformat=table", "-n", script, "-c", &speak("-1000 a -3000 b")]).engine(engine).run();
        expect_test::expect![[r#"

            @words[copyinstr(arg0)] = count()
            copyinstr(arg0)  count()  share
            ────────────────────────────────────────────────
            a                  1,000  25.0%  █████
            b                  3,000  75.0%  ███████████████

            @least = min(arg1)
            min(arg1)
            ─────────
                    0

            @at[copyinstr(arg0)] = quantize(arg1)
            copyinstr(arg0)  count  share      p50      p90      p99      max
            ────────────────────────────────────────────────────────────────────────────────
            a                1,000  25.0%    <=511  <=1,023  <=1,023  <=1,023  ▁▁▁▁▁▁▁▂▃▅█
            b                3,000  75.0%  <=4,095  <=4,095  <=4,095  <=4,095            ▁▅█

            @all = lquantize(arg1)
            count      p50      p90      p99      max
            ───────────────────────────────────────────────
            4,000  <=1,999  >=3,000  >=3,000  >=3,000  ████

                      arg1  count  share  so far
            ──────────────────────────────────────────────────────────
                  0 .. 999  1,000  25.0%   25.0%  ████████████████████
            1,000 .. 1,999  1,000  25.0%   50.0%  ████████████████████
            2,000 .. 2,999  1,000  25.0%   75.0%  ████████████████████
                  >= 3,000  1,000  25.0%  100.0%  ████████████████████
        "#]]
        .assert_eq(out.success());
    }
}

#[test]
fn a_long_table_stays_aligned_and_keeps_keys_as_text() {
    let out = run("table", "speak$target:::word { @[arg1] = sum(arg1); }", "-2000 a");
    let rows: Vec<_> = out.success().lines().skip(4).collect();
    assert_eq!(rows.len(), 2000);
    assert!(rows.iter().all(|row| row.find('%') == rows[0].find('%')));
    assert_eq!(cells(rows[1999]), ["1999", "1,999", "0.1%"]);

    let out = hostile(&["--format=table"], WORDS, "").run();
    let rows = inert(&out).lines().skip(4).map(cells).map(|row| (row[0].to_owned(), row[1].parse().unwrap()));
    assert_eq!(rows.collect::<BTreeMap<_, _>>(), hostile_counts(1));
}

#[test]
fn json_has_typed_records_aggregations_errors_and_drops() {
    let script = r#"speak$target:::word /arg1 == 0/ { trace((uint64_t)-1); printf("%s=%d", copyinstr(arg0), -2); }
        speak$target:::word { @q[copyinstr(arg0), (char)-1] = lquantize(arg1, 0, 2, 1); @s[ustack(1)] = count(); }
        speak$target:::word { trace(*(int *)0); }
        BEGIN { speculation(); speculation(); }
        END { printa(@s); }"#;
    for engine in ENGINES {
        let out = rdtrace(["--format=json", "-xnspec=1", "-n", script, "-c", &speak("-4 a -")]).engine(engine).run();
        let lines = read("json", inert(out.says("waiting").says("invalid address")));
        let all = |kind: &str| lines.iter().filter(|line| line["type"] == kind).collect::<Vec<_>>();
        let record = all("record").into_iter().find(|record| record["probe"]["name"] == "word").unwrap();
        let printf = json!({"type": "printf", "text": "a=-2", "values": ["a", -2], "fields": [["copyinstr(arg0)", "string"], ["-2", "int32"]]});
        assert_eq!(
            record["actions"],
            json!([{"type": "trace", "value": u64::MAX, "fields": [["(uint64_t)-1", "uint64"]]}, printf])
        );
        assert_eq!(record["pid"], all("exited")[0]["pid"]);

        let [stacks, spread] = all("aggregation")[..] else { panic!("{lines:?}") };
        assert!(stacks["keys"][0][0].as_str().unwrap().starts_with("speak`say") && stacks["timestamp"].is_u64());
        assert_eq!(stacks["value"], 4);
        let expected = json!({
            "type": "aggregation", "name": "q", "function": "lquantize", "key_names": ["copyinstr(arg0)", "(char)-1"],
            "keys": ["a", -1], "count": 4, "sum": 6, "buckets": [
                {"low": 0, "high": 0, "count": 1}, {"low": 1, "high": 1, "count": 1}, {"low": 2, "high": null, "count": 2},
            ],
        });
        assert_eq!(*spread, expected);
        assert_eq!(all("error").iter().map(|error| error["count"].as_u64().unwrap()).sum::<u64>(), 4);
        assert_eq!((&all("drop")[0]["kind"], &all("drop")[0]["count"]), (&json!("speculations"), &json!(1)));
    }
}

#[test]
fn json_and_trace_keep_a_targets_strings() {
    let expected = HOSTILE.map(|(key, spelt)| json!(str::from_utf8(key).unwrap_or(spelt)));
    let lines = read("json", inert(&hostile(&["-q", "--format=json"], WORDS, "").run()));
    assert_eq!(lines.iter().filter_map(|line| line["keys"].get(0).cloned()).collect::<Vec<_>>(), expected);

    let out = hostile(&["--format=trace"], "speak$target:::word { trace(copyinstr(arg0)); }", "").run();
    let traced: Vec<_> = read("trace", inert(&out)).iter().map(|event| event["args"]["values"][0].clone()).collect();
    assert_eq!(traced, (1..).zip(expected).flat_map(|(times, key)| vec![key; times]).collect::<Vec<_>>());
}

#[test]
fn stacks_fold_from_the_root_and_merge_by_function() {
    let script = r#"BEGIN { printf("hello\n"); }
        speak$target:::say-entry, speak$target:::word { @n = count(); @[ustack(2), execname] = count(); }
        END { printa(@); }"#;
    for engine in ENGINES {
        let out = rdtrace(["--format=folded", "-n", script, "-c", &speak("-21 a")]).engine(engine).run();
        assert_eq!(out.success(), "speak;speak`main;speak`say 42\n");
        out.says("hello\n").says("the output shows @;").says(" 42\n");
    }
}

#[test]
fn a_flame_graph_has_one_box_for_each_frame() {
    let script = r#"BEGIN { @["a", "x"] = sum(1000); @["a.b", "x"] = sum(2000); @["a", "y"] = sum(40000);
                            @["a", "narrow"] = sum(1); @["lost", "x"] = sum(-5); @["z", "x"] = sum(2); exit(0); }"#;
    let out = run("flamegraph", script, "");
    let expected = [
        ("", 43003),
        ("[too narrow to draw]", 2),
        ("a", 41001),
        ("a > x", 1000),
        ("a > y", 40000),
        ("a.b", 2000),
        ("a.b > x", 2000),
    ];
    let found = weights("flamegraph", out.says("negative values").success());
    assert_eq!(found, expected.map(|(stack, weight)| (stack.to_owned(), weight)).into());
    assert_eq!(run("folded", WORDS, "").says("gathered nothing").success(), "");
}

#[test]
fn frames_stay_text() {
    for (format, space) in [("folded", r"\x20"), ("flamegraph", "\u{a0}")] {
        let mut expected = hostile_counts(1);
        expected.remove("a;b");
        let others = [(r"a\x3bb", 3), (&format!("SELECT{space}1"), 1), (r"\x23 x", 1), ("[empty]", 1)];
        expected.extend(others.map(|(name, count)| (name.to_owned(), count)));
        let mut found = weights(format, inert(&hostile(&["--format", format], WORDS, "'SELECT 1' '# x' ''").run()));
        found.remove("");
        assert_eq!(found, expected);
    }
}

#[test]
fn a_jvms_flame_graph_replaces_the_file() {
    let (folder, jdk) = (scratch(), &jdks()[0]);
    let path = folder.path().join("flame.svg");
    fs::write(&path, "old").unwrap();
    let script = "int loaded; hotspot$target:::class-loaded /loaded++ % 50 == 0/ { @[jstack()] = count(); }";
    let java = command_line([jdk.tool("javac"), "--version".into()]);
    rdtrace(["--format=flamegraph", "-n", script, "-c", &java, "-o"]).arg(&path).run().success();
    let boxes = weights("flamegraph", &fs::read_to_string(&path).unwrap());
    assert!(boxes.keys().any(|stack| stack.contains("com/sun/tools/javac/Main.main > ")), "{boxes:?}");
}

#[test]
fn a_trace_pairs_firings_into_nested_slices() {
    let script = "speak$target:::*-entry, speak$target:::*-return { trace(timestamp); }
                  speak$target:::say-return { trace(7); }
                  speak$target:::word { trace(copyinstr(arg0)); @ = count(); }";
    for engine in ENGINES {
        let out = rdtrace(["--format=trace", "-n", script, "-c", &speak("a b")]).engine(engine).run();
        let events = read("trace", out.says(" 2\n").success());
        let outline: Vec<_> = events.iter().map(|it| json!([it["depth"], it["ph"], it["name"]])).collect();
        let expected =
            json!([[0, "X", "main"], [1, "X", "say"], [2, "i", "word: a"], [1, "X", "say"], [2, "i", "word: b"]]);
        assert_eq!(Value::from(outline), expected);
        let arguments = &events[1]["args"];
        assert_eq!(events[1]["dur"], arguments["end"][0].as_u64().unwrap() - arguments["begin"][0].as_u64().unwrap());
        assert_eq!(arguments["end"][1], 7);
    }
    let events =
        read("trace", run("trace", "pid$target:a.out:say:entry, pid$target:a.out:say:return", "a b").success());
    assert_eq!(events.iter().map(|it| json!([it["ph"], it["name"]])).collect::<Vec<_>>(), vec![json!(["X", "say"]); 2]);
}

#[test]
fn promtool_accepts_the_exposition() {
    let script = "speak$target:::word { @words[copyinstr(arg0)] = count(); @mean = avg(arg1); @spread = quantize(arg1); }
                  speak$target:::word /arg1 < 2/ { trace(1 / (arg1 * 0)); } speak$target:::word /0/ { @never = count(); }";
    let out = hostile(&["--format=prometheus"], script, "").run();
    command("promtool").args(["check", "metrics"]).stdin(inert(&out)).run().success();
    for line in [
        r#"rdtrace_words_total{arg0="a;b"} 3"#,
        "rdtrace_mean 22",
        "rdtrace_mean_values_sum 990",
        r#"rdtrace_spread_bucket{le="7"} 8"#,
        "rdtrace_spread_sum 990",
        "rdtrace_spread_count 45",
        "rdtrace_never_total 0",
        "rdtrace_tracer_errors_total 2",
    ] {
        assert!(out.stdout.lines().any(|it| it == line), "no {line} in:\n{}", out.stdout);
    }
}

fn get(address: &str, path: &str) -> (String, String) {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().into(), body.into())
}

fn address(tracer: &mut Process) -> String {
    tracer.wait_for_stderr("serving metrics at").split('/').nth(2).unwrap().to_owned()
}

#[test]
fn prometheus_sums_two_hosts() {
    let script = format!("{WORDS} speak$target:::word {{ @spread = quantize(arg1); @mean = avg(arg1); }}");
    let mut hosts = ENGINES.map(|engine| hostile(&["--listen", "0"], &script, "- -955 more -").engine(engine).spawn());
    let addresses = hosts.each_mut().map(address);
    assert!(addresses[0].starts_with("127.0.0.1:"));
    hosts.iter_mut().for_each(|host| _ = host.wait_for("waiting"));

    let folder = scratch();
    let job = json!({"job_name": "rdtrace", "scrape_interval": "1s", "static_configs": [{"targets": addresses}]});
    fs::write(folder.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let flags = ["--web.listen-address=127.0.0.1:0", "--config.file=prometheus.yml", "--storage.tsdb.path=data"];
    let mut prometheus = command("prometheus").args(flags).current_dir(&folder).spawn();
    let listening = prometheus.wait_for_stderr("Listening on");
    let server = listening.split("address=").nth(1).unwrap().split(' ').next().unwrap();
    let query = |query: &str, label: &str| -> BTreeMap<String, i64> {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer: Value =
            serde_json::from_str(&get(server, &format!("/api/v1/query?query={query}")).1).unwrap_or_default();
        let series = |it: &Value| {
            (it["metric"][label].as_str().unwrap_or_default().into(), it["value"][1].as_str().unwrap().parse().unwrap())
        };
        answer["data"]["result"].as_array().into_iter().flatten().map(series).collect()
    };
    wait_until("both are scraped", || query("sum(up)", "").get("") == Some(&2));
    assert_eq!(query("sum by (arg0) (rdtrace_words_total)", "arg0"), hostile_counts(2));

    // Only one host now reaches the higher buckets.
    hosts[0].send("");
    wait_until("the new firings are scraped", || query("sum(rdtrace_spread_count)", "")[""] == 1045);
    let buckets = query("sum by (le) (rdtrace_spread_bucket)", "le");
    let up_to = |bound: f64| *buckets.iter().find(|(le, _)| le.parse() == Ok(bound)).unwrap().1;
    assert_eq!([31.0, 511.0, f64::INFINITY].map(up_to), [64, 557, 1045]);
    assert_eq!(query("sum(rdtrace_mean_values_sum)", "")[""], 499_500 + 990);
    assert_eq!(query("sum(rdtrace_spread_sum)", "")[""], 499_500 + 990);
    for host in hosts {
        host.interrupt().success();
    }
}

#[test]
fn a_scrape_is_exact_and_a_stalled_client_holds_up_nothing() {
    let script = "speak$target:::word { @[arg1] = quantize(arg1); @n = count(); }";
    let mut tracer = rdtrace(["--listen=:0", "-n", script, "-o/dev/null", "-c", &speak("-3000 a - b -")]).spawn();
    let address = address(&mut tracer);
    tracer.wait_for("waiting");
    let mut stalled = TcpStream::connect(&address).unwrap();
    stalled.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stalled.read_exact(&mut [0]).unwrap();
    tracer.send("");
    tracer.wait_for("waiting");
    assert!(get(&address, "/metrics").1.contains("\nrdtrace_n_total 3001\n"));
    assert_eq!(get(&address, "/other").0, "404");
    rdtrace(["--listen", &address, "-n", WORDS, "-c", &speak("")]).run().exits(1).says("cannot listen on");
    tracer.interrupt().success();
}

#[test]
fn a_misfit_is_refused_before_attaching() {
    let mut target = command(c("speak.c", &[])).arg("-").spawn();
    target.wait_for("waiting");
    // A process has one tracer, so an attempt to attach would give another error.
    let pid = target.pid().to_string();
    let mut holder = rdtrace(["-n", WORDS, "-p", &pid]).spawn();
    holder.wait_for_stderr("matched");
    let folder = scratch();
    for (flag, actions, why) in [
        ("--format=folded", "@[arg1] = count();", "keyed by a stack or a string"),
        ("--format=flamegraph", "@[ustack()] = avg(arg1);", "use `count` or `sum`"),
        ("--format=folded", "@[ustack()] = count(); printa(@); trunc(@);", "remove the `clear` or `trunc`"),
        ("--format=trace", "@ = count();", "no clause records one"),
        ("--format=trace", "trace(1); ftruncate();", "one document"),
        ("--format=prometheus", "trace(1);", "there is none"),
        ("--listen=0", "@a = count(); @a_total = sum(1);", "would both be the metric rdtrace_a_total"),
        ("--top", "trace(1);", "there is none"),
        ("--top", "@ = count();", "needs a terminal"),
        ("-xoformat=yaml", "", "use one of `text`, `table`"),
    ] {
        let script = format!("speak$target:::word {{ {actions} }}");
        rdtrace([flag, "-n", &script, "-p", &pid, "-o", "out"]).current_dir(&folder).run().exits(1).says(why);
        assert!(!folder.path().join("out").exists());
    }
    let script = "#pragma D option oformat=folded\nBEGIN { trace(1); }";
    assert_eq!(rdtrace(["-n", script, "-c", "echo ran"]).run().exits(1).says("does not fit").stdout, "");
}

/// A terminal of 80 columns and 16 rows, kept by a tmux server of its own.
struct Terminal {
    socket: PathBuf,
    _server: Process,
    _folder: TempDir,
}

impl Terminal {
    fn new(setting: &str, arguments: &[&str]) -> Terminal {
        let folder = scratch();
        let socket = folder.path().join("tmux");
        let server =
            command("tmux").args(["-D", "-f", "/dev/null", "-S"]).arg(&socket).env("LC_ALL", "C.UTF-8").spawn();
        wait_until("tmux listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        let terminal = Terminal { socket, _server: server, _folder: folder };
        let shell = ["bash", "-c", "trap : INT; env \"$@\"; echo status $?; read", "-", setting];
        terminal.tmux(
            &[&["new-session", "-d", "-x80", "-y16"], &shell[..], &[env!("CARGO_BIN_EXE_rdtrace")], arguments].concat(),
        );
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        command("tmux").args(["-u", "-S"]).arg(&self.socket).args(arguments).run().success().into()
    }

    /// Waits for `text`, and gives the screen with all that has scrolled off it.
    fn wait_for(&self, text: &str) -> String {
        let mut screen = String::new();
        wait_until(text, || {
            screen = self.tmux(&["capture-pane", "-p", "-S-"]);
            screen.contains(text)
        });
        screen
    }
}

#[test]
fn top_redraws_in_place_and_leaves_the_result() {
    let words: String = (1..=30).map(|times| format!("-{times} w{times} ")).collect();
    let target = speak(&format!("{words} -40 '\x1b[2Jx' - -1000 late -"));
    let script = format!(r#"{WORDS} speak$target:::word /arg1 == 505/ {{ printf("a record\n"); }}"#);
    let terminal = Terminal::new("NO_COLOR=", &["--top", "-qn", &script, "-c", &target]);
    let screen = terminal.wait_for("of 31 keys");
    let rows: Vec<_> = screen.lines().skip_while(|line| !line.starts_with('─')).skip(1).map(cells).collect();
    assert_eq!([&rows[0][..2], &rows[1][..2]], [[r"\x1b[2Jx", "40"], ["w30", "30"]]);
    assert!(screen.contains("per second"), "{screen}");

    terminal.tmux(&["send-keys", "Enter"]);
    let screen = terminal.wait_for("1,000");
    assert_eq!((screen.matches("@words").count(), screen.matches("a record").count()), (1, 1), "{screen}");

    terminal.tmux(&["send-keys", "C-c"]);
    let screen = terminal.wait_for("status 0");
    assert!(!screen.contains("per second") && screen.contains("a record"), "{screen}");
    assert_eq!(screen.matches('%').count(), 32, "{screen}");
}

#[test]
fn top_shows_whole_numbers_and_stays_when_results_go_to_a_file() {
    let (folder, target) = (scratch(), speak("-9 a -"));
    let path = folder.path().join("out");
    let script = "speak$target:::word { @[copyinstr(arg0)] = quantize(1000000000000); }";
    let arguments = ["--top", "--format=json", "-qn", script, "-c", &target, "-o", path.to_str().unwrap()];
    let terminal = Terminal::new("NO_COLOR=", &arguments);
    terminal.wait_for(" 9 ");
    terminal.tmux(&["send-keys", "C-c"]);
    let screen = terminal.wait_for("status 0");
    let row = cells(screen.lines().find(|line| line.contains('%')).unwrap());
    assert_eq!(row[4..], ["<=1,099,511,627,775"], "{screen}");
    assert_eq!(
        read("json", &fs::read_to_string(path).unwrap()).iter().find(|line| line["type"] == "aggregation").unwrap()["count"],
        9
    );
}

#[test]
fn a_terminal_is_told_how_to_stop_and_gets_colour_unless_refused() {
    let target = speak(&format!("{} -", "x".repeat(100)));
    for (setting, has_color) in [("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        let terminal = Terminal::new(setting, &["--format=table", "-n", WORDS, "-c", &target]);
        terminal.wait_for("press Ctrl-C to stop");
        terminal.wait_for("waiting");
        terminal.tmux(&["send-keys", "C-c"]);
        let screen = terminal.wait_for("status 0");
        assert!(screen.lines().any(|line| line.starts_with("xxx") && line.ends_with("100.0%")), "{screen}");
        assert_eq!(terminal.tmux(&["capture-pane", "-pe"]).contains('\x1b'), has_color);
    }
    assert!(!run("table", WORDS, "a").stderr.contains("Ctrl-C"));
    let terminal = Terminal::new("NO_COLOR=", &["--format=flamegraph", "-n", WORDS, "-c", &target]);
    assert!(terminal.wait_for("status 1").contains("add -o flame.svg"));
}
