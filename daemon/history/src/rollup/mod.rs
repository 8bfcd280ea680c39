//! A rollup: the sums of a block of time. It has a block for each service, and then an index.
//!
//! A block's sums by function are exact. Of stacks and lines it has the heaviest.

mod block;
mod folding;
mod jobs;
mod merging;
mod minutes;
mod read_ahead;
mod reader;
mod writer;

pub use jobs::{Roller, Work};
use prost::Message;
pub use read_ahead::{Wanted, read_ahead};
pub use reader::{Block, BlockEntry, Index};

use crate::code::StoredCode;
use crate::heading::StoredHeading;
use crate::rows::StoredRows;
use crate::tasks::StoredTasks;

/// The last bytes of a file, which say where its index starts.
const TRAILER_BYTES: u64 = 8;

/// A block's parts, in their order. Each is compressed by itself, so a query reads just those that it needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// The dictionary, without its stacks.
    Code,
    /// The tables `Own` and `Inlined`.
    Leaves,
    /// The tables `Total`, `Namesake` and `FileTotal`.
    Totals,
    /// One table, of frames with offsets.
    Lines,
    /// The dictionary's stacks, a table of whole ones, and a table of those whose callees were cut off.
    Stacks,
    /// One table, of each series by mark and time.
    Timeline,
}

impl Part {
    const ALL: [Self; 6] =
        [Self::Code, Self::Leaves, Self::Totals, Self::Lines, Self::Stacks, Self::Timeline];
}

#[derive(Clone, Message)]
struct StoredPart {
    #[prost(message, optional, tag = "1")]
    code: Option<StoredCode>,
    #[prost(message, repeated, tag = "2")]
    tables: Vec<StoredRows>,
}

#[derive(Clone, Message)]
struct StoredBlock {
    /// Where its first part starts, and then each part's length.
    #[prost(uint64, repeated, tag = "1")]
    extents: Vec<u64>,
    /// Of each of its tasks, by mark.
    #[prost(message, required, tag = "2")]
    totals: StoredRows,
    #[prost(uint64, tag = "3")]
    stacks: u64,
    #[prost(bool, tag = "4")]
    lacks_stacks: bool,
    #[prost(bool, tag = "5")]
    lacks_lines: bool,
}

#[derive(Clone, Message)]
struct StoredIndex {
    #[prost(message, required, tag = "1")]
    heading: StoredHeading,
    #[prost(message, required, tag = "2")]
    tasks: StoredTasks,
    #[prost(message, repeated, tag = "3")]
    blocks: Vec<StoredBlock>,
    /// The start and length of a part with one table: nanoseconds of throttling, by series and time.
    #[prost(uint64, repeated, tag = "4")]
    throttling: Vec<u64>,
    /// How long a row of a timeline lasts.
    #[prost(uint64, tag = "5")]
    resolution_ms: u64,
    /// Three each: a series, the time of its first sample, and how long it went on from then.
    #[prost(uint64, repeated, tag = "6")]
    activity: Vec<u64>,
    /// Some tasks lost their pid, their thread's name or their cgroup here, or in a finer rollup.
    #[prost(bool, tag = "7")]
    has_folded_tasks: bool,
}
