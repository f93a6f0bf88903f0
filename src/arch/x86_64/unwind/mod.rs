//! How frames are laid out on the stack, and how to leave one without the help of a table.
//!
//! A call pushes its return address, so every frame ends with one. A function that keeps a frame pointer saves its
//! caller's in the word below that.

mod emulate;
mod height;

pub use emulate::{Exits, Way, follows_call};
pub(super) use emulate::{decode, number};
pub use height::frame_height;

use super::abi::FP;
use crate::unwind::{Cursor, Reader};

// DWARF's numbers for the registers that have no name in `abi`.
pub(super) const RBX: usize = 3;
pub(super) const R13: usize = 13;
/// The registers that the System V ABI has a function preserve.
pub const CALLEE_SAVED: [usize; 6] = [RBX, FP, 12, R13, 14, 15];
/// The size of the return address and the saved frame pointer, with which a frame ends.
pub const LINKAGE: u64 = 16;

/// The caller of a frame that ends at `end` with a saved frame pointer and a return address.
pub fn caller_above(end: u64, reader: &Reader) -> Option<Cursor> {
    Some(Cursor::new(return_address_below(end, reader)?, end, reader.word(end.wrapping_sub(LINKAGE))))
}

/// The return address of the call that was made when the stack pointer was `sp`.
pub fn return_address_below(sp: u64, reader: &Reader) -> Option<u64> {
    reader.word(sp.wrapping_sub(8))
}

/// The caller of the frame that the frame pointer points to, on whichever stack that is.
pub fn caller_of_linked(fp: u64, reader: &Reader) -> Option<Cursor> {
    caller_above(fp.checked_add(LINKAGE)?, reader)
}

/// The caller, if this frame keeps a frame pointer.
pub fn caller_by_frame_pointer(cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
    caller_of_linked(cursor.fp().filter(|&fp| fp >= cursor.sp() && fp % 8 == 0)?, reader)
}

/// The caller, if the function has only just been called.
pub fn caller_at_entry(cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
    Some(Cursor::new(reader.word(cursor.sp())?, cursor.sp().wrapping_add(8), cursor.fp()))
}

/// The caller of a Go function whose frame has `size` bytes below the return address.
pub fn caller_in_go(cursor: &Cursor, size: u64, reader: &Reader) -> Option<Cursor> {
    if size == 0 {
        return caller_at_entry(cursor, reader);
    }
    let caller = caller_above(cursor.sp().wrapping_add(size + 8), reader)?;
    // A prologue may not have saved the frame pointer yet.
    Some(Cursor::new(caller.pc(), caller.sp(), caller.fp().filter(|_| !cursor.interrupted)))
}

/// The frame that a signal interrupted, if this one is about to call `rt_sigreturn` and so has a `ucontext_t` on top.
pub fn interrupted_by_signal(cursor: &Cursor, reader: &Reader) -> Option<Cursor> {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP};
    const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
    let mut code = [0; SIGRETURN.len()];
    reader.fill_code(cursor.pc(), &mut code);
    if code != SIGRETURN {
        return None;
    }
    let context = cursor.sp().wrapping_add(std::mem::offset_of!(libc::ucontext_t, uc_mcontext) as u64);
    let low = [REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP];
    let mut slots = low.into_iter().chain(REG_R8..REG_R8 + 8).chain([REG_RIP]);
    let registers = std::array::from_fn(|_| reader.word(context.wrapping_add(slots.next()? as u64 * 8)));
    Some(Cursor { registers, interrupted: true })
}
