//! Which of a source's layouts a record has.
//!
//! Some kernels, such as 6.12, make the samples of one software occurrence from one set of data. So
//! each has the ids of the first event that took it, which may be another session's.

use cgperf_record::{DecodeError, EventId, RawRecord, RecordKind, Sample};
use hashbrown::HashMap;

use crate::{EventLayout, Schema};

pub struct LayoutsById {
    /// `None` with only one layout, whose records do not say which event wrote them.
    by_id: Option<HashMap<EventId, u32>>,
    /// Those whose samples can have another event's ids, each with whether a like one is among them.
    of_occurrences: Vec<(u32, bool)>,
}

impl LayoutsById {
    pub fn new(schema: &Schema) -> Self {
        let occurrences =
            || (0..).zip(schema.kernel_layouts()).filter(|(_, it)| it.is_software_occurrence());
        let has_twin = |layout: &EventLayout| {
            occurrences().filter(|(_, it)| it.attr.config == layout.attr.config).count() > 1
        };
        Self {
            by_id: (schema.kernel_layouts().count() > 1).then(HashMap::new),
            of_occurrences: occurrences()
                .map(|(index, layout)| (index, has_twin(layout)))
                .collect(),
        }
    }

    pub fn needs_ids(&self) -> bool {
        self.by_id.is_some()
    }

    pub fn insert(&mut self, id: EventId, layout: u32) {
        if let Some(by_id) = &mut self.by_id {
            by_id.insert(id, layout);
        }
    }

    pub fn remove(&mut self, is_closed: impl Fn(EventId) -> bool) {
        if let Some(by_id) = &mut self.by_id {
            by_id.retain(|&id, _| !is_closed(id));
        }
    }

    /// `None` where that cannot be told.
    #[inline]
    pub fn of(&self, raw: RawRecord<'_>, schema: &Schema) -> Option<u32> {
        let Some(by_id) = &self.by_id else { return Some(0) };
        let claimed = by_id.get(&raw.identifier()?).copied();
        let is_doubtful =
            claimed.is_none_or(|layout| self.of_occurrences.contains(&(layout, true)));
        if !is_doubtful || raw.kind != RecordKind::SAMPLE {
            return claimed;
        }
        match self.of_occurrences[..] {
            [(only, _)] => Some(only),
            _ => self.by_group_read(raw, schema, by_id).or(claimed),
        }
    }

    /// The ids in a group's read are always its own.
    fn by_group_read(
        &self,
        raw: RawRecord<'_>,
        schema: &Schema,
        by_id: &HashMap<EventId, u32>,
    ) -> Option<u32> {
        let is_writer = |&index: &u32| {
            let attr = &schema.layouts[index as usize].attr;
            let is_read_in = |sample: Sample<'_>| {
                let mut ids = sample
                    .read
                    .into_iter()
                    .flat_map(|read| read.values())
                    .filter_map(|value| value.id);
                ids.any(|id| by_id.get(&id) == Some(&index))
            };
            match Sample::parse(raw, attr) {
                Err(DecodeError::Oversized(excess)) => {
                    let mut shortened = Vec::new();
                    raw.write_shortened(excess, &mut shortened);
                    RawRecord::split(&shortened)
                        .and_then(|(raw, _)| Sample::parse(raw, attr))
                        .is_ok_and(is_read_in)
                }
                parsed => parsed.is_ok_and(is_read_in),
            }
        };
        self.of_occurrences.iter().map(|&(index, _)| index).find(is_writer)
    }
}
