//! The `java` provider, on each JDK, against a program whose own counts and results are known.

mod common;

use std::fs;

use common::*;
use nix::sys::signal::kill;
use nix::unistd::{Pid, geteuid};

const SHOP: &str = "java/Shop.java";
/// The JDK's own classes are then verified too, and each call of JNI is checked.
const STRICT: &[&str] = &["-Xverify:all", "-Xcheck:jni", "-Xshare:off", "-XX:+UseSerialGC"];

/// A running `Shop`.
struct Shop(Process);

impl Shop {
    fn start(jdk: &Jdk, flags: &[&str]) -> Shop {
        Shop::of(jdk.command(SHOP, flags))
    }

    fn of(command: Cmd) -> Shop {
        let mut process = command.spawn();
        process.wait_for("ready");
        Shop(process)
    }

    fn pid(&self) -> String {
        self.0.pid().to_string()
    }

    /// What a task gives.
    fn run(&mut self, task: &str) -> String {
        self.0.send(task);
        let line = self.0.wait_for(" done");
        line.split_once(" gave ").unwrap().1.trim_end_matches(" done").into()
    }

    /// Runs `tasks` under a tracer.
    #[track_caller]
    fn traced(&mut self, rdtrace: Cmd, tasks: &[&str]) -> Output {
        let tracer = attach(rdtrace, self.0.pid());
        tasks.iter().for_each(|task| _ = self.run(task));
        tracer.interrupt()
    }

    /// The lines that a script prints.
    #[track_caller]
    fn lines(&mut self, script: &str, tasks: &[&str]) -> Vec<String> {
        let out = self.traced(rdtrace(["-qn", script]), tasks);
        assert!(!out.stderr.contains("error"), "{out:?}");
        out.success().lines().filter(|line| !["", "attached"].contains(line)).map(String::from).collect()
    }

    #[track_caller]
    fn refuses(&self, script: &str) -> Output {
        let out = rdtrace(["-qn", script, "-p", &self.pid()]).run();
        out.exits(1);
        out
    }

    #[track_caller]
    fn finish(self) {
        let out = self.0.finish();
        assert!(
            out.success().lines().all(|line| ["ready", "inside"].contains(&line) || line.ends_with(" done")),
            "{out:?}"
        );
    }
}

fn newest() -> Jdk {
    jdks().pop().unwrap()
}

#[test]
fn calls_are_counted_exactly_whether_interpreted_compiled_or_inlined() {
    let script = r#"java$target:Shop:price:, java$target:Shop:"price(long, String)":entry, java$target:Shop:tiny:entry,
        java$target:Shop:lambda*:entry { @[substr(probefunc, 0, 7), probename] = count(); }
        java$target:Shop:"price(long,java.lang.String)":entry { @c[args->currency, "each"] = count(); @s["cents", "sum"] = sum(args[0]); }"#;
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, &[]);
        shop.run("calls 200000");
        for (engine, calls) in [("jump", 400_000), ("breakpoint", 400)] {
            let out = shop.traced(rdtrace(["-qn", script]).engine(engine), &[&format!("calls {calls}")]);
            let expected = [
                ("EUR each", calls / 4),
                ("USD each", calls / 4 * 3),
                ("cents sum", calls * (calls - 1) / 2),
                ("lambda$ entry", calls),
                ("price entry", 2 * calls),
                ("price return", 2 * calls),
                ("price(l entry", calls),
                ("tiny entry", calls),
            ];
            assert_eq!(counts(out.success()), expected.map(|(key, count)| (key.to_owned(), count)).into(), "{jdk:?}");
        }
        shop.finish();
    }
}

/// The first clause reads as many values as one probe can pass.
const VALUES: &str = r#"java$target:Shop:take:return {
    printf("%s %s %d %d %c %.2f|", args[0], args->order->item, args->order->id, args->rush, args[2], args->share);
    printf("%s %d %d|", args[0]->size, args[0]->count, args[0]->parts->length);
    printf("%s %d %d\n", args->this->name, args->result, args->exception == NULL);
}
java$target:Shop:take:entry {
    printf("%s|%s %d %d|", args->arguments, args[0]->next->item, arg2, (long)args[0]->weight);
    printf("%.1f %d %d\n", args[0]->weight, args[0]->note + 1, args[0]->next->next == NULL);
}
java$target:Shop$Tag:compareTo:entry { printf("%s\n", args->this); }"#;
const VALUE_LINES: [&str; 3] = [
    "Shop$Order, 1, 65, 0.25, java.lang.String[]|cake 65 2|2.5 43 1",
    "Shop$Order tea 7 1 A 0.25|LARGE 3 4|corner -5 1",
    "Shop$Tag",
];

#[test]
fn arguments_and_their_fields_are_read_without_running_the_application() {
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, STRICT);
        assert_eq!(shop.lines(VALUES, &["values 0"]), VALUE_LINES);

        let script = r#"java$target:Shop:echo:entry { this->text = args[0]; printf("%d %d [%s]\n", this->text == NULL, strlen(args[0]), substr(args[0], -7)); }"#;
        let texts = ["0 0 []", "1 0 []", "0 10 [é 𝑥]", "0 259 [xxx𝑥]", "0 4096 [yyyyyyy]"];
        assert_eq!(shop.lines(script, &["texts 4096"]), texts);
        shop.traced(rdtrace(["-qn", script]), &["texts 4097"]).says("strsize");

        let script = "java$target:Shop:take:entry { trace(args[0]->next->next->item); } java$target:Shop:take:entry { trace(args->any->absent); }
            java$target:Shop:take:entry { trace(args->any + 1); }";
        shop.traced(rdtrace(["-qn", script]), &["values 0"])
            .says("null on the way")
            .says("no such argument or field")
            .says("not a number");
        shop.finish();
    }
}

#[test]
fn strings_of_each_short_length_are_read_whole_with_either_kind_of_header() {
    let both = |length| ["0123456789".repeat(8)[..length].to_owned(), "z".repeat(length) + "é"];
    let expected = Vec::from_iter((0..70).flat_map(both).map(|text| format!("[{text}]")));
    for jdk in every_jdk() {
        let header = if jdk.version >= 25 { "-XX:+UseCompactObjectHeaders" } else { "-XX:-UseCompressedClassPointers" };
        for flags in [&["-Xverify:all"][..], &[header, "-Xshare:off", "-XX:+UseZGC"]] {
            let mut shop = Shop::start(&jdk, flags);
            let script = r#"java$target:Shop:echo:entry { printf("[%s]\n", args[0]); }"#;
            assert_eq!(shop.lines(script, &["short 70"]), expected, "{jdk:?} {flags:?}");
            shop.finish();
        }
    }
}

#[test]
fn a_command_is_traced_from_its_start_and_its_values_are_typed_by_their_use() {
    for jdk in every_jdk() {
        let first = r#"java$target:Shop:main:entry { printf("main %d\n", args[0]->length); }"#;
        let command = command_line(jdk.argv(SHOP, &["-XX:+DisableAttachMechanism"]));
        let out = rdtrace(["-qn", first, "-n", VALUES, "-c", &command]).stdin("values 0\n").unprivileged().run();
        let lines = Vec::from_iter(
            out.success().lines().filter(|it| !it.is_empty() && *it != "ready" && !it.ends_with("done")),
        );
        assert_eq!(lines, [&["main 0"], &VALUE_LINES[..]].concat(), "{out:?}");
    }
}

#[test]
fn every_way_out_fires_and_the_application_behaves_as_before() {
    let script = r#"java$target:Shop*::entry { @in = count(); } java$target:Shop*::return { @out = count(); }
        java$target:Shop:winding:return { @[args->exception, args->result, args->way % 7] = count(); }
        java$target:Shop$Order:"<init>(String,String)":return /args->exception/ { printf("%s %s\n", args->item, args->exception->detailMessage); }
        END { printa("%s/%d/%d %@d\n", @); printa("in %@d\n", @in); printa("out %@d\n", @out); }"#;
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, STRICT);
        let untraced = shop.run("ways 70");
        let tracer = attach(rdtrace(["-qn", script]), shop.0.pid());
        // HotSpot keeps the line of a call that was under way when its class changed, but drops the file's name.
        let line = untraced.split_once("Shop.main(").unwrap().1.split(')').next().unwrap();
        assert_eq!(shop.run("ways 70").replace("Unknown Source", line), untraced);
        let out = tracer.interrupt();
        let counts = counts(out.success());
        for way in [
            "/10/0",
            "java.lang.IllegalStateException/0/1",
            "/12/2",
            "/13/3",
            "java.lang.NullPointerException/0/4",
            "/15/5",
            "/3/6",
        ] {
            assert_eq!(counts.get(way), Some(&10), "{way} in {out:?}");
        }
        // No handler may cover a constructor's call of another, and one such call throws.
        assert!(counts["in"] == counts["out"] + 1 && out.stdout.contains("bad bad item"), "{out:?}");
        shop.finish();
    }
}

#[test]
fn thousands_of_the_jdks_methods_pass_the_verifier() {
    let script = "java$target:java.util.concurrent.Co*::return, java$target:java.util.UUID::return,
        java$target:java.lang.String::return, java$target:java.lang.Class*::return, java$target:java.io.*::return
        { @all = max(strlen(args->arguments) + strlen(args->exception)); }
        java$target:java.util.UUID:fromString:entry { @[args[0]] = count(); }";
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, STRICT);
        let out = shop.traced(rdtrace(["-qn", script]), &["jdk 100", "ways 7", "late 1"]);
        assert_eq!(counts(out.success())["0-0-0-0-1"], 100);
        assert!(!out.stderr.contains("refuses") && !out.stderr.contains("error"), "{out:?}");
        out.says("the JVM may run its own code in its place");
        shop.finish();
    }
}

#[test]
fn classes_match_as_they_are_loaded_by_any_loader() {
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, &[]);
        let script = "java$target:Shop$Late:: { @[probefunc, probename] = count(); } java$target:*$Late:apply*:return { @s = sum(args->result); }";
        let counts = counts(shop.traced(rdtrace(["-qn", script]), &["late 100"]).success());
        let keys = ["<clinit> entry", "<init> return", "applyAsInt entry", "applyAsInt return", ""];
        assert_eq!(keys.map(|key| counts[key]), [2, 2, 200, 200, 10_100]);
        shop.finish();
    }
}

#[test]
fn a_call_that_is_under_way_has_no_return_and_one_that_outlives_its_run_fires_in_no_other() {
    let mut shop = Shop::start(&newest(), &[]);
    let script = r#"java$target:Shop:waitInside: { printf("%s\n", probename); }"#;
    shop.0.send("inside 0");
    shop.0.wait_for("inside");
    let tracer = attach(rdtrace(["-qn", script]), shop.0.pid());
    shop.run("");
    shop.0.send("inside 0");
    shop.0.wait_for("inside");
    assert_eq!(tracer.interrupt().success().trim(), "attached\nentry");
    assert_eq!(shop.lines(script, &[""]), [""; 0]);
    shop.finish();
}

#[test]
fn a_stack_starts_at_the_method() {
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, &[]);
        let out =
            shop.traced(rdtrace(["-qn", "java$target:Shop:tiny:entry { @[jstack(3)] = count(); }"]), &["calls 100000"]);
        assert_eq!(
            Vec::from_iter(out.success().split_whitespace()),
            ["attached", "Shop.tiny", "Shop.run", "Shop.main", "100000"]
        );

        // The JVM's own traces have the lines, whichever of the frames are compiled by the end.
        let trace = shop.run("ways 2");
        let frames = trace.split(['[', ']']).nth(1).unwrap().split(", ").take(2);
        let script = r#"java:::exception /args->message == "way 1"/ { @[jstack(6)] = count(); }"#;
        let out = shop.traced(rdtrace(["-x", "stacklines", "-qn", script]), &["ways 70000"]);
        assert!(out.success().split_whitespace().skip(5).eq(frames.chain(["10000"])), "{trace} {out:?}");
        shop.finish();
    }
}

#[test]
fn exceptions_locks_monitors_and_allocations_need_no_flag() {
    for jdk in every_jdk() {
        let mut shop = Shop::start(&jdk, &["-XX:+UseG1GC"]);
        let tool = |name| rdtrace(["--tool", name]);
        let has_row = |out: &Output, words: &[&str]| {
            let is_it = |line: &str| line.split_whitespace().collect::<Vec<_>>().starts_with(words);
            assert!(out.success().lines().any(is_it), "{words:?} in {out:?}");
        };
        let out = shop.traced(tool("java/exceptions"), &["errors 300"]);
        has_row(&out, &["100", "java.io.FileNotFoundException:", "gone"]);
        has_row(&out, &["200", "java.io.EOFException"]);

        let out = shop.traced(tool("java/locks"), &["locks 3"]);
        has_row(&out, &["Parked", "3", "times", "on", "a", "java.util.concurrent.locks.ReentrantLock$NonfairSync"]);
        has_row(&out, &["3", "3"]);
        assert!(!out.stdout.contains("ConditionObject"), "{out:?}");

        shop.run("hoard 1");
        let tracer = attach(tool("java/allocations"), shop.0.pid());
        let allocated: f64 = shop.run("hoard 1000000").parse().unwrap();
        let out = tracer.interrupt();
        let estimate: f64 = out
            .success()
            .lines()
            .rfind(|line| line.ends_with(" long[]"))
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap();
        // There are about 2000 samples, so this is seven standard deviations.
        assert!(
            (estimate / allocated - 1.0).abs() < 0.16 && out.stdout.contains("long[] at\n    Shop.hoard"),
            "{allocated} {out:?}"
        );

        let out = shop.traced(rdtrace(["--tool", "java/slow-calls", "Shop", "doze", "30"]), &["sleep 0", "sleep 40"]);
        assert!(out.success().contains("Shop.doze(40)"), "{out:?}");

        if jdk.has_probes() {
            let out = shop.traced(tool("java/monitor-contention"), &["monitors 3"]);
            has_row(&out, &["Blocked", "3", "times", "on", "a", "Shop$Thing"]);
            let flag = command(jdk.tool("jcmd")).args([&shop.pid(), "VM.flags", "-all"]).run();
            assert!(
                flag.success().lines().any(|line| line.contains("DTraceMonitorProbes") && line.contains("= false"))
            );
        }
        shop.finish();
    }
}

#[test]
fn the_tools_for_the_jvms_own_events_need_no_built_in_probes() {
    for jdk in every_jdk() {
        let folder = scratch();
        let mut java = jdk.command(SHOP, &["-XX:+UseG1GC"]);
        if jdk.has_probes() {
            // The launcher finds its JDK by its own path, and the JVM by the path of its library.
            let home = folder.path().join("jdk");
            command("cp").arg("-rsL").args([&jdk.home, &home]).run();
            for (file, copy) in
                [("bin/java", &["cp"][..]), ("lib/server/libjvm.so", &["objcopy", "-R", ".note.stapsdt"])]
            {
                fs::remove_file(home.join(file)).unwrap();
                command(copy[0]).args(&copy[1..]).args([jdk.home.join(file), home.join(file)]).run().success();
            }
            java = command(home.join("bin/java")).args(&jdk.argv(SHOP, &["-XX:+UseG1GC"])[1..]);
        }
        let mut shop = Shop::of(java);
        shop.refuses("hotspot:::mem-pool-gc-end").says("built without probes");
        for engine in ["auto", "breakpoint"] {
            let tools = ["gc-pauses", "safepoints", "threads", "class-loads"].map(|name| format!("--tool=java/{name}"));
            let out = shop.traced(rdtrace(tools).engine(engine), &["collect 3", "locks 2", "late 1"]);
            let lines = |text| Vec::from_iter(out.success().lines().filter(|line| line.contains(text)));
            assert_eq!([lines("System.gc()").len(), lines(" rival").len()], [3, 4], "{out:?}");
            assert!(lines("G1CollectFull").iter().any(|line| line.split_whitespace().nth(1) == Some("3")), "{out:?}");
            assert!(!lines("loader   Shop$Late").is_empty() && !out.stderr.contains("error"), "{out:?}");
        }
        shop.finish();
    }
}

#[test]
fn probes_are_listed_and_mistakes_explained_with_nothing_loaded() {
    for jdk in every_jdk() {
        let shop = Shop::start(&jdk, &[]);
        let out = rdtrace(["-lvn", "java$target:Shop:pri*:return", "-p", &shop.pid()]).run();
        for text in
            ["price return", "args[0]: long  (args->cents)", "args[1]: string  (args->currency)", "price(int) too"]
        {
            assert!(out.success().contains(text), "{text} in {out:?}");
        }
        for (script, text) in [
            ("java$target:Shop:prise:entry", "did you mean `price`"),
            (r#"java$target:Shop:"price(long)":entry"#, "`price(long,String)`"),
            ("java$target:Shop:outside:entry", "it is native"),
            ("java$target:java.lang.Math:sqrt:entry", "may run its own code"),
            ("java$target:Shop:price:enter", "`entry` and `return`"),
            ("java$target:Shop:tiny:entry { trace(args[1]); }", "has no `args[1]`"),
            ("java$target:Shop:tiny:entry { trace(args->result); }", "read it at `return`"),
            ("java$target:Shop:take:entry { trace(args[0]->itme); }", "has no field `itme`"),
            ("java$target:Shop:take:entry { @ = sum(args[0]->item); }", "must be an integer"),
            ("java$target:Shop:lambda$run$0:entry", "double quotes"),
            ("pid$target::Shop.price:entry", "java$target:Shop:price:entry"),
            ("java$target:::entry", "more than 5000 methods"),
        ] {
            shop.refuses(script).says(text);
        }
        rdtrace(["-Zqn", "*:::entry {}", "-n", "BEGIN { exit(0); }", "-p", &shop.pid()]).run().success();
        assert!(!fs::read_to_string(format!("/proc/{}/maps", shop.pid())).unwrap().contains("librdtrace"));
        shop.finish();
    }
}

#[test]
fn a_jvm_that_forbids_it_is_refused_by_the_flag() {
    for jdk in every_jdk() {
        for flag in ["-XX:+DisableAttachMechanism", "-XX:-EnableDynamicAgentLoading"] {
            let shop = Shop::start(&jdk, &[flag]);
            shop.refuses("java$target:Shop:price:entry").says(flag);
            shop.finish();
        }
    }
}

#[test]
fn classes_are_restored_however_rdtrace_ends() {
    for jdk in every_jdk() {
        let folder = scratch();
        let mut shop = Shop::start(&jdk, &[]);
        // The JVM logs the size of a class each time that it takes new bytes for it.
        let sizes = folder.path().join("sizes");
        command(jdk.tool("jcmd"))
            .args([&shop.pid(), "VM.log", &format!("output={}", sizes.display()), "what=class+load=debug"])
            .run()
            .success();
        let sizes = || {
            let text = fs::read_to_string(&sizes).unwrap();
            let after = text.split("] Shop source: ").skip(1);
            Vec::from_iter(
                after.filter_map(|it| it.split_once(" bytes: ")?.1.split_whitespace().next()?.parse::<u32>().ok()),
            )
        };
        let untraced = shop.run("calls 1000");
        for (round, victims) in ["nobody", "front", "both"].into_iter().enumerate() {
            let tracer = attach(rdtrace(["-qn", "java$target:Shop:: { @[args->arguments] = count(); }"]), shop.0.pid());
            assert_eq!(shop.run("calls 1000"), untraced);
            if victims == "both" {
                kill(Pid::from_raw(tracer.children()[0]), Signal::SIGKILL).unwrap();
            }
            tracer.signal(if victims == "nobody" { Signal::SIGINT } else { Signal::SIGKILL });
            tracer.finish();
            wait_until("the class is restored", || sizes().len() == 2 * round + 2);
            let sizes = sizes();
            // A few constants stay in the class, and no later run adds to them.
            assert!(sizes[2 * round] == sizes[0] && sizes[2 * round + 1] < sizes[0] - 3000, "{sizes:?}");
            assert_eq!(shop.run("calls 1000"), untraced);
        }
        shop.finish();
    }
}

#[test]
fn another_agents_changes_to_the_class_stay() {
    let (jdk, folder) = (newest(), scratch());
    let (jar, manifest) = (folder.path().join("rival.jar"), folder.path().join("manifest"));
    fs::write(&manifest, "Premain-Class: Rival\nCan-Retransform-Classes: true\n").unwrap();
    let classes = jdk.argv("java/Rival.java", &[]).remove(2);
    command(jdk.tool("jar")).arg("cfm").args([&jar, &manifest]).args(["-C", &classes, "."]).run().success();
    for option in ["once", "again"] {
        let mut shop = Shop::start(&jdk, &[&format!("-javaagent:{}={option}", jar.display())]);
        let untraced = shop.run("calls 4");
        let out = shop.traced(
            rdtrace(["-qn", r#"java$target:Shop:"price(long,String)":entry { @[args[1]] = count(); }"#]),
            &["calls 4"],
        );
        assert_eq!((counts(out.success())["pound"], shop.run("calls 4")), (3, untraced));
        shop.finish();
    }
}

#[test]
fn it_works_as_the_jvms_user_and_from_outside_its_container() {
    let script = "java$target:Shop:tiny:entry { @ = count(); }";
    let jdk = newest();
    let mut shop = Shop::of(jdk.command(SHOP, &[]).unprivileged());
    for tracer in [rdtrace(["-qn", script]), rdtrace(["-qn", script]).unprivileged()] {
        assert_eq!(counts(shop.traced(tracer, &["calls 10"]).success())[""], 10);
    }
    shop.finish();

    // It has its own pids and network, and a /tmp from which no code may be loaded.
    let argv = jdk.argv(SHOP, &[]);
    let user = if geteuid().is_root() { "setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    let inside = format!(
        "cd {}; mount -t tmpfs -o noexec none /tmp; mount -t tmpfs none /var/tmp; exec {user} {} Shop",
        argv[2], argv[0]
    );
    let inside =
        inside.replace("; mount -t tmpfs -o", "; mount -t tmpfs none /mnt; cp * /mnt; cd /mnt; mount -t tmpfs -o");
    let unshare = command("unshare").args((!geteuid().is_root()).then_some("--map-root-user"));
    let mut shop =
        Shop::of(unshare.args(["--pid", "--net", "--fork", "--mount-proc", "--kill-child", "sh", "-c", &inside]));
    if geteuid().is_root() {
        let tracer = attach(rdtrace(["-qn", script]), shop.0.children()[0]);
        shop.run("calls 10");
        assert_eq!(counts(tracer.interrupt().success())[""], 10);
    } else {
        eprintln!("only root can trace into a container, so that is left out");
    }
    shop.finish();
}

#[test]
fn clauses_come_and_go_at_the_prompt() {
    let mut shop = Shop::start(&newest(), &[]);
    let mut prompt = rdtrace(["-p", &shop.pid()]).spawn();
    let mut enter = |line: &str| {
        prompt.send(line);
        prompt.send(r#"strjoin("ent", "ered")"#);
        prompt.wait_for("entered");
    };
    enter(r#"java$target:Shop:"price(long,String)":entry { @[args[1]] = count(); }"#);
    shop.run("calls 4");
    enter(r#"java$target:Shop:"price(long,String)":entry { @cents["cents"] = sum(args[0]); }"#);
    shop.run("calls 4");
    enter(":delete 1");
    shop.run("calls 4");
    let out = prompt.finish();
    let value =
        |key| out.success().lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
    assert_eq!([value("USD"), value("cents")], [Some(6), Some(12)], "{out:?}");
    shop.finish();
}

#[test]
fn classes_methods_and_arguments_are_completed() {
    let (shop, state) = (Shop::start(&newest(), &[]), scratch());
    let mut terminal = Terminal::start(&["-p", &shop.pid()], state.path());
    terminal.press("java\tShop$Or\t");
    terminal.wait_for_line("java$target:Shop$Order:");
    terminal.press("\x15java\tShop:pri\ten\t{ @[args->cur\t");
    terminal.wait_for_line("java$target:Shop:price:entry { @[args->currency");
    assert!(terminal.enter("] = count(); }").contains("clause 1: 1 probe"));
    terminal.press("\x04");
    assert_eq!(terminal.finish().0, 0);
    shop.finish();
}

#[test]
fn self_variables_follow_virtual_threads_and_an_overflowing_stack_loses_no_firing() {
    let script = r#"java$target:Depths:job:entry { self->id = (long)args->id; }
        java$target:Depths:job:return /self->id == args->result/ { @["paired"] = count(); }
        java$target:Depths:deep: { @[probename] = count(); }"#;
    for jdk in every_jdk() {
        let out = rdtrace(["-qn", script, "-c", &command_line(jdk.argv("java/Depths.java", &["-Xss256k"]))]).run();
        let counts = counts(out.success());
        assert_eq!([counts["paired"], counts["entry"], counts["return"]], [200, counts["calls"], counts["calls"]]);
    }
}

#[test]
fn a_double_is_never_shown_as_its_bits() {
    let mut shop = Shop::start(&jdks()[0], &[]);
    let out = shop.traced(rdtrace(["-qn", "java$target:Shop:take:entry { trace(args->share); }"]), &["values 0"]);
    assert!(out.success().contains("0.25"), "{out:?}");
    shop.refuses("java$target:Shop:take:entry { @[args->share] = count(); }").says("cannot be a key");
}

#[test]
fn a_fraction_counts_in_a_comparison_and_is_cut_only_by_a_cast() {
    let mut shop = Shop::start(&jdks()[0], &[]);
    // The type of `share` is known beforehand. That of `any` is not, and it is a `Double` here.
    for (value, whole) in [("args->share", 0), ("args->any", 2)] {
        let tests = [">", ">=", "<", "<=", "==", "!="].map(|operator| format!("{value} {operator} {whole}")).join(", ");
        let script = format!(
            r#"java$target:Shop:take:entry {{
                printf("%d%d%d%d%d%d %d %d %d\n", {tests}, {whole} < {value}, !{value}, (long){value});
            }}"#
        );
        assert_eq!(shop.lines(&script, &["fraction 0"]), [format!("110001 1 0 {whole}")]);
    }
    shop.traced(rdtrace(["-qn", "java$target:Shop:take:entry { @ = sum(args->any); }"]), &["fraction 0"])
        .says("has a fraction");
}

#[test]
fn a_stopped_jvm_is_refused_by_name() {
    let mut shop = Shop::start(&jdks()[0], &[]);
    shop.0.signal(Signal::SIGSTOP);
    shop.refuses("java$target:Shop:take:entry {}").says("it is stopped");
    shop.0.signal(Signal::SIGCONT);
    shop.run("values 0");
}
