//! `PERF_RECORD_SAMPLE`. A field that the event did not ask for is `None`.

use crate::cursor::{Cursor, DecodeError, Words};
use crate::{
    Address, Attr, BranchFilter, BranchStack, CgroupId, CounterRead, CpuId, DataSource, EventId,
    Pid, Rate, RawRecord, SampleFields as F, Tid, Timestamp,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Privilege {
    Kernel,
    User,
    /// A hypervisor, a guest, or a level that the kernel did not state.
    #[default]
    Foreign,
}

/// A return address lies after its call, perhaps in the next function, so it is looked up one
/// byte earlier than an instruction pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CodeAddress {
    Instruction(Address),
    Return(Address),
}

impl CodeAddress {
    pub fn for_lookup(self) -> Address {
        match self {
            Self::Instruction(address) => address,
            Self::Return(address) => Address(address.0.saturating_sub(1)),
        }
    }
}

/// The kernel's walk of the stack: addresses, and markers where the privilege changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallChain<'a>(pub Words<'a>);

impl<'a> CallChain<'a> {
    const FIRST_MARKER: u64 = -4095_i64 as u64;
    pub const KERNEL_MARKER: u64 = -128_i64 as u64;
    pub const USER_MARKER: u64 = -512_i64 as u64;
    /// As a return address, it stands for callers that are missing. Nothing is ever mapped there.
    pub const MISSING: u64 = 0xfff;

    /// A chain that does not reach its thread's start ends in the number of the hint that says why.
    pub fn truncation(word: u64) -> Option<crate::Hint> {
        (word < Self::MISSING)
            .then(|| crate::Hint::from_number(word))?
            .filter(|hint| hint.is_of_stack())
    }

    /// How many words come before the user's first address.
    pub fn user_start(self) -> usize {
        self.0
            .iter()
            .position(|word| word == Self::USER_MARKER)
            .map_or(self.0.len(), |marker| marker + 1)
    }

    /// Leaf first.
    pub fn frames(self) -> impl Iterator<Item = (Privilege, CodeAddress)> + 'a {
        let (mut privilege, mut innermost) = (Privilege::Foreign, true);
        self.0.iter().filter_map(move |word| {
            if word >= Self::FIRST_MARKER {
                privilege = match word {
                    Self::KERNEL_MARKER => Privilege::Kernel,
                    Self::USER_MARKER => Privilege::User,
                    _ => Privilege::Foreign,
                };
                innermost = true;
                return None;
            }
            match std::mem::take(&mut innermost) {
                true => Some((privilege, CodeAddress::Instruction(Address(word)))),
                // A null return address is how some runtimes end the chain.
                false => (word != 0).then_some((privilege, CodeAddress::Return(Address(word)))),
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Whole(u64),
    /// What each part means depends on the PMU.
    Parts(u32, u16, u16),
}

impl Weight {
    /// The latency that perf calls the weight.
    pub fn first(self) -> u64 {
        match self {
            Self::Whole(weight) => weight,
            Self::Parts(first, ..) => first.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers<'a> {
    /// 1 for a 32-bit task, 2 for a 64-bit one, 0 where there are no registers to show.
    pub abi: u64,
    mask: u64,
    pub(crate) values: Words<'a>,
}

impl<'a> Registers<'a> {
    fn take(cursor: &mut Cursor<'a>, mask: u64) -> Result<Self, DecodeError> {
        let abi = cursor.u64()?;
        let values = cursor.words(if abi == 0 { 0 } else { mask.count_ones().into() })?;
        Ok(Self { abi, mask, values })
    }

    /// Each register's number in the architecture's `perf_regs.h`, and its value.
    pub fn iter(self) -> impl Iterator<Item = (u32, u64)> + 'a {
        (0..u64::BITS).filter(move |bit| self.mask >> bit & 1 == 1).zip(self.values.iter())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    pub privilege: Privilege,
    pub id: Option<EventId>,
    pub ip: Option<Address>,
    pub task: Option<(Pid, Tid)>,
    pub time: Option<Timestamp>,
    pub address: Option<Address>,
    pub stream_id: Option<EventId>,
    pub cpu: Option<CpuId>,
    /// The sampled period, or else the event's fixed one.
    pub period: Option<u64>,
    pub read: Option<CounterRead<'a>>,
    pub call_chain: Option<CallChain<'a>>,
    pub raw: Option<&'a [u8]>,
    pub branches: Option<BranchStack<'a>>,
    pub user_registers: Option<Registers<'a>>,
    /// The valid part of the copy.
    pub user_stack: Option<&'a [u8]>,
    pub weight: Option<Weight>,
    pub data_source: Option<DataSource>,
    pub transaction: Option<u64>,
    pub interrupt_registers: Option<Registers<'a>>,
    pub physical_address: Option<u64>,
    pub cgroup: Option<CgroupId>,
    pub data_page_size: Option<u64>,
    pub code_page_size: Option<u64>,
    pub aux: Option<&'a [u8]>,
    pub spe: Option<crate::spe::Facts<'a>>,
}

/// Fields that most sessions leave out, so that one test skips them all.
const RARE_FIELDS: F = F::RAW
    .union(F::BRANCH_STACK)
    .union(F::REGS_USER)
    .union(F::STACK_USER)
    .union(F::WEIGHT)
    .union(F::WEIGHT_STRUCT)
    .union(F::DATA_SRC)
    .union(F::TRANSACTION)
    .union(F::REGS_INTR)
    .union(F::PHYS_ADDR);

impl<'a> Sample<'a> {
    /// `attr` is that of the event that took the sample. Its branch filter must include
    /// `COUNTERS` if that of any member of its group does.
    #[inline(always)]
    pub fn parse(record: RawRecord<'a>, attr: &Attr) -> Result<Self, DecodeError> {
        let mut sample = Sample::default();
        sample.parse_in_place(record, attr).map(|()| sample)
    }

    /// The same into a default sample, which is large enough that moving it costs a tenth of the hot path.
    #[inline(always)]
    pub fn parse_in_place(
        &mut self,
        record: RawRecord<'a>,
        attr: &Attr,
    ) -> Result<(), DecodeError> {
        match self.fill(record, attr, true) {
            Err(error) if attr.branch_filter.contains(BranchFilter::HW_INDEX) => {
                let can_be_mended = matches!(error, DecodeError::StrayWord { .. });
                self.parse_without_branch_index(record, attr)
                    .map_err(|other| if can_be_mended { error } else { other })
            }
            outcome => outcome,
        }
    }

    /// Without decoding the rest.
    pub fn time_of(record: RawRecord<'_>, attr: &Attr) -> Option<Timestamp> {
        let at = (attr.fields & (F::IDENTIFIER | F::IP | F::TID)).bits().count_ones() as usize;
        Words::new(record.body()).get(at).filter(|_| attr.fields.contains(F::TIME)).map(Timestamp)
    }

    #[cold]
    fn parse_without_branch_index(
        &mut self,
        record: RawRecord<'a>,
        attr: &Attr,
    ) -> Result<(), DecodeError> {
        *self = Sample::default();
        self.fill(record, attr, false)
    }

    #[inline(always)]
    fn fill(
        &mut self,
        record: RawRecord<'a>,
        attr: &Attr,
        index_when_empty: bool,
    ) -> Result<(), DecodeError> {
        let has = |field| attr.fields.contains(field);
        let cursor = &mut Cursor(record.body());
        self.privilege = record.privilege();
        let identifier = cursor.u64_if(has(F::IDENTIFIER))?;
        self.ip = cursor.u64_if(has(F::IP))?.map(Address);
        self.task = cursor.u64_if(has(F::TID))?.map(split_task);
        self.time = cursor.u64_if(has(F::TIME))?.map(Timestamp);
        self.address = cursor.u64_if(has(F::ADDR))?.map(Address);
        self.id = cursor.u64_if(has(F::ID))?.or(identifier).map(EventId);
        self.stream_id = cursor.u64_if(has(F::STREAM_ID))?.map(EventId);
        self.cpu = cursor.u64_if(has(F::CPU))?.map(|word| CpuId(word as u32));
        self.period = cursor.u64_if(has(F::PERIOD))?.or(match attr.rate {
            Rate::Period(period) => Some(period),
            Rate::Never | Rate::Frequency(_) => None,
        });
        if has(F::READ) {
            self.read = Some(CounterRead::take(cursor, attr.read_format)?);
        }
        if has(F::CALLCHAIN) {
            let depth = cursor.u64()?;
            self.call_chain = Some(CallChain(cursor.words(depth)?));
        }
        if attr.fields.intersects(RARE_FIELDS) {
            self.fill_rare(cursor, attr, index_when_empty)?;
        }
        self.cgroup = cursor.u64_if(has(F::CGROUP))?.map(CgroupId);
        self.data_page_size = cursor.u64_if(has(F::DATA_PAGE_SIZE))?;
        self.code_page_size = cursor.u64_if(has(F::CODE_PAGE_SIZE))?;
        if let Some(size) = cursor.u64_if(has(F::AUX))? {
            self.aux = Some(cursor.bytes(size)?);
        }
        match cursor.0.len() {
            0 => Ok(()),
            excess => Err(DecodeError::Oversized(excess)),
        }
    }

    fn fill_rare(
        &mut self,
        cursor: &mut Cursor<'a>,
        attr: &Attr,
        index_when_empty: bool,
    ) -> Result<(), DecodeError> {
        let has = |field| attr.fields.contains(field);
        if has(F::RAW) {
            let size = cursor.u32()?;
            self.raw = Some(cursor.bytes(size.into())?);
        }
        if has(F::BRANCH_STACK) {
            self.branches = Some(BranchStack::take(cursor, attr.branch_filter, index_when_empty)?);
        }
        if has(F::REGS_USER) {
            self.user_registers = Some(Registers::take(cursor, attr.user_registers)?);
        }
        if let Some(size) = cursor.u64_if(has(F::STACK_USER))? {
            let has_registers = self.user_registers.is_some_and(|registers| registers.abi != 0);
            if size == 0 && has_registers && has(F::SPARE_WORD) && cursor.0.starts_with(&[0; 8]) {
                return Err(DecodeError::StrayWord { rest: cursor.0.len() });
            }
            let mut copy = Cursor(cursor.bytes(size)?);
            let valid = cursor.u64_if(size > 0)?.unwrap_or(0);
            self.user_stack = Some(copy.bytes(valid)?);
        }
        if has(F::WEIGHT_STRUCT) {
            self.weight = Some(Weight::Parts(cursor.u32()?, cursor.u16()?, cursor.u16()?));
        } else {
            self.weight = cursor.u64_if(has(F::WEIGHT))?.map(Weight::Whole);
        }
        self.data_source = cursor.u64_if(has(F::DATA_SRC))?.map(DataSource);
        self.transaction = cursor.u64_if(has(F::TRANSACTION))?;
        if has(F::REGS_INTR) {
            self.interrupt_registers = Some(Registers::take(cursor, attr.interrupt_registers)?);
        }
        self.physical_address = cursor.u64_if(has(F::PHYS_ADDR))?;
        if attr.pmu == crate::PmuType::DECODED_SPE {
            self.unpack_spe();
        }
        Ok(())
    }
}

pub(crate) fn split_task(word: u64) -> (Pid, Tid) {
    (Pid(word as u32), Tid((word >> 32) as u32))
}
