//! Takes a script from text to bytecode.
//!
//! Each script is compiled against copies of the options and declarations, which replace the session's only when every
//! stage has succeeded.

use std::path::PathBuf;

use super::clause::aggregations_in;
use super::targets::{Targets, to_probe};
use super::{Clause, Error, Options, Result, Script, Session};
use crate::compile::{self, Compiler};
use crate::events::ClauseSchema;
use crate::lang::tree::{self, Description, Program};
use crate::lang::{self, Context, Diagnostic, Diagnostics, Environment, Settings, Source};
use crate::probe::catalogue::Signature;

/// What scripts and libraries have declared.
#[derive(Clone, Default)]
pub(super) struct Declared {
    pub environment: Environment,
    /// From `provider` definitions.
    pub signatures: Vec<Signature>,
    /// How many of the `libdir` folders have been read.
    libdirs: usize,
}

/// A script on its way in.
pub(super) struct Draft {
    pub source: Source,
    pub options: Options,
    pub declared: Declared,
    pub compiler: Compiler,
    pub clauses: Vec<Clause>,
}

impl Draft {
    pub(super) fn error(&self, errors: Vec<Diagnostic>) -> Error {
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
        self.options.set_in_script(name, value).map_err(|error| error.to_string())
    }

    fn settings(&self) -> Settings {
        let options = &self.options;
        let program = if self.script.is_file { self.script.source.name() } else { "rdtrace" };
        let default = options.defaultarg.as_ref().filter(|_| options.arguments.is_empty());
        Settings {
            macro_arguments: [program.into()]
                .into_iter()
                .chain(options.arguments.iter().chain(default).cloned())
                .collect(),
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
            scratchsize: options.scratchsize.unwrap_or(Settings::default().scratchsize),
            ustackframes: options.ustackframes,
            jstackframes: options.jstackframes,
        }
    }

    fn arguments(&mut self, description: &Description) -> std::result::Result<Vec<lang::ProbeArguments>, String> {
        self.targets.arguments(&to_probe(description), self.signatures)
    }

    fn held(
        &mut self,
        description: &Description,
        path: &[lang::Step],
    ) -> Option<std::result::Result<lang::Held, String>> {
        self.targets.held(&to_probe(description), path)
    }

    fn variable(
        &mut self,
        description: &Description,
        selector: &crate::vm::Selector,
    ) -> Option<std::result::Result<lang::Typed, lang::Untyped>> {
        self.targets.variable(&to_probe(description), selector)
    }

    fn scoped(
        &mut self,
        module: &str,
        name: &str,
        sought: lang::Sought,
    ) -> Option<std::result::Result<lang::Scoped, String>> {
        self.targets.scoped(module, name, sought)
    }

    fn has_provider(&mut self, name: &str) -> bool {
        self.options.zdefs && !self.is_library || self.targets.has_provider(name, self.signatures)
    }
}

pub(super) fn unmatched(description: &Description, hint: Option<String>) -> Diagnostic {
    Diagnostic::new("D_PDESC_ZERO", description.span, format!("`{}` does not match any probes", description.text))
        .help(hint)
}

impl Session {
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
    pub(super) fn open(&mut self, script: &Script) -> Result<Draft> {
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
                let mut program = match self.parse(&mut draft, &Script::read(file)?, true, Environment::check) {
                    // As in DTrace, a library for something that is not here is left out.
                    Err(Error::Script { diagnostics, .. })
                        if diagnostics.tags().any(|tag| tag == "D_PRAGMA_DEPEND") =>
                    {
                        continue;
                    }
                    other => other?,
                };
                // A folder of provider files may hold scripts too.
                program.clauses.clear();
                self.generate(&mut draft, program)?;
            }
            draft.declared.libdirs += 1;
        }
        Ok(draft)
    }

    pub(super) fn parse<T>(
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

    pub(super) fn generate(&mut self, draft: &mut Draft, program: Program) -> Result<()> {
        for provider in &program.providers {
            let declared = provider.probes.iter().map(|probe| Signature::declared(&provider.name, probe));
            draft.declared.signatures.extend(declared);
        }
        let defaults = compile::Options::default();
        let options = compile::Options {
            scratchsize: draft.options.scratchsize.unwrap_or(defaults.scratchsize),
            nspec: draft.options.nspec.unwrap_or(defaults.nspec),
            histogram_sums: draft.options.sums_histograms(),
            hideruntime: draft.options.hideruntime,
            stacklines: draft.options.stacklines,
        };
        for mut clause in program.clauses {
            for description in &mut clause.descriptions {
                if let Some(id) = description.id.take() {
                    let probe = self.probes()?.into_iter().find(|listed| listed.probe.id == id);
                    let hint = || draft.error(vec![unmatched(description, Some("`rdtrace -l` gives the ids".into()))]);
                    let crate::events::ProbeInfo { provider, module, function, name, .. } =
                        probe.ok_or_else(hint)?.probe;
                    *description = Description { provider, module, function, name, ..description.clone() };
                }
            }
            let id = (self.clauses.len() + draft.clauses.len()) as u32;
            let hides = clause.descriptions.iter().any(|description| to_probe(description).hides_runtime());
            let options = compile::Options { hideruntime: options.hideruntime || hides, ..options };
            let compiled = draft.compiler.clause(id, &clause, draft.declared.environment.aggregations(), &options);
            let compile::Compiled { code, layout } = compiled.map_err(|error| draft.error(vec![error]))?;
            let tree::CheckedClause { descriptions, body, floats, fetches, is_optional, tool, strsize, span, .. } =
                clause;
            draft.clauses.push(Clause {
                id,
                probes: 0,
                hint: None,
                schema: ClauseSchema { layout, strsize, is_expression: false, source: draft.source.clone(), span },
                aggregations: aggregations_in(&body),
                code,
                descriptions,
                floats,
                fetches,
                is_optional,
                tool,
                is_deleted: false,
            });
        }
        Ok(())
    }

    pub(super) fn commit(&mut self, draft: Draft) {
        let schemas = draft.clauses.iter().map(|clause| clause.schema.clone());
        self.results.extend(schemas, draft.declared.environment.aggregations(), draft.options.sums_histograms());
        self.clauses.extend(draft.clauses);
        (self.options, self.declared, self.compiler) = (draft.options, draft.declared, draft.compiler);
    }
}
