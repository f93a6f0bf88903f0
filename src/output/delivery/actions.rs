//! Carries out the actions of a record: it shows some to the [`Consumer`], and applies others to the aggregations.

use std::io;

use bstr::ByteSlice;

use super::gathered::Gathered;
use super::run::Run;
use crate::events::RawValue;
use crate::lang::format::Format;
use crate::lang::tree::{Action as Code, Sink};
use crate::output::{Action, Consumer, Described, Firing, Object, Printa, Printf, Snapshot, Value, Wording};

pub(super) struct Actions<'a> {
    pub gathered: &'a mut Gathered,
    pub run: &'a mut dyn Run,
    pub consumer: &'a mut dyn Consumer,
}

impl Actions<'_> {
    fn notice(&mut self, text: String) -> io::Result<()> {
        self.gathered.reports.notice(text).map_or(Ok(()), |message| self.consumer.message(message))
    }

    /// Handles every action except `printf`. That one is so common that the caller does it, and saves this call.
    #[inline(never)]
    pub fn carry_out(&mut self, firing: &Firing, code: &Code, values: &[RawValue]) -> io::Result<()> {
        let number = self.gathered.symbols.number(values.last());
        if let Code::Printa { format: Some(format), aggregations } = code {
            self.name_addresses(format, aggregations);
        }
        let Gathered { aggregations, symbols, .. } = &mut *self.gathered;
        let value = |index: usize| values.get(index).map(|&value| symbols.resolve(value));
        let snapshot = Snapshot::new(aggregations, symbols, firing.style);
        let mut deliver = |action| self.consumer.action(firing, action);
        match (code, value(0)) {
            (Code::Trace(..), Some(value)) => deliver(Action::Trace(value))?,
            (Code::Printf { sink: Sink::System, format, .. }, _) => {
                deliver(Action::System(Printf { wording: Wording::Format(format), values, symbols }))?;
            }
            (Code::Printf { sink: Sink::Freopen, format, .. }, _) => {
                deliver(Action::Freopen(Printf { wording: Wording::Format(format), values, symbols }))?;
            }
            (Code::Printa { format, aggregations: ids }, _) => {
                let table = &snapshot.join(ids.iter().map(|&id| &aggregations[id as usize]).collect());
                self.consumer
                    .action(firing, Action::Printa(Printa { table, format: format.as_deref(), is_replayed: false }))?;
                if table.rows().len() > 0 {
                    ids.iter().for_each(|&id| aggregations[id as usize].printed = true);
                }
            }
            (Code::Print { shape, .. }, Some(Value::Bytes(bytes))) => {
                deliver(Action::Print(Object { described: Described::ByShape(shape), bytes }))?
            }
            (Code::Tracemem { shown, .. }, Some(Value::Bytes(bytes))) => {
                let shown = shown.as_ref().and_then(|_| bytes.get(..usize::try_from(number).ok()?));
                deliver(Action::Tracemem(shown.unwrap_or(bytes)))?;
            }
            (Code::Ftruncate, _) => deliver(Action::Ftruncate)?,
            (Code::Exit(_), _) => deliver(Action::Exit(number as i32))?,
            (&Code::Clear(id), _) => aggregations[id as usize].clear(),
            (&Code::Trunc { aggregation: id, .. }, _) => {
                let kept = snapshot.extremes(&aggregations[id as usize], number);
                aggregations[id as usize].retain(&kept);
            }
            (&Code::Normalize { aggregation: id, .. }, _) if number == 0 => {
                let name = &aggregations[id as usize].description.name;
                let notice = format!("normalize(@{name}, 0) would divide by zero, so the factor is left as it was");
                self.notice(notice)?;
            }
            (&Code::Normalize { aggregation: id, .. }, _) => aggregations[id as usize].normalize(number),
            (&Code::Denormalize(id), _) => aggregations[id as usize].normalize(1),
            (Code::Setopt { .. }, Some(Value::String(name))) => {
                let setting = value(1).map(|setting| setting.to_string());
                if let Err(error) = self.run.set_option(&name.to_str_lossy(), setting.as_deref()) {
                    self.notice(format!("setopt(): {error}"))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Looks up the integer keys that a `printa` shows with `%A`. One that cannot be named is shown as a number.
    fn name_addresses(&mut self, format: &Format, ids: &[u32]) {
        if format.conversions().all(|conversion| conversion.letter != b'A') {
            return;
        }
        let Gathered { aggregations, symbols, .. } = &mut *self.gathered;
        for address in
            ids.iter().flat_map(|&id| aggregations[id as usize].keys()).flat_map(|key| addresses(format, key))
        {
            if !symbols.addresses.contains_key(&address) {
                symbols.addresses.extend(self.run.symbolize(address).map(|frame| (address, frame)));
            }
        }
    }
}

/// The plain integers among `values` that the format shows with `%A`.
fn addresses<'a>(format: &Format, mut values: impl Iterator<Item = RawValue<'a>>) -> impl Iterator<Item = u64> {
    format.conversions().filter_map(move |conversion| {
        values.by_ref().take(conversion.stars()).for_each(drop);
        match (conversion.letter, (!conversion.aggregation).then(|| values.next())??) {
            (b'A', RawValue::Int(address, _)) => Some(address),
            _ => None,
        }
    })
}
