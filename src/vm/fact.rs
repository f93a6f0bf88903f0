//! What a script can ask about the firing thread, its process and its descriptors.

use super::host::numbered;

numbered! {
    /// Each is text, and a number is given in decimal. Those up to `Offset` but the first concern a descriptor.
    Fact {
        ThreadName = 0,
        Path = 1,
        FileName = 2,
        Folder = 3,
        Protocol = 4,
        LocalAddress = 5,
        RemoteAddress = 6,
        Peer = 7,
        FileSystem = 8,
        Mount = 9,
        Flags = 10,
        /// It changes with each read and write, so no table has room for it.
        Offset = 12,
        /// The code of the letter for the thread's state.
        State = 13,
        /// That state in words, which are the runtime's if it has any.
        Status = 14,
        /// The lock that the thread waits for, and the id and the name of the thread that holds it.
        Lock = 15,
        Holder = 16,
        HolderName = 17,
        /// 1 if the holders lead back to the thread itself.
        Deadlocked = 18,
        WorkingFolder = 19,
        RootFolder = 20,
        CommandLine = 21,
    }
}

impl Fact {
    pub fn concerns_descriptor(self) -> bool {
        (Fact::Path as u8..=Fact::Offset as u8).contains(&(self as u8))
    }
}
