//! Samples and sums on disk. `docs/history.md` describes the format.
//!
//! An [`Appender`] adds [`Window`]s to a session's segments in a [`Store`]. A [`Roller`] sums those
//! into rollups of minutes, hours and days. [`summarize`] answers a [`Request`] from the fewest
//! files that have what it asks for.

mod clock;
mod code;
mod disk;
mod heading;
mod ids;
mod memory;
mod packed;
mod rollup;
mod rows;
mod segment;
mod selector;
mod starvation;
mod store;
mod summary;
mod sums;
mod tasks;
mod window;

pub use clock::Moment;
pub use disk::{Disk, PlainDisk};
pub use memory::{MemoryReading, MemoryUse};
pub use rollup::{Roller, Work};
pub use selector::Selector;
pub use starvation::{Pressure, Quota, Starvation, StarvationTotal, Starvations};
pub use store::{
    Appender, Cursor, Extent, Protection, Reach, Retention, Selection, Store, WriteAt,
};
pub use summary::{
    Answer, Build, Coverage, KEYS, Request, Sources, Steps, Symbolizer, Unresolved, summarize,
};
pub use tasks::owner_of;
pub use window::{Column, Entry, Losses, Place, SLOT, Span, UnixMs, WINDOW, Window};

type Hasher = foldhash::fast::RandomState;
