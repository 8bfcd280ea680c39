//! Keeps events on each cgroup of a target.

use std::sync::Arc;

use cgperf_record::CgroupId;
use hashbrown::HashMap;

use super::follower::Coverage;
use super::{OwnerId, Source, Target};
use crate::error::{Cause, Error};

/// Each has a set of events on every CPU, which the scheduler switches in and out.
const MAX_CGROUPS: usize = 64;

pub struct CgroupCoverage {
    source: Arc<Source>,
    target: Target,
    covered: HashMap<CgroupId, OwnerId>,
}

impl CgroupCoverage {
    pub fn new(source: &Arc<Source>, target: &Target) -> Self {
        Self { source: source.clone(), target: target.clone(), covered: HashMap::new() }
    }
}

impl Coverage for CgroupCoverage {
    fn scan(&mut self) -> Result<u64, Error> {
        let cgroups = self.target.cgroups();
        if cgroups.len() > MAX_CGROUPS {
            let message = format!(
                "over {MAX_CGROUPS} cgroups have those labels; name fewer, or use --attach shared"
            );
            return Err(Cause::Limit.at("spec.cgroup", message));
        }
        let gone = self.covered.extract_if(|id, _| cgroups.iter().all(|cgroup| cgroup.id != *id));
        gone.for_each(|(_, owner)| self.source.detach(owner));
        let mut late_threads = 0;
        for cgroup in cgroups {
            if self.covered.contains_key(&cgroup.id) {
                continue;
            }
            match self.source.attach_to_cgroup(&cgroup) {
                Ok(owner) => drop(self.covered.insert(cgroup.id, owner)),
                Err(_) if cgroup.is_removed() => {}
                Err(error) => return Err(error.error),
            }
            late_threads += cgroup.threads().len() as u64;
        }
        Ok(late_threads)
    }

    fn follows_threads(&self) -> bool {
        false
    }

    fn is_settled(&self) -> bool {
        true
    }
}
