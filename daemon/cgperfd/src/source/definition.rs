//! All that it takes to open a session's events, at its start or again.

use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_pipeline::gather::BoundFilter;
use cgperf_proto::SessionSpec;

use super::Target;
use crate::budget::Priority;
use crate::error::{Cause, Error};
use crate::plan;

#[derive(Clone)]
pub struct Definition {
    pub spec: SessionSpec,
    pub target: Target,
    pub is_declared: bool,
    /// By how much the CPU budget has divided the rate.
    pub slowdown: u64,
}

impl Definition {
    pub fn priority(&self) -> Priority {
        if self.is_declared { Priority::Declared } else { Priority::Ordinary }
    }

    pub fn slowdown_note(&self) -> Option<String> {
        let factor = self.slowdown;
        (factor > 1).then(|| {
            format!(
                "To keep within limits.cpu, it samples at 1/{factor} of the rate asked for. Sums \
                 of events stay right; counts of samples do not compare."
            )
        })
    }
}

fn existing_cgroup(typed: &str) -> Result<CgroupPath, String> {
    let opened = Hierarchy::find().and_then(|all| all.open(&all.parse_path(typed)?));
    opened.map(|cgroup| cgroup.path).map_err(|error| error.to_string())
}

/// With `live`, the cgroups that the filter names must exist here. A recording's need not.
pub fn bind_filter(
    text: &str,
    field: &'static str,
    live: bool,
) -> Result<Option<BoundFilter>, Error> {
    let Some(filter) = plan::parse_filter(text, field)? else { return Ok(None) };
    let mut cgroups = Vec::new();
    for (typed, place) in &filter.cgroups {
        let path = if live {
            existing_cgroup(typed)
        } else {
            CgroupPath::new(typed)
                .ok_or("the path has `..`; give it from the hierarchy's root".into())
        };
        cgroups.push(path.map_err(|why| Cause::Invalid.at(field, filter.error_at(place, &why)))?);
    }
    Ok(Some(BoundFilter { filter, cgroups }))
}
