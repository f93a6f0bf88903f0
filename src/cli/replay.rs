//! `--replay`: recorded runs, given again in any format.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rdtrace::format::Outline;
use rdtrace::{Error, Options, Replay, Result};

use super::arguments::Arguments;
use super::presentation::Presentation;

pub(super) fn run(arguments: &Arguments, options: Options) -> Result<()> {
    let presentation = Presentation::new(arguments, &options)?;
    let format = presentation.format(&options)?;
    presentation.check_destination(format)?;
    let (mut replay, output) = (Replay::new(options), presentation.existing_output());
    for path in &arguments.replay {
        let is_stdin = path == Path::new("-");
        let input = if is_stdin {
            File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()
        } else {
            fs::metadata(path)
        };
        if input.ok().zip(output.as_ref()).is_some_and(|(input, output)| is_same_file(&input, output)) {
            return Err(Error::Input(format!(
                "the output would go into the recording {}; name another file",
                path.display()
            )));
        }
        if is_stdin { replay.add("standard input", io::stdin())? } else { replay.open(path)? }
    }
    replay.run(&mut *format.consumer(presentation.output(format)?, &Outline::default()))
}

fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    one.is_file() && (one.dev(), one.ino()) == (other.dev(), other.ino())
}
