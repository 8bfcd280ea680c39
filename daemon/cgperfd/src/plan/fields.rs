//! The optional fields of a sample, and what they need in turn.

use cgperf_filter::{Filter, Quantity};
use cgperf_kernel::event::Software;
use cgperf_proto::ImpliedField;
use cgperf_record::registers::RegisterSet;
use cgperf_record::spelling::suggest;
use cgperf_record::{PmuType, SampleFields as F};

use super::{Member, Planner, Role};
use crate::error::{Cause, Error};

/// The kernel works out each needed field whether asked to or not, but reports it only if asked.
const IMPLICATIONS: [(F, F, &str); 4] = [
    (F::CODE_PAGE_SIZE, F::IP, "the code page size is that of the instruction pointer"),
    (F::DATA_PAGE_SIZE, F::ADDR, "the data page size is that of the data address"),
    (F::PHYS_ADDR, F::ADDR, "the physical address is that of the data address"),
    (F::STACK_USER, F::REGS_USER, "a user stack is copied from the user's stack pointer"),
];

const OF_MAPPED_PAGE: F = F::PHYS_ADDR.union(F::DATA_PAGE_SIZE);
const OF_HARDWARE: F = F::WEIGHT.union(F::WEIGHT_STRUCT).union(F::DATA_SRC).union(F::TRANSACTION);
/// minor-faults, major-faults, alignment-faults and emulation-faults.
const HANDLED_FAULTS: std::ops::RangeInclusive<u64> = 5..=8;

impl Member {
    /// Why the event leaves `field` without a meaning, and what to use instead.
    pub(super) fn cannot_supply(&self, field: F) -> Option<&'static str> {
        let software = self.attr.pmu == PmuType::SOFTWARE;
        let handled_fault = software && HANDLED_FAULTS.contains(&self.attr.config[0]);
        let exact = self.pmu.as_ref().is_some_and(|pmu| self.attr.precision > 0 || pmu == "ibs_op");
        if exact {
            None
        } else if field.intersects(OF_HARDWARE) {
            Some("only a precise hardware event has it, such as those of `-e memory-accesses`")
        } else if Software::PageFaults.is(&self.attr) {
            let early = "it fires before the page exists, so use `minor-faults`";
            field.intersects(OF_MAPPED_PAGE).then_some(early)
        } else {
            let no_address =
                "it has no data address, so use `minor-faults` or a precise memory event";
            (field.intersects(F::ADDR | OF_MAPPED_PAGE) && !handled_fault).then_some(no_address)
        }
    }
}

impl Planner<'_> {
    pub(super) fn add_fields(&mut self, filter: Option<&Filter>) -> Result<(), Error> {
        let (spec, features) = (self.spec, self.context.host.features);
        let weight = if features.weight_parts { F::WEIGHT_STRUCT } else { F::WEIGHT };
        let registers = self.schema.registers();
        let mut user_registers = register_mask(registers, &spec.user_regs, "spec.user_regs")?;
        let interrupt_registers = register_mask(registers, &spec.intr_regs, "spec.intr_regs")?;
        let asked = [
            (spec.data, F::ADDR | F::DATA_SRC),
            (spec.phys_data, F::PHYS_ADDR),
            (spec.data_page_size, F::DATA_PAGE_SIZE),
            (spec.code_page_size, F::CODE_PAGE_SIZE),
            (spec.weight, weight),
            (spec.transaction, F::TRANSACTION),
            (user_registers != 0, F::REGS_USER),
            (interrupt_registers != 0, F::REGS_INTR),
            (spec.user_stack_bytes.is_some(), F::STACK_USER),
        ];
        let mut fields: F =
            asked.into_iter().filter(|(on, _)| *on).map(|(_, field)| field).collect();
        self.note_meaningless(fields - if spec.data { F::DATA_SRC } else { F::empty() });

        for comparison in filter.iter().flat_map(|filter| filter.comparisons()) {
            let needed = match comparison.term.quantity {
                Quantity::Weight => weight,
                // Every sample has a period: its own, or its event's fixed one.
                Quantity::Period => F::empty(),
                _ => comparison.term.needs,
            };
            let reason = format!("the filter's term `{}` reads it", comparison.term.name);
            self.imply(&mut fields, needed, &reason);
        }
        for (field, needed, reason) in IMPLICATIONS {
            if fields.contains(field) {
                self.imply(&mut fields, needed, reason);
            }
        }
        if fields.contains(F::REGS_USER) && user_registers == 0 {
            user_registers = registers.mask;
        }
        let too_new = fields.intersects(F::DATA_PAGE_SIZE | F::CODE_PAGE_SIZE)
            && !features.page_sizes
            || fields.contains(F::WEIGHT_STRUCT) && !features.weight_parts;
        if too_new && self.context.host.privileges.profile {
            let message = "this kernel samples neither page sizes nor parts of a weight; use \
                           Linux 5.12 or later";
            return Err(Cause::Precondition.at("spec", message));
        }
        let members = self.groups.iter_mut().flat_map(|group| &mut group.members);
        for Member { attr, .. } in members.filter(|member| matches!(member.role, Role::Samples(_)))
        {
            attr.fields |= fields;
            (attr.user_registers, attr.interrupt_registers) = (user_registers, interrupt_registers);
            attr.user_stack_bytes = spec.user_stack_bytes.unwrap_or(0);
        }
        Ok(())
    }

    /// Fields that every sample has are listed too, so that the dependency is seen.
    pub(super) fn imply(&mut self, fields: &mut F, needed: F, reason: &str) {
        for (name, _) in (needed - *fields).iter_names() {
            self.implied.push(ImpliedField { field: name.into(), reason: reason.into() });
        }
        *fields |= needed;
    }

    fn note_meaningless(&mut self, fields: F) {
        let notes: Vec<_> = (self.samplers())
            .flat_map(|member| {
                fields.iter_names().filter_map(|(name, field)| {
                    let why = member.cannot_supply(field)?;
                    Some(format!("{name} will be 0 in samples of `{}`: {why}.", member.name))
                })
            })
            .collect();
        notes.into_iter().for_each(|note| self.note(note));
    }
}

fn register_mask(set: RegisterSet, lists: &[String], field: &'static str) -> Result<u64, Error> {
    let names =
        lists.iter().flat_map(|list| list.split(',')).map(|name| name.trim().to_lowercase());
    let bit = |typed: String| match set.named(set.mask).find(|(name, _)| *name == typed) {
        Some((_, bit)) => Ok(bit),
        None if typed == "all" => Ok(set.mask),
        None => {
            let names: Vec<_> = set.named(set.mask).map(|(name, _)| name).collect();
            let remedy =
                suggest(&typed, &names, &format!("use `all`, or some of {}", names.join(", ")));
            Err(Cause::Invalid.at(field, format!("`{typed}` is not a register here; {remedy}")))
        }
    };
    names.map(bit).try_fold(0, |mask, bit| Ok(mask | bit?))
}
