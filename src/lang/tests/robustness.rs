//! No input panics, hangs or overflows the stack.

use fastrand::Rng;

use super::{check, tags};
use crate::lang::library::functions::FUNCTIONS;
use crate::lang::{Environment, Settings, Source, highlight, is_incomplete};

fn survive(script: &[u8]) {
    let (source, settings) =
        (Source::new("script", script), &mut Settings { destructive: true, ..Settings::default() });
    if let Err(errors) = Environment::default().check_input(&source, settings) {
        let report = errors.render(false, true);
        assert!(report.starts_with("error: [D_"), "{report:?} for {}", script.escape_ascii());
        assert!(!report.contains(|c: char| c.is_control() && c != '\n'), "{report:?}");
    }
}

#[test]
fn damaged_scripts() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/d")).unwrap();
    let mut paths: Vec<_> =
        folder.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "d").collect();
    paths.sort();
    let scripts: Vec<Vec<u8>> = paths.iter().map(|path| std::fs::read(path).unwrap()).collect();
    let mut rng = Rng::with_seed(1);
    for round in 0..400 {
        let mut script = scripts[round % scripts.len()].clone();
        for _ in 0..rng.usize(1..4) {
            let (at, other) = (rng.usize(..script.len()), &scripts[rng.usize(..scripts.len())]);
            let piece = match rng.u8(..3) {
                0 => vec![rng.u8(..)],
                1 => other.iter().skip(rng.usize(..other.len())).take(rng.usize(..30)).copied().collect(),
                _ => Vec::new(),
            };
            script.splice(at..(at + rng.usize(..8)).min(script.len()), piece);
        }
        survive(&script);
        if round % 8 == 0 {
            let typed = String::from_utf8_lossy(&script[..rng.usize(..script.len())]);
            is_incomplete(&typed);
            assert!(highlight(&typed).iter().all(|(range, _)| typed.get(range.clone()).is_some()));
        }
    }
}

#[test]
fn sentences_of_the_grammar() {
    let mut rng = Rng::with_seed(2);
    for words in super::grammar::sentences(600) {
        let text = |word: &'static str| match word {
            "NAME" => ["a", "b", "pid", "strlen"][rng.usize(..4)],
            "TYPE_NAME" => ["size_t", "string"][rng.usize(..2)],
            "AGGREGATION" => "@",
            "INTEGER" => ["0", "3", "0xffffffffffffffff"][rng.usize(..3)],
            "STRING" => "\"%d\"",
            "DESCRIPTION" => "BEGIN",
            "PREDICATE_END" => "/",
            "BLOCK_END" => ">",
            quoted => quoted.trim_matches('"'),
        };
        survive(words.into_iter().map(text).collect::<Vec<_>>().join(" ").as_bytes());
    }
}

const DECLARATIONS: &str = "struct s { int i; char c[4]; unsigned b : 3; string t; struct s *next; } s, *p;
    union u { long l; double d; } u; int a[3], map[string, int]; void *v; struct unknown *q; enum e { ONE = 1 } e;
    translator struct s < int n > { i = n; c = \"four\"; b = n; }; inline int twice[int n] = n * 2;
    BEGIN { @a[1] = count(); self->t = \"\"; }";

fn expression(rng: &mut Rng, depth: u32) -> String {
    fn pick<'a>(rng: &mut Rng, words: &'a str) -> &'a str {
        rng.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
    }
    if depth == 0 {
        let leaves =
            "0 1 -1 64 0x8000000000000000 \"%s%d\" s p u.d s.b s.c a v q e @a self->t new arg0 curpsinfo ustack()";
        return pick(rng, leaves).into();
    }
    let [a, b, c] = [(); 3].map(|()| {
        let depth = rng.u32(..depth);
        expression(rng, depth)
    });
    match rng.u8(..9) {
        0 | 1 => format!("({a} {} {b})", pick(rng, "+ - * / % << >> & == < && ^^ , = = += -= <<= /=")),
        2 => format!("({} {a})", pick(rng, "- ~ ! * & ++ sizeof stringof (int) (void) (string) (char*) (double)")),
        3 => format!("({a}){}", pick(rng, "++ .i .b .t ->c ->next ->pr_pid")),
        4 => format!("{}[{a}]", pick(rng, "a twice fresh uregs args s.c self->t")),
        5 => format!("({a} ? {b} : {c})"),
        6 => format!("xlate<struct s {}>({a})", pick(rng, " *")),
        7 => format!("(@b[{a}] = {}({b}))", pick(rng, "sum quantize")),
        _ => {
            let function = rng.choice(FUNCTIONS).unwrap();
            let count = rng.usize(function.required..=function.parameters.len() + usize::from(function.is_variadic()));
            format!("{}({})", function.name, [a, b, c].into_iter().cycle().take(count).collect::<Vec<_>>().join(", "))
        }
    }
}

#[test]
fn operands_of_every_type() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..300 {
        let statements: String = (0..15).map(|_| expression(&mut rng, 2) + ";\n").collect();
        survive(format!("{DECLARATIONS} BEGIN {{ {statements} }}").as_bytes());
    }
}

#[test]
fn nesting_is_limited() {
    let shapes = [
        ("BEGIN { x = ", "(", "1", ")", "; }"),
        ("BEGIN { x = ", "- ", "1", "", "; }"),
        ("BEGIN { x = ", "1 + ", "1", "", "; }"),
        ("BEGIN { ", "x = ", "1", "", "; }"),
        ("BEGIN { ", "1, ", "1", "", "; }"),
        ("BEGIN { x = ", "pid ? 1 : ", "1", "", "; }"),
        ("BEGIN { ", "if (pid) 1; else ", "1", "", "; }"),
        ("BEGIN { ", "if (pid) { 1; } else ", "1", "", "; }"),
        ("BEGIN { ", "if (pid) {", "1", "}", " }"),
        ("int ", "(", "x", ")", ";"),
    ];
    for (start, open, middle, close, end) in shapes {
        let script = |depth| format!("{start}{}{middle}{}{end}", open.repeat(depth), close.repeat(depth));
        assert_eq!(tags(&script(300)), [""; 0], "{}", script(2));
        assert_eq!(tags(&script(5000)), ["D_LIMIT"], "{}", script(2));
    }
    let chain: String = (1..200).map(|n| format!("typedef t{} *t{n};", n - 1)).collect();
    assert_eq!(tags(&format!("typedef int t0; {chain}"))[0], "D_LIMIT");
}

#[test]
fn an_error_deep_inside_is_not_retried() {
    for open in ["1 + 2 * (", "x = 1 ? (", "sizeof(int[", "if (1) if (2) 1; else {", "f(a[", "(int)-("] {
        assert_eq!(tags(&format!("BEGIN {{ {} ] }}", open.repeat(60))), ["D_SYNTAX"], "{open}");
    }
    for open in ["struct s {", "int (*a)(", "int a["] {
        assert_eq!(tags(&format!("{} = ;", open.repeat(60))), ["D_SYNTAX"], "{open}");
    }
}

#[test]
fn inlines_cannot_double_for_ever() {
    let doubling: String = (1..60).map(|n| format!("inline int i{n} = i{0} + i{0};", n - 1)).collect();
    assert_eq!(tags(&format!("inline int i0 = pid; {doubling}")), ["D_LIMIT"]);
}

#[test]
fn a_report_is_short_whatever_the_script() {
    let report = check(&format!("BEGIN {{ trace({}); }}", "x".repeat(100_000))).unwrap_err().to_string();
    assert!(report.len() < 3000, "{report}");
}
