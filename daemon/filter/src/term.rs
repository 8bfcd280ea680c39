//! The terms of the language: what each reads, needs and can be compared with.

use cgperf_record::data_source::{self as source, BitField, Names};
use cgperf_record::{SampleFields as F, spe};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantity {
    Ip,
    Id,
    Tid,
    Pid,
    Cpu,
    Time,
    Address,
    Period,
    Transaction,
    PhysicalAddress,
    CodePageSize,
    DataPageSize,
    /// The whole weight, or the first part of one that has parts.
    Weight,
    WeightPart(BitField),
    DataSource(BitField),
    MemoryLevel,
    Snoop,
    Uid,
    Gid,
    Cgroup,
    SpeEvents,
    SpeOperation,
    Comm,
    /// One of a tracepoint's.
    Field,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Term {
    pub name: &'static str,
    pub quantity: Quantity,
    pub needs: F,
    pub constants: Names,
}

const TLB_CONSTANTS: Names = &[
    ("na", 1),
    ("any_hit", 2),
    ("any_miss", 4),
    ("l1_hit", 10),
    ("l1_miss", 12),
    ("l2_hit", 18),
    ("l2_miss", 20),
    ("walk", 32),
    ("os", 64),
    ("fault", 64),
];

const fn plain(name: &'static str, quantity: Quantity, needs: F) -> Term {
    Term { name, quantity, needs, constants: &[] }
}

const fn weight(name: &'static str, shift: u32, width: u32) -> Term {
    plain(name, Quantity::WeightPart(BitField::new(shift, width)), F::WEIGHT_STRUCT)
}

const fn memory(name: &'static str, quantity: Quantity, constants: Names) -> Term {
    Term { name, quantity, needs: F::DATA_SRC, constants }
}

pub static TERMS: [Term; 33] = [
    plain("ip", Quantity::Ip, F::IP),
    plain("id", Quantity::Id, F::ID),
    plain("tid", Quantity::Tid, F::TID),
    plain("pid", Quantity::Pid, F::TID),
    plain("cpu", Quantity::Cpu, F::CPU),
    plain("time", Quantity::Time, F::TIME),
    plain("addr", Quantity::Address, F::ADDR),
    plain("period", Quantity::Period, F::PERIOD),
    plain("txn", Quantity::Transaction, F::TRANSACTION),
    plain("weight", Quantity::Weight, F::WEIGHT),
    plain("phys_addr", Quantity::PhysicalAddress, F::PHYS_ADDR),
    plain("code_pgsz", Quantity::CodePageSize, F::CODE_PAGE_SIZE),
    plain("data_pgsz", Quantity::DataPageSize, F::DATA_PAGE_SIZE),
    weight("weight1", 0, 32),
    weight("weight2", 32, 16),
    weight("weight3", 48, 16),
    weight("ins_lat", 32, 16),
    weight("retire_lat", 48, 16),
    weight("p_stage_cyc", 48, 16),
    memory("mem_op", Quantity::DataSource(source::OPERATION), source::OPERATIONS),
    memory("mem_lvl", Quantity::MemoryLevel, source::LEVELS),
    memory("mem_lvlnum", Quantity::MemoryLevel, source::LEVELS),
    memory("mem_snoop", Quantity::Snoop, source::SNOOPS),
    memory("mem_remote", Quantity::DataSource(source::REMOTE), &[("remote", 1)]),
    memory("mem_lock", Quantity::DataSource(source::LOCK), source::LOCKS),
    memory("mem_dtlb", Quantity::DataSource(source::TLB), TLB_CONSTANTS),
    memory("mem_blk", Quantity::DataSource(source::BLOCKED), source::BLOCKS),
    memory("mem_hops", Quantity::DataSource(source::HOPS), source::HOP_COUNTS),
    plain("uid", Quantity::Uid, F::empty()),
    plain("gid", Quantity::Gid, F::empty()),
    plain("cgroup", Quantity::Cgroup, F::CGROUP),
    Term {
        name: "spe_event",
        quantity: Quantity::SpeEvents,
        needs: F::empty(),
        constants: spe::EVENTS,
    },
    Term {
        name: "spe_op",
        quantity: Quantity::SpeOperation,
        needs: F::empty(),
        constants: spe::OPERATION_TRAITS,
    },
];

/// These two are compared only in the daemon, and take text too.
pub static COMM: Term = plain("comm", Quantity::Comm, F::TID);
pub static FIELD: Term = plain("field", Quantity::Field, F::empty());

impl Term {
    pub fn is_of_spe(&self) -> bool {
        matches!(self.quantity, Quantity::SpeEvents | Quantity::SpeOperation)
    }

    /// The largest value that the term can have.
    pub fn maximum(&self) -> u64 {
        use Quantity::*;
        match self.quantity {
            WeightPart(field) | DataSource(field) => field.mask(),
            MemoryLevel => source::LEVEL.mask(),
            Snoop => (1 << (source::SNOOP.width + source::EXTENDED_SNOOP.width)) - 1,
            Tid | Pid | Cpu | Uid | Gid => u32::MAX.into(),
            _ => u64::MAX,
        }
    }

    pub fn constant(&self, name: &str) -> Option<u64> {
        let mut constants = self.constants.iter();
        constants.find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| *value)
    }
}
