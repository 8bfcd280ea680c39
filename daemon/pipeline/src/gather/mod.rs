//! The collector's half of the pipeline. It borrows records in place, and allocates nothing and
//! takes no lock for a sample.

mod batch;
mod companions;
mod deltas;
mod input;
mod layouts;
mod route;
mod router;
mod throttles;
mod trace;

pub use batch::{Batch, BatchTask, SchedulerEvent};
pub(crate) use batch::{SlotCount, TimedKind, TimedSample, slice};
pub use input::{
    BoundFilter, CgroupSelection, Claim, InputOwner, SessionInput, TaskClaim, WindowGrid,
};
pub use layouts::LayoutsById;
pub use router::{RingState, Router};
pub use trace::{Runner, Trace};
