//! What DWARF costs: in a firing, beside the same read written out by hand, and at the start, in a large program.

use std::fs;

use crate::common::*;
use crate::measure::*;

const ROUNDS: u64 = 10_000_000;
const MEGABYTES: u64 = 100;
const ENTRY: &str = "pid$target:a.out:serve:entry";

/// A name, a script, the same without DWARF, and the same for bpftrace. The results of each add up to the number of calls.
const FIRINGS: [(&str, &str, Option<&str>, Option<&str>); 6] = [
    (
        "`sum(args->count)`",
        "ENTRY { @ = sum(args->count); }",
        Some("ENTRY { @ = sum((int)arg1); }"),
        Some("uprobe:FILE:serve { @ = sum((int32)arg1); }"),
    ),
    (
        "`sum(args->order->item->price)`",
        "ENTRY { @ = sum(args->order->item->price); }",
        Some("ENTRY { @ = sum(*(long *)copyin(*(uintptr_t *)copyin(arg0 + 8, 8), 8)); }"),
        Some("uprobe:FILE:serve { @ = sum(*(int64 *)*(uint64 *)(arg0 + 8)); }"),
    ),
    (
        "`@[stringof(args->order->item->name)] = count()`",
        "ENTRY { @[stringof(args->order->item->name)] = count(); }",
        Some("ENTRY { @[copyinstr(*(uintptr_t *)copyin(*(uintptr_t *)copyin(arg0 + 8, 8) + 8, 8))] = count(); }"),
        Some("uprobe:FILE:serve { @[str(*(uint64 *)(*(uint64 *)(arg0 + 8) + 8))] = count(); }"),
    ),
    ("``sum(a.out`step)``", "ENTRY { @ = sum(a.out`step); }", None, None),
    ("An inlined call, with its argument", "pid$target:a.out:note:entry { @ = sum(args->amount); }", None, None),
    (
        "A line, with a variable",
        "pid$target:a.out:\"typed.c:18\":line { @ = sum(args->order->item->price); }",
        None,
        None,
    ),
];

pub fn print(wanted: &dyn Fn(&str) -> bool) {
    println!("| DWARF: one firing | rdtrace | With `argN` and `copyin` | bpftrace |\n|---|---|---|---|");
    for (name, typed, by_hand, twin) in FIRINGS.into_iter().filter(|(name, ..)| wanted(&format!("DWARF: {name}"))) {
        let own = |script: &str| firing(Tracer::Rdtrace("jump", &script.replace("ENTRY", ENTRY)), ROUNDS);
        let peer = twin.filter(|_| has_bpftrace()).map(|script| firing(Tracer::Bpftrace(script), ROUNDS / 50));
        println!(
            "| {name} | {} | {} | {} |",
            own(typed),
            by_hand.map(own).unwrap_or_default(),
            peer.unwrap_or_default()
        );
    }
    println!("\n| DWARF: start, trace a `-c` program with {MEGABYTES} MB of it, print | Measured |\n|---|---|");
    if wanted("DWARF: start") {
        starts();
    }
}

fn total(output: &str) -> u64 {
    output.lines().filter(|line| !line.starts_with("took")).filter_map(count_on).sum()
}

fn firing(tracer: Tracer, rounds: u64) -> String {
    let program = c("bench/typed.c", &["-g", "-no-pie"]);
    let time = |tracer: Option<Tracer>| {
        let mut target = command(&program).arg(rounds.to_string()).spawn();
        target.wait_for("ready");
        let tracing = tracer.map(|tracer| Tracing::start(tracer, &target, &program));
        let time = run(&mut target);
        tracing.into_iter().for_each(|tracing| assert_eq!(total(&tracing.finish()), rounds));
        time
    };
    format!("{:.1} ns", median(|| time(Some(tracer)) - time(None)))
}

fn starts() {
    let (folder, ballast) = (scratch(), build(&["c++", "-g", "-c"], "bench/ballast.cpp", &[]));
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let link = |copies| {
        let objects = command("cc").args(["-O2", "-g", "-o", &path("large")]).args(vec![&ballast; copies]);
        objects.args([&fixture("bench/typed.c"), "-lstdc++"]).run().success();
        command("objcopy").args(["--strip-debug", &path("large"), &path("stripped")]).run().success();
        fs::metadata(path("large")).unwrap().len() - fs::metadata(path("stripped")).unwrap().len()
    };
    let (first, second) = (link(1), link(2));
    assert!(link((MEGABYTES << 20).div_ceil(second - first) as usize) >= MEGABYTES << 20);
    command("objcopy").args(["--compress-debug-sections=zlib", &path("large"), &path("packed")]).run().success();
    let (untyped, typed) = (format!("{ENTRY} {{ @ = count(); }}"), FIRINGS[1].1.replace("ENTRY", ENTRY));
    let rows = [
        ("No types, and the DWARF stripped off", "stripped", &*untyped),
        ("No types", "large", &untyped),
        ("One typed probe", "large", &typed),
        ("One typed probe, and the DWARF compressed", "packed", &typed),
        ("One line", "large", FIRINGS[5].1),
    ];
    for (name, file, script) in rows {
        let tracer = || rdtrace(["-qn", script, "-c", &format!("{} 10", path(file))]);
        let time = median(|| timed(|| assert_eq!(total(tracer().stdin("\n").run().success()), 10)));
        let mut running = tracer().spawn();
        run(&mut running);
        println!("| {name} | {time:.0} ms, {:.0} MB |", peak_megabytes(&running, true));
        running.finish().success();
    }
    let gdb = || command("gdb").args(["-nx", "-batch", "-ex", "info scope serve", &path("large")]).run();
    println!(
        "| Peer: gdb, only to list that function's arguments | {:.0} ms |",
        median(|| timed(|| assert!(gdb().success().contains("order"))))
    );
}
