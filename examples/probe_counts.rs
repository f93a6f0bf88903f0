//! Asserts on how often a probe fires: here, that a cache saves the calls that it should.
//!
//! `cargo test --example probe_counts` runs the test, and `cargo run --example probe_counts` prints the counts. It needs
//! a Python with probes, such as Debian's.

use std::collections::BTreeMap;

use rdtrace::{Error, Message, Options, Script, Session};

const PROGRAM: &str = "
import functools, sys
def step(name, function, n):
    sys.audit('call.' + name)
    return n if n < 2 else function(n - 1) + function(n - 2)
def plain(n): return step('plain', plain, n)
@functools.cache
def cached(n): return step('cached', cached, n)
assert plain(15) == cached(15)
";

const SCRIPT: &str = r#"
python$target:::audit
/index(copyinstr(arg0), "call.") == 0/
{
    @calls[substr(copyinstr(arg0), 5)] = count();
}"#;

/// Runs the program, and gives the calls of each of its functions.
fn count_calls() -> Result<BTreeMap<String, i64>, Error> {
    let mut session = Session::new(Options::default())?;
    let pid = session.spawn(["/usr/bin/python3", "-c", PROGRAM])?;
    session.add(&Script::new("calls", SCRIPT))?;

    let mut messages = Vec::new();
    session.run(&mut messages)?;
    // Any error or drop would be here too.
    assert_eq!(messages, [Message::ProcessExited { pid, status: 0 }]);

    let calls = session.aggregations().get("@calls").expect("the script has it");
    Ok(calls.rows().map(|row| (row.keys().map(|key| key.to_string()).collect(), row.measure(0).total())).collect())
}

fn main() -> Result<(), Error> {
    count_calls()?.iter().for_each(|(function, calls)| println!("{calls:6} {function}"));
    Ok(())
}

#[test]
fn the_cache_computes_each_number_once() -> Result<(), Error> {
    let calls = count_calls()?;
    assert_eq!((calls["plain"], calls["cached"]), (1973, 16));
    Ok(())
}
