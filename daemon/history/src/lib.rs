//! Aggregates on disk. `docs/history.md` describes the format.
//!
//! An [`Appender`] adds [`Window`]s to a session's segments in a [`Store`]. A [`Summary`] turns
//! those of a range of time, narrowed by a [`Selector`], back into a table.

mod appender;
mod coarsen;
mod cursor;
mod record;
mod segment;
mod selector;
mod store;
mod summary;
mod window;

pub use appender::{Appender, WriteAt};
pub use cursor::Cursor;
pub use segment::Reader;
pub use selector::Selector;
pub use store::{Retention, Selection, Store};
pub use summary::{Coverage, Summary};
pub use window::{Column, Entry, Losses, Span, UnixMs, Window};

type Hasher = foldhash::fast::RandomState;
