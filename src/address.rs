//! Addresses in a file and in a process, as types that cannot be confused, and the points at which probes fire.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        // Addresses come from untrusted files, so their arithmetic wraps.
        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, offset: u64) -> Self {
                Self(self.0.wrapping_add(offset))
            }
        }

        impl Sub for $name {
            type Output = u64;

            fn sub(self, base: Self) -> u64 {
                self.0.wrapping_sub(base.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

address! {
    /// A virtual address as the linker assigned it, before the load bias is added.
    FileAddress
}

address! {
    /// An address in a process.
    Address
}

impl FileAddress {
    /// Where this address lies in a process that loaded the file with `bias`.
    pub fn loaded(self, bias: u64) -> Address {
        Address(self.0.wrapping_add(bias))
    }
}

/// Which arrivals at an instruction fire a probe. At one address, they fire in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum When {
    /// The system call before the instruction has failed with EINTR. The hook may also run at other arrivals.
    Interrupted,
    /// The system call before the instruction has returned. The hook may also run at other arrivals.
    Returned,
    /// The function is entered here. A loop that branches back to its first instruction does not enter it again.
    Entered,
    /// The instruction is about to run.
    Reached,
    /// The instruction is a system call, about to be made for the first time. It stays at its address.
    Calling,
    /// The instruction is a conditional branch, about to be taken.
    Taken,
}

impl When {
    /// Whether this belongs to a system call. Such a point jumps or is left out: it never gets a breakpoint.
    pub fn is_at_syscall(self) -> bool {
        matches!(self, When::Interrupted | When::Returned | When::Calling)
    }
}

/// A place in a file's code at which probes fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point {
    pub address: FileAddress,
    pub when: When,
}

impl Point {
    /// The point just before the instruction at `address`.
    pub fn reached(address: FileAddress) -> Self {
        Self { address, when: When::Reached }
    }
}
