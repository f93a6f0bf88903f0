//! The probes that belong to no method of the user's choice. Most are calls in a method of the JDK's.

/// What makes an event's probe fire.
#[derive(PartialEq, Eq)]
pub enum Cause {
    /// A constructor of this class returns.
    Constructed(&'static str),
    /// A thread parks on a lock, or has parked.
    Parking { is_over: bool },
    /// The JVM has sampled an allocation.
    Sample,
}

/// Where the path of an event's argument starts.
#[derive(Clone, Copy)]
pub enum Root {
    /// The exception, the lock or the new object.
    Object,
    /// One of the numbers of a sample.
    Number(u8),
}

pub struct EventArgument {
    pub name: &'static str,
    pub descriptor: &'static str,
    pub root: Root,
    pub field: Option<&'static str>,
}

pub struct Event {
    pub name: &'static str,
    pub about: &'static str,
    pub cause: Cause,
    pub arguments: &'static [EventArgument],
}

pub const STRING: &str = "Ljava/lang/String;";
const CLASS: EventArgument =
    EventArgument { name: "class", descriptor: STRING, root: Root::Object, field: Some("class") };
const OBJECT: EventArgument =
    EventArgument { name: "object", descriptor: "Ljava/lang/Object;", root: Root::Object, field: None };

pub const EVENTS: &[Event] = &[
    Event {
        name: "exception",
        about: "An exception or an error is being created; `message` is what its constructor was given.",
        cause: Cause::Constructed("java/lang/Throwable"),
        arguments: &[
            CLASS,
            EventArgument { name: "message", descriptor: STRING, root: Root::Object, field: Some("detailMessage") },
            OBJECT,
        ],
    },
    Event {
        name: "lock-wait",
        about: "A thread is about to park on a lock, a semaphore or a latch of java.util.concurrent.",
        cause: Cause::Parking { is_over: false },
        arguments: &[CLASS, OBJECT],
    },
    Event {
        name: "lock-waited",
        about: "A thread that fired lock-wait runs again.",
        cause: Cause::Parking { is_over: true },
        arguments: &[CLASS, OBJECT],
    },
    Event {
        name: "object-sample",
        about: "About once in 512 KiB, an object of `size` bytes has been allocated. It stands for `bytes` of allocations.",
        cause: Cause::Sample,
        arguments: &[
            CLASS,
            EventArgument { name: "size", descriptor: "J", root: Root::Number(0), field: None },
            EventArgument { name: "bytes", descriptor: "J", root: Root::Number(1), field: None },
            OBJECT,
        ],
    },
];

impl Event {
    /// The class that is rewritten for it, with slashes.
    pub fn class(&self) -> Option<&'static str> {
        match self.cause {
            Cause::Constructed(class) => Some(class),
            Cause::Parking { .. } => Some("java/util/concurrent/locks/LockSupport"),
            Cause::Sample => None,
        }
    }

    /// Whether it fires in this method of that class.
    pub fn is_in(&self, method: &crate::runtime::hotspot::Method) -> bool {
        match self.cause {
            Cause::Constructed(_) => method.is_constructor(),
            Cause::Parking { .. } => {
                method.name.starts_with("park")
                    && method.parameters.first().is_some_and(|it| it.descriptor == OBJECT.descriptor)
            }
            Cause::Sample => false,
        }
    }
}
