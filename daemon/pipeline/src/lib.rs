//! From batches of records to sums and named samples. Live rings and recordings take the same path:
//!
//! ```text
//! records -> Router -> Batch -> Aggregator -> unwind -> Resolver -+-> Sums
//!            (on a collector)   (on the session's worker)         +-> analyses -> Sink
//! ```
//!
//! Nothing here starts a thread, reads a clock or opens a file. Those come in through [`Threads`],
//! the times that callers pass, [`CodeLookup`] and [`cgperf_process::ProcFs`].

mod aggregator;
mod analysis;
mod backlog;
mod detail;
pub mod gather;
mod held;
mod resolver;
mod sample;
mod schema;
mod slots;
mod sums;
mod threads;
mod totals;

pub use aggregator::Aggregator;
pub use analysis::growth::{AnonymousPage, Inspection, Inspector, MAX_HITS};
pub use backlog::can_unwind;
pub use detail::{Exposure, field_value, flag_for};
pub use resolver::{
    CodeLookup, DataPlace, Image, ImageId, JitNames, NamedTask, Resolver, RuntimeSupport,
    RuntimeWalker, Visit, frames_of,
};
pub use sample::{Count, NamedSample, Sink};
pub use schema::{EventLayout, GrowthRole, NamedEvent, OffCpuRole, Schema};
pub use slots::Slots;
pub use sums::{SumLimits, Sums};
pub use threads::{Job, OneThread, Threads};
pub use totals::{CgroupSums, CgroupTotals, LATENCY_BUCKETS};
