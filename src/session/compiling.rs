//! Takes a script from text to enabled clauses.
//!
//! Each script is compiled against copies of the options and declarations, which replace the session's only when every
//! stage has succeeded.

use std::path::PathBuf;

use super::targets::{Targets, to_probe};
use super::{Error, Listed, Options, Result, Script, Session, config, prepare, saving};
use crate::compile::{self, Compiler, Layout};
use crate::lang::tree::{self, Description, Program};
use crate::lang::{self, Context, Diagnostic, Diagnostics, Environment, Input, Settings, Source, Span};
use crate::output::Aggregation;
use crate::probe::catalogue::Signature;
use crate::{tracer, vm};

/// What scripts and libraries have declared.
#[derive(Clone, Default)]
pub(super) struct Declared {
    pub environment: Environment,
    /// From `provider` definitions.
    signatures: Vec<Signature>,
    /// How many of the `libdir` folders have been read.
    libdirs: usize,
}

/// A clause of a script that was added.
#[derive(Debug)]
pub struct Clause {
    /// Counts from 0 through the session. Clauses on one probe run in this order.
    pub id: u32,
    /// How many probes it matched when it was added.
    pub probes: usize,
    /// If a description had no probe when it was added: why, and what would match.
    pub hint: Option<String>,
    /// Whether it stands for an expression, whose value is shown bare.
    pub(super) is_expression: bool,
    pub(super) layout: Layout,
    pub(super) strsize: u32,
    pub(super) code: vm::Clause,
    pub(super) descriptions: Vec<Description>,
    source: Source,
    pub(super) span: Span,
    pub(super) is_deleted: bool,
}

impl Clause {
    /// The clause as it was written.
    pub fn text(&self) -> String {
        self.source.text(self.span).into()
    }

    /// Its bytecode, one instruction to a line.
    pub fn bytecode(&self) -> String {
        self.code.to_string()
    }

    /// Whether it can print anything before tracing ends.
    pub fn prints_while_tracing(&self) -> bool {
        let prints = |recorded: &compile::Recorded| !matches!(recorded.action, tree::Action::Exit(_));
        self.layout.actions.iter().any(prints)
            && self.descriptions.iter().any(|it| !["END", "ERROR"].contains(&&*it.name))
    }

    pub(super) fn location(&self) -> String {
        self.source.location(self.span)
    }
}

/// What a script added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Added {
    /// The ids of its clauses.
    pub clauses: std::ops::Range<u32>,
    /// How many probes they matched, each counted once for each description.
    pub probes: usize,
    /// Whether a description has no probe yet, but may get one from a library or process that comes later.
    pub pending: bool,
}

/// What a line typed at a prompt turned out to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entered {
    /// Clauses or declarations, which have been added.
    Script(Added),
    /// An expression. Once the session has started, its value arrives as a record.
    Expression,
    /// The name of an aggregation, without its `@`.
    Aggregation(String),
}

/// A script on its way in.
pub(super) struct Draft {
    source: Source,
    pub options: Options,
    pub declared: Declared,
    pub compiler: Compiler,
    pub clauses: Vec<Clause>,
}

impl Draft {
    fn error(&self, errors: Vec<Diagnostic>) -> Error {
        self.options.script_error(Diagnostics { source: self.source.clone(), errors })
    }
}

/// The session, as the checker sees it.
struct Surroundings<'a> {
    options: &'a mut Options,
    targets: &'a mut Targets,
    signatures: &'a [Signature],
    script: &'a Script,
    is_library: bool,
}

impl Context for Surroundings<'_> {
    fn set_option(&mut self, name: &str, value: Option<&str>) -> std::result::Result<(), String> {
        self.options.set(name, value).map_err(|error| error.to_string())
    }

    fn settings(&self) -> Settings {
        let options = &self.options;
        let program = if self.script.is_file { self.script.source.name() } else { "rdtrace" };
        Settings {
            macro_arguments: [program.into()].into_iter().chain(options.arguments.iter().cloned()).collect(),
            target: self.targets.first(),
            last_field: self.script.last_field,
            // The option does not count the NUL.
            strsize: options.strsize.map_or(Settings::default().strsize, |size| size + 1),
            defaultargs: options.defaultargs,
            destructive: options.destructive,
            allow_empty: options.empty || self.is_library,
            foreign_types: self.is_library,
            script_file: self.script.is_file,
            library: self.is_library,
            pspec: options.pspec,
            scratchsize: options.scratchsize.map(u64::from),
        }
    }

    fn arguments(&mut self, description: &Description) -> std::result::Result<Vec<lang::Argument>, String> {
        self.targets.arguments(&to_probe(description), self.signatures)
    }
}

fn unmatched(description: &Description, hint: Option<String>) -> Diagnostic {
    Diagnostic::new("D_PDESC_ZERO", description.span, format!("`{}` does not match any probes", description.text))
        .help(hint)
}

impl Session {
    /// Compiles a script and enables its clauses, before tracing starts or during it. Variables, types and aggregations
    /// carry over from earlier scripts.
    pub fn add(&mut self, script: &Script) -> Result<Added> {
        let draft = self.draft(script)?;
        self.enable(draft)
    }

    /// As [`add`](Self::add), but the text may also be an expression or the name of an aggregation.
    pub fn enter(&mut self, script: &Script) -> Result<Entered> {
        let mut draft = self.open(script)?;
        match self.parse(&mut draft, script, false, Environment::check_input)? {
            Input::Aggregation(id) => {
                Ok(Entered::Aggregation(self.results.aggregations[id as usize].description.name.clone()))
            }
            Input::Program(program) => {
                self.generate(&mut draft, program)?;
                self.enable(draft).map(Entered::Script)
            }
            Input::Expression(program) => {
                self.generate(&mut draft, program)?;
                draft.clauses.iter_mut().for_each(|clause| clause.is_expression = true);
                let added = self.enable(draft)?;
                added.clauses.for_each(|id| self.clauses[id as usize].is_deleted = true);
                Ok(Entered::Expression)
            }
        }
    }

    /// Compiles a script and keeps its declarations, but enables nothing and stops no process. Gives its clauses, and the
    /// probes that they match.
    pub fn inspect(&mut self, script: &Script) -> Result<(Vec<Clause>, Vec<Listed>)> {
        let mut draft = self.draft(script)?;
        let descriptions: Vec<_> = draft.clauses.iter().flat_map(|clause| &clause.descriptions).collect();
        let (mut listed, mut errors) = (Vec::new(), Vec::new());
        let found = self
            .targets
            .list(&descriptions.iter().map(|it| to_probe(it)).collect::<Vec<_>>(), &draft.declared.signatures)?;
        for (description, found) in descriptions.into_iter().zip(found) {
            match found {
                Ok(probes) => listed.extend(probes),
                Err(_) if draft.options.zdefs => {}
                Err(hint) => errors.push(unmatched(description, Some(hint))),
            }
        }
        if !errors.is_empty() {
            return Err(draft.error(errors));
        }
        let clauses = std::mem::take(&mut draft.clauses);
        self.commit(draft);
        Ok((clauses, listed))
    }

    /// Every probe of the named processes or, with none, of every process that the user may read. No process is stopped.
    pub fn probes(&mut self) -> Result<Vec<Listed>> {
        self.targets.drop_survey();
        Ok(self
            .targets
            .list(&[Default::default()], &self.declared.signatures)?
            .into_iter()
            .flatten()
            .flatten()
            .collect())
    }

    /// The clauses that are enabled.
    pub fn clauses(&self) -> impl Iterator<Item = &Clause> {
        self.clauses.iter().filter(|clause| !clause.is_deleted)
    }

    /// Disables a clause. What it has gathered stays.
    pub fn delete(&mut self, id: u32) -> Result<()> {
        self.delete_all(&[id])
    }

    /// Disables several clauses at one moment.
    pub fn delete_all(&mut self, ids: &[u32]) -> Result<()> {
        if let Some(id) = ids.iter().find(|&&id| self.clauses.get(id as usize).is_none_or(|clause| clause.is_deleted)) {
            return Err(Error::Input(format!("there is no clause {id}")));
        }
        self.tracer.disable(ids)?;
        ids.iter().for_each(|&id| self.clauses[id as usize].is_deleted = true);
        Ok(())
    }

    /// Every name that an expression may use now, such as `strlen(`, `pid`, `self->x` and `@a`.
    pub fn names(&self) -> Vec<String> {
        self.declared.environment.names()
    }

    /// Fails if a macro argument has been used by no script, unless `argref` is set.
    pub fn check_arguments(&self) -> Result<()> {
        let arguments = &self.options.arguments;
        match self.declared.environment.unused_argument(arguments.len() + 1).filter(|_| !self.options.argref) {
            Some(index) => Err(self.options.tagged(
                "D_MACRO_UNUSED",
                format!(
                    "extraneous argument '{}' (${index} is not referenced); use it in the script, or pass -x argref. \
                     A command to trace follows -c, in quotes",
                    arguments[index - 1]
                ),
            )),
            None => Ok(()),
        }
    }

    /// Compiles a script as a new session would, and keeps nothing.
    pub(super) fn check_alone(&mut self, script: &Script) -> Result<()> {
        let kept = (std::mem::take(&mut self.declared), std::mem::take(&mut self.compiler));
        let checked = self.draft(script).map(drop);
        (self.declared, self.compiler) = kept;
        checked
    }

    pub(super) fn draft(&mut self, script: &Script) -> Result<Draft> {
        let mut draft = self.open(script)?;
        let program = self.parse(&mut draft, script, false, Environment::check)?;
        self.generate(&mut draft, program)?;
        Ok(draft)
    }

    /// A draft that holds the libraries' declarations.
    fn open(&mut self, script: &Script) -> Result<Draft> {
        self.targets.drop_survey();
        let mut draft = Draft {
            source: script.source.clone(),
            options: self.options.clone(),
            declared: self.declared.clone(),
            compiler: self.compiler.clone(),
            clauses: Vec::new(),
        };
        while let Some(folder) = draft.options.libdirs.get(draft.declared.libdirs) {
            let unreadable =
                |error| Error::Input(format!("cannot read the library folder {}: {error}", folder.display()));
            let mut files: Vec<PathBuf> =
                folder.read_dir().map_err(unreadable)?.flatten().map(|file| file.path()).collect();
            files.sort();
            for file in files.iter().filter(|file| file.extension().is_some_and(|end| end == "d")) {
                let mut program = self.parse(&mut draft, &Script::read(file)?, true, Environment::check)?;
                // A folder of provider files may hold scripts too.
                program.clauses.clear();
                self.generate(&mut draft, program)?;
            }
            draft.declared.libdirs += 1;
        }
        Ok(draft)
    }

    fn parse<T>(
        &mut self,
        draft: &mut Draft,
        script: &Script,
        is_library: bool,
        check: impl FnOnce(&mut Environment, &Source, &mut dyn Context) -> std::result::Result<T, Diagnostics>,
    ) -> Result<T> {
        draft.source = script.source(&draft.options)?;
        let Declared { environment, signatures, .. } = &mut draft.declared;
        let (options, targets) = (&mut draft.options, &mut self.targets);
        let checked =
            check(environment, &draft.source, &mut Surroundings { options, targets, signatures, script, is_library });
        checked.map_err(|diagnostics| draft.error(diagnostics.errors))
    }

    fn generate(&mut self, draft: &mut Draft, program: Program) -> Result<()> {
        for provider in &program.providers {
            let declared = provider.probes.iter().map(|probe| Signature::declared(&provider.name, probe));
            draft.declared.signatures.extend(declared);
        }
        let defaults = compile::Options::default();
        let options = compile::Options {
            scratchsize: draft.options.scratchsize.unwrap_or(defaults.scratchsize),
            nspec: draft.options.nspec.unwrap_or(defaults.nspec),
        };
        for mut clause in program.clauses {
            prepare::clause(&mut clause, &draft.options);
            for description in &mut clause.descriptions {
                if let Some(id) = description.id.take() {
                    let probe = self.probes()?.into_iter().find(|listed| listed.probe.id == id);
                    let hint = || draft.error(vec![unmatched(description, Some("`rdtrace -l` gives the ids".into()))]);
                    let tracer::ProbeInfo { provider, module, function, name, .. } = probe.ok_or_else(hint)?.probe;
                    *description = Description { provider, module, function, name, ..description.clone() };
                }
            }
            let id = (self.clauses.len() + draft.clauses.len()) as u32;
            let compiled = draft.compiler.clause(id, &clause, draft.declared.environment.aggregations(), &options);
            let compile::Compiled { code, layout } = compiled.map_err(|error| draft.error(vec![error]))?;
            let tree::Clause { descriptions, strsize, span, .. } = clause;
            let source = draft.source.clone();
            draft.clauses.push(Clause {
                id,
                probes: 0,
                hint: None,
                is_expression: false,
                layout,
                strsize,
                code,
                descriptions,
                source,
                span,
                is_deleted: false,
            });
        }
        Ok(())
    }

    fn enable(&mut self, mut draft: Draft) -> Result<Added> {
        let for_tracer = |clause: &Clause| tracer::Clause {
            id: clause.id,
            descriptions: clause.descriptions.iter().map(to_probe).collect(),
            code: clause.code.clone(),
        };
        self.tracer.configure(config(&draft.options, self.targets.is_system_wide()))?;
        if !draft.declared.signatures.is_empty() {
            self.tracer.declare(draft.declared.signatures.clone())?;
        }
        let matches = self.tracer.enable(draft.clauses.iter().map(for_tracer).collect())?;

        let first = self.clauses.len() as u32;
        let mut added = Added { clauses: first..first + draft.clauses.len() as u32, probes: 0, pending: false };
        let mut errors = Vec::new();
        for found in matches {
            let clause = &mut draft.clauses[(found.clause - first) as usize];
            clause.probes += found.probes;
            added.probes += found.probes;
            added.pending |= found.probes == 0;
            clause.hint = clause.hint.take().or(found.hint.clone());
            if found.probes == 0 && !found.pending && !draft.options.zdefs {
                errors.push(unmatched(&clause.descriptions[found.description], found.hint));
            }
        }
        if !errors.is_empty() {
            return Err(draft.error(errors));
        }
        let declares = draft.declared.environment.name_count() > self.declared.environment.name_count();
        self.inputs.push(saving::Input { source: draft.source.clone(), clauses: added.clauses.clone(), declares });
        self.commit(draft);
        Ok(added)
    }

    fn commit(&mut self, draft: Draft) {
        let aggregations = &mut self.results.aggregations;
        let new = &draft.declared.environment.aggregations()[aggregations.len()..];
        aggregations.extend(new.iter().cloned().map(Aggregation::new));
        self.clauses.extend(draft.clauses);
        (self.options, self.declared, self.compiler) = (draft.options, draft.declared, draft.compiler);
    }
}
