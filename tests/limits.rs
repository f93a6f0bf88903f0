//! rdtrace's own troubles stay its own: memory for aggregations, clients of `--listen`, and output that cannot be written.

mod common;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use common::*;

fn speak(words: &str) -> String {
    format!("{} {words}", c("speak.c", &[]))
}

#[test]
fn past_aggsize_new_keys_are_dropped_and_counted_and_old_ones_stay_exact() {
    // Each of 2,000 keys fires three times, and the first round is merged before the others begin.
    let script = r#"speak$target:::word { @[arg1 % 2000] = count(); } END { @late["late"] = sum(1); }"#;
    for engine in ENGINES {
        let mut tracer =
            rdtrace(["-qxaggsize=64k", "-n", script, "-c", &speak("-2000 a - -4000 a")]).engine(engine).spawn();
        tracer.wait_for_stderr("new keys of @ are dropped");
        tracer.send("");
        let out = tracer.finish();
        let mut kept = counts(out.says("raise -x aggsize").success());
        assert_eq!(kept.remove("late"), Some(1));
        assert!((300..1000).contains(&kept.len()) && kept.values().all(|&count| count == 3), "{kept:?}");
        let drops = out.stderr.lines().filter(|line| line.contains("aggregation drop"));
        let dropped: usize = drops.map(|line| line.split(' ').nth(1).unwrap().parse::<usize>().unwrap()).sum();
        assert_eq!(dropped + 3 * kept.len(), 6000);
    }
}

#[test]
fn only_the_front_offers_itself_to_the_oom_killer() {
    let score = |pid: &str| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    for program in [&["-qn", "BEGIN {}"][..], &[]] {
        let mut tracer =
            rdtrace(program).args(["-c", "sh -c 'echo score $(cat /proc/self/oom_score_adj); exec sleep 60'"]).spawn();
        tracer.send(":run &");
        assert_eq!(tracer.wait_for("score").trim_end(), format!("score {}", score("self").trim_end()));
        assert_eq!(score(&tracer.children()[0].to_string()), score("self"));
        assert_eq!(score(&tracer.pid().to_string()), "1000\n");
        tracer.interrupt();
    }
}

#[test]
fn scrapes_are_answered_while_more_clients_idle_than_there_are_descriptors() {
    let arguments = ["--listen=0", "-qn", "BEGIN { @n = count(); }", "-c", &speak("-")];
    let mut tracer = command("prlimit").args(["--nofile=128", env!("CARGO_BIN_EXE_rdtrace")]).args(arguments).spawn();
    let address = tracer.wait_for_stderr("serving metrics at").split('/').nth(2).unwrap().to_owned();
    let ask = |request: &[u8]| {
        let (mut stream, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
        stream.write_all(request).and_then(|()| stream.read_to_string(&mut answer)).unwrap();
        answer
    };
    let mut idle = Vec::new();
    for _ in 0..6 {
        for index in 0..100 {
            // Every other one starts a request and never ends it.
            idle.push_mut(TcpStream::connect(&address).unwrap()).write_all(&b"GET /met"[..index % 2 * 8]).unwrap();
        }
        assert!(ask(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n").contains("\nrdtrace_n_total 1\n"));
    }
    assert!(ask(b"\0\r\n\r\n").starts_with("HTTP/1.1 400 "));
    assert!(ask(b"HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
    tracer.interrupt().success();
}

#[test]
fn results_that_cannot_be_written_give_status_1() {
    for redirection in [">&-", "<&- >&-", ">/dev/full"] {
        for flags in [
            &["-qn", "BEGIN { @ = count(); }", "-c", "true"][..],
            &["--format=json", "-qn", "END {}", "-c", "true"],
            &["--tools"],
        ] {
            let shell = ["-c", &format!("exec \"$@\" {redirection}"), "-", env!("CARGO_BIN_EXE_rdtrace")];
            command("bash").args(shell).args(flags).run().exits(1).says("cannot write the output");
        }
    }
}
