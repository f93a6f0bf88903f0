//! The names and types of system calls' arguments. They are read only for a listing, or for a script that uses `args`.

use std::sync::LazyLock;

use crate::arch::calls::types::SIGNATURES;
use crate::probe::Name;
use crate::probe::catalogue::{self, Signature};

static PARSED: LazyLock<Vec<Signature>> = LazyLock::new(|| catalogue::parse(SIGNATURES));

pub fn of(name: &Name) -> Option<&'static Signature> {
    PARSED.iter().find(|signature| signature.describes(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lang::TypeForm;
    use crate::probe::{Description, standing};

    #[test]
    fn every_argument_of_every_call_has_a_name_and_a_type_that_a_register_can_hold() {
        for probe in standing(&Description::new("syscall", "", "", "")) {
            let signature = of(&probe.name).unwrap_or_else(|| panic!("{} is not described", probe.name));
            assert!(signature.args.len() <= probe.sites[0].operands.len(), "{}", probe.name);
            for (index, argument) in signature.typed.iter().enumerate() {
                let first = signature.typed.iter().position(|other| other.name == argument.name);
                assert!(argument.name.is_some() && first == Some(index), "{signature:?}");
                let form = &argument.ty.form;
                assert!(matches!(form, TypeForm::Int(_) | TypeForm::String | TypeForm::Pointer(_)), "{signature:?}");
            }
        }
    }
}
