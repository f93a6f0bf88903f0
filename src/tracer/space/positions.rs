//! Every place at which a parked thread will run: where it stands, and where its signal handlers will return to.

use std::io;

use crate::address::Address;
use crate::arch::signal_frames;
use crate::os::memory::Memory;
use crate::tracer::thread::Thread;

pub struct Position {
    /// The index of its thread.
    pub thread: usize,
    /// Where a signal frame keeps it; `None` for the thread's own.
    saved_at: Option<u64>,
    pub pc: u64,
    pub sp: Option<u64>,
}

impl Position {
    pub fn is_in_signal_frame(&self) -> bool {
        self.saved_at.is_some()
    }
}

pub struct Positions(pub Vec<Position>);

impl Positions {
    pub fn of(threads: &[&mut Thread]) -> Positions {
        let mut positions = Vec::new();
        for (index, thread) in threads.iter().enumerate() {
            let Some(registers) = thread.registers() else { continue };
            positions.push(Position { thread: index, saved_at: None, pc: registers.pc(), sp: Some(registers.sp()) });
            let frames = signal_frames::saved_pcs(registers.sp(), Memory(thread.id.tid)).into_iter();
            positions.extend(frames.map(|frame| Position {
                thread: index,
                saved_at: Some(frame.at),
                pc: frame.pc,
                sp: frame.sp,
            }));
        }
        Positions(positions)
    }

    /// Moves those for which `to` gives an address.
    pub fn shift(&mut self, threads: &[&mut Thread], to: impl Fn(Address) -> Option<Address>) -> io::Result<()> {
        for position in &mut self.0 {
            let Some(Address(pc)) = to(Address(position.pc)) else { continue };
            let thread = &threads[position.thread];
            match position.saved_at {
                Some(at) => _ = Memory(thread.id.tid).write(at, &pc.to_ne_bytes()),
                None => thread.change_registers(|registers| registers.set_pc(pc))?,
            }
            position.pc = pc;
        }
        Ok(())
    }
}
