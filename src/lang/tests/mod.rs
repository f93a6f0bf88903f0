//! Tests of the front end alone. What scripts do when they run is tested in `tests/language.rs`.

mod errors;
mod grammar;
mod robustness;

use super::diagnostic::Tag;
use super::library::functions::FUNCTIONS;
use super::tree::{Action, Description, ExprKind, Int, Program, Repr, Statement, Subroutine};
use super::{Argument, Context, Diagnostics, Environment, Highlight, Input, LastField, Settings, Source};

fn check_with(script: &str, context: &mut dyn Context) -> Result<Program, Diagnostics> {
    Environment::default().check(&Source::new("script", script), context)
}

fn check(script: &str) -> Result<Program, Diagnostics> {
    check_with(script, &mut Settings::default())
}

fn tags(script: &str) -> Vec<Tag> {
    check(script).err().iter().flat_map(|report| &report.errors).map(|error| error.tag).collect()
}

/// What each `trace` of the first clause records.
fn traced(program: Program) -> Vec<(ExprKind, Repr)> {
    let value = |statement| match statement {
        Statement::Action(Action::Trace(value, _)) => (value.kind, value.repr),
        other => panic!("{other:?}"),
    };
    program.clauses.into_iter().next().unwrap().body.into_iter().map(value).collect()
}

#[test]
fn functions_are_sorted_and_documented() {
    assert!(FUNCTIONS.is_sorted_by_key(|function| function.name));
    let manual = include_str!("../../../docs/language.md");
    let functions = FUNCTIONS.iter().map(|function| format!("`{}(", function.name));
    for name in functions.chain(super::library::VARIABLES.map(|(name, ..)| format!("`{name}`"))) {
        assert!(manual.contains(&name), "docs/language.md lacks {name}");
    }
}

#[test]
fn preludes_are_valid() {
    for (index, (_, prelude)) in super::library::PRELUDES.into_iter().enumerate() {
        // One prelude may use another.
        let preludes_read = std::array::from_fn(|other| other == index);
        let mut environment = Environment { preludes_read, ..Environment::default() };
        environment.check(&Source::new("prelude", prelude), &mut Settings::default()).unwrap();
    }
    check("struct timespec { int mine; }; typedef long psinfo_t; BEGIN { trace(curpsinfo->pr_pid); }").unwrap();
}

#[test]
fn descriptions_fill_from_their_last_field() {
    let fields = |last_field, text| {
        let settings = &mut Settings {
            last_field,
            target: Some(42),
            macro_arguments: vec!["".into(), "f*".into()],
            ..Settings::default()
        };
        let Description { provider, module, function, name, .. } =
            check_with(text, settings).unwrap().clauses.remove(0).descriptions.remove(0);
        [provider, module, function, name].join("|")
    };
    assert_eq!(fields(LastField::Name, "pid$target:libstdc++.so.6:$1:entry"), "pid42|libstdc++.so.6|f*|entry");
    assert_eq!(fields(LastField::Name, "main:return/1/<>"), "||main|return");
    assert_eq!(fields(LastField::Function, "libc:malloc"), "|libc|malloc|");
    assert_eq!(fields(LastField::Provider, "hotspot*"), "hotspot*|||");
}

#[test]
fn a_macro_argument_is_what_it_looks_like() {
    let macro_arguments = ["script", "-0x10", "pid", "a b", "7", "unused"].map(String::from).into();
    let (mut environment, settings) =
        (Environment::default(), &mut Settings { macro_arguments, ..Settings::default() });
    let script = Source::new("script", "BEGIN { trace($1); trace($2); trace($3); trace($$4); }");
    let values = traced(environment.check(&script, settings).unwrap());
    assert!(matches!(values[0], (ExprKind::Constant(value), Repr::Int(Int::I32)) if value as i64 == -16));
    assert!(matches!(values[1].0, ExprKind::Builtin(_)));
    assert!(
        matches!(&values[2..], [(ExprKind::String(a), _), (ExprKind::String(b), _)] if **a == *b"a b" && **b == *b"7")
    );
    assert_eq!(environment.unused_argument(6), Some(5));
}

struct Probes;

impl Context for Probes {
    fn set_option(&mut self, name: &str, value: Option<&str>) -> Result<(), String> {
        Err(format!("{name} is {value:?}"))
    }

    fn settings(&self) -> Settings {
        Settings::default()
    }

    fn arguments(&mut self, description: &Description) -> Result<Vec<super::ProbeArguments>, String> {
        let read = |text: &str| {
            let mut reader = super::TypeReader::default();
            reader.declare(
                "struct node { struct node *next; enum { RED, BLACK } colour : 1; union { int i; char c; }; };",
            );
            reader.read(text)
        };
        let argument = |index, name: &str, c_type: &str| Argument {
            name: Some(name.into()),
            index,
            ty: read(c_type),
            translated: None,
        };
        let second = if description.name == "wide" { "size_t" } else { "const unsigned short" };
        let translated = Argument { translated: Some(read("struct view *")), ..argument(1, "view", second) };
        let arguments = vec![
            argument(0, "class", "string"),
            argument(1, "length", second),
            translated,
            argument(2, "node", "struct node *"),
        ];
        Ok(vec![super::ProbeArguments { probe: description.text.clone(), function: None, arguments }])
    }
}

#[test]
fn typed_arguments_come_from_the_context() {
    let script =
        "struct view { long n; }; translator struct view < int n > { n = n; }; inline string class = args->class;
        narrow { trace(class); trace(copyinstr(args[0], 3)); trace(args->length); trace(args[2]->n); }";
    let values = traced(check_with(script, &mut Probes).unwrap());
    assert!(matches!(&values[0].0, ExprKind::Call(Subroutine::Copyinstr, arguments) if arguments.len() == 1));
    assert!(
        matches!(&values[1].0, ExprKind::Call(Subroutine::Copyinstr, arguments) if arguments[0].repr == Repr::Int(Int::U64))
    );
    assert_eq!([values[2].1, values[3].1], [Repr::Int(Int { bytes: 2, signed: false }), Repr::Int(Int::I64)]);

    let error = |script| check_with(script, &mut Probes).unwrap_err().errors.remove(0);
    check_with("narrow, wide { trace(args[0]); }", &mut Probes).unwrap();
    assert_eq!(error("narrow, wide { trace(args[1]); }").tag, "D_ARGS_MULTI");
    assert_eq!(error("wide { trace(args->lenght); }").help.unwrap(), "did you mean `length`?");
    assert_eq!(error("#pragma D option a=b=c /* why */\r\nBEGIN {}").message, "a is Some(\"b=c\")");
}

#[test]
fn a_recursive_type_of_a_provider_is_one_type_of_the_script() {
    let script = "a { trace(args->node->colour); trace(args->node->c); trace(sizeof (*args->node)); }
        b { self->n = args->node; } c { self->n = args->node->next->next->next->next->next; }";
    let values = traced(check_with(script, &mut Probes).unwrap());
    assert_eq!(values[1].1, Repr::Int(Int { bytes: 1, signed: true }));
    assert!(matches!(values[2].0, ExprKind::Constant(16)), "{values:?}");
}

#[test]
fn providers_keep_names_and_comments() {
    let script = "typedef unsigned int oid;\nprovider db {\n probe first(); /* Not the next one's. */\n /*\n  * A query starts.\n  */\n\
        probe query__start(const char *string, oid, Lock *this) : (string string);\n}";
    let provider =
        check_with(script, &mut Settings { foreign_types: true, ..Settings::default() }).unwrap().providers.remove(0);
    let probe = &provider.probes[1];
    assert_eq!((&*provider.name, &*probe.name, &*probe.comment), ("db", "query__start", "A query starts."));
    let parameters: Vec<_> =
        probe.parameters.iter().map(|it| (it.name.as_deref(), &*it.c_type, &*it.resolved)).collect();
    let expected = [
        (Some("string"), "const char *", "const char *"),
        (None, "oid", "unsigned int"),
        (Some("this"), "Lock *", "Lock *"),
    ];
    assert_eq!(parameters, expected);
    assert_eq!(probe.translated.as_ref().unwrap()[0].1, 0);
}

#[test]
fn inputs_build_on_each_other_and_a_failed_one_changes_nothing() {
    let mut environment = Environment::default();
    let mut enter = |text: &str| environment.check_input(&Source::new("input", text), &mut Settings::default());
    assert!(enter("BEGIN { n = \"text\"; @lost = count(); nothing; }").is_err());
    assert!(matches!(enter("tick-1s { n = 1; @kept[n] = count(); }"), Ok(Input::Program(_))));
    assert!(matches!(enter("typedef short half;"), Ok(Input::Program(_))));
    assert!(matches!(enter("(half)n < 2"), Ok(Input::Expression(_))));
    assert!(matches!(enter("syscall::read:entry"), Ok(Input::Program(_))));
    assert!(matches!(enter("@kept"), Ok(Input::Aggregation(0))));
    assert_eq!(enter("n +").unwrap_err().errors[0].help.as_deref(), Some("expected an expression"));
    assert!(environment.names().contains(&"@kept".into()) && !environment.names().contains(&"@lost".into()));
}

#[test]
fn a_prompt_knows_when_to_read_on() {
    for text in
        ["BEGIN {", "BEGIN < trace(1);", "tick-1s /pid ==", "BEGIN,", "strlen(", "/* note", "struct s { int a; }"]
    {
        assert!(super::is_incomplete(text), "{text}");
    }
    for text in
        ["", "BEGIN { }", "BEGIN < trace(1); >", "a < b", "a / b", "1 +", "BEGIN { trace(1 }", "int n;", "trace(\"{"]
    {
        assert!(!super::is_incomplete(text), "{text}");
    }
}

#[test]
fn highlighting_tells_descriptions_from_expressions() {
    let coloured = |text: &'static str| {
        super::highlight(text).into_iter().map(|(range, kind)| (&text[range], kind)).collect::<Vec<_>>()
    };
    let expected = [
        ("pid$target::f*:entry", Highlight::Description),
        ("@", Highlight::Aggregation),
        ("tid", Highlight::Builtin),
        ("sum", Highlight::Function),
        ("int", Highlight::Keyword),
        ("\"ope", Highlight::String),
    ];
    assert_eq!(coloured("pid$target::f*:entry { @[tid] = sum((int)x); \"ope"), expected);
    assert_eq!(coloured("pid-1"), [("pid", Highlight::Builtin), ("1", Highlight::Number)]);
}
