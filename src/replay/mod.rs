//! Gives recorded runs again, in any format, from the JSON that they wrote. No process, script or privilege is needed.
//!
//! Lines are read one at a time and become the same calls of a [`Consumer`] as in the live run. Only aggregations and the
//! records of `END` are kept, so that those of several runs can be added up. A recording is as untrusted as a target: a
//! line that does not fit is reported and left out, and nothing in one can run a command or name a file.

#![forbid(unsafe_code)]

mod buckets;
mod endings;
mod input;
mod lines;
mod player;
mod reader;
mod table;
mod totals;
mod values;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bstr::ByteSlice;

use self::input::{Input, Line, unreadable};
use self::player::Failure;
use self::reader::Reader;
use crate::output::{Consumer, Message, Snapshot};
use crate::session::{Error, Options, Result};

/// How every run starts. A run that was appended to a file that had been cut short starts in the middle of a line.
const RUN_START: &str = "{\"type\":\"version\"";

/// Reads what `--format json` wrote. The aggregations of all the runs are added up.
pub struct Replay {
    inputs: Vec<Input>,
    reader: Reader,
}

impl Replay {
    /// The options that bear on output, such as `quiet` and `aggsortkey`, are set over the recorded ones.
    pub fn new(options: Options) -> Replay {
        Replay { inputs: Vec::new(), reader: Reader::new(options) }
    }

    /// Adds a file. It fails if the file cannot be read or is no recording.
    pub fn open(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (path, name) = (path.as_ref(), &path.as_ref().display().to_string());
        let file = File::open(path).map_err(|error| unreadable(name, error))?;
        self.inputs.push(Input::new(name, file, path.is_file().then(|| path.into()))?);
        Ok(())
    }

    /// Adds any stream. `name` is what messages call it.
    pub fn add(&mut self, name: &str, stream: impl Read + 'static) -> Result<()> {
        self.inputs.push(Input::new(name, stream, None)?);
        Ok(())
    }

    /// Delivers the records of each input in turn, and then the aggregations. What is cut short or damaged is left out,
    /// and a [`Message::Notice`] says so.
    pub fn run(&mut self, consumer: &mut dyn Consumer) -> Result<()> {
        std::mem::take(&mut self.inputs).into_iter().try_for_each(|input| self.read(input, consumer))?;
        let finished = self.reader.finish(consumer);
        damage("the recording", finished).map(drop)
    }

    /// The sums of the aggregations, after [`run`](Self::run).
    pub fn aggregations(&self) -> Snapshot<'_> {
        self.reader.snapshot()
    }

    fn read(&mut self, input: Input, consumer: &mut dyn Consumer) -> Result<()> {
        let (name, reader) = (input.name.clone(), &mut self.reader);
        let (mut is_empty, mut is_cut, mut damaged, mut first_damage) = (true, false, 0, None);
        input.each_line(|Line { text: line, number, has_end, may_wait }| {
            is_empty = false;
            let mut take = |line| {
                let text = str::from_utf8(line).map_err(|_| Failure::Damaged("it is not UTF-8".into()));
                damage(&name, text.and_then(|text| reader.line(text, consumer)))
            };
            match (take(line)?, has_end) {
                (None, _) => {}
                (Some(_), false) => is_cut = true,
                (Some(why), true) => match line.rfind(RUN_START).filter(|&at| at > 0) {
                    Some(at) if take(&line[at..])?.is_none() => is_cut = true,
                    _ => {
                        damaged += 1;
                        first_damage.get_or_insert(format!("line {number}: {why}"));
                    }
                },
            }
            if may_wait {
                consumer.idle()?;
            }
            Ok(())
        })?;
        if let Some(why) = damage(&name, reader.end_run(false, consumer))? {
            damaged += 1;
            first_damage.get_or_insert(why);
        }
        let notices = [
            is_empty.then(|| format!("{name} is empty")),
            first_damage.map(|first| format!("{name} has damaged lines, which are left out: {damaged} in all, the first at {first}")),
            (std::mem::take(&mut reader.has_cut_run) || is_cut).then(|| format!("{name} is cut short: a run in it stops before its end, so the results hold only what was written by then")),
        ];
        Ok(notices.into_iter().flatten().try_for_each(|text| reader.say(Message::Notice(text), consumer))?)
    }
}

/// Parts the damage that reading can go on after from the errors that end it.
fn damage(name: &str, result: std::result::Result<(), Failure>) -> Result<Option<String>> {
    match result {
        Ok(()) => Ok(None),
        Err(Failure::Damaged(why)) => Ok(Some(why)),
        Err(Failure::Output(error)) => Err(Error::Output(error)),
        Err(Failure::Refused(why)) => Err(Error::Input(format!("cannot replay {name}: {why}"))),
    }
}
