//! What the analysis of growth needs to be told, and to have done, by the daemon.

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_record::{Address, Pid, Timestamp};

/// The kernel ends a watch after so many hits on one CPU.
pub const MAX_HITS: u16 = 512;

/// One that is resident, and belongs to no file.
#[derive(Clone, Copy, Debug)]
pub struct AnonymousPage {
    /// `None` where the daemon may not know.
    pub physical: Option<u64>,
    /// No other process maps it, and it is not the kernel's page of zeros.
    pub is_exclusive: bool,
}

/// Each answer about a process is `None` while reading it has stalled. One that has ended has no pages.
pub trait Inspector {
    fn page_bytes(&self) -> u64;

    /// The target's processes, each with its bytes of anonymous memory.
    fn processes(&self) -> Vec<(Pid, u64)>;

    fn anonymous_bytes(&self, pid: Pid) -> u64;

    /// What is at each of these, which are the starts of pages, in ascending order.
    fn pages(&self, pid: Pid, starts: Vec<Address>) -> Option<Vec<Option<AnonymousPage>>>;

    /// The start of the first page from `from` on that is not resident, if there is one nearby.
    fn frontier(&self, pid: Pid, from: Address) -> Option<Address>;

    /// Has writes to one byte sampled, in all processes of a cgroup. Returns whether it could.
    fn watch(&self, address: Address, cgroup: Option<&CgroupPath>) -> bool;

    fn unwatch(&self, address: Address);
}

/// One comes before the first sample, and one with each round.
#[derive(Clone, Copy)]
pub struct Inspection<'a> {
    pub inspector: &'a dyn Inspector,
    /// All samples from before this have been seen.
    pub complete: Timestamp,
    pub now: Timestamp,
    /// The sums are about to be read.
    pub is_read: bool,
}
