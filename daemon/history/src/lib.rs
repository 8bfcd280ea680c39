//! Aggregates on disk. `docs/always-on.md` describes the format.
//!
//! An [`Appender`] adds [`Window`]s to a session's segments in a [`Store`]. A [`Summary`] turns
//! those of a range of time, narrowed by a [`Selector`], back into a table.

mod appender;
mod clock;
mod coarsen;
mod cursor;
mod record;
mod retention;
mod segment;
mod selector;
mod starvation;
mod store;
mod summary;
mod window;

pub use appender::{Appender, WriteAt};
pub use clock::Moment;
pub use cursor::Cursor;
pub use retention::Retention;
pub use segment::Reader;
pub use selector::Selector;
pub use starvation::{Pressure, Quota, Starvation, StarvationTotal, Starvations};
pub use store::{Selection, Store};
pub use summary::{Coverage, Summary};
pub use window::{Column, Entry, Losses, Span, UnixMs, Window};

type Hasher = foldhash::fast::RandomState;
