//! Arm's Statistical Profiling Extension.
//!
//! [`Decoder`] turns AUX bytes into [`SpeRecord`]s, and each of those is written as an ordinary
//! sample of [`decoded_attr`], so that all that handles samples handles SPE too.

mod clock;
mod decoder;
mod names;
mod sample;
mod sources;

pub use clock::TimeConversion;
pub use decoder::Decoder;
pub use names::{EVENTS, OPERATION_TRAITS, Operation, event_names};
pub use sample::{Facts, Origin, decoded_attr};
pub use sources::Midr;

use crate::{Address, Tid};

/// One sampled operation. What had no packet is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpeRecord {
    pub instruction: Option<Address>,
    pub in_kernel: bool,
    pub target: Option<Address>,
    pub address: Option<Address>,
    pub physical_address: Option<u64>,
    /// In the host's first pid namespace.
    pub context: Option<Tid>,
    /// In ticks of the architected timer.
    pub timestamp: Option<u64>,
    pub events: u64,
    pub operation: Option<Operation>,
    /// Each model of CPU has its own codes.
    pub source: Option<u64>,
    /// Total, issue and translation, in cycles.
    pub latencies: [Option<u16>; 3],
}
