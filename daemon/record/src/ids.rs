//! Numbers that must not be mistaken for one another.

macro_rules! newtype {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

newtype! {
    /// A process, in the daemon's pid namespace.
    Pid(u32)
}
newtype! {
    /// A thread, in the daemon's pid namespace.
    Tid(u32)
}
newtype! {
    /// A logical CPU.
    CpuId(u32)
}
newtype! {
    /// Differs for a cgroup recreated at the same path.
    CgroupId(u64)
}
newtype! {
    /// The kernel's number for one opened event, or for one inherited clone of it.
    EventId(u64)
}
newtype! {
    /// Nanoseconds on the clock of the event that took the record.
    Timestamp(u64)
}
newtype! {
    /// A virtual address.
    Address(u64)
}
newtype! {
    /// A position in a mapped file.
    FileOffset(u64)
}

impl Tid {
    /// What a thread carries in its last moments, once it has given up its id.
    pub const RELEASED: Tid = Tid(u32::MAX);

    pub fn leader_of(pid: Pid) -> Tid {
        Tid(pid.0)
    }
}

impl Timestamp {
    pub const MAX: Timestamp = Timestamp(u64::MAX);
}

/// A file as the kernel names it in a mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Inode {
    pub major: u32,
    pub minor: u32,
    pub number: u64,
}
