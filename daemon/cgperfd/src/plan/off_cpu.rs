//! Timing how long threads are off the CPU.

use cgperf_kernel::event::Software;
use cgperf_proto::Attach;
use cgperf_record::{AttrFlags, SampleFields as F};

use super::{Group, Member, Planner, Role};
use crate::error::{Cause, Error};
use cgperf_pipeline::OffCpuRole;

pub(super) const OFF_CPU: &str = cgperf_profile::Event::OFF_CPU;
pub(super) const SWITCHES: &str = "context-switches/name=off-cpu,period=1/";

impl Member {
    /// A thread can be woken from any cgroup, so this one is opened for the whole host.
    pub fn hears_wakeups(&self) -> bool {
        self.role == Role::Reads && self.attr.fields.contains(F::RAW)
    }
}

impl Planner<'_> {
    pub(super) fn is_off_cpu(&self) -> bool {
        self.spec.events.iter().any(|list| list.trim().eq_ignore_ascii_case(OFF_CPU))
    }

    /// Returns each event's part.
    pub(super) fn add_off_cpu_events(&mut self) -> Result<Vec<OffCpuRole>, Error> {
        let spec = self.spec;
        let mistakes = [
            (
                self.schema.events.len() > 1 || spec.counting,
                "spec.events",
                "`off-cpu` must be a sampling session's only event; start another session for the \
                 others",
            ),
            (
                spec.frequency.or(spec.period).is_some(),
                "spec.period",
                "`off-cpu` times every switch, and has no rate; leave out -F and -c",
            ),
            (
                matches!(spec.attach(), Attach::Shared | Attach::Tasks),
                "spec.attach",
                "`off-cpu` watches one cgroup's switches; use --attach cgroup",
            ),
            (
                spec.keep_samples,
                "spec.keep_samples",
                "perf.data has no place for the time off the CPU; stream the session instead",
            ),
        ];
        if let Some((_, field, message)) = mistakes.into_iter().find(|(made, ..)| *made) {
            return Err(Cause::Invalid.at(field, message));
        }
        self.groups[0].members[0].attr.flags |= AttrFlags::CONTEXT_SWITCH;
        ["sleeping", "waiting"]
            .iter()
            .for_each(|name| _ = self.schema.add_event(name, "", &Software::Dummy.attr(), None));
        self.schema
            .events
            .iter_mut()
            .for_each(|event| (event.is_time, event.generic_name) = (true, String::new()));

        if self.context.host.has_own_pid_namespace {
            // The tracepoint tells who was woken by the host's numbers.
            self.note(
                "Outside the host's pid namespace, the wait for a CPU after a wake-up counts as \
                 sleeping.",
            );
            return Ok(vec![OffCpuRole::Leaves]);
        }
        let format = self
            .context
            .host
            .tracefs
            .as_ref()
            .and_then(|tracefs| tracefs.format("sched", "sched_wakeup"));
        let Some((id, field)) = format.and_then(|format| {
            Some((format.id, format.fields.into_iter().find(|field| field.name == "pid")?))
        }) else {
            self.note(
                "Without tracefs, the wait for a CPU after a wake-up counts as sleeping; mount it \
                 at /sys/kernel/tracing and restart cgperfd.",
            );
            return Ok(vec![OffCpuRole::Leaves]);
        };
        let mut reader = self.tracepoint_reader(id, "sched:sched_wakeup");
        reader.attr.fields = F::TID | F::TIME | F::CPU | F::RAW;
        let mut group = Group { members: vec![reader], ..self.groups[0].clone() };
        group.settle_leadership();
        self.groups.push(group);
        Ok(vec![OffCpuRole::Leaves, OffCpuRole::Wakes(field)])
    }
}
