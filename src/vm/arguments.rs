//! Reading a probe's arguments, wherever its site keeps them.

use super::fetched::{FAILED_KIND, FAILED_MISSING, FAILED_NULL};
use super::host::{FaultKind, Host, Need, STRUCTURE_BYTES};
use super::image::{Source, SourceKind};
use super::machine::{Abandoned, Machine};
use super::region::Region;

/// The bits of the `double` that equals a `float`, worked out without the floating-point registers.
fn widen(single: u32) -> u64 {
    let (sign, exponent, fraction) = (u64::from(single >> 31) << 63, single >> 23 & 0xff, single & 0x7f_ffff);
    let (exponent, fraction) = match (exponent, fraction) {
        (0, 0) => (0, 0),
        (0, _) => {
            let shift = fraction.leading_zeros() - 8;
            (897 - shift, fraction << shift & 0x7f_ffff)
        }
        (0xff, _) => (0x7ff, fraction),
        _ => (exponent + 896, fraction),
    };
    sign | u64::from(exponent) << 52 | u64::from(fraction) << 29
}

impl<H: Host> Machine<'_, H> {
    #[inline(never)]
    pub fn argument(&mut self, source: &Source) -> Result<u64, Abandoned> {
        let value = match source.kind {
            SourceKind::Register | SourceKind::Shifted => {
                self.host.register(source.base).wrapping_shr(source.scale.into())
            }
            SourceKind::Constant => source.value,
            SourceKind::Memory | SourceKind::OddMemory => {
                let address = source.address(|number| self.host.register(number));
                self.host.load(address, source.size).or_else(|address| self.fail(FaultKind::BadAddress, address))?
            }
            SourceKind::Given => self.host.given(source.value as u8),
            SourceKind::Structure => self.structure()?.wrapping_add(source.value),
            SourceKind::Error => self.thread.error.get(source.value as usize).map_or(0, |word| word.get()),
            SourceKind::Unreadable => return self.fail(FaultKind::UnreadableArgument, source.value),
        };
        match value {
            FAILED_NULL if source.is_fetched() => self.fail(FaultKind::NullOnTheWay, 0),
            FAILED_MISSING if source.is_fetched() => self.fail(FaultKind::NoSuchMember, 0),
            FAILED_KIND if source.is_fetched() => self.fail(FaultKind::NotANumber, 0),
            _ if source.single != 0 => Ok(widen(value as u32)),
            _ => Ok(source.sized(value)),
        }
    }

    /// The address of the firing's copy of the host's structure, which is made when it is first needed.
    #[cold]
    #[inline(never)]
    pub(super) fn structure(&mut self) -> Result<u64, Abandoned> {
        if self.firing.structure_end == 0 {
            let Some(to) = self.thread.copyin.buffer().part(self.firing.copyin as usize, STRUCTURE_BYTES) else {
                return self.lack(Need::Copyin, self.firing.copyin as usize + STRUCTURE_BYTES, STRUCTURE_BYTES as u64);
            };
            // With a constant size, `clear` would become a call of `memset`, which the agent avoids.
            (0..STRUCTURE_BYTES).for_each(|index| to.set(index, 0));
            // SAFETY: this is scratch memory of the firing thread, and the host is given nothing else of it.
            unsafe { to.lend(|into| into.first_chunk_mut().map(|into| self.host.structure(into))) };
            self.firing.copyin += STRUCTURE_BYTES as u32;
            self.firing.structure_end = self.firing.copyin;
        }
        Ok(Region::Copyin.address(self.firing.structure_end as usize - STRUCTURE_BYTES))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn widens_floats_as_the_processor_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let edges = [0.0, -0.0, 1.5, f32::INFINITY, f32::MIN_POSITIVE, f32::from_bits(1), f32::from_bits(0x7f_ffff)];
        let others = (0..10_000).map(|_| f32::from_bits(random.u32(..)));
        for single in edges.into_iter().chain(others).filter(|single| !single.is_nan()) {
            assert_eq!(super::widen(single.to_bits()), f64::from(single).to_bits(), "{single:e}");
        }
    }
}
