//! What the kernel's error numbers mean, when it will not open an event.

use cgperf_kernel::event::Software;
use cgperf_kernel::{Refused, Scope};
use cgperf_proto::Attach;
use cgperf_record::{Attr, CpuId, PmuType, SampleFields, Tid};
use rustix::io::Errno;

use super::{Group, Member, Planner};
use crate::error::{Cause, Error};

pub fn explain_refusal(member: &Member, cpu: CpuId, Refused { position, error }: Refused) -> Error {
    let (errno, attr) = (Errno::from_io_error(&error), &member.attr);
    let unsupported = matches!(errno, Some(Errno::INVAL | Errno::OPNOTSUPP));
    let why = match errno {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => return Error::out_of_resources(error),
        Some(Errno::ACCESS | Errno::PERM) => {
            "the daemon needs CAP_PERFMON, and no security module or lockdown may forbid it"
        }
        Some(Errno::NOENT) => {
            "this CPU does not have the event, so choose another from `perfctl events`"
        }
        Some(Errno::NODEV) => "the CPU has gone offline, so try again",
        Some(Errno::BUSY) => "another program has the PMU to itself, so stop that one",
        Some(Errno::TOOBIG) => {
            "the kernel is too old for one of its terms or the group is too large, so ask for less"
        }
        _ if unsupported && attr.fields.contains(SampleFields::BRANCH_STACK) => {
            "the PMU cannot record these branches with it, so try -j any"
        }
        _ if unsupported && position > 0 => {
            "it does not fit on the PMU with the rest of its group, so make the group smaller"
        }
        Some(Errno::OPNOTSUPP) => {
            "its PMU cannot sample, so count it with `perfctl stat` or sample `cpu-clock`"
        }
        _ => "its PMU takes no such terms, modifiers or rate, so try it without them",
    };
    let cause = if matches!(errno, Some(Errno::ACCESS | Errno::PERM)) {
        Cause::Privilege
    } else {
        Cause::Precondition
    };
    cause.at(
        "spec.events",
        format!("the kernel will not open `{}` on CPU {cpu}: {error}; {why}", member.name),
    )
}

impl Group {
    /// Closing a tracepoint takes tens of milliseconds, and no PMU minds which software event it has beside it.
    fn attrs_for_trial(&self) -> Vec<Attr> {
        let attr = |member: &Member| match member.attr.pmu {
            PmuType::TRACEPOINT => Attr {
                pmu: PmuType::SOFTWARE,
                config: Software::Dummy.attr().config,
                ..member.attr.clone()
            },
            _ => member.attr.clone(),
        };
        self.members.iter().map(attr).collect()
    }
}

impl Planner<'_> {
    /// So that a plan which is shown is one that opens.
    pub(super) fn try_groups(&self, attach: Attach) -> Result<(), Error> {
        let host = self.context.host;
        let scope = if attach == Attach::Tasks { Scope::Thread(Tid(0)) } else { Scope::Host };
        for group in &self.groups {
            let Some(pmu) =
                group.members.iter().find_map(|member| host.pmu(member.pmu.as_deref()?))
            else {
                continue;
            };
            let Some(cpu) = host.cpu_for_trials_of(pmu) else {
                continue;
            };
            if let Some(refused) = self.context.trials.refusal(&group.attrs_for_trial(), scope, cpu)
            {
                return Err(explain_refusal(&group.members[refused.position], cpu, refused));
            }
        }
        Ok(())
    }
}
