//! What rdtrace brings to a program's own build: the headers and object files of `-h` and `-G`.
//!
//! Everything generated holds standard SDT notes, so that other tracers see the probes too, and the probes'
//! signatures, so that `args[]` needs no other file. Semaphores are weak and hidden wherever they are defined: a header
//! works without `-G`, and any number of generated files link together.

#![forbid(unsafe_code)]

mod c_header;
mod definition;
mod object_file;
mod rust_module;
mod site;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::arch::elf::NAME;
use crate::lang::{Diagnostics, Environment, Settings, Source};
use crate::session::{self, Options, Script};

/// Why nothing was generated.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{}", .0.render(false, false).trim_end())]
    Definition(Diagnostics),
    #[error("-h takes no operands, but got {}: object files belong to -G, and the provider file follows -s", .0.display())]
    OperandOfHeader(PathBuf),
    #[error("cannot read {}: {source}", .path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}", .path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} is an input too: name another output with -o", .0.display())]
    OutputIsInput(PathBuf),
    #[error("{} is not an {NAME} object file: -G takes what `cc -c` writes", .0.display())]
    NotAnObject(PathBuf),
    #[error("{} calls {symbol}, but no provider file declares that probe: add it, or its file with -s", .path.display())]
    UndeclaredProbe { path: PathBuf, symbol: String },
    #[error(
        "the objects call {symbol} with a `{c_type}`, whose size is not known: give it a typedef in the provider file"
    )]
    UnknownSize { symbol: String, c_type: String },
}

/// What to generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// `-h`: a header for C and C++, or a Rust module if the output's name ends in `.rs`.
    Header,
    /// `-G`: an object file to link with the given ones.
    Object,
}

/// Checks provider files and writes `product` to `output`, or else to the file in the current folder that is named after
/// the only provider file. `options` say how to preprocess them. The `objects` are read, never changed.
pub fn generate<'a>(
    product: Product,
    files: impl IntoIterator<Item = &'a Script>,
    options: &Options,
    objects: &[PathBuf],
    output: Option<&Path>,
) -> session::Result<()> {
    let sources = files.into_iter().map(|file| file.source(options)).collect::<session::Result<Vec<_>>>()?;
    write(product, &sources, objects, output).map_err(|error| match error {
        Error::Definition(diagnostics) => options.script_error(diagnostics),
        other => session::Error::Input(other.to_string()),
    })
}

fn write(product: Product, sources: &[Source], objects: &[PathBuf], output: Option<&Path>) -> Result<(), Error> {
    if let (Product::Header, [operand, ..]) = (product, objects) {
        return Err(Error::OperandOfHeader(operand.clone()));
    }
    let mut environment = Environment::default();
    let mut settings = Settings { allow_empty: true, foreign_types: true, ..Settings::default() };
    let mut probes = Vec::new();
    for source in sources {
        let program = environment.check(source, &mut settings).map_err(Error::Definition)?;
        definition::collect(&program.providers, &mut probes)
            .map_err(|errors| Error::Definition(Diagnostics { source: source.clone(), errors }))?;
    }

    let path = output.map_or_else(|| default_output(product, sources), PathBuf::from);
    let mut inputs = sources.iter().map(|source| Path::new(source.name())).chain(objects.iter().map(PathBuf::as_path));
    if path.canonicalize().is_ok_and(|path| inputs.any(|input| input.canonicalize().is_ok_and(|input| input == path))) {
        return Err(Error::OutputIsInput(path));
    }
    let bytes = match product {
        Product::Header if path.extension().is_some_and(|end| end == "rs") => rust_module::write(&probes).into_bytes(),
        Product::Header => c_header::write(&probes).into_bytes(),
        Product::Object => object_file::write(&probes, objects)?,
    };
    fs::write(&path, bytes).map_err(|source| Error::Write { path, source })
}

fn default_output(product: Product, sources: &[Source]) -> PathBuf {
    let stem = match sources {
        [source] => Path::new(source.name()).file_name().map(Path::new),
        _ => None,
    };
    match (product, stem) {
        (Product::Header, stem) => stem.unwrap_or("d".as_ref()).with_extension("h"),
        (Product::Object, Some(stem)) => stem.with_extension("o"),
        (Product::Object, None) => "d.out".into(),
    }
}
