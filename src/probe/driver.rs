//! Probes that exist only once a runtime has been made to load something and to switch them on.
//!
//! A provider of such probes gives the tracer a [`Driver`] for each address space that has its runtime. The tracer
//! tells it what the script wants, and patches the sites that it names. A driver never blocks: what takes time goes on
//! in the target or on a thread of the driver's own, and the tracer polls it.

use std::io;
use std::task::Waker;

use super::{Description, Probe, Process};
use crate::address::{Address, Point};
use crate::elf::{Image, Module};
use crate::lang::Fetch;

/// A description that a driver is to serve, with the values that its clauses read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub description: Description,
    pub fetches: Vec<Fetch>,
}

/// What the script wants of one driver. With no requests, it is to take everything out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub requests: Vec<Request>,
    /// The most bytes that a string can have.
    pub strsize: u32,
    /// Whether it matters to any clause which task fires it.
    pub follows_tasks: bool,
}

/// The process that a driver serves, as it is now.
pub struct Target<'a> {
    pub process: Process,
    /// One of its live threads.
    pub tid: i32,
    pub modules: &'a [Module],
    /// Has the driver polled soon. It may be called from any thread.
    pub waker: &'a Waker,
}

/// What has happened since a driver was last polled.
#[derive(Debug, Default)]
pub struct Progress {
    /// Its probes, its questions or its library are not what they were.
    pub has_changed: bool,
    /// The last demand has yet to be met. Enabling and releasing wait for that, though not for long.
    pub is_busy: bool,
    /// It has work for [`Driver::while_parked`].
    pub wants_halt: bool,
    pub notices: Vec<String>,
    /// Why tracing cannot go on. Like a notice, it is shown after the name of the process.
    pub failure: Option<String>,
}

/// How far a driver has come. While its demand and its `era` stay the same, it takes no probe and no site away.
#[derive(Clone, Copy, Debug, Default)]
pub struct Revision {
    pub era: u32,
    /// How often it has added a probe or changed one.
    pub changes: usize,
}

/// It is dropped when its address space goes. Some releases cannot wait, so that may happen with no last demand.
pub trait Driver {
    /// Takes a demand that differs from the last.
    fn want(&mut self, demand: Demand, target: &Target);

    /// Called after each of the other calls that change it, when it has been woken, every millisecond while it is
    /// busy, and ten times a second otherwise.
    fn poll(&mut self, target: &Target) -> Progress;

    fn revision(&self) -> Revision;

    /// Those of its probes that `description` matches and whose sites are in `module`. It may leave out a probe that has
    /// not changed since it had made `since` changes.
    fn find(&self, description: &Description, process: Process, module: &Module, since: usize) -> Vec<Probe>;

    /// Called once every site that it has named since it last changed is patched.
    fn installed(&mut self, _: &Target) {}

    /// The driver for the copy that a fork has made. With `None`, the child gets a new one if it needs any.
    fn forked(&self) -> Option<Box<dyn Driver>> {
        None
    }

    /// Code that it has put into the process, and that no file backs.
    fn library(&self) -> Option<Module> {
        None
    }

    /// The points in `module` at which a thread is to wait for [`Self::answer`].
    fn questions(&self, _: &Module) -> Vec<Point> {
        Vec::new()
    }

    /// Serves the thread `tid`, which waits at one of those points. If that changes the driver, the thread waits on
    /// until the new sites are patched, and the driver may be asked the same again meanwhile.
    fn answer(&mut self, _tid: i32, _at: Address, _: &Target) {}

    /// Called at the end of each change to the process, before its threads go on.
    fn while_parked(&mut self, _: &mut dyn Parked, _: &Target) {}
}

/// A parked thread that could make a call.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub tid: i32,
    /// Where it is in the program's code.
    pub pc: Address,
    /// Whether it is blocked in the kernel, on something other than a lock of the C library's own.
    pub is_waiting: bool,
    /// Whether it seems to be running a signal handler.
    pub is_in_handler: bool,
}

/// A process whose threads are parked.
pub trait Parked {
    /// Puts a copy of a library into it.
    fn map(&mut self, image: &Image) -> io::Result<Module>;

    /// The threads that [`Self::detour`] could send. It is an error if the process may start no thread.
    fn threads(&self) -> io::Result<Vec<Standing>>;

    /// Has a thread call `function` when it goes on, by way of a library's `entry` for detours. It then carries on
    /// from where it was, with or without the tracer.
    fn detour(&mut self, tid: i32, entry: Address, function: Address) -> io::Result<()>;
}
