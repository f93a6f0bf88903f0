//! Macro variables and arguments: `$target`, `$1`, `$$1`.

use std::collections::BTreeSet;

use nix::unistd;

use super::lexeme::is_word_byte;
use crate::lang::context::Settings;
use crate::lang::diagnostic::{Diagnostic, suggest};
use crate::lang::source::Span;

const VARIABLES: [&str; 11] =
    ["egid", "euid", "gid", "pgid", "pid", "ppid", "projid", "sid", "target", "taskid", "uid"];

pub struct Macros<'a> {
    pub settings: &'a Settings,
    /// The arguments that have been asked for.
    pub used: BTreeSet<usize>,
}

impl Macros<'_> {
    /// The text that `written`, with its one or two `$`, stands for.
    pub fn value(&mut self, written: &str, span: Span) -> Result<String, Diagnostic> {
        let name = written.trim_start_matches('$');
        let undefined =
            |what: &str| Diagnostic::new("D_MACRO_UNDEF", span, format!("macro {what} `{written}` is not defined"));
        if name.bytes().all(|byte| byte.is_ascii_digit()) {
            let too_large = |_| Diagnostic::new("D_MACRO_OFLOW", span, format!("`{written}` is too large a number"));
            let index = name.parse::<u32>().map_err(too_large)? as usize;
            self.used.insert(index);
            return match self.settings.macro_arguments.get(index) {
                Some(value) => Ok(value.clone()),
                None if self.settings.defaultargs => Ok(if written.starts_with("$$") { "" } else { "0" }.into()),
                None => Err(undefined("argument").remedy("give it after the options, or set `-x defaultargs`")),
            };
        }
        let value: i64 = match name {
            "target" => {
                let unset = || undefined("variable").remedy("name a process with `-p PID` or `-c COMMAND`");
                self.settings.target.ok_or_else(unset)?.into()
            }
            "egid" => unistd::getegid().as_raw().into(),
            "euid" => unistd::geteuid().as_raw().into(),
            "gid" => unistd::getgid().as_raw().into(),
            "uid" => unistd::getuid().as_raw().into(),
            "pid" => unistd::getpid().as_raw().into(),
            "ppid" => unistd::getppid().as_raw().into(),
            "pgid" => unistd::getpgrp().as_raw().into(),
            "sid" => unistd::getsid(None).map_or(0, |sid| sid.as_raw()).into(),
            // Linux has neither projects nor tasks.
            "projid" | "taskid" => 0,
            _ => return Err(undefined("variable").help(suggest(written, VARIABLES.map(|name| format!("${name}"))))),
        };
        Ok(value.to_string())
    }

    /// A probe description with each macro replaced, except within quotes.
    pub fn expand(&mut self, description: &str, span: Span) -> Result<String, Diagnostic> {
        let expand =
            |(part, is_quoted): (&str, bool)| if is_quoted { Ok(part.into()) } else { self.replace(part, span) };
        super::quoting::parts(description).map(expand).collect()
    }

    fn replace(&mut self, mut description: &str, span: Span) -> Result<String, Diagnostic> {
        let mut expanded = String::new();
        while let Some(dollar) = description.find('$') {
            let (before, rest) = description.split_at(dollar);
            let name = rest.strip_prefix("$$").unwrap_or(&rest[1..]);
            let numbered = name.starts_with(|c: char| c.is_ascii_digit());
            let length =
                name.bytes().take_while(|b| if numbered { b.is_ascii_digit() } else { is_word_byte(*b) }).count();
            let (written, after) = rest.split_at(rest.len() - name.len() + length);
            let so_far = format!("{expanded}{before}");
            let is_in_name = so_far.contains(':') && !so_far.ends_with(':');
            match before.strip_suffix('\\') {
                Some(before) => expanded += &format!("{before}{written}"),
                // No macro starts with a capital, and the name of a nested Java class does.
                None if length == 0 || is_in_name && name.starts_with(char::is_uppercase) => {
                    expanded += &format!("{before}{written}")
                }
                None => {
                    let quote = |error: Diagnostic| match is_in_name {
                        true => error.remedy("if the `$` is part of a name, put that name in double quotes"),
                        false => error,
                    };
                    expanded += &format!("{before}{}", self.value(written, span).map_err(quote)?);
                }
            }
            description = after;
        }
        Ok(expanded + description)
    }
}
