//! The `py` provider and the supplied `python` probes, held against what the program itself counts and sees.

mod common;

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use common::*;
use nix::sys::signal::kill;
use nix::unistd::Pid;

const COUNT: &str = "py$target:shop.*::entry { @[probefunc] = count(); }
    py$target:shop.*::return { @r[strjoin(\"return \", probefunc)] = count(); }";

fn argv(python: &str) -> [String; 3] {
    [python.into(), "-BWignore".into(), fixture("python/main.py")]
}

fn start(python: &str) -> Process {
    let [python, arguments @ ..] = argv(python);
    let mut target = command(python).args(arguments).spawn();
    target.wait_for("ready");
    target
}

/// Has the program do `task`, and gives what that returned.
fn ask(target: &mut Process, task: &str) -> String {
    target.send(task);
    target.wait_for(&format!("{task}: ")).split_once(": ").unwrap().1.into()
}

fn launch(python: &str, tasks: &str, rdtrace: Cmd) -> Output {
    rdtrace.args(["-c", &format!("{} {tasks}", command_line(argv(python)))]).run()
}

/// What the script prints while a running program does `task`.
fn during(target: &mut Process, task: &str, rdtrace: Cmd) -> Output {
    let tracer = attach(rdtrace, target.pid());
    ask(target, task);
    tracer.interrupt()
}

/// Fails unless each function has as many entries and returns in `out` as the program has counted.
#[track_caller]
fn assert_counted(out: &Output, own: &str) {
    let (traced, own) = (counts(out.success()), Vec::from_iter(own.trim_matches('\'').split(' ')));
    assert!(own.len() >= 10, "{own:?}");
    for (name, count) in own.iter().map(|it| it.split_once('=').unwrap()) {
        let both = [name.to_owned(), format!("return {name}")].map(|key| traced.get(&key).copied());
        assert_eq!(both, [count.parse().ok(); 2], "{name}: {out:?}");
    }
}

fn on_each_engine() -> impl Iterator<Item = (String, &'static str)> {
    pythons().into_iter().flat_map(|python| ENGINES.map(|engine| (python.clone(), engine)))
}

#[test]
fn every_call_of_a_command_is_counted_in_its_threads_children_and_later_modules() {
    for (python, engine) in on_each_engine() {
        let out = launch(&python, "work fork threads late tasks counts", rdtrace(["-qn", COUNT]).engine(engine));
        assert_counted(&out, out.stdout.split("counts: ").nth(1).unwrap().lines().next().unwrap());
        assert_eq!(counts(&out.stdout)["surcharge"], 7);
    }
}

#[test]
fn the_probes_of_each_new_module_leave_those_of_the_earlier_ones_as_they_were() {
    let script =
        "py$target:late*::entry { @[probemod] = sum(arg0); } py$target:late*::return { @r[\"returns\"] = count(); }";
    for (python, engine) in on_each_engine() {
        // With so many jumps, each of the agent's tables and the journal outgrow their first places.
        let (modules, functions) = if engine == "jump" { (60, 50) } else { (6, 50) };
        let program = format!("{python} {} {modules} {functions}", fixture("python/late.py"));
        let out = rdtrace(["-qn", script, "-c", &program]).engine(engine).run();
        let rounds = |number| if number == 0 { modules + 1 } else { 1 };
        let sums =
            (0..modules).map(|number| (format!("late{number}"), rounds(number) * functions * (functions - 1) / 2));
        let expected = sums.chain([("returns".into(), 2 * modules * functions)]);
        assert_eq!(counts(out.success()), BTreeMap::from_iter(expected), "{python}");
    }
}

#[test]
fn a_running_program_is_counted_and_then_restored() {
    for (python, engine) in on_each_engine() {
        let mut target = start(&python);
        // Its calls have been specialised by the time that it is traced.
        let [.., before] = ["work", "counts", "state"].map(|task| ask(&mut target, task));
        for _ in 0..2 {
            let tracer = attach(rdtrace(["-qn", COUNT, "-n", "python:::gc-start {}"]).engine(engine), target.pid());
            assert_ne!(ask(&mut target, "state"), before);
            let [.., own] = ["work", "fork", "threads", "late", "tasks", "counts"].map(|task| ask(&mut target, task));
            let out = tracer.interrupt();
            assert_counted(&out, &own);
            assert_eq!((counts(&out.stdout)["surcharge"], &*out.stderr), (7, ""));
            assert_eq!(ask(&mut target, "state"), before);
        }
    }
}

#[test]
fn clauses_come_and_go_at_the_prompt_while_others_keep_counting() {
    for python in pythons() {
        let mut target = start(&python);
        let mut prompt = rdtrace(["-q", "-p", &target.pid().to_string()]).spawn();
        let steps = [
            "py$target:shop.orders:Cart.checkout:entry { @[args->customer] = count(); }",
            "py$target:shop.orders:Cart.checkout:entry { @total[\"total\"] = sum(args->count); }",
            "py$target:shop.orders:price:return { @prices[\"prices\"] = count(); }",
            ":delete 3",
        ];
        for (number, step) in steps.iter().enumerate() {
            prompt.send(&format!("{step}\nBEGIN {{ printf(\"step %d done\\n\", {number}); }}"));
            prompt.wait_for(&format!("step {number} done"));
            ask(&mut target, "work");
        }
        prompt.send(r#"BEGIN { printa("%s %@d\n", @); printa("%s %@d\n", @total); printa("%s %@d\n", @prices); }"#);
        let rows = BTreeMap::from_iter(rows(prompt.finish().success()));
        assert_eq!(["ann", "bob", "total", "prices"].map(|key| rows[key]), [1600, 400, 2 * 499 * 250, 1000]);
    }
}

#[test]
fn an_unprivileged_user_traces_and_lists_a_program_of_their_own() {
    let folder = scratch();
    command("cp").arg("-r").arg(fixture("python")).arg(folder.path()).run().success();
    let mut target = command("/usr/bin/python3").arg(folder.path().join("python/main.py")).unprivileged().spawn();
    target.wait_for("ready");
    for engine in ENGINES {
        let out = during(&mut target, "work", rdtrace(["-qn", COUNT]).engine(engine).unprivileged());
        assert_counted(&out, &ask(&mut target, "counts"));
    }
    let pid = target.pid().to_string();
    let out = rdtrace(["-lvn", "py$target:shop.orders:*wrap*:entry", "-p", &pid]).unprivileged().run();
    // The decorator has hidden `wrapped`, and `inner` has yet to be made.
    for text in ["logged.<locals>.wrapper entry", " wrapped entry", "wrapped.<locals>.inner entry", "count"] {
        assert!(out.success().contains(text), "{out:?}");
    }
}

#[test]
fn arguments_results_and_attributes_are_read_without_running_the_program() {
    let script = r#"
        py$target:shop.orders:show:entry { printf("<%s>", args[0]); }
        py$target:shop.orders:shapes:entry { printf("<%d %s %s %s %d>", arg0, args[1], args[2], args[3], args->others->other); }
        py$target:shop.orders:shapes:return { printf("<%s %s (%s)>", args->first, args->result, args->arguments); }
        py$target:shop.orders:Cart.checkout:return /args->count > 40 && args->exception == NULL/
        { printf("<%s %d %s %d>", args->self->owner->name, args->self->owner->home->y, args->self->coupon, args->result); }
        py$target:shop.orders:Cart.checkout:entry { trace(args->self->total); }
        py$target:shop.orders:Cart.checkout:entry { trace(args->self->absent); }
        py$target:shop.orders:Cart.checkout:entry { trace(args->self->coupon->code); }
        py$target:shop.orders:Cart.checkout:entry { trace(arg1); }
        py$target:shop.orders:refuse:return /args->result == NULL/
        { printf("<%s %s>", args->exception, args->exception->message); }
        ERROR { @ = count(); }"#;
    for (python, engine) in on_each_engine() {
        let mut target = start(&python);
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), target.pid());
        _ = ["values", "failure"].map(|task| ask(&mut target, task));
        let out = tracer.interrupt();
        let expected = "<text><żółw><sub><-7><1180591620717411303424><2.5><True><b'a\\x00'><None><list><Cart>\
            <1 tuple up dict 4><1 function (1, tuple, \"up\", dict)><eve 4 None 124><ValueError odd>";
        assert!(out.success().contains(expected), "{out:?}");
        assert_eq!(counts(&out.stdout)[""], 4, "{out:?}");
    }
}

#[test]
fn a_float_is_compared_with_its_fraction() {
    let script = r#"py$target:__main__:weigh:entry {
            printf("%d%d%d%d %d %d %d,", args->kilos > 2, args->kilos >= 2, args->kilos < -2, args->kilos <= -2,
                args->kilos == 2, !args->kilos, (long)args->kilos);
        }
        py$target:__main__:weigh:entry { @ = sum(args->kilos); }"#;
    for (python, engine) in on_each_engine() {
        let program = command_line([&python, &fixture("python/scales.py")]);
        let out = rdtrace(["-qn", script, "-c", &program]).engine(engine).run();
        let expected = "1100 0 0 2,0100 1 0 2,0100 1 0 2,0000 0 0 0,0000 0 1 0,0000 0 0 -1,0011 0 0 -2,";
        assert_eq!(Vec::from_iter(out.success().lines().map(str::trim).filter(|it| !it.is_empty())), [expected, "4"]);
        out.says("has a fraction");
    }
}

#[test]
fn self_follows_the_task_so_a_coroutine_has_its_true_latency() {
    let script = r#"
        py$target:shop.orders:fetch:entry { self->start = timestamp; self->name = args->name; }
        py$target:shop.orders:fetch:return /self->name == args->name && args->exception == NULL/
        { @[args->name] = sum(timestamp - self->start >= 1000000 * strtoll(args->result)); }
        py$target:shop.orders:fetch:return /args->exception != NULL/ { @[strjoin(self->name, args->exception)] = sum(1); }
        py$target:shop.orders:fetch:entry /self->seen++/ { @["inherited"] = sum(1); }"#;
    let expected = [("10", 40), ("30", 40), ("60", 40), ("cancelledCancelledError", 2)];
    for (python, engine) in on_each_engine() {
        let out = launch(&python, "tasks tasks", rdtrace(["-qn", script]).engine(engine));
        assert_eq!(counts(out.success()), BTreeMap::from(expected.map(|(key, count)| (key.to_owned(), count))));
    }
}

#[test]
fn self_follows_the_greenlet() {
    let script = r#"py$target:__main__:job:entry { @["fresh"] = sum(self->jobs++ == 0); self->n = arg0; }
        py$target:__main__:job:return { @["right"] = sum(self->n == args->result); }"#;
    let program = command_line(["/usr/bin/python3", &fixture("python/greenlets.py")]);
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &program]).engine(engine).run();
        assert_eq!(rows(out.success()), [("fresh".into(), 31), ("right".into(), 91)], "{engine}");
    }
}

#[test]
fn tracebacks_deep_recursion_and_a_debugger_are_as_they_were() {
    for python in pythons() {
        let mut target = start(&python);
        let tasks = ["failure", "deep", "lines"];
        let untraced = tasks.map(|task| ask(&mut target, task));
        let tracer = attach(rdtrace(["-qn", COUNT]), target.pid());
        ask(&mut target, "counts");
        assert_eq!(tasks.map(|task| ask(&mut target, task)), untraced);
        assert_counted(&tracer.interrupt(), &ask(&mut target, "counts"));
    }
}

#[test]
fn a_stack_starts_at_the_function() {
    let script = "py$target:shop.orders:price:entry { @[jstack(2)] = count(); }";
    for (python, engine) in on_each_engine() {
        let out = launch(&python, "fork", rdtrace(["-qn", script]).engine(engine));
        let words = Vec::from_iter(out.success().split_whitespace().filter(|word| !word.starts_with('(')));
        assert!(words.ends_with(&["price", "checkout", "200"]), "{out:?}");
    }
}

#[test]
fn coverage_py_measures_the_same_arcs() {
    let folder = scratch();
    let coverage = ["/usr/bin/python3", "-Bm", "coverage"];
    let measure = |script: &str| {
        let run =
            [&coverage[..], &["run", "--branch", &fixture("python/main.py"), "work", "tasks"]].concat().join("\n");
        let out = rdtrace(["-qn", script, "-c", &command_line(run.lines())]).current_dir(folder.path()).run();
        let report = command(coverage[0]).args(&coverage[1..]).args(["report", "-m"]).current_dir(folder.path()).run();
        (counts(out.success()).get("price").copied(), report.success().to_owned())
    };
    let (plain, traced) = (measure("BEGIN {}"), measure(COUNT));
    assert!(plain.1.contains("orders.py"));
    assert_eq!(traced, (Some(500), plain.1));
}

#[test]
fn a_program_that_is_blocked_or_keeps_the_gil_is_not_disturbed_and_does_not_hang_rdtrace() {
    let mut target = start(pythons().last().unwrap());
    let before = ask(&mut target, "state");
    target.send("doze");
    target.wait_for("dozing");
    attach(rdtrace(["-qn", COUNT]), target.pid()).interrupt().success();
    assert_eq!(target.wait_for("doze: "), "doze: (0, True)");

    target.send("hog");
    target.wait_for("hogging");
    let tracer = attach(rdtrace(["-qn", COUNT]), target.pid());
    target.send("");
    target.wait_for("hog: ");
    wait_until("the probes are on", || ask(&mut target, "state") != before);
    ask(&mut target, "work");
    let own = ask(&mut target, "counts");
    target.send("hog");
    target.wait_for("hogging");
    assert_counted(tracer.interrupt().says("keeping the GIL"), &own);
    target.send("");
    wait_until("it is restored", || ask(&mut target, "state") == before);
}

#[test]
fn a_program_restores_itself_when_rdtrace_is_killed_and_can_be_traced_again() {
    for python in pythons() {
        let mut target = start(&python);
        let before = ask(&mut target, "state");
        let kill_all = |tracer: Process| {
            tracer.children().into_iter().for_each(|helper| kill(Pid::from_raw(helper), Signal::SIGKILL).unwrap());
            tracer.finish()
        };
        kill_all(attach(rdtrace(["-qn", COUNT]), target.pid()));
        ask(&mut target, "deep");
        assert_eq!(ask(&mut target, "state"), before);

        kill_all(attach(rdtrace(["-qn", "py$target:shop.orders:price:entry {}"]), target.pid()));
        // A run that has no use for the library must still take its jumps out.
        during(&mut target, "work", rdtrace(["-qn", "pid$target:libc:m*:entry { @ = count(); }"])).success();
        ask(&mut target, "counts");
        let out = during(&mut target, "work", rdtrace(["-qn", COUNT]));
        assert_counted(&out, &ask(&mut target, "counts"));
        assert_eq!(ask(&mut target, "state"), before);
    }
}

/// A copy of a Python whose probes, if it has any, cannot be found.
fn without_notes(python: &str, folder: &std::path::Path) -> String {
    if !command("readelf").args(["-n", python]).run().success().contains("stapsdt") {
        return python.into();
    }
    let copy = folder.join("python3");
    let mut bytes = std::fs::read(python).unwrap();
    let names = Vec::from_iter(memchr::memmem::find_iter(&bytes, b"stapsdt\0"));
    names.into_iter().for_each(|at| bytes[at] = b'x');
    command("cp").arg(python).arg(&copy).run().success();
    std::fs::write(&copy, bytes).unwrap();
    copy.to_str().unwrap().into()
}

#[test]
fn the_python_provider_works_with_probes_built_in_or_without() {
    let script = r#"
        python:::function-entry /basename(args->filename) == "orders.py"/ { @[args->function] = sum(1); }
        python:::function-return /args->function == "price"/ { @["price returns at"] = sum(args->line); }
        python:::function-entry { @["depth"] = sum(args->function == "fetch"); }
        python:::function-return { @["depth"] = sum(-(args->function == "fetch")); }
        python:::import-find-load-start /args->module == "shop.late"/ { @["import"] = sum(1); }
        python:::import-find-load-done /args->module == "shop.late"/ { @["import"] = sum(10 * args->found); }
        python:::exception /args->class_name == "ValueError" && args->message == "odd"/ { @[strjoin("in ", args->function)] = sum(1); }"#;
    let source = std::fs::read_to_string(fixture("python/shop/orders.py")).unwrap();
    let line = source.lines().position(|line| line.contains("return 3 * count")).unwrap() as i64 + 1;
    let folder = scratch();
    let bare = pythons().into_iter().map(|python| without_notes(&python, folder.path()));
    for python in bare.chain(["/usr/bin/python3".into()]) {
        let mut target = start(&python);
        let tracer = attach(rdtrace(["-qn", script]), target.pid());
        _ = ["work", "late", "tasks"].map(|task| ask(&mut target, task));
        for out in [tracer.interrupt(), launch(&python, "work late tasks", rdtrace(["-qn", script]))] {
            let counts = counts(out.success());
            let rows = ["price", "price returns at", "fetch", "depth", "import", "in refuse"].map(|key| counts[key]);
            // Sixty coroutines run three times, and the one that is cancelled twice.
            assert_eq!(rows, [500, 500 * line, 182, 0, 11, 250], "{python}");
        }
        ask(&mut target, "garbage");
        let tracer = attach(rdtrace(["--tool", "python/gc"]), target.pid());
        let own = ask(&mut target, "garbage");
        let out = tracer.interrupt();
        let row = Vec::from_iter(out.success().trim_end().lines().last().unwrap().split_whitespace());
        assert_eq!((row[0], format!("({}, {})", row[1], row[2])), ("2", own), "{python}");
    }
}

#[test]
fn the_tools_find_a_slow_coroutine_and_a_common_exception() {
    for python in pythons() {
        let mut target = start(&python);
        let out = during(&mut target, "tasks", rdtrace(["--tool", "python/slow-calls", "shop.*", "*", "60"]));
        assert_eq!(out.success().matches(r#"shop.orders.fetch("60", 0.06)"#).count(), 20, "{out:?}");
        assert!(out.stdout.contains(r#"fetch("cancelled", 1000) raised CancelledError"#), "{out:?}");
        let out = during(&mut target, "work", rdtrace(["--tool", "python/exceptions"]));
        assert!(
            ["250  ValueError in refuse (", "250  ValueError: odd"].iter().all(|it| out.success().contains(it)),
            "{out:?}"
        );
    }
}

#[test]
fn a_slow_view_is_found_among_gunicorns_workers() {
    let folder = scratch();
    let socket = folder.path().join("socket");
    let options = ["-Bm", "gunicorn", "--workers=2", "--max-requests=8", "--chdir", &fixture("python"), "web"];
    let mut server = command("/usr/bin/python3").args(options).arg(format!("--bind=unix:{}", socket.display())).spawn();
    server.wait_for_stderr("Listening");
    let get = |path: &str| {
        let (mut stream, mut reply) = (UnixStream::connect(&socket).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.contains("200 OK"), "{reply}");
    };
    get("/");
    let listing = rdtrace(["-ln", "py$target:web:report:entry", "-p", &server.pid().to_string()]).run();
    assert!(listing.success().contains("report entry"), "{listing:?}");
    let by_path = "py$target:web:application:entry { @[args->environ->PATH_INFO] = count(); }";
    let tracer = attach(rdtrace(["--tool", "python/slow-calls", "-n", by_path, "web", "*", "50"]), server.pid());
    // The workers are replaced several times meanwhile.
    (0..10).flat_map(|_| ["/", "/report/quick", "/", "/report/slow"]).for_each(get);
    let out = tracer.interrupt();
    assert_eq!(out.success().matches(r#"web.report("/report/slow")"#).count(), 10, "{out:?}");
    let paths = BTreeMap::from_iter(rows(&out.stdout));
    assert_eq!(["/", "/report/quick", "/report/slow"].map(|path| paths[path]), [20, 10, 10]);
    server.signal(Signal::SIGTERM);
    server.finish().success();
}

#[test]
fn what_cannot_match_is_explained_and_a_wildcard_loads_nothing() {
    let mut target = start("/usr/bin/python3");
    let pid = target.pid().to_string();
    let run = |script: &str| rdtrace(["-n", script, "-p", &pid]).run();
    run("py$target:shop.orders:checkout:entry").exits(1).says("did you mean `Cart.checkout`");
    run("py$target:shop.orders:price:line").exits(1).says("`entry` and `return`");
    let many = String::from_iter(
        (0..7).map(|n| format!("py$target::price:entry {{ trace(args->a{n}); trace(args->b{n}); }}")),
    );
    run(&many).exits(1).says("more than 12 values");

    let mut fresh = start("/usr/bin/python3");
    let state = ask(&mut fresh, "state");
    let tracer = attach(rdtrace(["-qn", ":::, py*::: {}"]), fresh.pid());
    assert_eq!(ask(&mut fresh, "state"), state);
    tracer.interrupt().success();

    let out = during(&mut target, "late", rdtrace(["-qn", "py$target:shop.late::entry { @ = count(); }"]));
    assert_eq!(counts(out.says("has not imported `shop.late`").success())[""], 7);

    let later = c("runtimes/python.c", &["-O0", "-rdynamic", "-DMINOR=15"]);
    rdtrace(["-n", "py$target:::entry", "-c", &later]).run().exits(1).says("is CPython 3.15.0").says("3.11 to 3.14");
    rdtrace(["-n", "py$target:::entry", "-c", "true"]).run().exits(1).says("is not running Python");
}
