//! The parts of the JSON that describe a script's types and aggregations. The writer and the replay share them.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::lang::format::{Conversion, Count, Format, Length, Piece};
use crate::lang::tree::{Aggregation, Aggregator, Int, Key, Repr, SymbolStyle};
use crate::output::Bucket;
use crate::output::format::spelling;

/// The version that is written, and the newest that is read. Release 0.1.0 wrote version 1, and no version line.
pub(crate) const VERSION: u32 = 2;

const TYPES: [(&str, Repr); 15] = [
    ("int8", int(1, true)),
    ("int16", int(2, true)),
    ("int32", int(4, true)),
    ("int64", int(8, true)),
    ("uint8", int(1, false)),
    ("uint16", int(2, false)),
    ("uint32", int(4, false)),
    ("uint64", int(8, false)),
    ("double", Repr::Float),
    ("string", Repr::String),
    ("stack", Repr::Stack),
    ("function", Repr::Symbol(SymbolStyle::Function)),
    ("module", Repr::Symbol(SymbolStyle::Module)),
    ("address", Repr::Symbol(SymbolStyle::Address)),
    ("void", Repr::Void),
];

const fn int(bytes: u8, signed: bool) -> Repr {
    Repr::Int(Int { bytes, signed })
}

pub(crate) fn type_name(repr: Repr) -> String {
    match repr {
        Repr::Bytes(size) => format!("bytes{size}"),
        _ => TYPES.iter().find(|known| known.1 == repr).expect("every other type is listed").0.into(),
    }
}

pub(crate) fn key_of(text: String, type_name: &str) -> Result<Key, String> {
    let bytes = || type_name.strip_prefix("bytes")?.parse().ok().map(Repr::Bytes);
    let repr = TYPES.iter().find(|known| known.0 == type_name).map(|known| known.1).or_else(bytes);
    Ok(Key { repr: repr.ok_or_else(|| format!("there is no type `{type_name}`"))?, text })
}

/// Whether D could have given an aggregating function these arguments.
pub(crate) fn is_valid(function: Aggregator) -> bool {
    match function {
        Aggregator::Lquantize { step, levels, .. } => step > 0 && levels > 0,
        Aggregator::Llquantize { factor, low, high, steps } => {
            let top = |magnitude: u16| u64::from(factor).checked_pow(u32::from(magnitude) + 1);
            let divides = |top: u64| high == 0 || top.is_multiple_of(steps.into());
            let is_even = steps > 0 && (factor.is_multiple_of(steps) || steps.is_multiple_of(factor));
            factor >= 2 && low <= high && is_even && top(high).and(top(low.max(1))).is_some_and(divides)
        }
        _ => true,
    }
}

/// What the script says of an aggregation.
#[derive(Serialize, Deserialize)]
pub(crate) struct Definition {
    pub id: u32,
    pub name: String,
    pub function: String,
    /// The base, step and number of steps of `lquantize`, or the four constant arguments of `llquantize`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameters: Vec<i32>,
    pub key_names: Vec<String>,
    pub key_types: Vec<String>,
    pub value_name: String,
}

impl Definition {
    pub fn parameters(function: Aggregator) -> Vec<i32> {
        match function {
            Aggregator::Lquantize { base, step, levels } => vec![base, step.into(), levels.into()],
            Aggregator::Llquantize { factor, low, high, steps } => [factor, low, high, steps].map(i32::from).into(),
            _ => Vec::new(),
        }
    }
}

impl From<&Aggregation> for Definition {
    fn from(aggregation: &Aggregation) -> Definition {
        Definition {
            id: aggregation.id,
            name: aggregation.name.clone(),
            function: spelling::function(aggregation.function).into(),
            parameters: Definition::parameters(aggregation.function),
            key_names: aggregation.keys.iter().map(|key| key.text.clone()).collect(),
            key_types: aggregation.keys.iter().map(|key| type_name(key.repr)).collect(),
            value_name: aggregation.value_text.clone(),
        }
    }
}

impl TryFrom<Definition> for Aggregation {
    type Error = String;

    fn try_from(it: Definition) -> Result<Aggregation, String> {
        use Aggregator::{Avg, Count, Llquantize, Lquantize, Max, Min, Quantize, Stddev, Sum};
        let small = |number: i32| u16::try_from(number).unwrap_or(0);
        let with_parameters = match it.parameters[..] {
            [base, step, levels] => Some(Lquantize { base, step: small(step), levels: small(levels) }),
            [factor, low, high, steps] => {
                Some(Llquantize { factor: small(factor), low: small(low), high: small(high), steps: small(steps) })
            }
            _ => None,
        };
        let mut functions = [Count, Sum, Min, Max, Avg, Stddev, Quantize].into_iter().chain(with_parameters);
        let function = functions.find(|&function| spelling::function(function) == it.function && is_valid(function));
        let function =
            function.ok_or_else(|| format!("there is no function `{}` with {:?}", it.function, it.parameters))?;
        if !it.name.chars().all(|character| character.is_alphanumeric() || "_$`".contains(character)) {
            return Err(format!("{:?} is not the name of an aggregation", it.name));
        }
        let keys = it.key_names.into_iter().zip(&it.key_types).map(|(text, name)| key_of(text, name));
        let keys = keys.collect::<Result<_, _>>()?;
        Ok(Aggregation { id: it.id, name: it.name, function, keys, value_text: it.value_name })
    }
}

/// Why aggregations were written.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Cause {
    Printa,
    Checkpoint,
    End,
}

/// One aggregation in a `table` line, and how it stood then. The flags are the fields of `output::Aggregation`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Column {
    #[serde(flatten)]
    pub definition: Definition,
    /// How many lines follow for it. There is no number, and no line, if it has not changed since it was last written.
    pub rows: Option<u32>,
    pub normal: i64,
    pub emptied: u64,
    pub printed: bool,
    pub truncated: bool,
    pub has_sums: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub total: bool,
}

/// A bucket. An open end is `null`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Bounds {
    low: Option<i64>,
    high: Option<i64>,
    pub count: i64,
}

impl Bounds {
    pub fn get(&self) -> (i64, i64) {
        (self.low.unwrap_or(i64::MIN), self.high.unwrap_or(i64::MAX))
    }
}

impl From<Bucket> for Bounds {
    fn from(Bucket { low, high, count, .. }: Bucket) -> Bounds {
        Bounds { low: (low != i64::MIN).then_some(low), high: (high != i64::MAX).then_some(high), count }
    }
}

/// What a row has gathered, before any `normalize`, where the value that it shows does not tell.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Exact {
    /// The key has been cleared, so it has no least or greatest value.
    Cleared,
    Value(i64),
    Moments {
        count: u64,
        sum: i128,
        squares: [u64; 3],
    },
    Buckets {
        counts: Vec<i64>,
        sum: i64,
    },
}

/// A format as a script would write it.
pub(crate) fn format_text(format: &Format) -> Vec<u8> {
    let spell = |piece: &Piece| match piece {
        Piece::Text(text) => bstr::ByteSlice::replace(&text[..], "%", "%%"),
        Piece::Conversion(conversion) => conversion_text(conversion).into_bytes(),
    };
    format.pieces.iter().flat_map(spell).collect()
}

fn conversion_text(it: &Conversion) -> String {
    let flags = [it.aggregation, it.alternate, it.left, it.plus, it.space, it.zero];
    let mut text: String =
        "%".chars().chain("@#-+ 0".chars().zip(flags).filter(|flag| flag.1).map(|flag| flag.0)).collect();
    for (mark, count) in [("", it.width), (".", it.precision)] {
        let _ = match count {
            Some(Count::Fixed(count)) => write!(text, "{mark}{count}"),
            Some(Count::Argument) => write!(text, "{mark}*"),
            None => Ok(()),
        };
    }
    let length = match it.length {
        Length::Natural => "",
        Length::Char => "hh",
        Length::Short => "h",
        Length::Long => "l",
        Length::LongLong => "ll",
        Length::Wide => "w",
    };
    format!("{text}{length}{}", char::from(it.letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_reads_back_as_itself() {
        let format = Format::parse(b"100%% %-20.5s %08@llx %#+ *.*hhd %?p %ws %.f\xff\n").unwrap();
        assert_eq!(Format::parse(&format_text(&format)), Ok(format));
    }
}
