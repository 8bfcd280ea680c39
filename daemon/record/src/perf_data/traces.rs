//! What a file says of its hardware traces.

use std::collections::BTreeMap;

use crate::spe::{Midr, TimeConversion};
use crate::{CpuId, PmuType, RawRecord, RecordKind, Tid, Words};

const AUXTRACE_INFO: RecordKind = RecordKind(70);
const TIME_CONV: RecordKind = RecordKind(79);
const ARM_SPE: u64 = 4;
const FIRST_VERSION_WORDS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traces {
    /// Empty where the traces are of another kind, or there are none.
    pub spe_pmus: Vec<PmuType>,
    pub clock: Option<TimeConversion>,
    pub(super) first_model: Midr,
    models: BTreeMap<CpuId, Midr>,
}

impl Traces {
    pub(super) fn read(&mut self, record: RawRecord<'_>) -> Option<()> {
        let words = Words::new(record.body());
        if record.kind == TIME_CONV {
            self.clock = TimeConversion::from_record(record.body());
        }
        if record.kind != AUXTRACE_INFO || words.get(0)? as u32 != ARM_SPE as u32 {
            return None;
        }
        if words.len() <= FIRST_VERSION_WORDS {
            self.spe_pmus = vec![PmuType(words.get(1)? as u32)];
            return Some(());
        }
        self.spe_pmus = vec![PmuType(words.get(3)? as u32)];
        // For each CPU: a magic word, its number, how many words follow, its model and its PMU.
        let mut at = 1 + usize::from(words.get(2)? as u16);
        for _ in 0..words.get(4)? {
            let (cpu, pmu) = (CpuId(words.get(at + 1)? as u32), PmuType(words.get(at + 4)? as u32));
            self.models.insert(cpu, Midr(words.get(at + 3)?));
            self.spe_pmus.extend(Some(pmu).filter(|pmu| !self.spe_pmus.contains(pmu)));
            at += 3 + usize::from(words.get(at + 2)? as u16);
        }
        Some(())
    }

    pub fn model_of(&self, cpu: Option<CpuId>) -> Midr {
        cpu.and_then(|cpu| self.models.get(&cpu).copied()).unwrap_or(self.first_model)
    }
}

/// An AUXTRACE record, which is followed by that stretch of an AUX ring.
#[derive(Clone, Copy, Debug)]
pub struct TraceChunk {
    pub position: u64,
    /// A ring belongs to a CPU, or else to a thread.
    pub cpu: Option<CpuId>,
    pub tid: Option<Tid>,
}

impl TraceChunk {
    pub fn parse(record: RawRecord<'_>) -> Option<Self> {
        let words =
            Some(Words::new(record.body())).filter(|_| record.kind == RecordKind::AUXTRACE)?;
        let known = |number: u64| Some(number as u32).filter(|&number| number != u32::MAX);
        let cpu = known(words.get(4)?).map(CpuId);
        Some(Self {
            position: words.get(1)?,
            cpu,
            tid: known(words.get(3)? >> 32).map(Tid).filter(|_| cpu.is_none()),
        })
    }
}
