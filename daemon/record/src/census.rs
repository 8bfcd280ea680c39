//! The samples that a census of threads makes. They are laid out as the kernel's are, and so take the
//! same path.

use crate::cursor::Cursor;
use crate::{
    Attr, CallChain, CgroupId, Hint, Pid, PmuType, Rate, RecordKind, SampleFields as F, Tid,
    Timestamp, WaitKind,
};

/// How many threads one that was sampled stands for, in 1024ths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight(u32);

impl Weight {
    pub const ONE: Self = Self(1024);

    /// For a thread that had this chance to be sampled.
    pub fn of_chance(chance: f32) -> Self {
        Self((Self::ONE.0 as f32 / chance).round() as u32)
    }

    pub fn apply(self, nanoseconds: u64) -> u64 {
        (u128::from(nanoseconds) * u128::from(self.0) / u128::from(Self::ONE.0)) as u64
    }
}

/// What the census knows of a wait without looking at names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Evidence {
    pub kind: WaitKind,
    /// No stack overrules the kind, or the holder.
    pub is_certain: bool,
    /// The thread that has the lock, if this turns out to be a wait for one.
    pub holder: Option<Tid>,
    pub weight: Weight,
    /// For a wait that is over: how long it was.
    pub ended_after_ns: Option<u64>,
}

/// With the word that has its length, it fills whole words.
const EVIDENCE_BYTES: u32 = 20;

impl Evidence {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let mut cursor = Cursor(payload);
        Some(Self {
            kind: *WaitKind::ALL.get(usize::from(cursor.u16().ok()?))?,
            is_certain: cursor.u16().ok()? != 0,
            holder: Some(Tid(cursor.u32().ok()?)).filter(|tid| tid.0 != 0),
            weight: Weight(cursor.u32().ok()?),
            ended_after_ns: Some(cursor.u64().ok()?).filter(|&ns| ns != 0),
        })
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(EVIDENCE_BYTES.to_le_bytes());
        out.extend((self.kind as u16).to_le_bytes());
        out.extend(u16::from(self.is_certain).to_le_bytes());
        out.extend(self.holder.map_or(0, |tid| tid.0).to_le_bytes());
        out.extend(self.weight.0.to_le_bytes());
        out.extend(self.ended_after_ns.unwrap_or(0).to_le_bytes());
    }
}

pub fn attr() -> Attr {
    const DUMMY: u64 = 9;
    Attr {
        pmu: PmuType::SOFTWARE,
        config: [DUMMY, 0, 0, 0, 0],
        rate: Rate::Never,
        fields: F::TID | F::TIME | F::CALLCHAIN | F::RAW | F::CGROUP,
        ..Attr::default()
    }
}

pub struct CensusSample<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub cgroup: CgroupId,
    pub time: Timestamp,
    /// Return addresses, innermost first.
    pub kernel_frames: &'a [u64],
    /// Where the thread entered the kernel. Its callers are in its companion.
    pub instruction: Option<u64>,
    pub evidence: Evidence,
}

impl CensusSample<'_> {
    fn chain(&self) -> Vec<u64> {
        let mut chain = Vec::with_capacity(self.kernel_frames.len() + 4);
        if let Some((innermost, callers)) = self.kernel_frames.split_first() {
            // Readers take the first for an instruction.
            chain.extend([CallChain::KERNEL_MARKER, innermost.wrapping_sub(1)]);
            chain.extend(callers);
        }
        if let Some(instruction) = self.instruction {
            chain.extend([CallChain::USER_MARKER, instruction, Hint::UncopiedWait as u64]);
        }
        chain
    }

    /// As a record with the layout of [`attr`].
    pub fn to_record(&self) -> Vec<u8> {
        let (chain, mut record) = (self.chain(), Vec::with_capacity(512));
        let task = u64::from(self.tid.0) << 32 | u64::from(self.pid.0);
        let start = [RecordKind::SAMPLE.0.into(), task, self.time.0, chain.len() as u64];
        record.extend(start.into_iter().chain(chain).flat_map(u64::to_le_bytes));
        self.evidence.write(&mut record);
        record.extend(self.cgroup.0.to_le_bytes());
        let size = record.len() as u16;
        record[6..8].copy_from_slice(&size.to_le_bytes());
        record
    }
}
