//! The default format, the actions that the front carries out, and what becomes of a target's text.

mod common;

use std::fs::{self, File};
use std::io::Read;

use common::*;
use expect_test::{Expect, expect};

/// Runs `body` as a `BEGIN` clause. Spaces at the ends of lines are left out.
#[track_caller]
fn check(options: &[&str], body: &str, expected: Expect) {
    let script = format!(
        "{} BEGIN {{ exit(0); }}",
        if body.contains("BEGIN") { body.into() } else { format!("BEGIN {{ {body} }}") }
    );
    let out = rdtrace(["-qn", &script]).args(options).env("TZ", "UTC").run();
    let text: String =
        (out.success().lines().chain(out.stderr.lines())).map(|line| format!("{}\n", line.trim_end())).collect();
    expected.assert_eq(&format!("{}\n", text.trim_matches('\n')));
}

fn traced(script: &str, words: &[&str]) -> Cmd {
    rdtrace(["-qn", script, "-c", &command_line([&[&*c("speak.c", &[])], words].concat())])
}

#[test]
fn printf_converts() {
    let body = r#"
        printf("%d %u %x %#o %hhd|%-5d|%+05d|%*d|%p\n", -1, -1, (short)-1, 8, 255, 7, 7, -4, 7, (void *)255);
        s = "a\"\tb"; printf("%S %C %c|%6.2s|%-6s|%%\n", s, 10, s[0], probename, probename);
        printf("%Y|%T\n", 86400000000000, 86400000000000);"#;
    check(
        &[],
        body,
        expect![[r#"
        -1 4294967295 ffff 010 -1|7    |+0007|7   |ff
        a\"\tb \n a|    BE|BEGIN |%
        1970 Jan  2 00:00:00|Fri, 02 Jan 1970 00:00:00 UTC
    "#]],
    );
}

#[test]
fn printa_joins_sorts_and_normalizes() {
    let body = r#"
        @a["x"] = sum(30); @a["y"] = sum(10); @b["y"] = avg(5); @b["y"] = avg(8); @b["z"] = avg(1);
        printa("%s %@d %@d\n", @a, @b);
        setopt("aggsortpos", "1"); setopt("aggsortrev"); normalize(@a, 10); printa(@a, @b);
        denormalize(@a); trunc(@a, -1); clear(@b); setopt("aggsortkey"); printa("%s %@d %@d\n", @a, @b);
        normalize(@a, 0); setopt("strsize", "1");"#;
    check(
        &[],
        body,
        expect![[r#"
        z 0 1
        y 10 6
        x 30 0

          y                                                                 1                6
          z                                                                 0                1
          x                                                                 3                0
        z 0 0
        y 10 0

        rdtrace: normalize(@a, 0) would divide by zero, so the factor is left as it was
        rdtrace: setopt(): option `strsize` cannot change while tracing; set it with -x
    "#]],
    );
}

#[test]
fn what_a_script_depends_on_must_be_there() {
    let folder = scratch();
    fs::write(folder.path().join("io.d"), "#pragma D depends_on provider io\ninline int N = `kernel;").unwrap();
    fs::write(folder.path().join("mine.d"), "#pragma D depends_on provider speak\ninline int N = 7;").unwrap();
    let script = |name| format!("#pragma D depends_on provider {name}\nBEGIN {{ trace(N); exit(0); }}");
    let run = |name| traced(&script(name), &[]).arg("-L").arg(folder.path()).run();
    for name in ["syscall", "proc", "pid", "profile", "hotspot", "speak"] {
        assert_eq!(run(name).success(), "7\n");
    }
    run("sched").exits(1).says("requires the provider `sched`");
}

#[test]
fn a_cleared_minimum_starts_afresh() {
    let script =
        r#"BEGIN { @ = min(5); clear(@); printa("cleared %@d\n", @); } END { @ = min(7); printa("%@d\n", @); }"#;
    let mut tracer = rdtrace(["-qn", script]).spawn();
    tracer.wait_for("cleared");
    assert_eq!(tracer.interrupt().success(), "cleared 0\n7\n\n");
}

#[test]
fn histograms_in_each_style() {
    let body = r#"
        printf("results");
        @q["a"] = quantize(1, 3); @q["a"] = quantize(9); @q["b"] = quantize(4);
        @l = lquantize(-1, 0, 4, 2); @l = lquantize(3, 0, 4, 2, 2);
        @n["one"] = sum(1); @n["three"] = sum(3);"#;
    check(
        &[],
        body,
        expect![[r#"
            results
              b
                       value  ------------- Distribution ------------- count
                           2 |                                         0
                           4 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@ 1
                           8 |                                         0

              a
                       value  ------------- Distribution ------------- count
                           0 |                                         0
                           1 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@           3
                           2 |                                         0
                           4 |                                         0
                           8 |@@@@@@@@@@                               1
                          16 |                                         0


                       value  ------------- Distribution ------------- count
                         < 0 |@@@@@@@@@@@@@                            1
                           0 |                                         0
                           2 |@@@@@@@@@@@@@@@@@@@@@@@@@@@              2
                        >= 4 |                                         0

              one                                                               1
              three                                                             3
        "#]],
    );
    check(
        &["-xaggpack", "-xagghist", "-xencoding=ascii"],
        body,
        expect![[r#"
            results

                          key  min .------. max  | count
                            b    0 :   X  : 16   | 1
                            a    0 : x  x : 16   | 4

                 min .----. max      | count
                 < 0 :x x : >= 4     | 3

                          key  ------------- Distribution ------------- count
                          one |@@@@@@@@@@                               1
                        three |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@           3
        "#]],
    );
    check(
        &["-xaggpack", "-xagghist", "-xaggzoom", "-xencoding=utf8"],
        body,
        expect![[r#"
            results

                          key  min .------. max  | count
                            b    0 :   █  : 16   | 1
                            a    0 : █  ▃ : 16   | 4

                 min .----. max      | count
                 < 0 :▄ █ : >= 4     | 3

                          key  ------------- Distribution ------------- count
                          one |████████████▋                            1
                        three |██████████████████████████████████████   3
        "#]],
    );
}

#[test]
fn only_some_functions_are_packed_or_drawn() {
    let body = r#"
        printf("results");
        @q["down"] = quantize(8, -3); @q["down"] = quantize(16); @q["cleared"] = quantize(8, 0);
        @ll = llquantize(5, 10, 0, 1, 10); @m["most"] = max(3); @ = count();"#;
    check(
        &["-xaggpack", "-xagghist"],
        body,
        expect![[r#"
            results

                          key  min .-------. max  | count
                         down    0 :    V▃ : 32   | -2
                      cleared    0 :       : 32   | 0

                       value  ------------- Distribution ------------- count
                           4 |                                         0
                           5 |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@ 1
                           6 |                                         0

              most                                                              3

                       value  ------------- Distribution ------------- count
             |@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@ 1
        "#]],
    );
}

#[test]
fn memory_is_dumped_and_printed_by_type() {
    let body = r#"
        enum mood { CALM, CROSS };
        struct pet { char name[8]; int legs:4; enum mood mood; short scores[2]; struct { char *owner; } home;
            double weight; char tag[2]; struct paw { char toes; } paws[2]; int grid[2][2]; } pet;
        BEGIN { bcopy("Rex", pet.name, 4); pet.legs = 4; pet.mood = CROSS; pet.scores[1] = 16; pet.tag[0] = 1; print(pet); }
        BEGIN { copy = alloca(20); bcopy(pet.name, copy, 8); tracemem(copy, 20); tracemem(copy, 20, 3); }"#;
    check(
        &[],
        body,
        expect![[r#"
            struct pet {
                char [8] name = [ "Rex" ]
                int legs :4 = 0x4
                enum mood mood = CROSS
                short [2] scores = [ 0, 0x10 ]
                struct {...} home = {
                    char *owner = 0
                }
                double weight = +0.0000000e+00
                char [2] tag = [ '\001', '\0' ]
                struct paw [2] paws = [
                    struct paw {
                        char toes = '\0'
                    },
                    struct paw {
                        char toes = '\0'
                    }
                ]
                int [2][2] grid = [ [ 0, 0 ], [ 0, 0 ] ]
            }

                         0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef
                     0: 52 65 78 00 00 00 00 00 00 00 00 00 00 00 00 00  Rex.............
                    10: 00 00 00 00                                      ....

                         0  1  2  3  4  5  6  7  8  9  a  b  c  d  e  f  0123456789abcdef
                     0: 52 65 78                                         Rex
        "#]],
    );
}

#[test]
fn a_speculation_is_printed_only_if_it_is_committed_and_fits() {
    let body = r#"
        BEGIN { a = speculation(); b = speculation(); }
        BEGIN { speculate(a); printf("discarded\n"); }
        BEGIN { speculate(b); printf("committed\n"); }
        BEGIN { speculate(b); tracemem(alloca(200), 200); }
        BEGIN { printf("first\n"); }
        BEGIN { discard(a); commit(b); }"#;
    check(
        &["-xnspec=2", "-xspecsize=128"],
        body,
        expect![[r#"
        first
        committed

        rdtrace: 1 speculative drop (raise -x specsize)
    "#]],
    );
}

#[test]
fn flowindent_follows_entry_and_return() {
    for engine in ENGINES {
        let script = "speak*:::, speak*:::say-entry { } speak*:::say-return { }";
        let out = rdtrace(["-Fn", script, "-c", &command_line([&c("speak.c", &[]), "a"])]).engine(engine).run();
        let lines: Vec<&str> = out.success().lines().filter_map(|line| Some(line.get(4..)?.trim_end())).collect();
        let expected =
            ["FUNCTION", " -> main", "   -> say", "    | say:word", "    | say:say-return", "   <- say", " <- main"];
        assert_eq!(lines, expected);
    }
}

#[test]
fn repeated_errors_are_summed_up() {
    for engine in ENGINES {
        let out = traced("speak*:::word { trace(1 / (arg1 < 0)); }", &["-5000", "a"]).engine(engine).run();
        out.exits(0).says("divide-by-zero in action #1 of the clause at -n:1\n");
        let repeats = out.stderr.lines().skip(1).map(|line| line.split(' ').nth(1).unwrap().parse::<u32>().unwrap());
        assert_eq!(repeats.sum::<u32>(), 4999);
    }
}

#[test]
fn a_cut_string_is_reported_once() {
    for engine in ENGINES {
        let run = traced("speak*:::word { @[copyinstr(arg0)] = count(); }", &["-5000", "abcdefgh"]);
        let out = run.arg("-xstrsize=4").engine(engine).run();
        assert_eq!(counts(out.success())["abcd"], 5000);
        assert_eq!(out.says("raise -x strsize").stderr.lines().count(), 1);
    }
}

#[test]
fn a_ring_keeps_the_last_records_and_a_full_buffer_the_first() {
    for engine in ENGINES {
        let run = |policy| {
            let script = r#"speak*:::word { printf("%d\n", arg1); } END { printf("end"); }"#;
            let out = traced(script, &["-1000", "a"]).args(["-b800", "-x", policy]).engine(engine).run();
            let numbers = out.success().strip_suffix("end\n").unwrap().lines();
            numbers.map(|line| line.parse().unwrap()).collect::<Vec<u32>>()
        };
        let (ring, fill) = (run("bufpolicy=ring"), run("bufpolicy=fill"));
        assert_eq!(ring, Vec::from_iter(950..1000));
        assert_eq!(fill, Vec::from_iter(0..50));
    }
}

#[test]
fn a_targets_control_characters_never_reach_a_terminal() {
    let script =
        r#"speak*:::word { s = copyinstr(arg0); printf("%s%s %c\n", "\033[1m", s, s[0]); trace(s); @[s] = count(); }"#;
    for engine in ENGINES {
        let terminal = nix::pty::openpty(None, None).unwrap();
        traced(script, &["\x1b]0;title\x07\u{9b}2J"]).engine(engine).spawn_to(terminal.slave).finish().exits(0);
        let mut shown = Vec::new();
        // A terminal ends with an error, not with an end of file.
        let _ = File::from(terminal.master).read_to_end(&mut shown);
        let shown = String::from_utf8(shown).unwrap().replace("\r\n", "\n");
        let shown = shown.strip_prefix("\x1b[1m").expect("the script's own text is kept");
        assert!(shown.starts_with("\\x1b]0;title\\x07\\xc2\\x9b2J \\x1b\n"), "{shown:?}");
        assert!(!shown.contains(|character: char| character.is_control() && character != '\n'), "{shown:?}");
    }
}

#[test]
fn a_targets_string_stays_text_in_system() {
    let word = "a  b'; touch made; '\"; touch made; \" $(touch made) `touch made` *\\";
    let script = r#"speak*:::word {
        s = copyinstr(arg0);
        printf("before\n");
        system("printf '%%s\\n' %s '%s' \"%s\" \"$(printf %%s %s)\" %d", s, s, s, s, 5);
        system("%s", "echo constant");
        system("true; %s made", substr(s, 7, 5));
    }"#;
    for engine in ENGINES {
        let folder = scratch();
        let out = traced(script, &[word]).arg("-w").current_dir(&folder).engine(engine).run();
        assert_eq!(out.success(), format!("before\n{}5\nconstant\n\n", format!("{word}\n").repeat(4)));
        out.says("would choose the program");
        assert!(!folder.path().join("made").exists());
    }
}

#[test]
fn freopen_redirects_and_ftruncate_empties() {
    let folder = scratch();
    let script = r#"BEGIN {
        freopen("log.%d", 1); printf("lost"); ftruncate(); printf("kept");
        freopen("/no/such/file"); printf(" too");
        freopen(""); printf("back"); exit(0);
    }"#;
    let out = rdtrace(["-qwn", script]).current_dir(&folder).run();
    assert_eq!(out.says("cannot open /no/such/file").success(), "back\n");
    assert_eq!(fs::read_to_string(folder.path().join("log.1")).unwrap(), "kept too");
}

#[test]
fn stacks_and_symbols_are_named_after_the_target_has_gone() {
    let script = r#"
        speak*:::main-entry { @stack[ustack()] = count(); @function[ufunc(uregs[R_PC])] = count(); @pc[uregs[R_PC]] = count(); }
        END { printa("%A\n", @pc); printa("%-3k%@d\n", @stack); printa(@stack); printa(@function); }"#;
    for engine in ENGINES {
        let out = traced(script, &[]).args(["-xustackframes=1", "-xstackindent=5"]).engine(engine).run();
        let main = out.success().lines().next().unwrap();
        assert!(main.starts_with("speak`main+0x"), "{out:?}");
        let function = format!("  {:50} {:16}", "speak`main", 1);
        assert_eq!(out.stdout, format!("{main}\n\n   {main}\n1\n\n\n     {main}\n {:16}\n\n{function}\n\n", 1));
    }
}
