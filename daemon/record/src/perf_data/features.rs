//! The optional sections of a header.

use std::collections::BTreeMap;

use super::write::Bytes;
use super::{Header, WRITTEN_ATTR_BYTES, attr_words, tracing};
use crate::cursor::{Cursor, DecodeError, until_nul};
use crate::{BranchCounters, BuildId, NodeMap, Privilege, RawRecord};

pub const TRACING_DATA: u64 = 1;
const BUILD_ID: u64 = 2;
const HOST_NAME: u64 = 3;
const KERNEL_RELEASE: u64 = 4;
const ARCHITECTURE: u64 = 6;
const CPU_MODEL: u64 = 9;
const EVENT_DESCRIPTIONS: u64 = 12;
const GROUP_DESCRIPTIONS: u64 = 17;
const MEMORY_TOPOLOGY: u64 = 22;
pub const DIRECTORY_FORMAT: u64 = 24;
const CPU_PMU_CAPS: u64 = 28;
const PMU_CAPS: u64 = 31;
pub const UNDERSTOOD: [u64; 11] = [
    HOST_NAME,
    KERNEL_RELEASE,
    CPU_MODEL,
    MEMORY_TOPOLOGY,
    TRACING_DATA,
    BUILD_ID,
    ARCHITECTURE,
    EVENT_DESCRIPTIONS,
    GROUP_DESCRIPTIONS,
    CPU_PMU_CAPS,
    PMU_CAPS,
];

const MAX_BUILD_IDS: usize = 1 << 16;
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;

fn string(cursor: &mut Cursor<'_>) -> Result<String, DecodeError> {
    let length = cursor.u32()?;
    Ok(String::from_utf8_lossy(until_nul(cursor.bytes(length.into())?)).into_owned())
}

/// Each node has a bitmap of its blocks.
fn nodes(cursor: &mut Cursor<'_>) -> Result<NodeMap, DecodeError> {
    const MAX_BLOCKS: usize = 1 << 20;
    let (_version, block_bytes, mut blocks) = (cursor.u64()?, cursor.u64()?, Vec::new());
    for _ in 0..cursor.u64()? {
        let (node, _size, bits) = (cursor.u64()? as u32, cursor.u64()?, cursor.u64()?);
        let words = cursor.words(bits.div_ceil(64))?.iter().zip((0..).step_by(64));
        let set = words.flat_map(|(word, first)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| (first + bit, node))
        });
        blocks.extend(set.take(MAX_BLOCKS - blocks.len()));
    }
    Ok(NodeMap::new(block_bytes, blocks))
}

impl Header {
    pub(super) fn read_feature(&mut self, feature: u64, bytes: &[u8]) -> Result<(), DecodeError> {
        let cursor = &mut Cursor(bytes);
        match feature {
            TRACING_DATA => self.formats = tracing::formats(cursor)?,
            BUILD_ID => {
                while !cursor.0.is_empty() {
                    let record;
                    (record, cursor.0) = RawRecord::split(cursor.0)?;
                    self.read_build_id(record)?;
                }
            }
            HOST_NAME => self.host_name = string(cursor)?,
            KERNEL_RELEASE => self.kernel_release = string(cursor)?,
            ARCHITECTURE => self.architecture = string(cursor)?,
            EVENT_DESCRIPTIONS => {
                let (count, attr_bytes) = (cursor.u32()?, cursor.u32()?);
                for event in self.events.iter_mut().take(count as usize) {
                    cursor.bytes(attr_bytes.into())?;
                    let ids = cursor.u32()?;
                    event.name = Some(string(cursor)?).filter(|name| !name.is_empty());
                    cursor.words(ids.into())?;
                }
            }
            GROUP_DESCRIPTIONS => {
                self.groups.clear();
                for _ in 0..(cursor.u32()? as usize).min(self.events.len()) {
                    let (_name, leader, members) =
                        (string(cursor)?, cursor.u32()? as usize, cursor.u32()? as usize);
                    self.groups.push(leader..leader + members);
                }
            }
            CPU_MODEL => {
                self.traces.first_model =
                    crate::spe::Midr::parse(&string(cursor)?).unwrap_or_default()
            }
            MEMORY_TOPOLOGY => self.nodes = nodes(cursor)?,
            CPU_PMU_CAPS => self.read_caps(cursor)?,
            PMU_CAPS => {
                for _ in 0..cursor.u32()? {
                    self.read_caps(cursor)?;
                    let _pmu = string(cursor)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_caps(&mut self, cursor: &mut Cursor<'_>) -> Result<(), DecodeError> {
        let pairs = (0..cursor.u32()?).map(|_| Ok((string(cursor)?, string(cursor)?)));
        let caps = pairs.collect::<Result<BTreeMap<_, _>, DecodeError>>()?;
        self.branch_counters =
            self.branch_counters.or(BranchCounters::from_caps(|name| caps.get(name)));
        Ok(())
    }

    pub(super) fn read_build_id(&mut self, record: RawRecord<'_>) -> Result<(), DecodeError> {
        let mut cursor = Cursor(record.body());
        let (_pid, id, [size, ..]) = (cursor.u32()?, cursor.array::<20>()?, cursor.array::<4>()?);
        let size = if record.misc & MISC_BUILD_ID_SIZE == 0 {
            id.len()
        } else {
            id.len().min(size.into())
        };
        if record.privilege() != Privilege::Foreign && self.build_ids.len() < MAX_BUILD_IDS {
            self.build_ids.push((until_nul(cursor.0).to_vec(), BuildId::new(&id[..size])));
        }
        Ok(())
    }

    /// In the order of their numbers. Build ids travel in the mapping records instead.
    pub(super) fn features(&self) -> Vec<(u64, Bytes)> {
        let mut features = Vec::new();
        let mut add = |feature, wanted: bool, fill: &dyn Fn(&mut Bytes)| {
            let mut bytes = Bytes::default();
            fill(&mut bytes);
            features.extend(wanted.then_some((feature, bytes)));
        };
        add(TRACING_DATA, !self.formats.is_empty(), &|out| tracing::write(self, out));
        add(ARCHITECTURE, !self.architecture.is_empty(), &|out| out.string(&self.architecture));
        add(EVENT_DESCRIPTIONS, true, &|out| {
            out.u32(self.events.len() as u32).u32(WRITTEN_ATTR_BYTES as u32);
            for event in &self.events {
                out.words(attr_words(&event.attr)).u32(event.ids.len() as u32);
                out.string(event.name.as_deref().unwrap_or_default());
                out.words(event.ids.iter().map(|id| id.0));
            }
        });
        add(GROUP_DESCRIPTIONS, !self.groups.is_empty(), &|out| {
            out.u32(self.groups.len() as u32);
            for group in &self.groups {
                out.string("{anon_group}");
                out.u32(group.start as u32).u32(group.len() as u32);
            }
        });
        if let Some(packing) = self.branch_counters {
            add(CPU_PMU_CAPS, true, &|out| {
                out.u32(2);
                let (slots, width) = (packing.slots().to_string(), packing.width().to_string());
                ["branch_counter_nr", &slots, "branch_counter_width", &width]
                    .iter()
                    .for_each(|text| out.string(text));
            });
        }
        features
    }
}
