//! The command line's grammar. `--help`, the manual page and the completions all come from it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use bstr::ByteSlice;
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, ValueHint};
use rdtrace::format::Format;
use rdtrace::{Error, LastField, Options, Result, Script, tools};

const PROGRAM: &str = "What to run";
const PROCESSES: &str = "What to trace";

/// The flags that ask for a script or a process.
const NOT_FOR_REPLAY: [&str; 14] = [
    "operands", "name", "script", "tool", "provider", "module", "function", "id", "command", "pid", "list", "check",
    "top", "listen",
];

const EXAMPLES: &str = "\
Examples:
  rdtrace -n 'hotspot*:::class-loaded { @[copyinstr(arg0)] = count(); }'
  rdtrace -n 'pid$target:libc:malloc:entry { @ = quantize(arg0); }' -c 'ls -l'
  rdtrace --tool java/gc-pauses -p 4121
  rdtrace -lv -p 4121
  rdtrace -p 4121    # with no program: a prompt";

/// Trace Linux programs with DTrace's D language, with no root, kernel module or eBPF
#[derive(Debug, Parser)]
#[command(name = "rdtrace", version, before_help = EXAMPLES, disable_help_flag = true, args_override_self = true)]
#[command(help_template = "{before-help}{usage-heading} {usage}\n\n{all-args}", allow_negative_numbers = true)]
#[command(next_help_heading = "Other flags", disable_version_flag = true)]
pub(super) struct Arguments {
    /// Values of the script's $1, $2 and so on; with -G, object files
    #[arg(value_name = "ARGUMENT", help_heading = PROGRAM)]
    pub operands: Vec<OsString>,

    /// Trace [[[provider:]module:]function:]name [/predicate/] [{actions}]
    #[arg(short = 'n', value_name = "CLAUSES", help_heading = PROGRAM)]
    name: Vec<OsString>,
    /// Run a script
    #[arg(short = 's', value_name = "FILE", value_hint = ValueHint::FilePath, help_heading = PROGRAM)]
    script: Vec<OsString>,
    /// Run a ready-made tool; --tools lists them
    #[arg(long, value_name = "NAME", help_heading = PROGRAM)]
    tool: Vec<OsString>,
    /// As -n, ending at the provider; -m ends at the module, -f at the function, and -i takes an id
    #[arg(short = 'P', value_name = "CLAUSES", help_heading = PROGRAM)]
    provider: Vec<OsString>,
    /// As -n, with descriptions that end at the module
    #[arg(short = 'm', value_name = "CLAUSES", hide_short_help = true, help_heading = PROGRAM)]
    module: Vec<OsString>,
    /// As -n, with descriptions that end at the function
    #[arg(short = 'f', value_name = "CLAUSES", hide_short_help = true, help_heading = PROGRAM)]
    function: Vec<OsString>,
    /// As -n, with probe ids that -l gives
    #[arg(short = 'i', value_name = "CLAUSES", hide_short_help = true, help_heading = PROGRAM)]
    id: Vec<OsString>,

    /// Start a command and trace it; without -c or -p, trace every process that matches
    #[arg(short = 'c', value_name = "COMMAND", value_hint = ValueHint::CommandString, help_heading = PROCESSES)]
    command: Vec<OsString>,
    /// Trace a running process and its descendants
    #[arg(short = 'p', value_parser = parse_pid, help_heading = PROCESSES)]
    pid: Vec<i32>,
    /// Allow descriptions that match nothing yet
    #[arg(short = 'Z', help_heading = PROCESSES)]
    zdefs: bool,

    /// List probes and exit; with -v, their arguments too
    #[arg(short = 'l')]
    pub list: bool,
    /// With -l, show each probe's arguments and when it fires
    #[arg(short = 'v', hide_short_help = true)]
    pub verbose: bool,
    /// Print only what the script asks for
    #[arg(short = 'q')]
    quiet: bool,
    /// Indent by entry and return
    #[arg(short = 'F')]
    flowindent: bool,
    /// Append the output to a file
    #[arg(short = 'o', value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write text, table, json, folded, flamegraph, trace, prometheus, jfr or pprof
    #[arg(long = "format", value_name = "NAME", hide_possible_values = true, conflicts_with = "list")]
    oformat: Option<Format>,
    /// Give again, in any format, runs that --format json has recorded; - is standard input
    #[arg(long, value_name = "FILE", num_args = 1.., value_hint = ValueHint::FilePath, conflicts_with_all = NOT_FOR_REPLAY)]
    pub replay: Vec<PathBuf>,
    /// Show the largest keys and their rates live
    #[arg(long, conflicts_with = "list")]
    pub top: bool,
    /// Serve the aggregations to Prometheus, as at 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS", conflicts_with = "list")]
    pub listen: Option<String>,
    /// Set an option, such as engine=breakpoint, strsize=16k or aggsortkey
    #[arg(short = 'x', value_name = "OPTION[=VALUE]")]
    option: Vec<String>,
    /// The same as -x bufsize=SIZE
    #[arg(short = 'b', value_name = "SIZE", hide_short_help = true)]
    bufsize: Option<String>,
    /// Allow system, raise, stop, copyout and freopen
    #[arg(short = 'w')]
    destructive: bool,
    /// Compile and match, then exit
    #[arg(short = 'e')]
    pub check: bool,
    /// Show the bytecode on standard error
    #[arg(short = 'S')]
    bytecode: bool,
    /// Run cpp on scripts, with -D NAME[=VALUE], -U NAME and -I FOLDER
    #[arg(short = 'C')]
    cpp: bool,
    /// Define a macro for cpp
    #[arg(short = 'D', value_name = "NAME[=VALUE]", hide_short_help = true)]
    define: Vec<String>,
    /// Undefine a macro for cpp
    #[arg(short = 'U', value_name = "NAME", hide_short_help = true)]
    undef: Vec<String>,
    /// Add a folder to cpp's search path
    #[arg(short = 'I', value_name = "FOLDER", value_hint = ValueHint::DirPath, hide_short_help = true)]
    incdir: Vec<String>,
    /// Have cpp print the files that it includes
    #[arg(short = 'H', hide_short_help = true)]
    cpphdrs: bool,
    /// The same as -x stdc=MODE
    #[arg(short = 'X', value_name = "MODE", hide_short_help = true)]
    stdc: Option<String>,
    /// Read the declarations and providers in a folder's .d files
    #[arg(short = 'L', value_name = "FOLDER", value_hint = ValueHint::DirPath)]
    libdir: Vec<String>,
    /// Write a header for the provider file given by -s
    #[arg(short = 'h', conflicts_with_all = ["object", "list", "check"], requires = "script")]
    pub header: bool,
    /// Write an object file for the provider file given by -s
    #[arg(short = 'G', conflicts_with_all = ["list", "check"], requires = "script")]
    pub object: bool,
    /// List the ready-made tools
    #[arg(long, hide_short_help = true)]
    pub tools: bool,
    /// Print completions for a shell
    #[arg(long, value_name = "SHELL", hide_short_help = true)]
    pub completions: Option<clap_complete::Shell>,
    /// Print the manual page, which has every flag
    #[arg(long)]
    pub man: bool,
    /// Print the version
    #[arg(short = 'V', long, action = ArgAction::Version)]
    version: Option<bool>,
    /// Print this help
    #[arg(long, action = ArgAction::HelpShort)]
    help: Option<bool>,

    #[arg(skip)]
    matches: ArgMatches,
}

/// A process to trace.
pub(super) enum Target {
    Command(Vec<OsString>),
    Pid(i32),
}

impl Arguments {
    /// Reads the process's arguments, or exits with status 2.
    pub fn read() -> Arguments {
        let mut words: Vec<OsString> = std::env::args_os().collect();
        if is_interpreter_line(&words) {
            let flags = words.remove(1);
            words.splice(1..1, flags.as_bytes().fields().map(|flag| OsString::from_vec(flag.into())));
        }
        // Build systems pass the data model beside -h and -G, where it cannot be a macro argument.
        if words.iter().any(|word| word == "-h" || word == "-G") {
            words.retain(|word| word != "-64" && word != "-32");
        }
        let matches = Arguments::command().try_get_matches_from(&words).unwrap_or_else(|error| {
            if matches!(&words[1..], [only] if only == "-h") {
                let _ = Arguments::command().print_help();
                std::process::exit(0);
            }
            error.exit()
        });
        let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        Arguments { matches, ..arguments }
    }

    /// The values of several flags, each with the flag's id, in the order in which they were given.
    fn in_order(&self, ids: &[&'static str]) -> Vec<(&'static str, OsString)> {
        let given = |&id| {
            let values = self.matches.get_raw(id).into_iter().flatten().map(move |value| (id, value.to_owned()));
            self.matches.indices_of(id).into_iter().flatten().zip(values)
        };
        let mut given: Vec<_> = ids.iter().flat_map(given).collect();
        given.sort_by_key(|&(index, _)| index);
        given.into_iter().map(|(_, value)| value).collect()
    }

    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.arguments = self.operands.iter().map(|operand| operand.to_string_lossy().into()).collect();
        // No one can read a flood on a terminal, so it must not hold a service to the terminal's pace.
        options.never_wait = self.output.is_none() && std::io::IsTerminal::is_terminal(&std::io::stdout());
        options.histogram_sums = self.listen.is_some();
        let flags = [
            ("zdefs", self.zdefs),
            ("quiet", self.quiet),
            ("flowindent", self.flowindent),
            ("destructive", self.destructive),
            ("verbose", self.bytecode),
            ("cpp", self.cpp),
            ("cpphdrs", self.cpphdrs),
        ];
        for (name, _) in flags.into_iter().filter(|flag| flag.1) {
            options.set(name, None)?;
        }
        let ids = ["option", "bufsize", "define", "undef", "incdir", "stdc", "libdir", "oformat"];
        for (id, value) in self.in_order(&ids) {
            match (id, &*value.to_string_lossy()) {
                ("option", setting) => match setting.split_once('=') {
                    Some((name, value)) => options.set(name, Some(value))?,
                    None => options.set(setting, None)?,
                },
                (name, value) => options.set(name, Some(value))?,
            }
        }
        Ok(options)
    }

    /// Each script, with what DTrace calls it when it says how many probes it matched.
    pub fn scripts(&self) -> Result<Vec<(String, Script)>> {
        let script = |(id, value): (&str, OsString)| {
            let text = value.to_string_lossy();
            let (flag, last_field) = match id {
                "script" => return Ok((format!("script '{text}'"), Script::read(&value)?)),
                "tool" => {
                    let tool = tools::find(&text).map_err(Error::Input)?;
                    return Ok((format!("tool '{}'", tool.name), Script::new(tool.name, tool.source)));
                }
                "provider" => ("-P", LastField::Provider),
                "module" => ("-m", LastField::Module),
                "function" => ("-f", LastField::Function),
                "id" => ("-i", LastField::Name),
                _ => ("-n", LastField::Name),
            };
            let title = format!("description '{}'", text.split(['{', '/', ';', '<']).next().unwrap_or_default());
            Ok((title, Script::new(flag, value.as_bytes()).ending_at(last_field)))
        };
        self.in_order(&["name", "script", "tool", "provider", "module", "function", "id"])
            .into_iter()
            .map(script)
            .collect()
    }

    pub fn targets(&self) -> Result<Vec<Target>> {
        let mut pids = self.pid.iter();
        let target = |(id, value): (&str, OsString)| match (id == "pid").then(|| pids.next()).flatten() {
            Some(&pid) => Ok(Target::Pid(pid)),
            None => match shlex::bytes::split(value.as_bytes()) {
                Some(words) => Ok(Target::Command(words.into_iter().map(OsString::from_vec).collect())),
                None => Err(Error::Input(format!("the command {} has an unclosed quote", value.display()))),
            },
        };
        self.in_order(&["command", "pid"]).into_iter().map(target).collect()
    }
}

fn parse_pid(text: &str) -> std::result::Result<i32, &'static str> {
    let pid = text.parse().ok().filter(|&pid| pid > 0);
    pid.ok_or("give one process id for each -p; `pgrep -n NAME` finds the newest process of that name")
}

/// Linux passes all the flags of a `#!` line as one argument, followed by the script.
fn is_interpreter_line(words: &[OsString]) -> bool {
    let [_, flags, script, ..] = words else { return false };
    let mut start = Vec::new();
    flags.as_bytes().iter().any(u8::is_ascii_whitespace)
        && std::path::Path::new(script).is_file()
        && File::open(script).and_then(|file| file.take(256).read_to_end(&mut start)).is_ok()
        && start
            .lines()
            .next()
            .is_some_and(|line| line.starts_with(b"#!") && line.contains_str(flags.as_bytes().trim()))
}
