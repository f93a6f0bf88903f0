//! Turns a patch into a trampoline and the writes that lead to it, for one process.
//!
//! A trampoline leaves only to addresses that stay valid. So a thread inside it runs on rightly whether all,
//! some or none of the writes are in place, and the trampoline can outlive them.

use super::assembler::{Assembler, HOOK_SIZE, MOST_GROWTH, OutOfReach, TEST_SIZE, displacement};
use super::{Destination, Instruction, Patch, SHORT_JUMP};
use crate::address::{Address, FileAddress, Point, When};
use crate::arch::code::ends_flow;

/// A patch made concrete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trampoline {
    pub code: Vec<u8>,
    /// To be made in this order, after [`Self::enter`], and undone in the opposite one, after [`Self::evacuate`]. The
    /// program is right after each write.
    pub writes: Vec<Write>,
    /// In the order of their trampoline addresses.
    pub boundaries: Vec<Boundary>,
    /// The old and the new address of each moved instruction at which no jump stands.
    interior: Vec<(Address, Address)>,
    /// Each island, and where it leads.
    islands: Vec<(Address, Address)>,
}

/// A change to the program's code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub address: Address,
    pub original: Vec<u8>,
    pub patched: Vec<u8>,
}

/// A place in a trampoline at which the registers and the stack are exactly as at `original` in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Boundary {
    pub trampoline: Address,
    pub original: Address,
    /// Whether a hook of the instruction at `original` has already run.
    pub after_hook: bool,
}

impl Trampoline {
    pub fn holds(&self, pc: Address) -> bool {
        self.boundaries.first().is_some_and(|first| pc.0.wrapping_sub(first.trampoline.0) < self.code.len() as u64)
    }

    /// Where a thread at `pc` must go before the writes are made, if it must move. No hook is skipped.
    pub fn enter(&self, pc: Address) -> Option<Address> {
        self.interior.iter().find_map(|&(old, new)| (old == pc).then_some(new))
    }

    /// Where a thread at `pc` must go before the writes are undone, if it must move.
    pub fn evacuate(&self, pc: Address) -> Option<Address> {
        self.islands.iter().find_map(|&(island, destination)| (island == pc).then_some(destination))
    }

    /// The program's address for a boundary in the trampoline. A thread can be put there once the writes are undone.
    pub fn original(&self, pc: Address) -> Option<Address> {
        self.boundaries.iter().rfind(|boundary| boundary.trampoline == pc).map(|boundary| boundary.original)
    }
}

/// Where the copy of an instruction begins.
struct Label {
    original: Address,
    outer: Address,
    /// Past the hooks for [`When::Entered`] and for a system call's return, which the function's own branches skip.
    inner: Address,
}

impl Patch {
    /// The most bytes that the trampoline can take.
    pub fn size(&self) -> usize {
        let hook = |point: &Point| usize::from(HOOK_SIZE + if point.when.is_at_syscall() { TEST_SIZE } else { 0 });
        self.points.iter().map(hook).sum::<usize>()
            + self.moved.iter().map(|moved| moved.bytes.len() + MOST_GROWTH).sum::<usize>()
    }

    /// The trampoline that is to stand at `at`, for a file loaded with `bias`. The hook of each point calls the address
    /// in `cell`, with the number at the same place in `indexes` on the stack above the return address.
    pub fn emit(&self, bias: u64, at: Address, cell: Address, indexes: &[u32]) -> Result<Trampoline, OutOfReach> {
        assert_eq!(indexes.len(), self.points.len());
        let index = |address, when| self.points.binary_search(&Point { address, when }).ok().map(|at| indexes[at]);
        let mut assembler = Assembler::new(at);
        let (mut labels, mut boundaries, mut branches) = (Vec::new(), Vec::new(), Vec::new());
        for (position, moved) in self.moved.iter().enumerate() {
            let original = moved.address.loaded(bias);
            let instruction = Instruction::decode(&moved.bytes, original).expect("the plan decoded these bytes");
            let mut label = Label { original, outer: assembler.here(), inner: assembler.here() };
            boundaries.push(Boundary { trampoline: label.outer, original, after_hook: false });
            for when in [When::Interrupted, When::Returned, When::Entered, When::Reached, When::Calling] {
                let Some(index) = index(moved.address, when) else { continue };
                match when {
                    When::Interrupted => assembler.eintr_hook(index, cell)?,
                    When::Calling => assembler.filtered_hook(index, cell)?,
                    _ => assembler.hook(index, cell)?,
                }
                boundaries.push(Boundary { trampoline: assembler.here(), original, after_hook: true });
                if when <= When::Entered {
                    label.inner = assembler.here();
                }
            }
            labels.push(label);
            if moved.anchored {
                assembler.jump(original);
                assembler.branches.clear();
                continue;
            }
            match index(moved.address, When::Taken) {
                Some(index) => assembler.branch_through(&instruction, |assembler| assembler.hook(index, cell))?,
                None => assembler.relocate(&instruction)?,
            }
            // Any other branch goes to the original address, where a jump stands if the instruction there has moved.
            branches.extend(assembler.branches.drain(..).filter(|_| moved.stays_in_function));
            let next = self.moved.get(position + 1).map(|next| next.address.loaded(bias));
            if next != Some(instruction.end()) && !ends_flow(&instruction.decoded) {
                boundaries.push(Boundary {
                    trampoline: assembler.here(),
                    original: instruction.end(),
                    after_hook: false,
                });
                assembler.jump(instruction.end());
                assembler.branches.clear();
            }
        }
        let find = |original| labels.binary_search_by_key(&original, |label| label.original).map(|at| &labels[at]);
        let mut code = assembler.code;
        for (end, target) in branches {
            if let Ok(label) = find(target) {
                code[end - 4..end].copy_from_slice(&displacement(at + end as u64, label.inner)?);
            }
        }
        let copy_of = |address: FileAddress| find(address.loaded(bias)).expect("jumps lead to moved code").outer;
        let (mut writes, mut islands) = (Vec::new(), Vec::new());
        for jump in &self.jumps {
            let address = jump.at.loaded(bias);
            let patched = match jump.to {
                // With one byte of room, the displacement is there already.
                Destination::Island(island) => {
                    [0xeb, (island - (jump.at + SHORT_JUMP)) as u8][..jump.original.len()].to_vec()
                }
                Destination::Copy(entry) => {
                    islands.extend((entry != jump.at).then(|| (address, copy_of(entry))));
                    let end = address + jump.original.len() as u64;
                    [jump.prefix.as_slice(), &[0xe9], &displacement(end, copy_of(entry))?].concat()
                }
            };
            writes.push(Write { address, original: jump.original.clone(), patched });
        }
        let interior = self.moved.iter().zip(&labels).filter(|(moved, _)| !moved.is_entry && !moved.anchored);
        let interior = interior.map(|(_, label)| (label.original, label.outer)).collect();
        Ok(Trampoline { code, writes, boundaries, interior, islands })
    }
}
