//! `provider` definitions.

use super::{Checked, Checker, fail, refuse};
use crate::lang::ast::{self, Ident, Parameters, Specifier};
use crate::lang::probe_type::ProbeType;
use crate::lang::source::Span;
use crate::lang::standalone;
use crate::lang::tree::{Int, Parameter, ProbeDefinition, Provider, Repr};
use crate::lang::types::{Def, Type};

impl Checker<'_> {
    /// `comments` are all those of the source, in order.
    pub fn provider(&mut self, name: &Ident, probes: &[ast::Probe], comments: &[Span]) -> Provider {
        if name.name.ends_with(|c: char| c.is_ascii_digit()) {
            let remedy = "the process id is appended to it, so end it with a letter";
            self.attempt(|_| refuse("D_PROV_BADNAME", name.span, "a provider's name cannot end with a digit", remedy));
        }
        let mut definitions = Vec::new();
        for probe in probes {
            let definition = self.probe(probe, comments);
            definitions.extend(self.report(definition));
        }
        Provider { name: name.name.to_string(), probes: definitions, span: name.span }
    }

    fn probe(&mut self, probe: &ast::Probe, comments: &[Span]) -> Checked<ProbeDefinition> {
        let parameters = self.probe_parameters(&probe.parameters)?;
        let mut translated = None;
        if let Some(outputs) = &probe.translated {
            let mut list = Vec::new();
            for (position, (output, written)) in
                self.probe_parameters(outputs)?.into_iter().zip(&outputs.list).enumerate()
            {
                let from = match &output.name {
                    Some(_) => parameters.iter().position(|input| input.name == output.name),
                    None => (position < parameters.len()).then_some(position),
                };
                let Some(from) = from else {
                    let remedy = "give it the name of the parameter that it is made from";
                    return refuse(
                        "D_DECL_PROTO_FORM",
                        written.span,
                        "this argument is made from no parameter",
                        remedy,
                    );
                };
                list.push((output, from));
            }
            translated = Some(list);
        }
        let comment = self.comment_before(probe.span, comments);
        Ok(ProbeDefinition { name: probe.name.name.to_string(), comment, parameters, translated, span: probe.span })
    }

    fn probe_parameters(&mut self, parameters: &Parameters) -> Checked<Vec<Parameter>> {
        if let Some(span) = parameters.variadic {
            return fail("D_DECL_PROTO_VARARGS", span, "a probe has a fixed number of arguments");
        }
        let types = self.prototype(parameters)?;
        Ok(types.into_iter().zip(&parameters.list).map(|(ty, written)| self.probe_parameter(ty, written)).collect())
    }

    fn probe_parameter(&mut self, ty: Type, written: &ast::Parameter) -> Parameter {
        let name = written.declarator.name.as_ref();
        let hole = name.map_or(Span { start: written.span.end, ..written.span }, |name| name.span);
        let text = self.source.text(Span { end: hole.start, ..written.span })
            + self.source.text(Span { start: hole.end, ..written.span });
        let c_type = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let has = |wanted: &dyn Fn(&Specifier) -> bool| written.specifiers.list.iter().any(wanted);
        let is_own = |name: &Ident| self.env.typedefs.get(&name.name).is_some_and(|named| !named.predefined);
        let resolved = match has(&|it| matches!(it, Specifier::Named(name) if is_own(name))) {
            true if has(&|it| matches!(it, Specifier::Word("const"))) => format!("const {}", self.types().name(ty)),
            true => self.types().name(ty),
            false => c_type.clone(),
        };
        let is_pointer = self.types().element(ty).is_some();
        let repr = match self.types().repr(ty) {
            _ if is_pointer => Repr::Int(Int::U64),
            _ if ty.is_float() => Repr::Float,
            repr => repr,
        };
        let (name, standalone) = (name.map(|name| name.name.to_string()), standalone::parameter(self.types(), ty));
        let is_foreign = matches!(self.types().def(ty), Def::Foreign(_));
        let ty = ProbeType::of(self.types(), if is_foreign { Type::LONG } else { ty });
        Parameter { name, c_type, resolved, repr, is_pointer, is_foreign, ty, standalone }
    }

    /// The comments that lead up to `span` on lines of their own, with no blank line after them.
    fn comment_before(&self, span: Span, comments: &[Span]) -> String {
        let bytes = self.source.bytes();
        let earlier = &comments[..comments.partition_point(|comment| comment.start < span.start)];
        let (mut next, mut lines) = (span.start, Vec::new());
        for comment in earlier.iter().rev() {
            let gap = &bytes[comment.end as usize..next as usize];
            let is_adjacent =
                gap.iter().all(u8::is_ascii_whitespace) && gap.iter().filter(|byte| **byte == b'\n').count() <= 1;
            let mut line_before = bytes[..comment.start as usize].iter().rev().take_while(|byte| **byte != b'\n');
            if !is_adjacent || !line_before.all(u8::is_ascii_whitespace) {
                break;
            }
            let text = self.source.text(*comment);
            let inside = text
                .strip_prefix("/*")
                .and_then(|rest| rest.strip_suffix("*/"))
                .unwrap_or(text.trim_start_matches('/'));
            lines.extend(inside.lines().rev().map(|line| line.trim().trim_start_matches('*').trim().to_owned()));
            next = comment.start;
        }
        lines.reverse();
        lines.join("\n").trim().into()
    }
}
