//! Aggregates of named samples, queries over them, and the formats they export to.
//!
//! A [`Profile`] takes rows in and keeps to a memory budget. A query turns it into a [`Table`],
//! which is all that clients and exports see.

mod access;
mod comparison;
mod counter;
mod derived;
#[cfg(feature = "export")]
pub mod export;
mod frame;
mod key;
mod profile;
mod query;
mod ratio;
mod remarks;
mod table;
#[cfg(test)]
mod tests;
mod text;
pub mod waits;

pub use access::Access;
pub use cgperf_record::{Detail, Hint, LinkLayout, SourceLine, WaitKind};
pub use comparison::{Change, Comparison};
pub use counter::{Counter, CounterFacts, Counters};
pub use frame::{Dso, Frame, FrameKind, Stack};
pub use key::{Key, Labels, Value};
pub use profile::{Profile, RowId, RowKey, Snapshot, Tally};
pub use query::{Pattern, Proceeds, Query, Relatives, StackQuestion, SymbolsOnly, TaskTest};
pub use ratio::{Quotient, Ratio, Term};
pub use remarks::{Remarked, Remarks, files_that_differ};
pub use table::{Counts, Event, Row, Table};
pub use text::printable;

/// Shared, since the same few names recur in every row.
pub type Text = std::sync::Arc<str>;

type Hasher = foldhash::fast::RandomState;
