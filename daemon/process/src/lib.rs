//! Which process had which mapping and name, and when.
//!
//! Samples are read later than they are taken, so every answer is for a time. The [`ProcessTable`]
//! is fed side-band records. What those cannot tell, [`Processes`] asks of the [`ProcFs`] that it is
//! given, and never while the table is locked.

mod backing;
mod family;
mod history;
mod kernel_code;
mod maps;
mod processes;
mod space;
mod table;

pub use backing::Backing;
pub use family::Family;
pub use history::Span;
pub use kernel_code::{KernelCode, KernelFunction};
pub use maps::{Maps, parse_maps_line};
pub use processes::{ProcFs, Processes};
pub use space::{AddressSpace, Layer, Region, SpaceId};
pub use table::{Change, KnownCgroup, ProcessTable, Task, Thread};
