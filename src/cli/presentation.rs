//! Turns `--format`, `-o`, `--top` and `--listen` into what receives a session's results.

use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use clap::ValueEnum;
use rdtrace::format::{Format, Outline, Output, say, terminal};
use rdtrace::{Error, Options, Result, Script, Session};

use super::arguments::{Arguments, Target};
use super::live::Live;
use super::screen::Screen;
use super::server::Server;

pub(super) struct Presentation<'a> {
    arguments: &'a Arguments,
    /// Standard output as it was given.
    stdout: File,
}

impl<'a> Presentation<'a> {
    /// Call it before the session is made. If a program is to read standard output, the commands of `-c` and `system`
    /// are given standard error in its place.
    pub fn new(arguments: &'a Arguments, options: &Options) -> Result<Presentation<'a>> {
        let presentation = Presentation { arguments, stdout: io::stdout().as_fd().try_clone_to_owned()?.into() };
        if presentation.format(options)?.is_for_programs() && arguments.output.is_none() && !arguments.list {
            nix::unistd::dup2_stdout(io::stderr()).map_err(io::Error::from)?;
        }
        Ok(presentation)
    }

    pub fn format(&self, options: &Options) -> Result<Format> {
        let Some(name) = options.format() else {
            return Ok(if self.arguments.top { Format::Table } else { Format::Text });
        };
        Format::from_str(name, true).map_err(|_| {
            let names = Format::value_variants().iter().filter_map(Format::to_possible_value);
            let names: Vec<_> = names.map(|name| format!("`{}`", name.get_name())).collect();
            Error::Option(format!("there is no output format `{name}`; use one of {}", names.join(", ")))
        })
    }

    /// Refuses a script that does not fit before a running process is attached. Its other errors are left for later.
    pub fn check_early(&self, session: &mut Session, targets: &[Target], scripts: &[(String, Script)]) -> Result<()> {
        let Arguments { top, listen, list, .. } = self.arguments;
        let pids = || targets.iter().filter_map(|target| if let &Target::Pid(pid) = target { Some(pid) } else { None });
        let may_refuse = *top || listen.is_some() || self.format(session.options())?.is_document();
        let attaches = targets.is_empty() || pids().next().is_some();
        if may_refuse
            && attaches
            && !list
            && let Ok((options, outline)) = session.preview(pids(), scripts.iter().map(|(_, script)| script))
        {
            self.check(&options, &outline)?;
        }
        Ok(())
    }

    /// Refuses a script that does not fit. Gives what the user should be told about one that does.
    pub fn check(&self, options: &Options, outline: &Outline) -> Result<Vec<String>> {
        let misfit = |what: &str, why| Error::Input(format!("{what} does not fit this script: {why}"));
        let format = self.format(options)?;
        let notes = outline.check(format);
        let notes =
            notes.map_err(|why| misfit(&format!("the format `{}`", options.format().unwrap_or_default()), why))?;
        if self.arguments.listen.is_some() {
            outline.check_metrics().map_err(|why| misfit("--listen", why))?;
        }
        if self.arguments.top {
            outline.check_aggregates().map_err(|why| misfit("--top", why))?;
        }
        if !self.arguments.check {
            self.check_destination(format)?;
            self.screen()?;
        }
        Ok(notes)
    }

    /// Refuses to put on a terminal what only another program can show.
    pub fn check_destination(&self, format: Format) -> Result<()> {
        let why = match format {
            _ if self.arguments.output.is_some() || !self.stdout.is_terminal() => return Ok(()),
            Format::Flamegraph => "a flame graph is a picture for a browser; add -o flame.svg",
            Format::Jfr => "a flight recording is not text; add -o recording.jfr",
            Format::Pprof => "a profile is not text; add -o profile.pb.gz",
            _ => return Ok(()),
        };
        Err(Error::Input(why.into()))
    }

    /// The file that the results will go to, if it exists already.
    pub fn existing_output(&self) -> Option<Metadata> {
        self.arguments.output.as_ref().map_or_else(|| self.stdout.metadata(), fs::metadata).ok()
    }

    /// Opens the destination. A document replaces the file of `-o`, and any other format is appended to it.
    pub fn output(self, format: Format) -> io::Result<Output> {
        match &self.arguments.output {
            Some(path) if format.is_document() => Output::create(path),
            Some(path) => Output::append(path),
            None => Ok(Output::file(self.stdout)),
        }
    }

    /// `--top` draws on standard output, or on standard error if that is where the terminal is.
    fn screen(&self) -> Result<Option<Screen>> {
        if !self.arguments.top {
            return Ok(None);
        }
        let shows_results = self.stdout.is_terminal() && self.arguments.output.is_none();
        let stderr = io::stderr();
        match [self.stdout.as_fd(), stderr.as_fd()].into_iter().find(|fd| fd.is_terminal() && !terminal::is_dumb()) {
            Some(fd) => Ok(Some(Screen::new(Output::file(fd.try_clone_to_owned()?.into()), shows_results))),
            None => Err(Error::Input(
                "--top needs a terminal to draw on; without one, use a clause such as `tick-1s { printa(@); }`".into(),
            )),
        }
    }

    /// Call it after the session is made, so that the commands that it starts do not inherit the socket.
    pub fn server(&self) -> Result<Option<Server>> {
        self.arguments.listen.as_deref().filter(|_| !self.arguments.check).map(Server::bind).transpose()
    }

    pub fn open(self, options: &Options, outline: &Outline, server: Option<Server>) -> Result<Live> {
        self.check(options, outline)?.into_iter().for_each(say);
        let (format, screen) = (self.format(options)?, self.screen()?);
        let shows_records = !format.is_document() && self.arguments.output.is_none();
        Ok(Live::new(format.consumer(self.output(format)?, outline), shows_records, screen, server))
    }
}
