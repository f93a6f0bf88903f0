//! Every argument and result of a generated set of functions, as rdtrace reads it and as the program itself prints it.

mod common;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;

use common::*;

const FUNCTIONS: usize = 80;

const DECLARATIONS: &str = "#include <stdio.h>
#include <stdint.h>
volatile long sink, zero;
volatile double float_sink;
enum colour { RED, GREEN = 7, BLUE = -2 };
struct small { char a; short b; };
struct odd { char a[3]; };
struct pair { long a, b; };
struct three { int a, b, c; };
struct floats { float a, b, c; };
struct doubles { double a, b; };
struct mixed { double a; int b; };
struct shared { float a; int b; char c; };
struct large { long a; char b; double c; long d; };
struct bits { unsigned a : 3; int b : 9; long c : 40; };
struct __attribute__((packed)) packed { char a; long b; };
struct nested { struct small a; float b[2]; };
struct __attribute__((aligned(16))) aligned { long a, b, c; };
union either { double a; long b; };
";

/// A C type, and each number in it: its path, and `d`, `u` or `f` for its kind, with the bits that it has.
type Kind = (&'static str, &'static [(&'static str, char, u32)]);

const KINDS: &[Kind] = &[
    ("signed char", &[("", 'd', 8)]),
    ("unsigned char", &[("", 'u', 8)]),
    ("_Bool", &[("", 'u', 1)]),
    ("short", &[("", 'd', 16)]),
    ("uint16_t", &[("", 'u', 16)]),
    ("int", &[("", 'd', 32)]),
    ("unsigned", &[("", 'u', 32)]),
    ("long", &[("", 'd', 64)]),
    ("uint64_t", &[("", 'u', 64)]),
    ("enum colour", &[("", 'd', 3)]),
    ("float", &[("", 'f', 0)]),
    ("double", &[("", 'f', 0)]),
    ("double", &[("", 'f', 0)]),
    ("long double", &[("", 'f', 0)]),
    ("struct small", &[(".a", 'd', 8), (".b", 'd', 16)]),
    ("struct odd", &[(".a[0]", 'd', 8), (".a[2]", 'd', 8)]),
    ("struct pair", &[(".a", 'd', 64), (".b", 'd', 64)]),
    ("struct three", &[(".a", 'd', 32), (".b", 'd', 32), (".c", 'd', 32)]),
    ("struct floats", &[(".a", 'f', 0), (".b", 'f', 0), (".c", 'f', 0)]),
    ("struct doubles", &[(".a", 'f', 0), (".b", 'f', 0)]),
    ("struct mixed", &[(".a", 'f', 0), (".b", 'd', 32)]),
    ("struct shared", &[(".a", 'f', 0), (".b", 'd', 32), (".c", 'd', 8)]),
    ("struct large", &[(".a", 'd', 64), (".b", 'd', 8), (".c", 'f', 0), (".d", 'd', 64)]),
    ("struct bits", &[(".a", 'u', 3), (".b", 'd', 9), (".c", 'd', 40)]),
    ("struct packed", &[(".a", 'd', 8), (".b", 'd', 64)]),
    ("struct nested", &[(".a.a", 'd', 8), (".a.b", 'd', 16), (".b[0]", 'f', 0), (".b[1]", 'f', 0)]),
    ("struct aligned", &[(".a", 'd', 64), (".c", 'd', 64)]),
    ("union either", &[(".b", 'd', 64)]),
];

/// The program and the script. Each prints a line for each number.
#[derive(Default)]
struct Generated {
    functions: String,
    calls: String,
    script: String,
}

/// C that declares `name`, gives it values that the compiler cannot foresee, and prints them under `label`.
fn filled((ty, leaves): Kind, name: &str, label: &str, random: &mut fastrand::Rng) -> String {
    let mut text = format!("{ty} {name} = {{0}};\n");
    for (path, kind, bits) in leaves {
        let (value, format, cast) = match kind {
            'f' => (format!("{}.0 / 64", random.i32(-99_999..99_999)), "%.6f", "double"),
            'd' => (format!("{}L", random.i64(..) >> (64 - bits)), "%ld", "long"),
            _ => (format!("{}UL", random.u64(..) >> (64 - bits)), "%lu", "unsigned long"),
        };
        writeln!(text, "{name}{path} = {value} + zero; printf(\"{label}{path} {format}\\n\", ({cast}){name}{path});")
            .unwrap();
    }
    text
}

/// A clause for each number, on a line of its own.
fn traced(probe: &str, (_, leaves): Kind, name: &str, label: &str) -> String {
    let print = |(path, kind, _): &(&str, char, u32)| {
        let format = if *kind == 'f' { "%.6f".into() } else { format!("%{kind}") };
        format!("pid$target:a.out:{probe} {{ printf(\"{label}{path} {format}\\n\", {name}{path}); }}\n")
    };
    leaves.iter().map(print).collect()
}

fn generate() -> (String, String) {
    let (mut random, mut all) = (fastrand::Rng::with_seed(20), Generated::default());
    for number in 0..FUNCTIONS {
        let kinds = Vec::from_iter((0..random.usize(1..15)).map(|_| *random.choice(KINDS).unwrap()));
        // A `long double` comes back on the floating-point stack, which is refused.
        let result = Some(KINDS[number % KINDS.len()]).filter(|kind| kind.0 != "long double").unwrap_or(KINDS[0]);
        let (function, linkage) =
            if number % 5 == 4 { (format!("local{number}"), "static") } else { (format!("f{number}"), "") };
        let (mut parameters, mut names, mut body) = (Vec::new(), Vec::new(), String::new());
        all.calls += "{\n";
        for (position, &kind) in kinds.iter().enumerate() {
            let (name, label) = (format!("p{position}"), format!("{function}:p{position}"));
            for (path, kind, _) in kind.1 {
                writeln!(body, "{} = {name}{path};", if *kind == 'f' { "float_sink" } else { "sink" }).unwrap();
            }
            all.calls += &filled(kind, &name, &label, &mut random);
            let written = if random.bool() { format!("args->{name}") } else { format!("args[{position}]") };
            all.script += &traced(&format!("{function}:entry"), kind, &written, &label);
            parameters.push(format!("{} {name}", kind.0));
            names.push(name);
        }
        let label = format!("{function}:result");
        body += &filled(result, "result", &label, &mut random);
        let head = format!("{linkage} __attribute__((noinline)) {} {function}({})", result.0, parameters.join(", "));
        writeln!(all.functions, "{head} {{\n{body}return result;\n}}").unwrap();
        writeln!(all.calls, "volatile {} kept = {function}({});\n}}", result.0, names.join(", ")).unwrap();
        all.script += &traced(&format!("{function}:return"), result, "args->result", &label);
    }
    (format!("{DECLARATIONS}{}int main(void) {{\n{}}}\n", all.functions, all.calls), all.script)
}

/// Every value must be right. Only where an optimiser has been free to change a function may one be refused instead.
fn compare(compiler: &str, flags: &[&str]) {
    let (folder, (program, script)) = (scratch(), generate());
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let trace = |engine| rdtrace(["-qs", &path("all.d"), "-o", &path(engine), "-c", &path("all")]).engine(engine).run();
    fs::write(path("all.c"), program).unwrap();
    fs::write(path("all.d"), &script).unwrap();
    command(compiler).args(flags).args(["-w", "-o", &path("all"), &path("all.c")]).run().success();
    let (mut clauses, mut refused) = (Vec::from_iter(script.lines()), 0);
    if flags[0] != "-O0" {
        let errors = trace("auto").stderr;
        for number in
            errors.split("all.d:").skip(1).map(|rest| rest.split(':').next().unwrap().parse::<usize>().unwrap())
        {
            assert!(std::mem::take(&mut clauses[number - 1]).contains(":local"), "{errors}");
            refused += 1;
        }
        assert_eq!(errors.matches("cannot be read").count(), refused, "{errors}");
        fs::write(path("all.d"), clauses.join("\n")).unwrap();
    }
    for engine in ENGINES {
        let out = trace(engine);
        let (passed, read) = (BTreeSet::from_iter(out.success().lines()), fs::read_to_string(path(engine)).unwrap());
        assert_eq!(Vec::from_iter(read.trim_end().lines().filter(|line| !passed.contains(line))), [""; 0], "{engine}");
        assert_eq!((read.trim_end().lines().count() + refused, &*out.stderr), (passed.len(), ""));
        println!("{engine}: {refused} of {} values were refused", passed.len());
        assert!(passed.len() > 1000 && refused < passed.len() / 10);
    }
}

#[test]
fn gcc_without_optimisation() {
    compare("gcc", &["-O0", "-g"]);
}

#[test]
fn gcc_with_optimisation() {
    compare("gcc", &["-O2", "-g"]);
}

#[test]
fn gcc_with_dwarf_4() {
    compare("gcc", &["-O2", "-gdwarf-4", "-fcf-protection", "-fstack-protector-all"]);
}

#[test]
fn clang_without_optimisation() {
    compare("clang", &["-O0", "-g"]);
}

#[test]
fn clang_with_optimisation() {
    compare("clang", &["-O2", "-g"]);
}
