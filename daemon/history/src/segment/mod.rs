//! A segment: a header, then a record for each window. Its records build up one dictionary.

mod reader;
mod version_1;
mod writer;

use prost::Message;
pub use reader::{Dictionary, Reader};
pub use writer::Writer;

use crate::Span;
use crate::code::StoredCode;
use crate::heading::{Heading, StoredHeading};
use crate::ids::StackId;
use crate::rows::Rows;
use crate::tasks::StoredTasks;

#[derive(Clone, Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    heading: StoredHeading,
    #[prost(message, required, tag = "2")]
    new_tasks: StoredTasks,
    #[prost(message, required, tag = "3")]
    new_code: StoredCode,
    /// A `StoredRows` of stacks, which a reader that wants a later window need not parse.
    #[prost(bytes = "vec", tag = "4")]
    rows: Vec<u8>,
    /// Each row's time is the start of its slot.
    #[prost(bool, tag = "5")]
    has_slots: bool,
}

/// A window whose rows refer to its segment's dictionary.
pub struct StoredWindow {
    pub span: Span,
    pub heading: Heading,
    pub rows: Rows<StackId>,
    pub has_slots: bool,
}
