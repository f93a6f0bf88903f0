//! Events made by hand give the output of a live run, with no helper and no process.

use std::io::{Read, pipe};

use expect_test::expect;

use super::*;
use crate::compile::{Compiler, Options};
use crate::events::{Frame, ProbeInfo};
use crate::lang::{Environment, Settings, Source};
use crate::output::{Output, Text};
use crate::vm::{Header, Kind};

struct Unattended(Style);

impl Run for Unattended {
    fn style(&self) -> &Style {
        &self.0
    }

    fn buffers(&self) -> Buffers {
        Buffers::default()
    }

    fn set_option(&mut self, _: &str, _: Option<&str>) -> Result<(), String> {
        Err("the options are fixed".into())
    }

    fn stop(&mut self) {}

    fn thread_name(&mut self, _: i32) -> Option<String> {
        None
    }

    fn symbolize(&mut self, _: u64) -> Option<Frame> {
        None
    }
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn results_are_delivered_with_no_helper() {
    let source = Source::new("test", r#"a { printf("got %d", arg0); @[ustack()] = count(); }"#);
    let mut environment = Environment::default();
    let clause = environment.check(&source, &mut Settings::default()).unwrap().clauses.remove(0);
    let compiled = Compiler::default().clause(0, &clause, environment.aggregations(), &Options::default()).unwrap();
    let schema =
        ClauseSchema { layout: compiled.layout, strsize: 256, is_expression: false, source, span: clause.span };
    let mut results = Results::default();
    results.extend([schema], environment.aggregations(), false);

    let [provider, module, function, name] = ["shop1", "shop", "sell", "a"].map(String::from);
    // Five words on CPU 3, from probe 7 and clause 0, at time 100. The first action has the value 42.
    let record = bytes(&[3 << 32 | 5, 7, 100, 0, 42]);
    let sender = [1, 1, record.len() as i32].map(i32::to_ne_bytes).concat();
    let delta = bytes(&[Header::new(0, Kind::Count, 1, 0).0, 9, 5]);
    let events = [
        Event::Probe(ProbeInfo { id: 7, provider, module, function, name }),
        Event::Stack { id: 9, frames: vec![Frame::Java { class: "Shop".into(), method: "sell".into(), place: None }] },
        Event::Records([sender, record].concat()),
        Event::Deltas(delta.clone()),
        Event::Deltas(delta),
        Event::Ended { exit: None },
    ];
    let (mut reader, writer) = pipe().unwrap();
    let (mut text, mut run) = (Text::new(Output::writer(writer, false)), Unattended(Style::default()));
    events.into_iter().for_each(|event| results.deliver(event, &mut run, &mut text).unwrap());
    drop(text);

    let mut printed = String::new();
    reader.read_to_string(&mut printed).unwrap();
    expect![[r#"
        CPU     ID                    FUNCTION:NAME
          3      7                           sell:a got 42


                      Shop.sell
                       10
    "#]]
    .assert_eq(&printed);
}
