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

/// Compiles and runs a C program, which traps wherever C leaves a result undefined.
fn run_c(program: String) -> Output {
    let folder = scratch();
    let binary = folder.path().join("reference");
    let flags = ["-w", "-xc", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-", "-o"];
    command("cc").args(flags).arg(&binary).stdin(program).run().success();
    command(&binary).run()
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

    // Expressions that C leaves undefined are left out.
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
    let reference = run_c(program);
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

/// Runs the same declarations and statements as C and as D, and compares what they print.
fn agrees_with_c(declarations: &str, statements: &[String]) {
    let reference = run_c(format!("{declarations}\n#include <stdio.h>\nint main(void) {{ {} }}", statements.concat()));
    let clauses: String = statements.iter().map(|statement| format!("BEGIN {{ {statement} }}\n")).collect();
    let output = run(format!("{declarations}\n{clauses}BEGIN {{ exit(0); }}\n"), &["-C"]);
    assert_eq!(output.stderr, "");
    assert_eq!(output.success().trim_end().lines().count(), reference.success().lines().count());
    for (line, expected) in output.success().lines().zip(reference.success().lines()) {
        assert_eq!(line, expected, "after\n{declarations}");
    }
}

/// The definition of the type `t<number>`, which may hold earlier ones, and the paths of its integers.
fn record(rng: &mut Rng, number: usize) -> (String, Vec<String>) {
    let attribute = |rng: &mut Rng| match rng.u8(..10) {
        0 | 1 => " __attribute__((packed))".into(),
        2 => format!(" __attribute__((unused, __aligned__({})))", 1 << rng.u8(..5)),
        _ => String::new(),
    };
    let (mut members, mut paths) = (String::new(), Vec::new());
    for index in 0..rng.u8(1..7) {
        let at = rng.usize(..TYPES.len());
        let (ty, width) = (TYPES[at], rng.usize(1..=(8 << (at / 2)).min(56)));
        let (member, path) = match rng.u8(..12) {
            0 if number > 0 => (format!("t{} m{index}", rng.usize(..number.min(8))), None),
            1 => (format!("{ty} m{index}[3]"), Some("[2]")),
            2 => (format!("enum {} m{index}", rng.choice(["plain", "small", "flags"]).unwrap()), Some("")),
            3 => (format!("enum {} m{index} : 3", rng.choice(["plain", "negative"]).unwrap()), Some("")),
            4 if index > 0 => (format!("{ty} : {}", width * rng.usize(..2)), None),
            5..9 => (format!("{ty} m{index} : {width}"), Some("")),
            _ => (format!("{ty} m{index}"), Some("")),
        };
        let is_unnamed = !member.contains(&format!("m{index}"));
        members += &format!("{member}{}; ", if is_unnamed { String::new() } else { attribute(rng) });
        paths.extend(path.map(|path| format!("m{index}{path}")));
    }
    let keyword = if rng.u8(..6) == 0 { "union" } else { "struct" };
    let definition = format!("typedef {keyword}{} {{ {members}}}{} t{number};\n", attribute(rng), attribute(rng));
    match rng.u8(..5) {
        0 => (format!("#pragma pack(push, {})\n{definition}#pragma pack(pop)\n", 1 << rng.u8(..4)), paths),
        _ => (definition, paths),
    }
}

#[test]
fn structures_are_laid_out_as_the_c_compiler_does() {
    let mut rng = Rng::with_seed(12);
    let mut declarations = "enum plain { A, B }; enum negative { C = -1 }; enum flags { D = 1u << 31 };\n\
        enum __attribute__((packed)) small { E = 200 };\n"
        .to_owned();
    let mut statements = Vec::new();
    for number in 0..150 {
        let (definition, paths) = record(&mut rng, number);
        declarations += &format!("{definition}union {{ t{number} it; unsigned long words[8]; }} v{number};\n");
        let fill = (0..8).map(|at| format!("v{number}.words[{at}] = {:#x};", rng.u64(..))).collect::<String>();
        let show = |path: &String| format!("printf(\"t{number}.{path} %x\\n\", (int)v{number}.it.{path});");
        let members: String = paths.iter().map(show).collect();
        let store = rng.choice(&paths).map(|path| format!("v{number}.it.{path} = 1;")).unwrap_or_default();
        statements
            .push(format!("printf(\"t{number} %ld\\n\", sizeof (t{number})); {fill} {members} {store} {members}"));
    }
    agrees_with_c(&declarations, &statements);
}

#[test]
fn system_headers_give_the_c_compilers_types() {
    let headers = ["sys/epoll", "pthread", "sys/stat", "netinet/tcp", "net/ethernet", "sys/mount", "signal", "fcntl"];
    let types = ["struct epoll_event", "pthread_mutex_t", "struct stat", "struct tcphdr", "struct ethhdr", "siginfo_t"];
    let mut statements = types.map(|ty| format!("printf(\"{ty} %ld\\n\", sizeof ({ty}));")).to_vec();
    statements.push(r#"printf("%u %ld\n", EPOLLET, (long)&((struct epoll_event *)64)->data);"#.into());
    statements.push(r#"printf("%d %hd %hx\n", '\xff', (unsigned char)200, (char)-1);"#.into());
    agrees_with_c(
        &format!("#define _GNU_SOURCE\n{}", headers.map(|name| format!("#include <{name}.h>\n")).concat()),
        &statements,
    );
}
