//! A filter as the first part of a `BPF_PROG_TYPE_PERF_EVENT` program.
//!
//! R6 holds the kernel's `perf_sample_data`, which is filled in before the program runs. Each
//! comparison loads its quantity into R0.

use cgperf_bpf::Arithmetic::{And, Move, Or, ShiftLeft, ShiftRight};
use cgperf_bpf::Register::{R0, R1, R2, R6};
use cgperf_bpf::{Assembler, Condition, Helper, Label, Register, Width};
use cgperf_record::data_source::{self as source, BitField};
use cgperf_record::{Attr, CgroupId, Rate, SampleFields};

use crate::{Comparison, Filter, KernelLayout, Operator, Quantity};

/// A cgroup of the v2 hierarchy, whose root is at level 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ancestor {
    pub level: u32,
    pub id: CgroupId,
}

pub struct Target<'a> {
    pub layout: &'a KernelLayout,
    /// It must sample every field that the filter needs.
    pub attr: &'a Attr,
    /// One for each of [`Filter::cgroups`].
    pub cgroups: &'a [Ancestor],
}

impl Filter {
    /// Jumps to `reject`, or else falls through. R1 must hold the program's context, and R7 to R9
    /// are left alone.
    pub fn compile(&self, code: &mut Assembler, target: &Target<'_>, reject: Label) {
        code.call_kernel(target.layout.cast_function);
        code.load(Width::Double, R6, R0, target.layout.sample_data);
        for clause in &self.clauses {
            let satisfied = code.label();
            clause.iter().for_each(|it| compare(code, it, target, satisfied));
            code.jump(reject);
            code.place(satisfied);
        }
    }
}

/// Jumps to `holds` if the comparison does, and else falls through.
fn compare(code: &mut Assembler, comparison: &Comparison, target: &Target<'_>, holds: Label) {
    let fails = code.label();
    let mut value = comparison.value;
    let layout = target.layout;
    let mut double = |offset| code.load(Width::Double, R0, R6, offset);
    match comparison.term.quantity {
        // A filter with these runs in the daemon.
        Quantity::SpeEvents | Quantity::SpeOperation | Quantity::Comm | Quantity::Field => {
            code.apply(Move, R0, 0);
            code.jump_if(R0, Condition::Equal, 0, fails);
        }
        Quantity::Ip => double(layout.ip),
        Quantity::Id => double(layout.id),
        Quantity::Time => double(layout.time),
        Quantity::Address => double(layout.address),
        Quantity::Transaction => double(layout.transaction),
        Quantity::PhysicalAddress => double(layout.physical_address),
        Quantity::CodePageSize => double(layout.code_page_size),
        Quantity::DataPageSize => double(layout.data_page_size),
        Quantity::Pid => code.load(Width::Word, R0, R6, layout.task),
        Quantity::Tid => code.load(Width::Word, R0, R6, layout.task + 4),
        Quantity::Cpu => code.load(Width::Word, R0, R6, layout.cpu),
        // Software events leave a fixed period out of their sample data.
        Quantity::Period => match target.attr.rate {
            Rate::Period(fixed) if !target.attr.fields.contains(SampleFields::PERIOD) => {
                code.constant(R0, fixed);
            }
            _ => double(layout.period),
        },
        Quantity::Weight if target.attr.fields.contains(SampleFields::WEIGHT_STRUCT) => {
            extract(code, R0, layout.weight, BitField::new(0, 32));
        }
        Quantity::Weight => double(layout.weight),
        Quantity::WeightPart(field) => extract(code, R0, layout.weight, field),
        Quantity::DataSource(field) => extract(code, R0, layout.data_source, field),
        Quantity::Snoop => {
            extract(code, R0, layout.data_source, source::EXTENDED_SNOOP);
            code.apply(ShiftLeft, R0, source::SNOOP.width as i32);
            extract(code, R1, layout.data_source, source::SNOOP);
            code.combine(Or, R0, R1);
        }
        Quantity::MemoryLevel => {
            memory_level(code, layout);
            if comparison.operator.is_ordering() {
                code.jump_if(R0, Condition::Equal, source::LEVEL_NOT_AVAILABLE as i32, fails);
            }
        }
        Quantity::Uid => {
            code.call(Helper::CurrentUidGid);
            narrow(code, R0, BitField::new(0, 32));
        }
        Quantity::Gid => {
            code.call(Helper::CurrentUidGid);
            narrow(code, R0, BitField::new(32, 32));
        }
        Quantity::Cgroup => {
            let ancestor = target.cgroups[value as usize];
            code.apply(Move, R1, ancestor.level as i32);
            code.call(Helper::CurrentAncestorCgroup);
            value = ancestor.id.0;
        }
    }
    code.constant(R2, value);
    if matches!(comparison.operator, Operator::AllBits | Operator::NotAllBits) {
        code.combine(And, R0, R2);
    }
    let condition = match comparison.operator {
        Operator::Equal | Operator::AllBits => Condition::Equal,
        Operator::NotEqual | Operator::NotAllBits => Condition::NotEqual,
        Operator::Greater => Condition::Greater,
        Operator::GreaterOrEqual => Condition::GreaterOrEqual,
        Operator::Less => Condition::Less,
        Operator::LessOrEqual => Condition::LessOrEqual,
        Operator::AnyBit => Condition::AnyBit,
    };
    code.jump_between(R0, condition, R2, holds);
    code.place(fails);
}

fn extract(code: &mut Assembler, to: Register, offset: i16, field: BitField) {
    code.load(Width::Double, to, R6, offset);
    narrow(code, to, field);
}

fn narrow(code: &mut Assembler, register: Register, field: BitField) {
    code.apply(ShiftLeft, register, (64 - field.shift - field.width) as i32);
    code.apply(ShiftRight, register, (64 - field.width) as i32);
}

/// What `DataSource::level_number` computes.
fn memory_level(code: &mut Assembler, layout: &KernelLayout) {
    let (legacy, hit, known) = (code.label(), code.label(), code.label());
    let unavailable = source::LEVEL_NOT_AVAILABLE as i32;
    extract(code, R0, layout.data_source, source::LEVEL);
    code.jump_if(R0, Condition::Equal, 0, legacy);
    code.jump_if(R0, Condition::NotEqual, unavailable, known);
    code.place(legacy);
    extract(code, R1, layout.data_source, source::LEGACY_LEVEL);
    code.apply(Move, R0, unavailable);
    code.jump_if(R1, Condition::AnyBit, source::LEGACY_HIT as i32, hit);
    code.jump(known);
    code.place(hit);
    for (bits, level) in source::legacy_levels() {
        code.apply(Move, R0, level as i32);
        code.jump_if(R1, Condition::AnyBit, bits as i32, known);
    }
    code.apply(Move, R0, unavailable);
    code.place(known);
}
