//! The public API, while a program runs.

mod common;

use std::io;

use common::*;
use rdtrace::{Action, Bucket, Consumer, Entered, Firing, Measure, Message, Options, Script, Session};

/// Keeps each traced or formatted value, with its probe's name.
#[derive(Default)]
struct Values(Vec<String>);

impl Consumer for Values {
    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        let values = match action {
            Action::Trace(value) => vec![value],
            Action::Printf(printf) => printf.values().collect(),
            _ => Vec::new(),
        };
        self.0.extend(values.iter().map(|value| format!("{} {value}", firing.probe.name)));
        Ok(())
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        panic!("{message}")
    }
}

fn script(text: &str) -> Script {
    Script::new("test", text)
}

fn total(session: &Session, name: &str) -> i64 {
    session.aggregations().get(name).unwrap().rows().map(|row| row.measure(0).total()).sum()
}

#[test]
fn an_unwrapped_error_reads_as_its_report() {
    let error = Session::new(Options::default()).unwrap().add(&script("BEGIN { tarce(1); }")).unwrap_err();
    assert!(format!("{error:?}").starts_with("error: D has no function `tarce`"), "{error:?}");
}

#[test]
fn clauses_come_and_go_while_counts_stay_exact() {
    for engine in ENGINES {
        let mut target = command(c("speak.c", &[])).args(["-", "-100", "a", "-", "-10", "b", "-", "c", "-"]).spawn();
        target.wait_for("waiting");
        let mut options = Options::default();
        options.set("engine", Some(engine)).unwrap();
        let (mut session, mut values) = (Session::new(options).unwrap(), Values::default());
        session.attach(target.pid()).unwrap();
        let mut step = |session: &mut Session, values: &mut Values| {
            target.send("");
            target.wait_for("waiting");
            session.sync(values).unwrap();
        };

        let first = session.add(&script("speak$target:::word { @first = count(); n++; }")).unwrap();
        session.start().unwrap();
        step(&mut session, &mut values);
        assert_eq!((first.probes, total(&session, "@first")), (1, 100));

        let wrong = "#pragma D option quiet\nspeak*:::word { @second = sum(1); } speak*:::wrod { }";
        let error = session.add(&script(wrong)).unwrap_err().to_string();
        assert!(error.contains("`speak*:::wrod` does not match any probes"), "{error}");
        assert!(!session.options().is_quiet() && session.aggregations().get("second").is_none());

        session.add(&script("speak$target:::word { @second[copyinstr(arg0)] = count(); }")).unwrap();
        step(&mut session, &mut values);
        session.delete(first.clauses.start).unwrap();
        assert!(session.delete(first.clauses.start).is_err());
        session.add(&script("speak$target:::word { trace(copyinstr(arg0)); }")).unwrap();
        step(&mut session, &mut values);

        assert_eq!(session.enter(&script("n + 1")).unwrap(), Entered::Expression);
        assert_eq!(session.enter(&script("@first")).unwrap(), Entered::Aggregation("first".into()));
        assert_eq!(session.stop(&mut values).unwrap().exit, None);
        assert_eq!((total(&session, "first"), total(&session, "second"), session.clauses().count()), (110, 11, 2));
        assert_eq!(values.0, ["word c", "BEGIN 111"]);
        target.finish().success();
    }
}

#[test]
fn every_value_lies_within_the_bounds_of_its_bucket() {
    let mut random = fastrand::Rng::with_seed(7);
    let values: Vec<i64> =
        (0..200).map(|_| random.i64(..) >> random.u32(40..64)).chain([i64::MAX, -i64::MAX]).collect();
    let functions =
        ["quantize(V)", "lquantize(V, -20, 20, 3)", "llquantize(V, 10, 1, 4, 20)", "llquantize(V, 2, 0, 9, 4)"];
    let mut session = Session::new(Options::default()).unwrap();
    session.spawn(["true"]).unwrap();
    for (index, function) in functions.iter().enumerate() {
        let clause =
            |value| format!("BEGIN {{ @a{index}[(long){value}] = {}; }}", function.replace('V', &format!("{value}")));
        session.add(&script(&values.iter().map(clause).collect::<String>())).unwrap();
    }
    session.run(&mut Vec::new()).unwrap();
    for table in session.aggregations().tables() {
        assert_eq!(table.rows().map(|row| row.measure(0).total()).sum::<i64>(), values.len() as i64);
        for row in table.rows() {
            let value = row.keys().next().unwrap().as_i64().unwrap();
            let Measure::Distribution(distribution) = row.measure(0) else { panic!("not a distribution") };
            let [Bucket { low, high, .. }] = distribution.buckets().collect::<Vec<_>>()[..] else { panic!("{value}") };
            assert!((low..=high).contains(&value), "{value} is not in {low}..={high}");
            let all: Vec<Bucket> = distribution.all_buckets().collect();
            assert!(all.windows(2).all(|pair| pair[0].high + 1 == pair[1].low), "{all:?}");
        }
    }
}

#[test]
fn the_options_of_a_refused_script_do_not_reach_the_clauses_that_run() {
    let mut session = Session::new(Options::default()).unwrap();
    session.spawn([&c("speak.c", &[]), "-20000", "a"]).unwrap();
    session.add(&script("speak$target:::word { seen[arg1] = 1; @n = count(); }")).unwrap();
    session.add(&script("#pragma D option dynvarsize=1\ndtrace:::nothing {}")).unwrap_err();
    let mut messages = Vec::new();
    session.run(&mut messages).unwrap();
    assert!(matches!(messages[..], [Message::ProcessExited { .. }]), "{messages:?}");
    assert_eq!(total(&session, "n"), 20_000);
}

#[test]
fn an_aggregation_is_forgotten_only_when_no_clause_uses_it() {
    let mut session = Session::new(Options::default()).unwrap();
    session.spawn(["true"]).unwrap();
    let gathers = session.add(&script("END { @a = count(); }")).unwrap().clauses.start;
    let prints = session.add(&script("END { if (pid) { printa(@a); } }")).unwrap().clauses.start;
    for clause in [gathers, prints] {
        session.forget("@a");
        session.add(&script("END { @a[1] = sum(1); }")).unwrap_err();
        session.delete(clause).unwrap();
    }
    session.forget("@a");
    session.add(&script("END { @a[1] = sum(1); }")).unwrap();
}
