//! Variables, types, inlined calls and lines from DWARF, in programs whose values are known from their sources.

mod common;

use std::fs;

use common::*;

const BUILDS: [[&str; 2]; 4] = [["gcc", "-O0"], ["gcc", "-O2"], ["clang", "-O0"], ["clang", "-O2"]];

fn shop([compiler, level]: [&str; 2]) -> String {
    build(&[compiler, level, "-g"], "dwarf/shop.c", &[&fixture("dwarf/stock.c")])
}

fn run(script: &str, shop: &str) -> Cmd {
    rdtrace(["-qn", script, "-c", &command_line([shop, "once"])])
}

/// Checks that a script prints `expected` on both engines.
#[track_caller]
fn prints(script: &str, argv: &[&str], expected: &str) {
    for engine in ENGINES {
        let out = rdtrace(["-qn", script, "-c", &command_line(argv)]).engine(engine).run();
        let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
        assert_eq!(words(out.success()), words(expected), "{argv:?} {engine} {}", out.stderr);
    }
}

/// The description of the probe on the line of shop.c that has this comment.
fn line(comment: &str) -> String {
    let source = fs::read_to_string(fixture("dwarf/shop.c")).unwrap();
    let number = 1 + source.lines().position(|line| line.contains(&format!("/* {comment} */"))).unwrap();
    format!("pid$target:a.out:\"shop.c:{number}\":line")
}

#[test]
fn members_follow_as_in_c() {
    let script = r#"pid$target::serve:entry /args->order->id == 3/ {
            this->o = args[0];
            printf("%d %s %s %d %d %s ", args->count, this->o->state, this->o->was, this->o->rush, this->o->change, this->o->note);
            printf("%s %d %d %x ", stringof(args->order->next->items[1]->name), this->o->grid[1][2], this->o->bytes[1], this->o->whole);
            printf("%.2f %.2f %s %d ", this->o->parcel.weight, this->o->parcel.length, this->o->shelf->label, this->o->state == "PAID");
            printf("%d %d ", ((struct a.out`order *)arg0)->id, ((a.out`item *)this->o->items[0])->price);
            printf("%d %d %d ", sizeof(a.out`shelf), offsetof(struct a.out`order, state), this->o->state == a.out`PAID);
            trace(args->order->parcel.weight);
        }
        pid$target::serve:return { @[args->result] = count(); }"#;
    for build in BUILDS {
        prints(
            script,
            &[&shop(build), "once"],
            "2 PAID PAID 1 -3 fragile cake 6 3 1020304 3.50 2.25 top 1 3 250 8 8 1 3.500000 LOST 5 PAID 5",
        );
    }
    let shown = run("pid$target::serve:entry /args->order->id == 1/ { print(args->order); }", &shop(BUILDS[1]))
        .unprivileged()
        .run();
    for member in
        ["struct order {", "enum state state = PAID", "char [8] note = [ \"fragile\" ]", "double weight = +1.5"]
    {
        assert!(shown.success().contains(member), "{shown:?}");
    }
}

#[test]
fn globals_are_read_at_any_probe() {
    let script = r#"pid$target::serve:return /a.out`shop.served == 4/ {
            printf("%d %s %d %d ", a.out`shop.most, stringof(shop`shop.owner), a.out`last_id, a.out`sink);
            printf("%s %d ", stringof(libc`environ[0]), libc.so.6`environ[1] == NULL);
        }
        syscall::exit_group:entry { printf("%d", a.out`shop.served); }"#;
    for build in BUILDS {
        prints(script, &[&shop(build), "once"], "128 Ada 3 780 SHOP=open 1 10");
    }
    for engine in ENGINES {
        let mut target = command(shop(BUILDS[1])).unprivileged().spawn();
        target.send("");
        target.wait_for("served");
        let script = r#"BEGIN { printf("%d ", a.out`rounds); } tick-1ms { printf("%d", a.out`shop.served); exit(0); }"#;
        let out = rdtrace(["-qn", script, "-p", &target.pid().to_string()]).engine(engine).unprivileged().run();
        assert_eq!(out.success().trim(), "1 10");
    }
}

#[test]
fn without_dwarf_a_cast_reads_a_global_and_errors_name_the_flag() {
    let plain = c("dwarf/shop.c", &[&fixture("dwarf/stock.c")]);
    let script =
        r#"pid$target::serve:entry /args[1] == 2 && ((long *)&a.out`shop)[1] == 9/ { trace((int)a.out`shop); }"#;
    prints(script, &[&plain, "once"], "128");
    run("pid$target::serve:entry { trace(args->count); }", &plain).run().exits(1).says("has no DWARF").says("-g");
    run("BEGIN { trace(a.out`shop); }", &plain).run().exits(1).says("with a cast");
    rdtrace(["-n", "BEGIN { trace(a.out`shop); }"]).run().exits(1).says("-p PID");
}

#[test]
fn inlined_calls_and_clones_are_counted_as_the_source_has_them() {
    let script = "pid$target:a.out:tax:entry, pid$target:a.out:drain:entry, pid$target:a.out:checked:entry,
        pid$target:a.out:scaled:entry { @[probefunc] = count(); }";
    let symbols = command("nm").arg(shop(BUILDS[1])).run();
    assert!(symbols.success().contains("scaled.constprop.0"), "gcc has made no clone");
    for build in BUILDS {
        prints(script, &[&shop(build), "once"], "drain 10 scaled 10 checked 30 tax 60");
    }
    let script = "pid$target:a.out:tax:entry /args->percent == 20/ { @a = sum(args->price); @b = sum(arg0); }
        pid$target:a.out:scaled:entry { @c = sum(args->factor); }";
    for build in BUILDS {
        prints(script, &[&shop(build), "once"], "6500 6500 30");
    }
    prints("pid$target:a.out:scaled:entry { @ = sum(arg1); }", &[&shop(BUILDS[1]), "once"], "30");
    // A wildcard finds inlined calls too, unless the script pairs entries with returns.
    prints("pid$target:a.out:dr*:entry { @ = count(); }", &[&shop(BUILDS[1]), "once"], "10");
    let script = "pid$target:a.out:check*:entry { @ = sum(1); } pid$target:a.out:check*:return { @ = sum(-1); }";
    prints(script, &[&shop(BUILDS[1]), "once"], "0");
    run("pid$target:a.out:checked:return {}", &shop(BUILDS[1])).run().says("no `return`");
}

#[test]
fn a_line_fires_each_time_that_it_runs_with_its_variables() {
    let script = format!(
        "{} {{ @a = count(); @b = sum(args->price); @c = sum(args->order->id); }} {} {{ @d = sum(args->order->change); }}",
        line("adding"),
        line("served")
    );
    for build in BUILDS {
        prints(&script, &[&shop(build), "once"], "20 6500 90 -45");
    }
    prints(r#"pid$target::"dwarf/shop.h:36":line { @ = count(); }"#, &[&shop(BUILDS[1]), "once"], "60");
    run(r#"pid$target:a.out:"shop.c:17":line {}"#, &shop(BUILDS[0])).run().exits(1).says("\"shop.c:18\"");
    run(r#"pid$target:a.out:"shoe.c:17":line {}"#, &shop(BUILDS[0])).run().exits(1).says("no source file");
}

#[test]
fn what_cannot_be_read_is_an_error_that_says_why() {
    let script = format!("{} {{ trace(args->lost); }}", line("late"));
    for build in [BUILDS[1], BUILDS[3]] {
        run(&script, &shop(build)).run().exits(1).says("the compiler did not keep it");
    }
    let refusals = [
        ("entry { trace(args->order->stat); }", "did you mean `state`"),
        ("entry { trace(args->cuont); }", "did you mean `count`"),
        ("entry { trace(args[2]); }", "it has `order` and `count`"),
        ("entry { trace(&args->count); }", "has no address"),
        ("entry { args->count = 1; }", "read-only"),
        ("entry, pid$target::ignores:entry { trace(args[0]); }", "does not have one type"),
        ("entry { trace(a.out`shoq); }", "did you mean `shop`"),
        ("entry { trace(libz`shop); }", "there is no module `libz`"),
        ("return { trace(args->count); }", "`self->` variable"),
    ];
    for (clause, words) in refusals {
        run(&format!("pid$target::serve:{clause}"), &shop(BUILDS[1])).run().exits(1).says(words);
    }
}

#[test]
fn a_listing_has_the_prototype_and_the_prompt_completes_members() {
    let shop = shop(BUILDS[1]);
    let listed = rdtrace(["-lvn", &format!("pid$target::serve:entry, {}", line("served")), "-c", &shop]).run();
    for text in ["enum state serve(struct order *order, int count)", "args[1]: int  (args->count)", "args->total: int"]
    {
        assert!(listed.success().contains(text), "{listed:?}");
    }
    let (mut target, state) = (command(&shop).spawn(), scratch());
    target.wait_for("ready");
    let mut terminal = Terminal::start(&["-p", &target.pid().to_string()], state.path());
    terminal.press("pid$target::serve:entry { trace(args->or\t->it\t[0]->pr\t");
    terminal.wait_for("trace(args->order->items[0]->price");
    assert!(terminal.enter("); }").starts_with("clause 1: 1 probe"));
    assert_eq!(terminal.enter("a.out`shop.mo\t"), "128");
    assert_eq!(terminal.enter("(enum a.out`state)a.out`PAID"), "PAID");
    let double = "*(double *)(this->at = (long *)alloca(8), *this->at = 0x4097700000000000, this->at)";
    assert_eq!(terminal.enter(double), "1500");
}

#[test]
fn unusual_ways_of_passing() {
    let script = r#"pid$target::wide:entry { printf("%d %d %.1f %.1f %d ", args->a.low, args->a.high, args->z.real, args->z.imag, args->after); }
        pid$target::foreign:entry { printf("%d %d %.1f %d %d ", args->a, args->b, args->c, args->d, args->e); }
        pid$target::registered:entry, pid$target::aligned:entry { printf("%d %d ", args->a, args->b); }
        pid$target::whole:entry { this->p = args->p; printf("%d %c %.1f %d ", this->p.x, this->p.c, this->p.d, args->grid[1][2]); }
        pid$target::outer:return { printf("%d %d ", args->result, a.out`whole::calls); }
        pid$target::last:entry { printf("%d %.1f ", a.out`numbers[0], a.out`extended); }"#;
    for [compiler, level] in BUILDS {
        let program = build(&[compiler, level, "-g", "-w"], "dwarf/unusual.c", &[]);
        prints(script, &[&program], "5 1 1.5 2.5 9 1 2 3.5 4 5 3 4 1 77 1 q 0.5 6 4 1 99 -12.5 1 -12.5");
        for refused in ["unprototyped:entry { trace(args->promoted); }", "on_the_stack:return { trace(args->result); }"]
        {
            run(&format!("pid$target::{refused}"), &program).run().exits(1).says("cannot be read");
        }
    }
}

#[test]
fn strings_and_classes_of_cpp() {
    let script = r#"pid$target::shop::describe:entry {
            printf("%s %d %s [%s] %s|%s %d ", args->item->name, args->item.price, args->item->size, args->tag, args->copy, args->view, args->count);
            printf("%d %d ", args->view.length, a.out`shop::Item::made);
        }
        pid$target::shop::total:entry { printf("%d %d %s %d ", args->points.length, args->points[1].y, args->names[1], args->names.length); }
        pid$target::shop::pass:entry { printf("%d %.1f %d %d ", args->handle.value, args->point.x, args->point.y, args->after); }
        pid$target::shop::pass:return { printf("%d ", args->result.value); }
        pid$target::shop::title:return { printf("%s ", args->result); }
        pid$target::shop::Item::cost:entry { printf("%d %d", args->this->price, args[1]); }"#;
    let expected = "teapot 1999 Large [] a copy that is too long to be kept in place|view 7 4 41 2 2 yz 3 71 2.5 3 9 85
        a title that is too long to be kept in place 1 1999 3";
    for [compiler, level] in [["g++", "-O0"], ["g++", "-O2"], ["clang++", "-O0"], ["clang++", "-O2"]] {
        let program = build(&[compiler, level, "-g", "-std=c++17"], "dwarf/classes.cpp", &[]);
        prints(script, &[&program], expected);
        run("pid$target::shop::describe:entry { trace(args->item->id); }", &program).run().exits(1).says("`Named::id`");
        run("pid$target::shop::total:entry { trace(args->points[2].y); }", &program).run().says("index");
    }
}

#[test]
fn strings_and_slices_of_rust() {
    let script = r#"pid$target::values::take:entry { printf("%s ", args->whole); }
        pid$target::values::describe:entry {
            printf("%s %d %d %s %s %s ", args->item->name, args->item->prices.length, args->item->prices[2], args->item->size, args->tag, args->owned);
            printf("%d %d %.2f %d ", args->counts.length, args->counts[1], args->share, a.out`values::SOLD);
        }
        pid$target::values::describe:return { trace(args->result); }"#;
    for level in ["-Copt-level=0", "-Copt-level=2"] {
        let program = build(&["rustc", "--edition=2021", "-g", level], "dwarf/values.rs", &[]);
        prints(script, &[&program], "moved teapot 3 8 Large gift owned 2 -9 0.25 17 4");
    }
}

#[test]
fn strings_and_slices_of_go() {
    let script = r#"pid$target::main.describe:entry {
            printf("%s %d %d %s %s ", args->it->name, args->it->prices.length, args->it->prices[2], args->tag, args->whole.name);
            printf("%.1f %d %.2f %d ", args->whole.weight, args->grid[1], args->share, a.out`main.sold);
        }
        pid$target::main.describe:return { printf("%d %s", args->result, args->result1); }
        pid$target::main.skips:entry { printf(" %s %d", args->tag, args->count); }"#;
    for compiler in [&["go", "build"][..], &["go", "build", "-gcflags=-N -l"]] {
        prints(
            script,
            &[&build(compiler, "dwarf/values.go", &[])],
            "teapot 3 8 gift teapot 1.5 -9 0.25 17 4 ift teapot 1",
        );
    }
}

#[test]
fn glibc_is_read_through_its_debug_package() {
    let script = r#"pid$target:libc:setenv:entry { printf("%s %s %d ", stringof(args->name), stringof(args->value), args->replace); }
        pid$target:libc:setenv:return { printf("%d %d", args->result, libc`_IO_2_1_stderr_.file._fileno); }"#;
    prints(script, &[&shop(BUILDS[1]), "once"], "SHOP open 1 0 2");
}

#[test]
fn stacks_have_inlined_frames_and_lines_as_addr2line_gives_them() {
    let script = r#"pid$target:a.out:"shop.h:36":line { @[ustack(2)] = count(); }"#;
    for (shop, engine) in BUILDS.map(shop).iter().flat_map(|shop| ENGINES.map(|engine| (shop, engine))) {
        let out = run(script, shop).engine(engine).arg("-xstacklines").run();
        let symbols = command("nm").arg(shop).run();
        let mut frames = out.success().lines().map(str::trim).filter(|line| line.contains('`')).peekable();
        assert!(out.stdout.contains("shop`tax [inlined] at /"), "{out:?}");
        while frames.peek().is_some() {
            for returns in [0, 1] {
                let mut shown = Vec::from_iter(std::iter::from_fn(|| frames.next_if(|it| it.contains("[inlined]"))));
                shown.extend(frames.next());
                let own = shown.last().unwrap().strip_prefix("shop`").unwrap().split(' ').next().unwrap();
                let (function, offset) = own.split_once("+0x").unwrap_or((own, "0"));
                let start = symbols.stdout.lines().find(|line| line.ends_with(&format!(" {function}"))).unwrap();
                let address = [&start[..16], offset].map(|it| u64::from_str_radix(it, 16).unwrap());
                let address = format!("{:#x}", address[0] + address[1] - returns);
                let theirs = command("llvm-addr2line").args(["-ie", shop, &address]).run();
                let theirs = theirs.success().lines().map(|line| line.split(' ').next().unwrap());
                assert_eq!(
                    Vec::from_iter(shown.iter().map(|it| it.split_once(" at ").unwrap().1)),
                    Vec::from_iter(theirs)
                );
            }
        }
    }
}
