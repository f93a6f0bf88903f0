//! The short cuts that the VM takes inside a target give the answers of the long way.

mod common;

use std::fs;
use std::os::unix::fs::FileExt;

use common::*;

fn trace(engine: &str, script: &str, work: &str, count: u32) -> String {
    let target = command_line([c("vm.c", &[]), work.into(), count.to_string()]);
    let output = rdtrace(["-qn", script, "-c", &target]).engine(engine).run();
    output.success().strip_prefix("done\n").unwrap_or_else(|| panic!("the target did not finish: {output:?}")).into()
}

/// Only the jump engine runs sequences of instructions as one, and only it has a firing with few registers saved.
#[test]
fn sequences_of_instructions_give_what_each_would() {
    let mut clauses = Vec::from(
        [
            "{ @ = count(); }",
            "{ @ = sum(arg0); }",
            "{ @[arg1] = count(); }",
            "{ @[arg2] = sum(arg0); @b[arg1] = sum(arg1); @c[arg3] = sum(arg1); }",
            "{ @ = quantize(arg0); @b = quantize(arg1 * arg0); }",
            "{ @ = sum(uregs[R_R13] - arg0); }",
            "{ this->t = timestamp; @ = max(timestamp - this->t); }",
            "{ self->n++; self->a[self->n] = arg0; self->a[arg3] += arg1; @[arg3] = sum(self->a[self->n] * self->a[arg3]); }",
            "{ self->k = arg3; self->e[arg3] = arg0; } vm*:::numbers /self->k/ { self->e[self->k] = 0; @ = sum(self->e[self->k + 1]); }",
            "{ self->e[self->k = arg3] = arg1; } vm*:::numbers /self->e[self->k]/ { @ = sum(arg1 * arg1); }",
            "{ this->s = lltostr(arg1); this->n = arg0; @[this->s] = count(); @b[this->s] = sum(this->n); }",
            "{ self->k = arg3; self->t[self->k] = timestamp; @ = max(timestamp - self->t[self->k]); }",
            "{ @ = count(); } vm*:::numbers { @b = sum(arg0 / arg1); } vm*:::numbers { @c = count(); } ERROR { @d[arg2] = count(); }",
        ]
        .map(String::from),
    );
    let compare = |op| format!("/arg1 {op} -1/ {{ @[\"{op}\"] = sum(arg0 + 60); }}");
    clauses.push(["==", "!=", "<", "<=", ">", ">="].map(compare).join(" vm*:::numbers "));
    for clause in clauses {
        let [first, second] = ENGINES.map(|engine| trace(engine, &format!("vm*:::numbers {clause}"), "numbers", 300));
        assert!(first.contains(|character: char| character.is_ascii_digit()), "{clause}: {first}");
        assert_eq!(first, second, "{clause}");
    }
}

#[test]
fn a_string_that_changes_at_one_address_is_counted_as_it_is_now() {
    for engine in ENGINES {
        let output = trace(
            engine,
            r#"vm*:::names { @[copyinstr(arg0)] = count(); } END { printa("<%s> %@d\n", @); }"#,
            "names",
            210,
        );
        let expected = [
            ("<>", 30),
            ("<abcdefg>", 30),
            ("<abcdefghi>", 30),
            ("<abcdefghj>", 30),
            ("<bbcdefgh>", 30),
            ("<abcdefgh>", 60),
        ];
        assert_eq!(rows(&output), expected.map(|(name, count)| (name.into(), count)));
    }
}

#[test]
fn an_estimated_timestamp_keeps_step_with_the_monotonic_clock() {
    let script = r#"self uint64_t last; vm*:::time { @back = sum(timestamp < self->last); self->last = timestamp; }
        vm*:::bounds { @[copyinstr(arg0)] = max(self->last); }"#;
    let output = rows(&trace("jump", script, "time", 2_000_000));
    assert!(output.len() > 2000 && output[0] == (String::new(), 0), "{output:?}");
    for (bounds, time) in &output[1..] {
        let [before, after] = [0, 1].map(|index| bounds.split(' ').nth(index).unwrap().parse::<i64>().unwrap());
        assert!((before - 1000..after + 1000).contains(time), "{time} is not within {bounds}");
    }
}

#[test]
fn a_timestamp_never_precedes_a_time_that_the_program_passes() {
    for engine in ENGINES {
        let count = if engine == "jump" { 500_000 } else { 1000 };
        assert_eq!(trace(engine, "vm*:::time { @ = sum(timestamp < arg0); }", "time", count).trim(), "0");
    }
}

/// Whether the agent in a process still begins each firing with a fence: bit 5 of the second word of its header.
fn is_fenced(pid: i32) -> bool {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let header = maps.lines().find(|line| line.contains("memfd:rdtrace") && line.contains(" 00070000 ")).unwrap();
    let (address, mut divert) = (u64::from_str_radix(header.split('-').next().unwrap(), 16).unwrap(), [0]);
    fs::File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut divert, address + 4).unwrap();
    divert[0] & 32 != 0
}

#[test]
fn a_process_with_threads_loses_its_fence_and_keeps_its_threads() {
    let mut target = command(c("vm.c", &[])).args(["threaded", "3000000"]).spawn();
    target.wait_for("ready");
    let pid = target.pid();
    // Each `trunc` has the helper switch the firing thread's tables.
    let script = r#"BEGIN { printf("attached\n"); } vm*:::threaded { @ = count(); } tick-1ms { trunc(@, 1); }"#;
    let mut tracer = rdtrace(["-qn", script, "-p", &pid.to_string()]).engine("jump").spawn();
    tracer.wait_for("attached");
    wait_until("the fence is out", || !is_fenced(pid));
    wait_until("only its own threads are left", || fs::read_dir(format!("/proc/{pid}/task")).unwrap().count() == 2);
    target.send("");
    target.finish().success();
    assert_eq!(tracer.finish().success().split_whitespace().last(), Some("3000000"));
}

#[test]
fn a_stopped_process_gets_no_thread() {
    let mut target = command(c("vm.c", &[])).args(["threaded", "1"]).spawn();
    target.wait_for("ready");
    let threads = || fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().flatten();
    target.signal(Signal::SIGSTOP);
    let is_stopped = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat")).unwrap().contains(") T ");
    wait_until("it has stopped", || threads().all(is_stopped));
    attach(rdtrace(["-qn", "vm*:::threaded"]), target.pid()).interrupt().success();
    assert_eq!(threads().count(), 2);
}
