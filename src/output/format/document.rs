//! The formats that show the aggregations as one whole, when tracing ends and at each checkpoint.

use std::io::{self, Write};

use super::aside::Aside;
use super::fit::{self, Outline};
use super::prometheus::Metrics;
use super::{Format, flame, pprof};
use crate::lang::tree::Aggregation;
use crate::output::{Action, Consumer, Firing, Message, Output, RunStart, Snapshot};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Folded,
    Flamegraph,
    Prometheus,
    Pprof,
}

pub(super) struct Document {
    out: Output,
    aside: Aside,
    kind: Kind,
    /// The id of the aggregation that a flame graph shows, once that is known.
    drawn: Option<u32>,
    metrics: Metrics,
    is_replay: bool,
}

impl Document {
    pub fn new(out: Output, kind: Kind, outline: &Outline) -> Document {
        let drawn = fit::drawn(outline.aggregations.iter()).map(|aggregation| aggregation.id);
        Document { out, aside: Aside::new(), kind, drawn, metrics: Metrics::default(), is_replay: false }
    }

    fn shows(&self) -> impl Fn(&Aggregation) -> bool + use<> {
        let Document { kind, drawn, .. } = *self;
        move |aggregation| match (kind, drawn) {
            (Kind::Prometheus, _) => true,
            (Kind::Pprof, _) | (_, None) => fit::is_profile(aggregation),
            (_, Some(id)) => aggregation.id == id,
        }
    }

    fn write(&mut self, results: Snapshot) -> io::Result<()> {
        let all = results.aggregations.iter().map(|aggregation| &aggregation.description);
        let format = match self.kind {
            Kind::Folded | Kind::Flamegraph => Format::Folded,
            Kind::Prometheus => Format::Prometheus,
            Kind::Pprof => Format::Pprof,
        };
        // A script has been checked beforehand, but a recording may not say at its start what it holds.
        let fit = Outline::of_results(all.clone().cloned().collect()).check(format);
        fit.map_err(|why| io::Error::other(format!("the format does not fit these results: {why}")))?;
        self.drawn = fit::drawn(all).map(|aggregation| aggregation.id);
        let notice = match (self.kind, self.drawn) {
            (Kind::Prometheus, _) => self.metrics.write(&mut self.out, results).map(|()| None)?,
            (Kind::Pprof, _) | (_, None) => pprof::write(&mut self.out, results).map(|()| None)?,
            (kind, Some(id)) => {
                let table = results.unsorted(&results.aggregations[id as usize]);
                flame::write(&mut self.out, &table, kind == Kind::Flamegraph)?
            }
        };
        self.out.flush()?;
        notice.map_or(Ok(()), |text| self.message(Message::Notice(text)))?;
        self.aside.finish(results, self.shows())
    }
}

impl Consumer for Document {
    fn run_starts(&mut self, start: &RunStart) -> io::Result<()> {
        self.is_replay = true;
        self.drawn = fit::drawn(start.aggregations.iter()).map(|aggregation| aggregation.id);
        Ok(())
    }

    fn action(&mut self, firing: &Firing, action: Action) -> io::Result<()> {
        match action {
            Action::Printa(printa)
                if self.kind != Kind::Prometheus && printa.table.aggregations().all(self.shows()) =>
            {
                Ok(())
            }
            _ => self.aside.action(firing, action),
        }
    }

    fn end(&mut self, _: &Firing) -> io::Result<()> {
        self.aside.end()
    }

    fn message(&mut self, message: Message) -> io::Result<()> {
        self.metrics.note(&message);
        self.aside.message(message)
    }

    fn idle(&mut self) -> io::Result<()> {
        self.aside.idle()
    }

    fn checkpoint(&mut self, results: Snapshot) -> io::Result<()> {
        if self.is_replay {
            return Ok(());
        } else if self.out.start_again()? {
            return self.write(results);
        }
        let why = "this format is one document, so it can be written before the end only to a file that -o names";
        self.message(Message::Notice(why.into()))
    }

    fn finish(&mut self, results: Snapshot) -> io::Result<()> {
        self.out.start_again()?;
        self.write(results)
    }
}
