//! The numbers by which the helper's parts refer to a traced thread and to an address space.

/// Names one address space. No number is used twice, so a stale one names nothing.
pub type SpaceId = u64;

/// A thread, with the process and the address space that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadId {
    pub tid: i32,
    pub pid: i32,
    pub space: SpaceId,
}
