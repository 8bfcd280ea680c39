//! Grouping a profile's rows by keys.

use cgperf_record::spe::event_names;
use indexmap::{IndexMap, IndexSet};

use super::{Query, Shown};
use crate::access::{Accesses, StoredAccess};
use crate::derived::Derivation;
use crate::profile::{StoredCpu, StoredRow};
use crate::{Counts, Event, Frame, Hasher, Key, Profile, Row, Stack, Table, Value};

/// Values are numbered, so that grouping compares integers and not text.
#[derive(Default)]
struct Numbering(IndexSet<Value, Hasher>);

impl Numbering {
    fn of(&mut self, value: Value) -> u32 {
        self.0.insert_full(value).0 as u32
    }
}

/// Where a key's value comes from.
enum Origin {
    Frame(Key),
    Access(usize, Option<Derivation>),
    Row(Key, Option<Derivation>),
}

impl Origin {
    fn of(key: &Key) -> Self {
        match Accesses::slot_of(key.source()) {
            _ if key.is_of_code() && ![Key::STACK, Key::LEAF].contains(key) => {
                Self::Frame(key.clone())
            }
            Some(slot) => Self::Access(slot, Derivation::of(key)),
            _ => Self::Row(key.source().clone(), Derivation::of(key)),
        }
    }
}

pub struct Grouping<'a> {
    profile: &'a Profile,
    shown: &'a Shown,
    origins: Vec<Origin>,
    callers: bool,
    /// Stacks start at the frame that they are ranked by.
    is_of_relatives: bool,
    summed: Option<Key>,
    /// Where `spe_event` is among the keys.
    exploded: Option<usize>,
    numbering: Numbering,
    of_frames: IndexMap<*const Frame, Vec<u32>, Hasher>,
    /// The numbers of what a key's label turns into.
    of_labels: IndexMap<(usize, u32, u32), Vec<u32>, Hasher>,
    /// Own counts, total counts, and the last entry to add to the total: recursion adds once.
    groups: IndexMap<Vec<u32>, (Counts, Counts, usize), Hasher>,
    whole: Counts,
    entries: usize,
    cells: Vec<u32>,
    values: Vec<u64>,
}

impl<'a> Grouping<'a> {
    pub fn new(profile: &'a Profile, shown: &'a Shown, query: &Query) -> Self {
        let origins: Vec<_> = query.keys.iter().map(Origin::of).collect();
        Self {
            profile,
            shown,
            callers: query.callers
                && origins.iter().any(|origin| matches!(origin, Origin::Frame(_))),
            is_of_relatives: query.stacks.relatives.is_some(),
            summed: query.summed.clone(),
            exploded: query.keys.iter().position(|key| *key == Key::SPE_EVENT),
            cells: vec![0; origins.len()],
            origins,
            numbering: Numbering::default(),
            of_frames: IndexMap::default(),
            of_labels: IndexMap::default(),
            groups: IndexMap::default(),
            whole: Counts::default(),
            entries: 0,
            values: Vec::new(),
        }
    }

    pub fn is_by_access(&self) -> bool {
        self.origins.iter().any(|origin| matches!(origin, Origin::Access(..)))
    }

    pub fn add(&mut self, row: &StoredRow, access: Option<&StoredAccess>, sums: &[u64]) {
        let Some(stack) = self.shown.stack_of(row).filter(|_| sums.iter().any(|&sum| sum != 0))
        else {
            return;
        };
        let (profile, detail) = (self.profile, &self.profile.labels[row.detail as usize]);
        self.entries += 1;
        self.values.clear();
        self.values.extend(&sums[1..]);
        for same_key in profile.tallies.chunk_by(|a, b| a.key == b.key) {
            let word = if let Some(&Value::Number(word)) = detail.get(&same_key[0].key) {
                word
            } else {
                0
            };
            self.values.extend(
                same_key.iter().map(|tally| if word & tally.mask == 0 { 0 } else { sums[0] }),
            );
        }
        self.values.extend(self.summed.as_ref().map(|key| match detail.get(key) {
            Some(&Value::Number(number)) => number.saturating_mul(sums[0]),
            Some(&Value::Signed(number)) => (number.max(0) as u64).saturating_mul(sums[0]),
            _ => 0,
        }));
        self.whole.add(sums[0], &self.values);
        let mut alternatives = None;
        for (place, origin) in self.origins.iter().enumerate() {
            let derive = |derivation: &Option<Derivation>, value| match derivation {
                Some(derivation) => derivation.apply(value, detail.get(&Key::DATA_PAGE_SIZE)),
                None => value,
            };
            self.cells[place] = match origin {
                Origin::Frame(_) => self.numbering.of(Value::Absent),
                Origin::Access(slot, derivation) => {
                    let value = access.map_or_else(
                        || Value::OTHER.into(),
                        |access| profile.accesses.value(access, *slot),
                    );
                    self.numbering.of(derive(derivation, value))
                }
                Origin::Row(key, None) => self.numbering.of(value_of(profile, row, stack, key)),
                Origin::Row(key, derivation) => {
                    let entry = self.of_labels.entry((place, row.task, row.detail));
                    alternatives = alternatives
                        .or((Some(place) == self.exploded).then_some((place, entry.index())));
                    let numbers = entry.or_insert_with(|| {
                        let values = match derive(derivation, value_of(profile, row, stack, key)) {
                            Value::Number(0) if Some(place) == self.exploded => vec!["none".into()],
                            Value::Number(bits) if Some(place) == self.exploded => {
                                event_names(bits).map(|name| Value::Text(name.into())).collect()
                            }
                            value => vec![value],
                        };
                        values.into_iter().map(|value| self.numbering.of(value)).collect()
                    });
                    numbers[0]
                }
            };
        }
        self.add_along_stack(stack, sums[0]);
        if let Some((place, numbers)) = alternatives {
            for index in 1..self.of_labels[numbers].len() {
                self.cells[place] = self.of_labels[numbers][index];
                self.add_along_stack(stack, sums[0]);
            }
        }
    }

    fn add_along_stack(&mut self, stack: &Stack, samples: u64) {
        let frames =
            if self.is_of_relatives { stack.frames() } else { self.profile.ranked_frames(stack) };
        let of_frames = || {
            self.origins.iter().enumerate().filter_map(|(place, origin)| match origin {
                Origin::Frame(key) => Some((place, key)),
                _ => None,
            })
        };
        for depth in 0..if self.callers { frames.len().max(1) } else { 1 } {
            if let Some(frame) = frames.get(depth).filter(|_| of_frames().next().is_some()) {
                let name =
                    || of_frames().map(|(_, key)| self.numbering.of(frame.value_of(key))).collect();
                let named = self.of_frames.entry(&raw const **frame).or_insert_with(name);
                of_frames().zip(named).for_each(|((place, _), number)| self.cells[place] = *number);
            }
            let at = self.groups.get_index_of(&self.cells).unwrap_or_else(|| {
                let empty = Counts { samples: 0, values: vec![0; self.values.len()] };
                self.groups.insert_full(self.cells.clone(), (empty, Counts::default(), 0)).0
            });
            let (own, total, last) = &mut self.groups[at];
            if depth == 0 {
                own.add(samples, &self.values);
            }
            if self.callers && std::mem::replace(last, self.entries) != self.entries {
                total.add(samples, &self.values);
            }
        }
    }

    pub fn into_table(self, keys: &[Key]) -> Table {
        let rows = self.groups.into_iter().map(|(cells, (own, total, _))| Row {
            cells: cells.iter().map(|&number| self.numbering.0[number as usize].clone()).collect(),
            own,
            total: self.callers.then_some(total),
        });
        let tallies = self.profile.tallies.iter().map(|tally| Event::secondary(&tally.name));
        let summed = self.summed.map(|key| Event::counting(key.as_ref()));
        let mut table = Table {
            keys: keys.to_vec(),
            events: self.profile.events.iter().cloned().chain(tallies).chain(summed).collect(),
            rows: rows.collect(),
            whole: self.exploded.map(|_| self.whole),
            ..Table::default()
        };
        table.sort(None);
        table
    }
}

fn value_of(profile: &Profile, row: &StoredRow, stack: &Stack, key: &Key) -> Value {
    if [Key::STACK, Key::BRANCH, Key::BLOCK].contains(key) {
        Value::Stack(stack.clone())
    } else if *key == Key::LEAF {
        let frames = profile.ranked_frames(stack);
        let inlined = frames.iter().take_while(|frame| frame.inlined).count();
        Value::Stack(Stack::new(&frames[..frames.len().min(inlined + 1)]))
    } else if *key == Key::EVENT {
        Value::Text(profile.events[row.event as usize].name.clone())
    } else if *key == Key::CPU {
        match row.cpu {
            StoredCpu::Known(cpu) => Value::Number(cpu.0.into()),
            StoredCpu::Absent => Value::Absent,
            StoredCpu::Other => Value::OTHER.into(),
        }
    } else {
        let labelled = [row.task, row.detail]
            .into_iter()
            .find_map(|labels| profile.labels[labels as usize].get(key));
        labelled.cloned().unwrap_or(Value::Absent)
    }
}
