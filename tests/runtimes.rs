//! What rdtrace knows of HotSpot, CPython and PostgreSQL, held against the real ones.

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::*;

const METHOD_PROBES: &str = "-XX:+DTraceMethodProbes";

/// The lines that a classic script marks with `|`.
fn marked(out: &Output) -> String {
    out.success().lines().filter_map(|line| line.strip_prefix('|')).map(|line| format!("{line}\n")).collect()
}

#[test]
fn the_catalogue_has_every_probe_of_the_real_binaries_with_as_many_arguments() {
    let mut catalogue = BTreeMap::new();
    for file in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/src/probe/catalogue/*.probes")).unwrap().flatten() {
        let provider = file.file_stem().unwrap().to_str().unwrap().to_owned();
        for line in fs::read_to_string(&file).unwrap().lines().skip(1) {
            let (name, args) = line.split_once(')').unwrap().0.split_once('(').unwrap();
            let pointers: Vec<_> = args.split_terminator(',').map(|arg| arg.contains('*')).collect();
            catalogue.insert((provider.clone(), name.replace('-', "__"), pointers.len()), pointers);
        }
    }
    let jvms = jdks().into_iter().map(|jdk| jdk.home.join("lib/server/libjvm.so"));
    for binary in jvms.chain(["/usr/bin/python3".into(), postgres_program("postgres")]) {
        let notes = command("readelf").arg("-n").arg(&binary).run();
        let notes: Vec<_> = notes.success().split("Provider: ").skip(1).collect();
        assert!(notes.len() >= 5, "{binary:?}");
        // A JVM may have the C++ runtime linked into it.
        for note in notes.iter().filter(|note| !note.starts_with("lib")) {
            let field = |label| note.split_once(label).unwrap().1.lines().next().unwrap();
            let operands: Vec<_> = field("Arguments:").split_whitespace().collect();
            let probe = (field("").to_owned(), field("Name: ").to_owned(), operands.len());
            let pointers = catalogue.get(&probe).unwrap_or_else(|| panic!("{probe:?} of {binary:?} is missing"));
            for (is_pointer, operand) in pointers.iter().zip(operands) {
                assert!(!is_pointer || operand.trim_start_matches('-').starts_with("8@"), "{probe:?}: {operand}");
            }
        }
    }
}

#[test]
fn hotspot_names_end_at_their_length_however_they_are_read() {
    let script = r#"hotspot*:::class-loaded {
        printf("|%d %s %s %s %s\n", args[1], copyinstr(arg0), args[0], args->class_name, copyinstr(args[0], args[1]));
    }"#;
    for jdk in jdks() {
        for engine in ENGINES {
            let names = marked(&Work::java(&jdk, &[], "load").launched(rdtrace(["-qn", script]).engine(engine)));
            assert!(names.lines().count() > 400 && names.contains("9 Work$Late "));
            for line in names.lines() {
                let words: Vec<_> = line.split(' ').collect();
                assert!(words[0] == words[1].len().to_string() && words[2..] == [words[1]; 3], "{line}");
            }
        }
    }
}

#[test]
fn a_wrong_argument_name_gets_a_suggestion() {
    rdtrace(["-en", "hotspot*:::class-loaded { trace(args->classname); }"]).run().exits(1).says("`class_name`");
    rdtrace(["-en", "python*:::gc-start { trace(args[1]); }"]).run().exits(1).says("args[");
}

#[test]
fn a_verbose_listing_tells_names_types_and_the_flag() {
    let jvm = Work::java(&jdks()[0], &[], "load").start();
    let out = rdtrace(["-lvn", "hotspot*:::object-alloc", "-p", &jvm.pid().to_string()]).run();
    for text in ["class_name", "string", "uint64_t", "has been allocated", "-XX:+DTraceAllocProbes"] {
        assert!(out.success().contains(text), "no {text} in {}", out.stdout);
    }
}

const COUNT_LEAF: &str = r#"hotspot$target:::method-entry /args->method_name == "leaf"/ { @["leaf"] = count(); }"#;

#[test]
fn a_java_method_is_counted_exactly_with_no_flag_typed() {
    for jdk in jdks() {
        let launched = Work::java(&jdk, &[], "calls 50000").launched(rdtrace(["-n", COUNT_LEAF]).engine("jump"));
        assert_eq!(counts(launched.says(METHOD_PROBES).success())["leaf"], 50_000);
        let slowly = rdtrace(["-qn", COUNT_LEAF]).engine("breakpoint");
        assert_eq!(counts(Work::java(&jdk, &[METHOD_PROBES], "calls 2000").attached(slowly).success())["leaf"], 2000);
    }
}

#[test]
fn an_exception_loses_no_return_or_else_that_is_said() {
    let script = r#"hotspot*:::method-return /args->method_name == "fail"/ { @["fail"] = count(); }"#;
    for jdk in jdks() {
        let launched = Work::java(&jdk, &["-Xbatch"], "throw").launched(rdtrace(["-qn", script]));
        assert_eq!(counts(launched.success())["fail"], 2000);
        let attached = Work::java(&jdk, &["-Xbatch", METHOD_PROBES], "throw").attached(rdtrace(["-qn", script]));
        attached.exits(0).says("-XX:-Inline");
    }
}

#[test]
fn a_jvm_behind_a_wrapper_gets_its_flag_and_keeps_the_users_options() {
    let script = r#"hotspot*:::object-alloc /args->class_name == "Work$Parcel"/ { @["bytes"] = sum(arg3); }"#;
    for jdk in jdks() {
        let java = command_line(jdk.argv("runtimes/Work.java", &["-XX:+UseG1GC"]));
        let wrapper = command_line(["sh", "-c", &format!("{java} allocate; true")]);
        let tracer = rdtrace(["-qn", script, "-c", &wrapper]).env("JAVA_TOOL_OPTIONS", "-XX:ObjectAlignmentInBytes=32");
        assert_eq!(counts(tracer.run().success())["bytes"], 32_000);
    }
}

#[test]
fn a_script_is_refused_rather_than_given_the_false_sizes_of_jdk_17() {
    for jdk in jdks() {
        let jvm = Work::java(&jdk, &["-XX:+DTraceAllocProbes"], "allocate").start();
        for (function, reads) in [("sum(args->size)", true), ("count()", false)] {
            let script = format!("hotspot*:::object-alloc {{ @ = {function}; }} tick-10ms {{ exit(0); }}");
            let out = rdtrace(["-qn", &script, "-p", &jvm.pid().to_string()]).run();
            let is_refused = reads && jdk.version == 17;
            assert_eq!(out.exits(is_refused.into()).stderr.contains("-XX:-UseTLAB"), is_refused, "{out:?}");
        }
        let serial = Work::java(&jdk, &["-XX:+UseSerialGC"], "allocate");
        let out = serial.launched(rdtrace(["--tool", "java/allocated-bytes"]));
        let is_refused = jdk.version == 17;
        assert_eq!(out.exits(is_refused.into()).stdout.contains("Work$Parcel"), !is_refused, "{out:?}");
    }
}

#[test]
fn a_running_jvm_is_told_which_flag_it_lacks() {
    for jdk in jdks() {
        let mut jvm = Work::java(&jdk, &[METHOD_PROBES], "load").start();
        let pid = jvm.pid().to_string();
        let script =
            "hotspot*:::object-alloc, hotspot*:::method-entry, hotspot*:::monitor-wait {} tick-10ms { exit(0); }";
        let out = rdtrace(["-qn", script, "-p", &pid]).run();
        out.says("-XX:+DTraceAllocProbes");
        assert!(!out.stderr.contains(METHOD_PROBES) && !out.stderr.contains("DTraceMonitorProbes"), "{out:?}");
        assert!(jvm.is_running());
    }
}

#[test]
fn a_python_function_is_counted_exactly() {
    for probe in ["function-entry", "function-return"] {
        let script = format!(r#"python$target:::{probe} /args->function == "leaf"/ {{ @["leaf"] = count(); }}"#);
        let tracer = |engine| rdtrace(["-qn", &script]).engine(engine);
        for out in
            [Work::python("calls 50000").launched(tracer("jump")), Work::python("calls 50000").attached(tracer("jump"))]
        {
            assert_eq!(counts(out.success())["leaf"], 50_000);
        }
        assert_eq!(counts(Work::python("calls 2000").attached(tracer("breakpoint")).success())["leaf"], 2000);
    }
}

fn later_python(minor: u32) -> String {
    c("runtimes/python.c", &["-O0", "-rdynamic", &format!("-DMINOR={minor}")])
}

#[test]
fn a_python_without_the_line_probe_is_told_what_to_use() {
    let out = rdtrace(["-n", "python:::line", "-c", &later_python(13)]).run();
    out.exits(1).says("was built without `line`").says("jstack()");
}

#[test]
fn later_pythons_are_walked_by_the_offsets_that_they_list() {
    for engine in ENGINES {
        let script = "pid$target:libc:getppid:entry { jstack(); }";
        let run = |minor| rdtrace(["-qn", script, "-c", &later_python(minor)]).engine(engine).run();
        for minor in [13, 14] {
            assert_eq!(stacks(run(minor).success())[0].managed(), ["__init__ (shop.py:4)", "make (shop.py:7)"]);
        }
        run(99).exits(0).says("jstack() shows only the native frames");
    }
}

#[test]
fn a_classic_java_script_runs_unchanged() {
    let expected = "\
-> Work.outer
  -> Work.inner
  <- leaf
  -> Work.inner
  <- leaf
<- caller
Work.outer         1
Work.inner         2
3 3
";
    for jdk in jdks() {
        let tracer = |engine| rdtrace(["-CZs", &fixture("runtimes/classic-java.d")]).engine(engine);
        let attached = ENGINES.map(|engine| Work::java(&jdk, &[METHOD_PROBES], "nest").attached(tracer(engine)));
        for out in attached.into_iter().chain([Work::java(&jdk, &[], "nest").launched(tracer("jump"))]) {
            assert_eq!(marked(&out), expected, "{out:?}");
            assert!(out.stdout.contains("in java\n") && out.stdout.contains("began 2"), "{out:?}");
        }
    }
}

#[test]
fn a_classic_python_script_runs_unchanged() {
    let expected = "work:outer:16\n  work:inner:12\n  work:inner:12\nouter          1\ninner          2\n";
    for engine in ENGINES {
        let tracer = || rdtrace(["-Zs", &fixture("runtimes/classic-python.d"), "entry"]).engine(engine);
        for out in [Work::python("nest").launched(tracer()), Work::python("nest").attached(tracer())] {
            assert_eq!(marked(&out), expected, "{out:?}");
            assert!(["at python3", "at [rdtrace-python]"].iter().any(|at| out.stdout.contains(at)), "{out:?}");
        }
    }
}

#[test]
fn postgresql_arguments_have_names_in_old_and_new_backends() {
    let script = r#"postgresql*:::query-start { @[args->query] = count(); }
        postgresql*:::buffer-read-done /args->found > 1/ { @["not a truth value"] = count(); }
        postgresql*:::checkpoint-done { @buffers["buffers"] = max(args->buffers); }"#;
    let server = Postgres::start();
    let buffers: i64 = server.query("select setting from pg_settings where name = 'shared_buffers'").parse().unwrap();
    let mut old = server.psql().spawn();
    old.send("select 'connected';");
    old.wait_for("connected");
    for engine in ["auto", "breakpoint"] {
        let tracer = attach(rdtrace(["-qn", script]).engine(engine), server.pid());
        old.send("select 'old';");
        old.wait_for("old");
        server.query("checkpoint");
        let expected = [("buffers".into(), buffers), ("checkpoint".into(), 1), ("select 'old';".into(), 1)];
        assert_eq!(counts(tracer.interrupt().success()), expected.into());
    }
}

#[test]
fn a_script_that_cannot_see_prepared_statements_is_told_so() {
    let server = Postgres::start();
    for (probes, is_partial) in [("query-start", true), ("query-start, postgresql:::statement-status", false)] {
        let tracer = attach(rdtrace(["-qn", &format!("postgresql:::{probes} {{ @ = count(); }}")]), server.pid());
        let out = tracer.interrupt();
        assert_eq!(out.stderr.matches("will not fire for prepared statements").count(), is_partial.into(), "{out:?}");
    }
}

#[test]
fn php_gets_the_variable_that_its_probes_need_or_names_it() {
    let program = r#"function f() {} echo "ready\n"; fgets(STDIN); f(); f();"#;
    let script = r#"php$target:::function-entry /copyinstr(arg0) == "f"/ { @ = count(); }"#;
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &command_line(["php", "-n", "-r", program])]).engine(engine).run();
        assert_eq!(counts(out.says("USE_ZEND_DTRACE=1").success())[""], 2);
        assert!(!out.stderr.contains("will not fire"), "{out:?}");
    }
    for (value, is_silent) in [("0", true), ("1", false)] {
        let mut php = command("php").args(["-n", "-r", program]).env("USE_ZEND_DTRACE", value).spawn();
        php.wait_for("ready");
        let tracer = attach(rdtrace(["-qn", script]), php.pid());
        php.finish().success();
        let out = tracer.finish();
        assert_eq!(out.stderr.contains("without USE_ZEND_DTRACE=1"), is_silent, "{out:?}");
        assert_eq!(counts(out.success()).get(""), (!is_silent).then_some(&2));
    }
}

#[test]
fn ruby_says_what_makes_its_method_probes_fire() {
    const REMEDY: &str = "TracePoint.new(:call, :return) {}.enable";
    let script = r#"ruby$target:::method-entry /copyinstr(arg1) == "f"/ { @ = count(); }"#;
    for (first, calls) in [("", None), (REMEDY, Some(&3))] {
        let argv = ["ruby", "--disable-gems", "-e", first, "-e", "def f; end; 3.times { f }"];
        let out = rdtrace(["-qn", script, "-c", &command_line(argv)]).run();
        assert_eq!(counts(out.says(REMEDY).success()).get(""), calls);
    }
}
