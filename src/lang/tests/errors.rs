//! Each rule of the language, by the tag that breaking it gets.

use expect_test::expect;

use super::{check, tags};

/// On each line a tag, then what follows `PROLOGUE`: declarations, or the block of a clause.
const CASES: &str = include_str!("errors.txt");

const PROLOGUE: &str = "struct pair { int key; unsigned bits : 2; } pair, *link; int row[4], map[string]; void *raw;
    struct view { int a, b; }; translator struct view < int n > { a = n; }; inline int two = 2;
    BEGIN { @hits[1] = count(); @line = lquantize(1, 0, 10, 2); @log = llquantize(1, 10, 0, 2, 10); }\n";

#[test]
fn each_broken_rule_has_its_tag() {
    assert_eq!(tags(PROLOGUE), [""; 0]);
    let mut failures = Vec::new();
    for line in CASES.lines().filter(|line| !line.is_empty() && !line.starts_with("//")) {
        let (tag, script) = line.split_once(' ').unwrap();
        let script = script.trim_start();
        let clause = if script.starts_with('{') { "BEGIN " } else { "" };
        let found = tags(&format!("{PROLOGUE}{clause}{script}"));
        if found != [tag] {
            failures.push(format!("{line}\n    gave {found:?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn one_run_reports_each_cause_once() {
    let script = "BEGIN\n{\n\tname = copyinst(arg0);\n\ttrace(name);\n\tprintf(\"%s\\n\", pid);\n}\n\nEND /exename == \"sh\"/ { stack(); }";
    expect![[r#"
        error: [D_FUNC_UNDEF] D has no function `copyinst`
           ╭─[ script:3:9 ]
           │
         3 │     name = copyinst(arg0);
           │            ────┬───
           │                ╰───── did you mean `copyinstr`?
        ───╯
        error: [D_PRINTF_ARG_TYPE] conversion 1 (`%s`) of `printf()` needs a string
           ╭─[ script:5:17 ]
           │
         5 │     printf("%s\n", pid);
           │                    ─┬─
           │                     ╰─── the argument is `int`; use `%d`, or `copyinstr()` if it is the address of a string
        ───╯
        error: [D_IDENT_UNDEF] `exename` has not been declared or assigned
           ╭─[ script:8:6 ]
           │
         8 │ END /exename == "sh"/ { stack(); }
           │      ───┬───
           │         ╰───── did you mean `execname`?
        ───╯
        error: [D_FUNC_UNDEF] `stack()` works on the kernel, and rdtrace sees only user programs
           ╭─[ script:8:25 ]
           │
         8 │ END /exename == "sh"/ { stack(); }
           │                         ──┬──
           │                           ╰──── use `ustack()`, `ustackdepth` or `ucaller` for the program's own stack
        ───╯
    "#]]
    .assert_eq(&check(script).unwrap_err().render(false, true));
}

#[test]
fn each_item_reports_its_syntax_error() {
    let script = "int n = 1;\nBEGIN { while (1) n++; }\nEND < trace(1) trace(2); >\ntick-1s { trace(";
    expect![[r#"
        error: syntax error near `=`
           ╭─[ script:1:7 ]
           │
         1 │ int n = 1;
           │       ┬
           │       ╰── a declaration gives no value; assign one in a `BEGIN` clause
        ───╯
        error: syntax error near `while`
           ╭─[ script:2:9 ]
           │
         2 │ BEGIN { while (1) n++; }
           │         ──┬──
           │           ╰──── D has no loops, so that every clause ends
        ───╯
        error: syntax error near `trace`
           ╭─[ script:3:16 ]
           │
         3 │ END < trace(1) trace(2); >
           │                ──┬──
           │                  ╰──── expected `;`
        ───╯
        error: syntax error: the script ends too soon
           ╭─[ script:4:17 ]
           │
         4 │ tick-1s { trace(
           │                 ┬
           │                 ╰── expected an expression or `)`
        ───╯
    "#]]
    .assert_eq(&check(script).unwrap_err().render(false, false));
}

#[test]
fn the_margin_has_the_lines_number() {
    expect![[r#"
        error: `x` has not been declared or assigned
             ╭─[ script:151:9 ]
             │
         151 │ BEGIN { x; }
             │         ┬
             │         ╰── an assignment to it must come earlier in the script
        ─────╯"#]]
    .assert_eq(&check(&format!("{}BEGIN {{ x; }}", "\n".repeat(150))).unwrap_err().to_string());
}
