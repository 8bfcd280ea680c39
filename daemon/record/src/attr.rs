//! `perf_event_attr` as a plain value. It decides the layout of every record.

use bitflags::bitflags;

use crate::spelling::suggest;

/// The number that selects a PMU. Those beyond the constants come from sysfs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PmuType(pub u32);

impl PmuType {
    pub const HARDWARE: PmuType = PmuType(0);
    pub const SOFTWARE: PmuType = PmuType(1);
    pub const TRACEPOINT: PmuType = PmuType(2);
    pub const HW_CACHE: PmuType = PmuType(3);
    pub const RAW: PmuType = PmuType(4);
    pub const BREAKPOINT: PmuType = PmuType(5);
    /// No kernel's: that of the samples which [`crate::spe`] makes.
    pub const DECODED_SPE: PmuType = PmuType(u32::from_be_bytes(*b"SPE1"));
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Rate {
    /// The event only counts.
    #[default]
    Never,
    /// One sample for this many occurrences.
    Period(u64),
    /// The kernel adjusts the period to give this many samples a second.
    Frequency(u64),
}

bitflags! {
    /// `sample_type`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct SampleFields: u64 {
        const IP = 1 << 0;
        const TID = 1 << 1;
        const TIME = 1 << 2;
        const ADDR = 1 << 3;
        const READ = 1 << 4;
        const CALLCHAIN = 1 << 5;
        const ID = 1 << 6;
        const CPU = 1 << 7;
        const PERIOD = 1 << 8;
        const STREAM_ID = 1 << 9;
        const RAW = 1 << 10;
        const BRANCH_STACK = 1 << 11;
        const REGS_USER = 1 << 12;
        const STACK_USER = 1 << 13;
        const WEIGHT = 1 << 14;
        const DATA_SRC = 1 << 15;
        const IDENTIFIER = 1 << 16;
        const TRANSACTION = 1 << 17;
        const REGS_INTR = 1 << 18;
        const PHYS_ADDR = 1 << 19;
        const AUX = 1 << 20;
        const CGROUP = 1 << 21;
        const DATA_PAGE_SIZE = 1 << 22;
        const CODE_PAGE_SIZE = 1 << 23;
        const WEIGHT_STRUCT = 1 << 24;
    }

    /// `read_format`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct ReadFormat: u64 {
        const TOTAL_TIME_ENABLED = 1 << 0;
        const TOTAL_TIME_RUNNING = 1 << 1;
        const ID = 1 << 2;
        const GROUP = 1 << 3;
        const LOST = 1 << 4;
    }

    /// `branch_sample_type`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct BranchFilter: u64 {
        const USER = 1 << 0;
        const KERNEL = 1 << 1;
        const HV = 1 << 2;
        const ANY = 1 << 3;
        const ANY_CALL = 1 << 4;
        const ANY_RETURN = 1 << 5;
        const IND_CALL = 1 << 6;
        const ABORT_TX = 1 << 7;
        const IN_TX = 1 << 8;
        const NO_TX = 1 << 9;
        const COND = 1 << 10;
        const CALL_STACK = 1 << 11;
        const IND_JUMP = 1 << 12;
        const CALL = 1 << 13;
        const NO_FLAGS = 1 << 14;
        const NO_CYCLES = 1 << 15;
        const TYPE_SAVE = 1 << 16;
        const HW_INDEX = 1 << 17;
        const PRIV_SAVE = 1 << 18;
        const COUNTERS = 1 << 19;
    }

    /// The attr's one-bit fields. `freq` and `precise_ip` are [`Attr::rate`] and [`Attr::precision`].
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct AttrFlags: u64 {
        const DISABLED = 1 << 0;
        const INHERIT = 1 << 1;
        const PINNED = 1 << 2;
        const EXCLUSIVE = 1 << 3;
        const EXCLUDE_USER = 1 << 4;
        const EXCLUDE_KERNEL = 1 << 5;
        const EXCLUDE_HV = 1 << 6;
        const EXCLUDE_IDLE = 1 << 7;
        const MMAP = 1 << 8;
        const COMM = 1 << 9;
        const INHERIT_STAT = 1 << 11;
        const ENABLE_ON_EXEC = 1 << 12;
        const TASK = 1 << 13;
        const WATERMARK = 1 << 14;
        const MMAP_DATA = 1 << 17;
        const SAMPLE_ID_ALL = 1 << 18;
        const EXCLUDE_HOST = 1 << 19;
        const EXCLUDE_GUEST = 1 << 20;
        const EXCLUDE_CALLCHAIN_KERNEL = 1 << 21;
        const EXCLUDE_CALLCHAIN_USER = 1 << 22;
        const MMAP2 = 1 << 23;
        const COMM_EXEC = 1 << 24;
        const USE_CLOCKID = 1 << 25;
        const CONTEXT_SWITCH = 1 << 26;
        const NAMESPACES = 1 << 28;
        const KSYMBOL = 1 << 29;
        const BPF_EVENT = 1 << 30;
        const CGROUP = 1 << 32;
        const BUILD_ID = 1 << 34;
    }
}

impl AttrFlags {
    /// Those that leave out a level of privilege, guests or their host.
    pub const EXCLUSIONS: Self = Self::EXCLUDE_USER
        .union(Self::EXCLUDE_KERNEL)
        .union(Self::EXCLUDE_HV)
        .union(Self::EXCLUDE_HOST)
        .union(Self::EXCLUDE_GUEST);
}

impl BranchFilter {
    pub const PRIVILEGES: Self = Self::USER.union(Self::KERNEL).union(Self::HV);

    /// As in perf's `-j`.
    pub const SPELLINGS: [(&str, Self); 20] = [
        ("any", Self::ANY),
        ("any_call", Self::ANY_CALL),
        ("any_ret", Self::ANY_RETURN),
        ("ind_call", Self::IND_CALL),
        ("ind_jmp", Self::IND_JUMP),
        ("call", Self::CALL),
        ("cond", Self::COND),
        ("u", Self::USER),
        ("k", Self::KERNEL),
        ("hv", Self::HV),
        ("abort_tx", Self::ABORT_TX),
        ("in_tx", Self::IN_TX),
        ("no_tx", Self::NO_TX),
        ("stack", Self::CALL_STACK),
        ("no_flags", Self::NO_FLAGS),
        ("no_cycles", Self::NO_CYCLES),
        ("save_type", Self::TYPE_SAVE),
        ("hw_index", Self::HW_INDEX),
        ("priv", Self::PRIV_SAVE),
        ("counter", Self::COUNTERS),
    ];

    /// Reads a list such as `any,u`. Privileges alone mean any branch, as in perf.
    pub fn from_spellings(list: &str) -> Result<Self, String> {
        let mut filter = Self::empty();
        for typed in list.split(',').map(str::trim) {
            let known = Self::SPELLINGS.iter().find(|(name, _)| name.eq_ignore_ascii_case(typed));
            filter |= known.map(|(_, bit)| *bit).ok_or_else(|| {
                let names = Self::SPELLINGS.map(|(name, _)| name);
                let remedy = suggest(typed, names, &format!("the kinds are {}", names.join(", ")));
                format!("`{typed}` is not a kind of branch; {remedy}")
            })?;
        }
        Ok(if Self::PRIVILEGES.contains(filter) { filter | Self::ANY } else { filter })
    }
}

const FREQUENCY_BIT: u64 = 1 << 10;
pub(crate) const PRECISION_SHIFT: u32 = 15;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attr {
    pub pmu: PmuType,
    /// `config`, then `config1` to `config4`.
    pub config: [u64; 5],
    pub rate: Rate,
    pub fields: SampleFields,
    pub read_format: ReadFormat,
    pub flags: AttrFlags,
    /// `precise_ip`, 0 to 3.
    pub precision: u8,
    /// Bytes in the ring at which a reader is woken.
    pub wakeup_watermark: u32,
    pub branch_filter: BranchFilter,
    pub user_registers: u64,
    pub interrupt_registers: u64,
    pub user_stack_bytes: u32,
    pub clock: i32,
    /// 0 leaves the depth to `kernel.perf_event_max_stack`.
    pub max_stack: u16,
}

impl Attr {
    /// The 64-bit word of bit fields, as the kernel lays it out.
    pub fn flag_word(&self) -> u64 {
        let frequency = if matches!(self.rate, Rate::Frequency(_)) { FREQUENCY_BIT } else { 0 };
        self.flags.bits() | frequency | u64::from(self.precision & 3) << PRECISION_SHIFT
    }

    /// The union of `sample_period` and `sample_freq`.
    pub fn rate_word(&self) -> u64 {
        match self.rate {
            Rate::Never => 0,
            Rate::Period(value) | Rate::Frequency(value) => value,
        }
    }
}
