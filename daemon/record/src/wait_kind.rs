//! What a thread that is off the CPU waits for.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WaitKind {
    /// It could run, but its cgroup has used up its quota.
    Throttled,
    RunQueue,
    Memory,
    Disk,
    Lock,
    Network,
    Pipe,
    Poll,
    Condition,
    Sleep,
    /// It waits to be given work.
    Idle,
    Other,
}

impl WaitKind {
    pub const ALL: [Self; 12] = [
        Self::Throttled,
        Self::RunQueue,
        Self::Memory,
        Self::Disk,
        Self::Lock,
        Self::Network,
        Self::Pipe,
        Self::Poll,
        Self::Condition,
        Self::Sleep,
        Self::Idle,
        Self::Other,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Throttled => "throttled",
            Self::RunQueue => "run_queue",
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Lock => "lock",
            Self::Network => "network",
            Self::Pipe => "pipe",
            Self::Poll => "poll",
            Self::Condition => "condition",
            Self::Sleep => "sleep",
            Self::Idle => "idle",
            Self::Other => "other",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}
