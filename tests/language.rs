//! What D scripts do when they run.
//!
//! To add a test, put `NAME.d` in `tests/d/`, with what it prints under `-q` in `NAME.out`.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use fastrand::Rng;

/// Each script, with its expected output.
fn scripts() -> Vec<(PathBuf, String)> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/d")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "d");
    let scripts: Vec<_> =
        paths.map(|path| (path.clone(), fs::read_to_string(path.with_extension("out")).unwrap())).collect();
    assert!(!scripts.is_empty());
    scripts
}

/// Runs `script` from a file, with `-q`.
fn run(script: impl AsRef<[u8]>, arguments: &[&str]) -> Output {
    let folder = scratch();
    let path = folder.path().join("script.d");
    fs::write(&path, script).unwrap();
    rdtrace(["-q", "-s", path.to_str().unwrap()].iter().chain(arguments)).run()
}

/// Runs `script` with a USDT firing in the place of `BEGIN`.
fn run_in_target(script: &str, engine: &str) -> Output {
    run(
        script.replace("BEGIN", "fixture$target:::once"),
        &["-x", &format!("engine={engine}"), "-c", &c("language/once.c", &[])],
    )
}

#[test]
fn scripts_print_what_is_expected() {
    for (path, expected) in scripts() {
        assert_eq!(run(fs::read(&path).unwrap(), &[]).success(), expected, "{}", path.display());
    }
}

#[test]
fn scripts_print_the_same_from_a_firing_in_a_target() {
    for (path, expected) in scripts() {
        for engine in ENGINES {
            let output = run_in_target(&fs::read_to_string(&path).unwrap(), engine);
            assert_eq!(output.success(), expected, "{} on {engine}", path.display());
        }
    }
}

#[test]
fn a_script_runs_however_it_was_saved() {
    let clean = "#!/usr/bin/env rdtrace\n#pragma D option strsize=3\n/* caf? */\nBEGIN // caf?\n{\n\tprintf(\"%s\\n\", \"ab\\\ncd\");\n\texit(0);\n}\n";
    let latin1: Vec<u8> = clean.bytes().map(|byte| if byte == b'?' { 0xe9 } else { byte }).collect();
    let saved = [
        clean.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('{', "\x0c{").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        clean.replace('\t', "\u{a0}").into_bytes(),
        clean.trim_end().into(),
        latin1,
    ];
    for script in saved {
        for arguments in [&[][..], &["-C"]] {
            assert_eq!(run(&script, arguments).success(), "abc\n\n", "{} with {arguments:?}", script.escape_ascii());
        }
    }
}

#[test]
fn the_deepest_expression_runs_and_a_deeper_one_is_refused() {
    let nested = |depth| format!("BEGIN {{ n = 1; trace({}n{}); exit(0); }}", "(".repeat(depth), " + n)".repeat(depth));
    assert_eq!(run(nested(490), &[]).success(), "491\n");
    let refused = run(nested(50_000), &[]);
    refused.exits(1).says("more than 1000 brackets and operators");
    assert!(refused.stderr.len() < 2000);
}

const TYPES: [&str; 8] =
    ["char", "unsigned char", "short", "unsigned short", "int", "unsigned", "long", "unsigned long"];
const VALUES: [&str; 12] =
    ["0", "1", "2", "7", "100", "255", "32768", "2147483647", "0x80000000", "3000000000", "5u", "0xfedcba9876543210"];

/// A random expression in which each leaf is `L(constant)` or `V(variable)`.
fn expression(rng: &mut Rng, depth: u32) -> String {
    if depth == 0 {
        return if rng.bool() {
            format!("L({})", rng.choice(VALUES).unwrap())
        } else {
            format!("V({})", rng.usize(..TYPES.len()))
        };
    }
    let [a, b, c] = [depth - 1, rng.u32(..depth), 0].map(|depth| expression(rng, depth));
    match rng.u8(..10) {
        0 => format!("({} {a})", rng.choice(["-", "~", "!", "+"]).unwrap()),
        1 => format!("(({}){a})", rng.choice(TYPES).unwrap()),
        2 => format!("({a} {} ({b} | 1))", rng.choice(["/", "%"]).unwrap()),
        3 => format!("({a} {} ({b} & 31))", rng.choice(["<<", ">>"]).unwrap()),
        4 => format!("({c} ? {a} : {b})"),
        5 => format!("({a} {} {b})", rng.choice(["<", "<=", ">", ">=", "==", "!=", "&&", "||"]).unwrap()),
        // Without brackets, precedence and associativity decide.
        _ => {
            let [first, second] = [(); 2].map(|()| rng.choice(["+", "-", "*", "&", "|", "^", "-", "<", "=="]).unwrap());
            format!("({a} {first} {b} {second} {c})")
        }
    }
}

#[test]
fn integer_expressions_agree_with_the_c_compiler() {
    let mut rng = Rng::with_seed(11);
    let expressions: Vec<String> = (0..400).map(|number| expression(&mut rng, 1 + number % 3)).collect();
    let values: Vec<String> = TYPES.iter().map(|ty| format!("({ty}){:#x}", rng.u64(..) | 0x8080)).collect();
    let each = |line: &dyn Fn(usize) -> String| (0..TYPES.len()).map(line).collect::<String>();
    let print = |expression: &String| format!("printf(\"%ld %ld\\n\", (long){expression}, sizeof +{expression});");

    // The sanitizer traps wherever C leaves the result undefined, and those expressions are left out.
    let program = format!(
        "#include <setjmp.h>\n#include <signal.h>\n#include <stdio.h>\n\
         #define L(x) ({{ volatile __typeof__(x) leaf = x; leaf; }})\n#define V(n) v##n\n{}\
         sigjmp_buf back; void trapped(int signal) {{ siglongjmp(back, 1); }}\n\
         int main(void) {{ signal(SIGILL, trapped); signal(SIGTRAP, trapped);\n{}}}",
        each(&|n| format!("volatile {} v{n} = {};\n", TYPES[n], values[n])),
        expressions
            .iter()
            .map(|it| format!("if (sigsetjmp(back, 1)) puts(\"undefined\"); else {}\n", print(it)))
            .collect::<String>(),
    );
    let folder = scratch();
    let binary = folder.path().join("reference");
    let flags = ["-w", "-xc", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-", "-o"];
    command("cc").args(flags).arg(&binary).stdin(program).run().success();
    let reference = command(&binary).run();
    let defined: Vec<_> =
        expressions.iter().zip(reference.success().lines()).filter(|(_, line)| *line != "undefined").collect();
    assert!(defined.len() > 300, "only {} expressions are defined", defined.len());

    // With variables the VM computes each result, and with inlines the checker folds it.
    let variables = each(&|n| format!("{} v{n}; BEGIN {{ v{n} = {}; }}\n", TYPES[n], values[n]));
    let inlines = each(&|n| format!("inline {} v{n} = {};\n", TYPES[n], values[n]));
    let clauses: String =
        defined.iter().map(|(expression, _)| format!("BEGIN {{ {} }}\n", print(expression))).collect();
    for leaves in [variables, inlines] {
        let output =
            run(format!("#define L(x) x\n#define V(n) v##n\n{leaves}{clauses}BEGIN {{ exit(0); }}\n"), &["-C"]);
        assert_eq!(output.success().trim_end().lines().count(), defined.len());
        for ((expression, expected), line) in defined.iter().zip(output.success().lines()) {
            assert_eq!(line, *expected, "{expression} with\n{leaves}");
        }
    }
}
