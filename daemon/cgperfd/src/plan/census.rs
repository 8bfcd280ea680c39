//! A census of threads: the whole of a session with the event `wait`, and the start of one with `off-cpu`.

use std::time::Duration;

use cgperf_kernel::event::Software;
use cgperf_pipeline::EventLayout;
use cgperf_profile::Event;
use cgperf_proto::SessionSpec;

use super::spec::{names_event, target_and_stacks};
use super::{Member, Planner};
use crate::error::{Cause, Error};

const USUAL_FREQUENCY: u64 = 10;
const HIGHEST_FREQUENCY: u64 = 100;
/// What a session in the config may take, in CPUs: of each of the host's, and at least.
const SHARE_OF_EACH_CPU: f64 = 0.002;
const LEAST_SHARE: f64 = 0.005;
/// Someone who has asked for a session is waiting for its answer.
const LEAST_SHARE_ON_REQUEST: f64 = 0.05;
/// Of threads that have run since the census before, in each census.
const COPIES_FOR_EACH_CPU: usize = 3;
const LEAST_COPIES_ON_REQUEST: usize = 100;

#[derive(Clone, Copy, Debug)]
pub struct Pacing {
    pub period: Duration,
    /// In CPUs. The period grows to keep within this.
    pub budget: f64,
    pub copies: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct CensusPlan {
    /// `None` for one that is taken once.
    pub pacing: Option<Pacing>,
    pub uses_bpf: bool,
    /// Without BPF, it must not ask where a thread under a quota is.
    pub avoids_quotas: bool,
    pub has_stacks: bool,
    pub finds_holders: bool,
    /// It is for `perfctl threads`, which shows those that are on a CPU too.
    pub is_dump: bool,
}

pub fn takes_census(spec: &SessionSpec) -> bool {
    names_event(spec, Event::WAIT) || names_event(spec, Event::OFF_CPU)
}

impl Planner<'_> {
    pub(super) fn is_census(&self) -> bool {
        names_event(self.spec, Event::WAIT)
    }

    pub(super) fn add_wait_event(&mut self) -> Result<(), Error> {
        let spec = self.spec;
        let suitable = SessionSpec {
            frequency: spec.frequency,
            history: spec.history,
            ..target_and_stacks(spec)
        };
        let mistakes = [
            (
                spec.events.len() > 1
                    || spec.events.iter().any(|list| list.contains(','))
                    || spec.counting,
                "spec.events",
                "`wait` must be a sampling session's only event; start another session for the others",
            ),
            (
                spec.frequency > Some(HIGHEST_FREQUENCY),
                "spec.frequency",
                "a census is taken at most 100 times a second; use -F 100 or less, or --preset \
                 off-cpu to time every wait",
            ),
            (
                *spec != suitable,
                "spec",
                "a census opens no event, so a period, a filter, rings, sample fields and kept \
                 samples mean nothing to it; leave them out, or use --preset off-cpu",
            ),
        ];
        if let Some((_, field, message)) = mistakes.into_iter().find(|(made, ..)| *made) {
            return Err(Cause::Invalid.at(field, message));
        }
        self.schema.add_event(Event::WAIT, "", &Software::Dummy.attr(), None);
        for event in &mut self.schema.events {
            (event.is_time, event.generic_name) = (true, String::new());
        }
        Ok(())
    }

    fn pacing(&self) -> Pacing {
        let (cpus, is_declared) = (self.context.host.cpus.len(), self.context.declared);
        let least_share = if is_declared { LEAST_SHARE } else { LEAST_SHARE_ON_REQUEST };
        let least_copies = if is_declared { 0 } else { LEAST_COPIES_ON_REQUEST };
        Pacing {
            period: Duration::from_secs(1) / self.spec.frequency.unwrap_or(USUAL_FREQUENCY) as u32,
            budget: least_share.max(SHARE_OF_EACH_CPU * cpus as f64),
            copies: least_copies.max(COPIES_FOR_EACH_CPU * cpus),
        }
    }

    fn note_lack_of_bpf(&mut self, why: &str, avoids_quotas: bool) {
        self.note(format!(
            "Threads are read from /proc, since {why}. Waits under a millisecond then come out low, \
             and those for a CPU have no stack."
        ));
        if avoids_quotas {
            self.note(
                "Threads under a CPU quota have neither a stack nor a kind, since asking /proc for \
                 those can hang Linux 6.12 to 6.17. Let the daemon use BPF.",
            );
        }
        if self.context.host.has_own_pid_namespace {
            self.note("Threads outside the daemon's pid namespace are missing.");
        }
    }

    /// Call it once the layouts of the kernel's records are there.
    pub(super) fn add_census(&mut self) -> Option<CensusPlan> {
        let is_repeated = self.is_census();
        if !is_repeated && !self.is_off_cpu() {
            return None;
        }
        self.note("Threads that wait to be given work are left out of reports; --idle shows them.");
        if !self.spec.filter.trim().is_empty() {
            self.note("With a filter, a thread that sleeps throughout the session is missing.");
            return None;
        }
        let obstacle = self.context.census_obstacle.clone();
        let avoids_quotas = self.context.host.may_hang_on_throttled_threads();
        if let Some(why) = obstacle.as_ref().filter(|_| is_repeated) {
            self.note_lack_of_bpf(why, avoids_quotas);
        }
        self.schema.layouts.push(EventLayout::of_census());
        Some(CensusPlan {
            pacing: is_repeated.then(|| self.pacing()),
            uses_bpf: obstacle.is_none(),
            avoids_quotas,
            has_stacks: is_repeated || self.members().any(Member::has_stack),
            // The history does not keep them.
            finds_holders: is_repeated && !(self.context.declared && self.spec.history),
            is_dump: false,
        })
    }
}
