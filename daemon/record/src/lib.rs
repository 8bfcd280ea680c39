//! Turns the bytes that perf events produce into typed records.
//!
//! Everything here borrows from a slice and checks each length first: no system calls, no
//! allocation for a sample, and no input that panics.

mod attr;
mod branch;
pub mod census;
mod code;
pub mod companion;
mod cursor;
pub mod data_source;
mod hint;
mod ids;
mod nodes;
pub mod perf_data;
mod read;
mod record;
pub mod registers;
mod sample;
mod scale;
pub mod spe;
pub mod spelling;
mod stack_copy;
pub mod tracepoint;
mod wait_kind;

pub use attr::{Attr, AttrFlags, BranchFilter, PmuType, Rate, ReadFormat, SampleFields};
pub use branch::{Branch, BranchCounters, BranchStack};
pub use code::{BuildId, Detail, LinkLayout, SourceLine};
pub use cursor::{DecodeError, Words};
pub use data_source::DataSource;
pub use hint::Hint;
pub use ids::{Address, CgroupId, CpuId, EventId, FileOffset, Inode, Pid, Tid, Timestamp};
pub use nodes::NodeMap;
pub use read::{CounterRead, CounterValue};
pub use record::{AuxFlags, Mapping, RawRecord, Record, RecordKind, TaskChange, Trailer};
pub use sample::{CallChain, CodeAddress, Privilege, Registers, Sample, Weight};
pub use scale::Scale;
pub use wait_kind::WaitKind;
