//! What the HTTP listener serves.

pub mod grafana;
pub mod metrics;
pub mod page;
