//! The prompt, at a real pseudo-terminal and through a pipe.

mod common;

use std::fs;

use bstr::ByteSlice;
use common::*;
use expect_test::expect;

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";

/// The numbers in each row of a table that has any.
fn numbers(table: &str) -> Vec<Vec<i64>> {
    let row = |line: &str| line.split_whitespace().flat_map(|cell| cell.replace(',', "").parse()).collect::<Vec<_>>();
    table.lines().filter(|line| !line.starts_with('@')).map(row).filter(|row| !row.is_empty()).collect()
}

fn speak(words: &[&str]) -> String {
    command_line([&[&*c("speak.c", &[])], words].concat())
}

/// A prompt with no process to trace.
fn piped(input: &str) -> Output {
    rdtrace(["-x", "oformat=text"]).stdin(input).run()
}

fn is_traced(pid: i32) -> bool {
    !fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0\n")
}

#[test]
fn a_live_jvm_is_questioned_at_a_terminal() {
    for jdk in jdks() {
        // A compiler thread could start at any time, and be counted.
        let mut java = jdk.command("repl/Rounds.java", &["-Xint"]).spawn();
        java.wait_for("ready");
        let pid = java.pid();
        let mut round = || {
            java.send("");
            java.wait_for("done");
        };
        for engine in ENGINES {
            let state = scratch();
            let mut terminal = Terminal::start(&["-p", &pid.to_string(), &format!("-xengine={engine}")], state.path());
            terminal.press("hotspot:::thread-yi\t");
            terminal.wait_for_line("hotspot:::thread-yield");
            assert!(terminal.enter("{ @first = cou\t); }").starts_with("clause 1: 1 probe"));
            round();
            assert_eq!(numbers(&terminal.enter("@fi\t")), [[200]]);

            terminal.enter("hotspot:::thread-yield { @second = count(); }");
            terminal.press("hotspot:::thread-start {\r@names[args->thread_na\t\t");
            terminal.wait_for("\nargs->thread_name         args->thread_name_length\nrdtrace> hotspot");
            terminal.enter("] = count(); }");
            round();
            assert_eq!(numbers(&terminal.enter("@first")), [[400]]);
            assert_eq!(numbers(&terminal.enter("@second")), [[200]]);
            assert!(terminal.enter("@names").contains("worker-3"));

            assert_eq!(terminal.enter(":del\t1"), "clause 1 deleted");
            round();
            assert_eq!(numbers(&terminal.enter("@first")), [[400]]);
            terminal.press(":quit\r");
            let (status, screen) = terminal.finish();
            let results = screen.rsplit_once(":quit").unwrap().1;
            assert_eq!(
                (status, numbers(results)),
                (0, vec![vec![400], vec![2], vec![2], vec![2], vec![2]]),
                "{screen}"
            );
            assert!(!is_traced(pid));
            round();
        }
        java.finish().success();
    }
}

#[test]
fn counts_stay_exact_while_clauses_come_and_go() {
    for engine in ENGINES {
        let mut target = command(c("repl/churn.c", &[])).spawn();
        target.wait_for("ready");
        let mut repl = rdtrace(["-qxoformat=text", "-p", &target.pid().to_string()]).engine(engine).spawn();
        let mut evaluate = |input: &str, expression: &str| {
            repl.send(&format!("{input}\nprintf(\"= %d\\n\", {expression});"));
            repl.wait_for("= ")[2..].parse::<i64>().unwrap()
        };
        evaluate("churn:::turn { @all = count(); }", "0");
        target.send("");
        const ROUNDS: usize = 12;
        for round in 0..ROUNDS {
            // A thread's indexes count up by one, so a firing that is missed or run twice shows as a gap.
            let clause = format!(
                "self long next{round}; \
                 churn:::turn /self->next{round} && arg1 != self->next{round}/ {{ @gaps = count(); }} \
                 churn:::turn {{ self->next{round} = arg1 + 1; @seen[{round}] = max(1); fired = {round} + 1; }}"
            );
            evaluate(&clause, "0");
            wait_until("the new clause has fired", || evaluate("", "fired") > round as i64);
            evaluate(&format!(":delete {} {}", 2 * round + 2, 2 * round + 3), "0");
        }
        target.send("");
        let total: i64 = target.wait_for("total")["total ".len()..].parse().unwrap();
        let out = repl.finish();
        let mut expected = vec![vec![total]];
        expected.extend((0..ROUNDS as i64).map(|round| vec![round, 1]));
        let results = out.success().rsplit_once("= 0\n").unwrap().1;
        assert_eq!((numbers(results), &*out.stderr), (expected, ""), "{engine}");
        target.finish().success();
    }
}

#[test]
fn a_command_gets_neither_ctrl_c_nor_the_input() {
    let state = scratch();
    let script = r#"cat; cat /dev/tty 2>&-; printf '\033[31mno\033]0;title\a input\n'; exec sleep 600"#;
    let mut terminal = Terminal::start(&["-c", &command_line(["sh", "-c", script])], state.path());
    terminal.enter("tick-10ms { @ticks = count(); }");
    terminal.press(":wait 600\r");
    // Until the editor has left the terminal, this is a key and not a signal.
    terminal.wait(":wait", |screen| screen.ends_with(":wait 600"));
    wait_until("the editor has left", || terminal.bytes().ends_with(b"\x1b[?2004l\r\n"));
    terminal.press(CTRL_C);
    terminal.wait_for_line("");
    let pid = terminal.enter("$target");

    terminal.press(":run\rhalf a lin");
    terminal.wait_for("no\\x1b]0;title\\x07 input\nrdtrace> half a lin");
    terminal.press(CTRL_C);
    terminal.wait_for_line("");
    terminal.press(":watch @ticks 20ms\r");
    terminal.wait_for("per second");
    terminal.press(CTRL_C);
    let screen = terminal.wait_for_line("");
    assert_eq!(screen.matches("per second").count(), 1, "{screen}");
    wait_until("it sleeps", || fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n");
    assert_eq!(terminal.enter(":attach"), format!("{pid} (sleep)"));

    terminal.press(CTRL_D);
    assert_eq!(terminal.finish().0, 0);
    assert!(!fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("sleep")));
}

#[test]
fn output_appears_above_the_line_and_stays_text() {
    let state = scratch();
    let mut target = command(c("speak.c", &[])).args(["-", "\x1b[2Jgone\x07", "-"]).spawn();
    target.wait_for("waiting");
    let mut terminal = Terminal::start(&["-q", "-p", &target.pid().to_string()], state.path());
    terminal.enter(r#"speak:::word { word = copyinstr(arg0); printf("<%s>\n", word); @[word] = count(); }"#);
    terminal.press("BEGIN {\r\ttrace(6 *");
    terminal.wait_for("trace(6 *");
    target.send("");
    terminal.wait_for("\n<\\x1b[2Jgone\\x07>\nrdtrace> BEGIN {\n    trace(6 *");
    assert!(terminal.enter(" 7); }").ends_with("clause 2: 1 probe\n42"));
    terminal.press("pid$t\ta.o\tmai\ten\t");
    terminal.wait_for_line("pid$target:a.out:main:entry");
    terminal.press(CTRL_C);
    terminal.wait_for_line("");
    assert_eq!(terminal.enter("word"), "\\x1b[2Jgone\\x07");
    assert!(terminal.enter("@").contains("gone"));
    assert!(!terminal.bytes().contains_str("\x1b[2J"));
    assert!(terminal.bytes().contains_str("\x1b[36mcopyinstr\x1b[0m"));
    terminal.press(CTRL_D);
    assert_eq!(terminal.finish().0, 0);

    let mut terminal = Terminal::start(&["-p", &target.pid().to_string()], state.path());
    terminal.press("\x1b[A\x1b[A");
    terminal.wait_for_line("word");
    assert!(state.path().join("rdtrace/history").exists());
    terminal.press(CTRL_C);
    terminal.wait_for_line("");
    terminal.press("END { @last = sum(9); }\rtick-10ms { exit(3); }\r");
    let (status, screen) = terminal.finish();
    assert_eq!((status, numbers(&screen).pop()), (3, Some(vec![9])), "{screen}");
    target.finish().success();
}

#[test]
fn a_flood_leaves_the_prompt_usable() {
    let state = scratch();
    let mut terminal = Terminal::start(&["-q", "-c", &speak(&["-9000000000", "flood"])], state.path());
    terminal.enter(r#"speak:::word { printf("%d\n", arg1); }"#);
    terminal.press(":run\r");
    wait_until("a megabyte has been shown", || terminal.bytes().len() > 1 << 20);
    terminal.press(":delete 1\r");
    terminal.wait("the prompt", |screen| screen.contains("clause 1 deleted\n") && screen.ends_with("rdtrace>"));
    let bytes = terminal.bytes();
    let lines = bytes.split_str("\r\n").filter_map(|line| line.to_str().ok()?.parse::<i64>().ok());
    assert!(lines.is_sorted());
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(terminal.pid()), Signal::SIGTERM).unwrap();
    assert_eq!(terminal.finish().0, 0);
}

#[test]
fn piped_input_waits_for_the_command() {
    let input = "\u{feff}speak:::word\r\n/arg1 >= 1/\r\n{\r\n\t@[copyinstr(arg0)] = count();\r\n}\r\n\
                 :list speak:::word\r\n:run\r\n@\r\n:clauses\r\n:clear\r\n@\r\n6 * 7";
    for engine in ENGINES {
        let out = rdtrace(["-c", &speak(&["-3000", "one", "-", "never"])]).engine(engine).stdin(input).run();
        let listed = out.success().lines().next().unwrap();
        assert!(listed.starts_with("speak") && listed.ends_with(":word"), "{listed}");
        let answers = out.stdout.split_once("waiting\n").unwrap().1;
        assert_eq!(numbers(answers), [[2999], [1], [42]], "{answers}");
        assert!(answers.contains("  1  speak:::word\n     /arg1 >= 1/\n"), "{answers}");
        out.says("clause 1: 1 probe\n").says("has exited").says("@ is empty");
    }
    rdtrace(["-c", "true"]).stdin("BEGIN {}").run().says("the command never ran");
}

#[test]
fn an_error_changes_nothing() {
    let folder = scratch();
    let script = folder.path().join("bad.d");
    fs::write(&script, "#pragma D option aggsortrev\nint y; BEGIN { x = 2; @b = count(); } none:::such {}").unwrap();
    let refused = [
        (&*format!(":load {}", script.display()), "does not match any probes"),
        ("BEGIN { x = 3; z = 1; @a[1] = count(); }", ":delete its clauses and :clear it"),
        (":delete 1 7", "no clause 7 is running"),
        (":clear @a @b", "there is no `@b`"),
        (":set strsize=lots", "`strsize` takes a number"),
        (":set oformat=json", "shows `table` or `text`"),
        (":list BEGIN { w = 1; }", "only a probe description"),
        (":attach 99999", "99999"),
        (":detach 1", "not being traced"),
        (":wait soon", "is not a time"),
        ("*(int *)8", "invalid address (0x8)"),
        ("BEGIN { x = 4;", "error"),
        (":run", "no command is waiting"),
        (":delte 1", "did you mean `:delete`?"),
        (":cl", "`:clauses` or `:clear`"),
        (":save /no/such/folder/a.d", "cannot write"),
    ];
    let state = ":clauses\n:set\n@a\nx\n";
    let inputs: String = refused.iter().map(|(input, _)| format!("{input}\n")).collect();
    let out = piped(&format!("BEGIN {{ x = 1; @a = sum(5); }}\n{state}{inputs}{state}y = z = \"free\"; z"));
    refused.iter().for_each(|(_, complaint)| _ = out.exits(1).says(complaint));
    let states = out.stdout.strip_suffix("free\n").expect(&out.stdout);
    let (before, after) = states.split_at(states.len() / 2);
    assert!(before.contains("oformat=text") && before.ends_with(" 5\n1\n"), "{before}");
    assert_eq!(before, after);
}

#[test]
fn a_cleared_aggregation_takes_a_new_shape_once_its_clauses_are_gone() {
    let out = piped("BEGIN { @a = sum(5); }\n:delete all\n:clear a\nBEGIN { @a[7] = max(8); }\n@a\n@a[9] = max(9)");
    assert_eq!(numbers(out.success()), [[7, 8], [7, 8], [9, 9]]);
}

#[test]
fn a_saved_session_runs_as_a_script() {
    let folder = scratch();
    fs::write(folder.path().join("old.d"), "#!/bin/rdtrace -s\n#pragma D option strsize=2\n/* Loaded. */\nERROR {}")
        .unwrap();
    let input = "\
        :load old.d\n:set strsize=64\ninline int SKIPPED = 2;\nstruct pair { int a; };\nleast = 1\nleast + 1\n\
        speak:::word /arg1 == 0 || arg1 > 0/ { self->length = strlen(copyinstr(arg0)); }\n\
        speak:::word { @gone = count(); }\n\
        speak:::word /arg1 >= SKIPPED + least/ { @[copyinstr(arg0)] = sum(self->length + sizeof (struct pair)); }\n\
        :delete 2 3\n:save new.d\n:run\n";
    let command = speak(&["-5", "first", "second"]);
    let typed = rdtrace(["-qxoformat=text", "-c", &command]).current_dir(&folder).stdin(input).run();
    typed.success();
    expect![[r#"
        #pragma D option quiet
        #pragma D option oformat=text
        #pragma D option strsize=64

        /* Loaded. */
        ERROR {}

        inline int SKIPPED = 2;

        struct pair { int a; };

        BEGIN { least = 1 }

        /* Never runs: it only declares names that other clauses use. */
        speak:::word /1 ? 0 : arg1 == 0 || arg1 > 0/ { self->length = strlen(copyinstr(arg0)); }

        speak:::word /arg1 >= SKIPPED + least/ { @[copyinstr(arg0)] = sum(self->length + sizeof (struct pair)); }
    "#]]
    .assert_eq(&fs::read_to_string(folder.path().join("new.d")).unwrap());
    let saved = rdtrace(["-s", "new.d", "-c", &command]).current_dir(&folder).run();
    assert_eq!(rows(saved.success()), [("second".into(), 4), ("first".into(), 8)]);
    assert_eq!(rows(saved.success()), rows(&typed.stdout)[1..]);
}

#[test]
fn processes_come_and_go() {
    for engine in ENGINES {
        let start = |word| command(c("speak.c", &[])).args(["-", word, "-", word, "-", word, "-"]).spawn();
        let mut targets = ["early", "late"].map(start);
        targets.iter_mut().for_each(|target| _ = target.wait_for("waiting"));
        let [early, late] = [0, 1].map(|index| targets[index].pid());
        let mut repl = rdtrace(["-xoformat=text", "-p", &early.to_string()]).engine(engine).spawn();
        let steps = [
            ("speak:::word { @[copyinstr(arg0)] = count(); }".into(), "clause 1"),
            (format!(":attach {late}"), "attached to"),
            (format!(":detach {early}\n:detach {late}\n:attach {late}"), "attached to"),
        ];
        for (input, answer) in steps {
            repl.send(&input);
            repl.wait_for_stderr(answer);
            targets.iter_mut().for_each(|target| target.send(""));
            targets.iter_mut().for_each(|target| _ = target.wait_for("waiting"));
        }
        assert!(is_traced(late) && !is_traced(early));
        repl.send(&format!(":detach\n:attach {early}\n:detach\n:clauses"));
        repl.wait_for("speak:::word");
        assert_eq!(rows(repl.finish().success()), [("early".into(), 2), ("late".into(), 2)]);
        targets.into_iter().for_each(|target| _ = target.finish().success());
    }
}

#[test]
fn records_go_to_a_file_and_answers_to_the_screen() {
    let folder = scratch();
    let input = "speak:::word { printf(\"%s\\n\", copyinstr(arg0)); @ = count(); }\n:run\n1 + 1";
    let out = rdtrace(["-qo", "out", "-c", &speak(&["a", "b"])]).current_dir(&folder).stdin(input).run();
    assert_eq!(out.success(), "2\n");
    let file = fs::read_to_string(folder.path().join("out")).unwrap();
    assert_eq!(file.split_whitespace().collect::<Vec<_>>(), ["a", "b", "2"]);
}

#[test]
fn a_command_without_its_colon_is_pointed_out() {
    piped("help\nexit\nlist = 5\nlist").exits(1).says("write `:help`").says("write `:quit`");
    assert_eq!(piped("list = 5\nlist").success(), "5\n");
}
