//! A plan as the API shows it.

use cgperf_proto as api;
use cgperf_record::Rate;

use super::{Member, Plan, Role};

impl Plan {
    pub fn describe(&self) -> api::Plan {
        let groups = self.event_set.groups.iter().map(|group| api::PlannedGroup {
            cpus: group.cpus.to_string(),
            members: group.members.iter().map(|member| self.describe_member(member)).collect(),
        });
        api::Plan {
            cgroup: self.cgroup.to_string(),
            attach: self.attach.into(),
            filter_in: self.filter_in.into(),
            groups: groups.collect(),
            implied: self.implied.clone(),
            cost: Some(self.cost),
            notes: self.notes.clone(),
        }
    }

    fn describe_member(&self, Member { attr, role, name, .. }: &Member) -> api::PlannedEvent {
        fn names<T>(bits: impl Iterator<Item = (&'static str, T)>) -> Vec<String> {
            bits.map(|(name, _)| name.to_owned()).collect()
        }
        api::PlannedEvent {
            name: role
                .event()
                .map_or(name.clone(), |event| self.schema.events[event].name.to_string()),
            role: match role {
                Role::Samples(_) => "samples",
                Role::Counts(_) => "counts",
                Role::Reads => "reads",
                Role::Leads(_) => "leads",
            }
            .into(),
            r#type: attr.pmu.0,
            config: attr.config.into(),
            sample_period: matches!(attr.rate, Rate::Period(_)).then(|| attr.rate_word()),
            sample_freq: matches!(attr.rate, Rate::Frequency(_)).then(|| attr.rate_word()),
            sample_type: names(attr.fields.iter_names()),
            read_format: names(attr.read_format.iter_names()),
            flags: attr.flags.iter_names().map(|(name, _)| name.to_lowercase()).collect(),
            precise_ip: attr.precision.into(),
            branch_sample_type: names(attr.branch_filter.iter_names()),
            sample_regs_user: attr.user_registers,
            sample_regs_intr: attr.interrupt_registers,
            sample_stack_user: attr.user_stack_bytes,
        }
    }
}
