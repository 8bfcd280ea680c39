//! A session's samples as perf.data records, to be replayed or exported.

mod announcer;
mod kept;
mod spool;

use std::io;

pub use kept::Kept;
pub use spool::Spool;

use crate::error::{Cause, Error};

pub fn unreadable_spool(error: &io::Error) -> Error {
    Cause::Internal.at(
        "",
        format!(
            "the kept samples cannot be read back: {error}; check the disk that holds the state \
             directory"
        ),
    )
}
