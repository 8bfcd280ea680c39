//! A record as a sample. What a sample has no field for goes in its raw payload:
//!
//! ```text
//! u16 which fields are present, u8 class, u8 subclass, u64 events, u64 branch target, u64 source
//! ```
//!
//! Exported files hold these, so another layout needs another [`PmuType`].

use super::{Midr, Operation, SpeRecord};
use crate::{
    Address, Attr, AttrFlags, CgroupId, CpuId, Pid, PmuType, Rate, RecordKind, Sample,
    SampleFields as F, Tid, Timestamp, Weight, Words,
};

const PAYLOAD_BYTES: usize = 28;
const SAMPLE_WORDS: usize = 14;

// Bits of the word that says what is present.
const INSTRUCTION: u32 = 0;
const TIME: u32 = 1;
const ADDRESS: u32 = 2;
const CPU: u32 = 3;
const DATA_SOURCE: u32 = 4;
const PHYSICAL_ADDRESS: u32 = 5;
const OPERATION: u32 = 6;
const TARGET: u32 = 7;
const SOURCE: u32 = 8;
const FIRST_LATENCY: u32 = 9;

/// That of the samples made from an SPE event that has this `period`.
pub fn decoded_attr(period: u64) -> Attr {
    Attr {
        pmu: PmuType::DECODED_SPE,
        rate: Rate::Period(period.max(1)),
        fields: F::IP
            | F::TID
            | F::TIME
            | F::ADDR
            | F::CPU
            | F::RAW
            | F::WEIGHT_STRUCT
            | F::DATA_SRC
            | F::PHYS_ADDR
            | F::CGROUP,
        flags: AttrFlags::SAMPLE_ID_ALL,
        ..Attr::default()
    }
}

/// What a record does not say of itself.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub task: (Pid, Tid),
    pub cgroup: CgroupId,
    pub cpu: Option<CpuId>,
    pub time: Timestamp,
    /// Otherwise the time is only about right, and serves to look up mappings.
    pub is_timed: bool,
    pub midr: Midr,
}

impl SpeRecord {
    pub fn as_sample(&self, origin: &Origin) -> [u8; 8 * SAMPLE_WORDS] {
        let (source, [total, issue, translation]) = (self.data_source(origin.midr), self.latencies);
        let present = [
            self.instruction.is_some(),
            origin.is_timed,
            self.address.is_some(),
            origin.cpu.is_some(),
            source.is_some(),
            self.physical_address.is_some(),
            self.operation.is_some(),
            self.target.is_some(),
            self.source.is_some(),
            total.is_some(),
            issue.is_some(),
            translation.is_some(),
        ];
        let present: u64 = present.iter().zip(0..).map(|(&is, bit)| u64::from(is) << bit).sum();
        let operation =
            self.operation.map_or(0, |it| u64::from(it.class) | u64::from(it.subclass) << 8);
        let (address, cycles) = (
            |it: Option<Address>| it.unwrap_or_default().0,
            |it: Option<u16>| u64::from(it.unwrap_or(0)),
        );
        let privilege = if self.in_kernel { 1 } else { 2 };
        let words: [u64; SAMPLE_WORDS] = [
            u64::from(RecordKind::SAMPLE.0) | privilege << 32 | (8 * SAMPLE_WORDS as u64) << 48,
            address(self.instruction),
            u64::from(origin.task.0.0) | u64::from(origin.task.1.0) << 32,
            origin.time.0,
            address(self.address),
            origin.cpu.unwrap_or_default().0.into(),
            PAYLOAD_BYTES as u64 | present << 32 | operation << 48,
            self.events,
            address(self.target),
            self.source.unwrap_or(0),
            cycles(total) | cycles(issue) << 32 | cycles(translation) << 48,
            source.map_or(0, |source| source.0),
            self.physical_address.unwrap_or(0),
            origin.cgroup.0,
        ];
        let mut bytes = [0; 8 * SAMPLE_WORDS];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }
}

/// The part of a sample that only SPE has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts<'a>(&'a [u8; PAYLOAD_BYTES]);

impl Facts<'_> {
    fn has(self, bit: u32) -> bool {
        u16::from_le_bytes([self.0[0], self.0[1]]) >> bit & 1 == 1
    }

    fn word(self, index: usize) -> u64 {
        Words::new(&self.0[4..]).get(index).unwrap_or(0)
    }

    pub fn operation(self) -> Option<Operation> {
        self.has(OPERATION).then_some(Operation { class: self.0[2], subclass: self.0[3] })
    }

    pub fn events(self) -> u64 {
        self.word(0)
    }

    pub fn target(self) -> Option<Address> {
        self.has(TARGET).then(|| Address(self.word(1)))
    }

    pub fn source(self) -> Option<u64> {
        self.has(SOURCE).then(|| self.word(2))
    }
}

impl Sample<'_> {
    /// Takes the facts out of the payload, and clears the fields that the record did not have.
    pub(crate) fn unpack_spe(&mut self) {
        let Some(facts) = self.raw.take().and_then(|payload| payload.try_into().ok()).map(Facts)
        else {
            return;
        };
        self.ip.take_if(|_| !facts.has(INSTRUCTION));
        self.address.take_if(|_| !facts.has(ADDRESS));
        self.cpu.take_if(|_| !facts.has(CPU));
        self.data_source.take_if(|_| !facts.has(DATA_SOURCE));
        self.physical_address.take_if(|_| !facts.has(PHYSICAL_ADDRESS));
        self.weight.take_if(|_| !(FIRST_LATENCY..FIRST_LATENCY + 3).any(|bit| facts.has(bit)));
        self.spe = Some(facts);
    }

    /// Total, issue and translation. Of other PMUs' weights only the first is a latency for sure.
    pub fn latencies(&self) -> [Option<u64>; 3] {
        match (self.spe, self.weight) {
            (Some(facts), Some(Weight::Parts(total, issue, translation))) => {
                [(0, total.into()), (1, issue.into()), (2, translation.into())]
                    .map(|(part, cycles)| facts.has(FIRST_LATENCY + part).then_some(cycles))
            }
            // A PMU that did not measure an operation gives it a weight of 0.
            (_, weight) => [weight.map(Weight::first).filter(|&cycles| cycles > 0), None, None],
        }
    }

    /// The weight, or the parts of it that the sample has.
    pub fn weights(&self) -> [Option<u64>; 3] {
        match self.weight {
            Some(_) if self.spe.is_some() => self.latencies(),
            Some(Weight::Parts(first, second, third)) => {
                [first.into(), second.into(), third.into()].map(Some)
            }
            whole => [whole.map(Weight::first), None, None],
        }
    }

    /// Without a time that only serves to look up mappings.
    pub fn exact_time(&self) -> Option<Timestamp> {
        self.time.filter(|_| self.spe.is_none_or(|facts| facts.has(TIME)))
    }
}
