//! Enables probes in processes and gathers what their firings give.
//!
//! # Two processes
//!
//! All of this but [`Tracer`] runs in a *helper* process, which the *front* forks. The helper holds ptrace, stands
//! outside job control and never writes to the terminal. So whatever happens to the front, be it Ctrl-Z, a full pipe or
//! `kill -9`, the targets go on being served and are released in order. The helper itself can be killed too, so every
//! step that it takes on a target is one that the target can be left in.
//!
//! # Words
//!
//! - A *site* is one place at which a probe fires. A *hook* is all that runs at one place, since probes can share it.
//! - The *agent* is the code that runs firings inside a target. The *span* is the stretch of the target's address space
//!   that holds the agent and the start of the *pool*, which is the memory that the target shares with the helper.
//! - A *slot* is one thread's share of the VM's state: its variables, its aggregation tables, its ring of records and a
//!   mailbox for calls to the helper. The target shares it with the helper, or on breakpoints the helper alone has it.
//! - A process's *share* is the elements of global arrays that have its `pid`, or one of its `tid`s, as a key.
//! - A *zone* says where a stopped thread stands: in a firing, in the agent's code just around one, or outside.
//! - A *space* is an address space. Threads share one, and so does a `vfork` child with its parent.
//! - A process is *enrolled* when the helper knows of it, and *seized* once ptrace holds it.
//! - A thread is *parked* while the helper holds it stopped outside any firing. A *halt* parks every thread of a space.
//!
//! # Owners
//!
//! Each piece of state has one owner, which keeps it private. An owner uses only those above it in this table.
//!
//! | Owner | What it keeps |
//! |---|---|
//! | [`outbox`] | The socket to the front, the notices given, and how tracing is to end |
//! | [`script`] | The enabled clauses, and their linked form for events |
//! | [`tracees`] | Threads ([`thread`]), processes and spaces ([`space`], with [`jump`]); who is stopped, parked or halting |
//! | [`commands`] | The `-c` commands |
//! | [`enabling`] | Descriptions that have yet to match, plans of patches, and processes that may come to match |
//! | [`gathering`] | Records, aggregations and losses on their way to the front |
//! | [`globals`] (with [`shares`]), [`symbols`] | Where the global variables are; the stacks that have been named |
//!
//! [`requests`] joins the last three, and what [`inspection`] finds out about threads and descriptors, into
//! the services that a firing can ask for, [`room`] adds memory to them,
//! [`lending`] adds the globals, and [`firing`] runs the VM on those.
//! Above them all, [`helper`] is one loop with one handler for each kind of event: a stop, a call from an agent, a
//! finished halt, a timer, a command from the front. It can leave a [`warden`] behind, for waits that outlast their tracing.
//!
//! # Why nothing is re-entered
//!
//! The helper has one thread of control, and sometimes it must wait for a firing in a target: before it drains a table,
//! or takes the globals back. That firing may itself need the helper. So waits come in two strengths. The weaker
//! (`Tracees::await_firing`) only resumes the awaited thread from stops inside its firing, and ends as soon as the
//! thread calls. The stronger (`Services::see_through`) answers those calls too, and an answer needs at most a weaker
//! wait. Neither fires a probe or handles an event, so no handler ever runs inside another.
//!
//! # What always holds
//!
//! - Code is changed only during a halt, and a parked thread is never in a firing.
//! - No signal handler runs during a firing. The signal is blocked until the firing ends, so firings never nest.
//! - A stop is only peeked at until its thread is resumed, so a signal in hand is not lost with the helper.
//! - Everything in shared memory is the target's to forge. It can spoil its own results, and nothing else.
//! - Any thread can vanish between two steps, so a look-up that finds nothing is never an error.

#![deny(unsafe_code)]

mod channel;
mod client;
mod commands;
mod enabling;
mod firing;
mod gathering;
mod globals;
mod helper;
mod ids;
mod inspection;
mod jump;
mod lending;
mod logging;
mod outbox;
#[allow(unsafe_code)]
mod pages;
mod process_facts;
mod protocol;
mod requests;
mod room;
mod script;
mod shares;
mod slot;
mod space;
mod symbols;
mod thread;
mod tracees;
mod warden;

pub use client::{Stopper, Tracer};
pub(crate) use protocol::Error;
pub use protocol::{Config, Engine, Match, TracedClause};
