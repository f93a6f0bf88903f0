//! Splits a probe description into its fields.

use super::{Checked, Checker, refuse};
use crate::lang::ast::Ident;
use crate::lang::context::LastField;
use crate::lang::lex::quoting::{blank_quotes, field_pattern};
use crate::lang::tree::Description;

impl Checker<'_> {
    pub(super) fn description(&self, Ident { name: text, span }: &Ident) -> Checked<Description> {
        let mut description = Description { text: text.to_string(), span: *span, ..Description::default() };
        if text.starts_with(|c: char| c.is_ascii_digit()) && !text.contains(':') {
            let not_an_id = |_| {
                refuse("D_SYNTAX", *span, format!("syntax error near `{text}`"), "expected a probe description or id")
            };
            description.id = Some(text.parse().or_else(not_an_id)?);
            return Ok(description);
        }
        let Description { provider, module, function, name, .. } = &mut description;
        let available = match self.settings.last_field {
            LastField::Provider => 1,
            LastField::Module => 2,
            LastField::Function => 3,
            LastField::Name => 4,
        };
        // A colon within quotes parts nothing, so the fields are found in a copy that has none.
        let blanked = blank_quotes(text);
        let mut start = 0;
        let original = |field: &str| {
            start += field.len() + 1;
            field_pattern(&text[start - 1 - field.len()..start - 1])
        };
        let fields: Vec<_> = fields(&blanked, available).into_iter().map(original).collect();
        if fields.len() > available {
            let form = ["provider", "module", "function", "name"][..available].join(":");
            return refuse(
                "D_PDESC_INVAL",
                *span,
                format!("the probe description `{text}` has too many fields"),
                format!("write {form}"),
            );
        }
        for (field, given) in
            [provider, module, function, name].into_iter().take(available).rev().zip(fields.into_iter().rev())
        {
            *field = given;
        }
        if description.provider.strip_prefix("pid").is_some_and(|pid| pid.parse::<i64>().is_ok_and(|pid| pid <= 0)) {
            let message = format!("`{}` does not hold a valid process id", description.provider);
            return refuse("D_PROC_BADPID", *span, message, "write `pid$target`, with `-p PID` or `-c COMMAND`");
        }
        Ok(description)
    }
}

/// Splits a description at its colons, but for those of a function such as `shop::Cart::add` when all the `available`
/// fields are written out.
fn fields(text: &str, available: usize) -> Vec<&str> {
    let with_qualified_function = || {
        let (head, name) = if available == 4 { text.rsplit_once(':')? } else { (text, "") };
        let [provider, module, function] = *head.splitn(3, ':').collect::<Vec<_>>() else { return None };
        let is_qualified = function.split("::").all(|part| !part.is_empty() && !part.contains(':'));
        (is_qualified && available >= 3).then(|| [provider, module, function, name][..available].to_vec())
    };
    with_qualified_function().unwrap_or_else(|| text.split(':').collect())
}
