//! Global arrays that several processes write, each under its own `pid` or `tid`.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::*;

const WORKERS: i64 = 3;

fn workers() -> String {
    c("workers.c", &[])
}

/// The output of `script` while the workers obey `orders`, and how often a share was lent.
fn trace(engine: &str, script: &str, count: i64, orders: &str) -> (String, usize) {
    let folder = scratch();
    let (log, program) = (folder.path().join("log"), format!("{} {count}", workers()));
    let out = rdtrace(["-qn", script, "-c", &program]).engine(engine).env("RDTRACE_LOG", &log).stdin(orders).run();
    assert_eq!(out.stderr, "");
    (out.success().into(), fs::read_to_string(log).unwrap().matches("lent its share").count())
}

/// Checks that the engines agree, and gives the counts. Only the jump engine has shares.
fn on_both_engines(script: &str, count: i64, orders: &str) -> BTreeMap<String, i64> {
    let [(jump, loans), (breakpoint, _)] = ENGINES.map(|engine| trace(engine, script, count, orders));
    assert!(loans >= WORKERS as usize, "there were {loans} loans");
    assert_eq!(counts(&jump), counts(&breakpoint));
    counts(&jump)
}

#[test]
fn each_process_keeps_and_grows_its_own_elements() {
    let script = "BEGIN { factor = 3; } workers*:::begin { t[pid, arg0] = factor * arg1; }
        workers*:::end { @[arg1] = sum(t[pid, arg0]); t[pid, arg0] = 0; }";
    let (output, loans) = trace("jump", script, 30_000, "bee");
    assert_eq!(rows(&output), [("1".into(), 90_000), ("2".into(), 180_000), ("3".into(), 270_000)]);
    assert_eq!(loans, 3);
}

#[test]
fn strings_and_structures_move_with_their_threads_and_vfork_children() {
    let script = r#"struct pair { int a; long b; }; struct pair pairs[string, int]; string names[int, int];
        workers*:::begin { names[arg0, pid] = lltostr(arg0); pairs["a long key of a pair", tid].b += arg1; }
        workers*:::begin /pid != self->pid/ { self->pid = pid; @["first", pairs["a long key of a pair", tid].b] = count(); }
        workers*:::end /names[arg0, pid] == lltostr(arg0)/ { @["name", 0] = count(); }
        workers*:::end /arg0 == 299/ { @["pair", pairs["a long key of a pair", tid].b] = count(); }"#;
    let counts = on_both_engines(script, 300, "bvtbe");
    assert_eq!([counts["name 0"], counts["first 1"], counts["pair 900"], counts["pair 1800"]], [1800, 3, 1, 1]);
}

#[test]
fn other_processes_and_end_see_every_element() {
    let script = r#"workers*:::begin { seen[pid]++; }
        workers*:::end /arg0 == 100/ { seen[ppid] += 10; pids[arg1] = pid; }
        workers*:::end /arg0 == 200/ { seen[pids[arg1]] += 1000; }
        END { printf("parent %d\nworker %d\n", seen[$target], seen[pids[2]]); }"#;
    let counts = on_both_engines(script, 300, "bebeb");
    assert_eq!([counts["parent"], counts["worker"]], [60, 2900]);
}

#[test]
fn a_variable_that_processes_write_stays_exact_beside_shares() {
    let script = r#"workers*:::begin { t[pid, arg0] = 1; } workers*:::end { total += t[pid, arg0]; t[pid, arg0] = 0; }
        proc:::exit { total += 1000 * t[pid, 0]; } END { printf("total %d\n", total); }"#;
    assert_eq!(on_both_engines(script, 300, "beeb")["total"], WORKERS * 1300);
}

#[test]
fn a_share_sees_what_a_tick_has_written() {
    for clock in ["ticks", "ticks[0]"] {
        // A worker says so once it has its share, and has seen three more ticks since.
        let script = format!(
            r#"tick-10ms {{ {clock}++; }}
            workers*:::begin /++n[pid] == 1000/ {{ start[pid] = {clock}; }}
            workers*:::begin /n[pid] > 1000 && {clock} > start[pid] + 2 && arg0 == 0/ {{ printf("seen %d\n", arg1); }}
            workers*:::end /arg0 == 0/ {{ @[n[pid]] = count(); }}"#
        );
        let mut target = command(workers()).arg("500").spawn();
        target.wait_for("ready");
        let output = tempfile::NamedTempFile::new().unwrap();
        let (pid, said) = (target.pid().to_string(), || fs::read_to_string(output.path()).unwrap());
        let tracer = rdtrace(["-qn", &script, "-n", r#"BEGIN { printf("attached\n"); }"#, "-p", &pid]);
        let tracer = tracer.spawn_to(output.reopen().unwrap());
        wait_until("rdtrace has attached", || said().contains("attached"));
        let mut rounds = 0;
        wait_until("each worker has seen the ticks", || {
            target.send("b");
            target.wait_for("done");
            rounds += 1;
            (1..=WORKERS).all(|worker| said().contains(&format!("seen {worker}")))
        });
        target.send("e");
        target.wait_for("done");
        tracer.interrupt().success();
        assert_eq!(rows(&said()).last(), Some(&((500 * rounds).to_string(), WORKERS)));
    }
}

#[test]
fn no_process_holds_what_another_has_written() {
    let secret = r#"strjoin("secret-", lltostr(arg1))"#;
    for more in [String::new(), format!("workers*:::end /arg0 == 0/ {{ last[arg1] = {secret}; }}")] {
        let (output, loans) = trace("jump", &format!("workers*:::begin {{ s[pid] = {secret}; }} {more}"), 300, "bebs");
        let mut lines = Vec::from_iter(output.lines().filter(|line| line.contains("holds")));
        lines.sort_unstable();
        assert_eq!(lines, ["worker 1 holds 1--", "worker 2 holds -2-", "worker 3 holds --3"]);
        assert!(loans >= 3);
    }
}

#[test]
fn a_clause_at_the_prompt_may_index_the_array_in_any_way() {
    let mut target = command(workers()).arg("500").spawn();
    target.wait_for("ready");
    let (worker, mut prompt) = (target.children()[0], rdtrace(["-p", &target.pid().to_string()]).spawn());
    let mut enter = |input: &str, expected: &str| {
        prompt.send(input);
        prompt.wait_for(expected);
        target.send("be");
        target.wait_for("done");
    };
    enter("workers*:::begin { n[pid]++; }\n6 * 7", "42");
    enter(&format!("n[{worker}] * 1001"), "500500");
    enter(&format!("workers*:::end /arg0 == 0/ {{ n[{worker}] += 7; }}\nn[{worker}] * 1001"), "1001000");
    enter(&format!("n[{worker}] * 1000"), "1521000");
    prompt.finish().success();
}
