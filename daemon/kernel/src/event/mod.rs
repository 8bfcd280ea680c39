//! Events in perf's syntax: parsed, then resolved against a host.

mod generic;
mod names;
mod resolve;
mod settings;
mod syntax;
mod vendor;

pub use generic::{TAKEN_BRANCHES, alias_attr, supported_form, taken_branches_code};
pub use names::{KnownEvent, Software, catalogue, generic_name};
pub use resolve::{Event, Group, Placement, no_pmu, resolve};
pub use settings::Settings;
pub use vendor::VendorEvents;

/// One sentence that names the cause and the remedy.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    /// Wrong on any host.
    #[error("{0}")]
    Invalid(String),
    /// Beyond this host.
    #[error("{0}")]
    Unavailable(String),
}

/// Checks what can be checked without a host.
pub fn check_syntax(text: &str) -> Result<(), EventError> {
    syntax::parse(text).map(drop)
}
