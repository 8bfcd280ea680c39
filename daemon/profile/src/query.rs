//! Grouping a profile's rows by keys.

use cgperf_record::spe::event_names;
use indexmap::{IndexMap, IndexSet};

use crate::access::{Accesses, StoredAccess};
use crate::derived::Derivation;
use crate::profile::{StoredCpu, StoredRow};
use crate::{Counts, Event, Frame, Hasher, Key, Profile, Row, Snapshot, Table, Value};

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
    Frame(fn(&Frame) -> Value),
    Access(usize, Option<Derivation>),
    Row(Key, Option<Derivation>),
}

impl Origin {
    fn of(key: &Key) -> Self {
        type OfFrame = fn(&Frame) -> Value;
        let of_frames: [(Key, OfFrame); 4] = [
            (Key::FUNCTION, |frame| Value::Text(frame.name.clone())),
            (Key::DSO, |frame| Value::Text(frame.dso.path.clone())),
            (Key::INSTRUCTION, |frame| Value::Text(frame.place().into())),
            (Key::LINE, |frame| Value::Text(frame.line().into())),
        ];
        match (of_frames.iter().find(|(known, _)| known == key), Accesses::slot_of(key.source())) {
            (Some((_, of_frame)), _) => Self::Frame(*of_frame),
            (_, Some(slot)) => Self::Access(slot, Derivation::of(key)),
            _ => Self::Row(key.source().clone(), Derivation::of(key)),
        }
    }
}

struct Grouping<'a> {
    profile: &'a Profile,
    origins: Vec<Origin>,
    callers: bool,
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

impl Grouping<'_> {
    fn add(&mut self, row: &StoredRow, access: Option<&StoredAccess>, sums: &[u64]) {
        if sums.iter().all(|&sum| sum == 0) {
            return;
        }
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
                Origin::Row(key, None) => self.numbering.of(profile.value(row, key)),
                Origin::Row(key, derivation) => {
                    let entry = self.of_labels.entry((place, row.task, row.detail));
                    alternatives = alternatives
                        .or((Some(place) == self.exploded).then_some((place, entry.index())));
                    let numbers = entry.or_insert_with(|| {
                        let values = match derive(derivation, profile.value(row, key)) {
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
        self.add_along_stack(row, sums[0]);
        if let Some((place, numbers)) = alternatives {
            for index in 1..self.of_labels[numbers].len() {
                self.cells[place] = self.of_labels[numbers][index];
                self.add_along_stack(row, sums[0]);
            }
        }
    }

    fn add_along_stack(&mut self, row: &StoredRow, samples: u64) {
        let frames = self.profile.stacks[row.stack as usize].frames();
        let of_frames = || {
            self.origins.iter().enumerate().filter_map(|(place, origin)| match origin {
                Origin::Frame(of_frame) => Some((place, of_frame)),
                _ => None,
            })
        };
        for depth in 0..if self.callers { frames.len().max(1) } else { 1 } {
            if let Some(frame) = frames.get(depth).filter(|_| of_frames().next().is_some()) {
                let name = || {
                    of_frames()
                        .map(|(_, of_frame)| self.numbering.of(of_frame(self.profile.named(frame))))
                        .collect()
                };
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
}

fn rises(now: &[u64], before: &[u64]) -> Vec<u64> {
    now.iter()
        .zip(before.iter().chain(std::iter::repeat(&0)))
        .map(|(now, before)| now.wrapping_sub(*before))
        .collect()
}

impl Profile {
    /// Sums what was added after `since`, by `keys`. With `callers`, where a key is of the code,
    /// each row also gets the total of the samples that have it anywhere on their stack, and those
    /// that are only ever callers get rows too.
    pub fn query(&self, keys: &[Key], since: &Snapshot, callers: bool) -> Table {
        let (origins, stride): (Vec<_>, _) = (keys.iter().map(Origin::of).collect(), self.stride());
        let by_access = origins.iter().any(|origin| matches!(origin, Origin::Access(..)));
        let (numbering, of_frames, of_labels, groups, whole, values) = Default::default();
        let mut grouping = Grouping {
            profile: self,
            callers: callers && origins.iter().any(|origin| matches!(origin, Origin::Frame(_))),
            exploded: keys.iter().position(|key| *key == Key::SPE_EVENT),
            cells: vec![0; keys.len()],
            entries: 0,
            origins,
            numbering,
            of_frames,
            of_labels,
            groups,
            whole,
            values,
        };
        // What no access accounts for is left in its row.
        let mut left = rises(&self.sums, &since.rows);
        if by_access {
            for (access, sums) in self
                .accesses
                .stored
                .iter()
                .zip(rises(&self.accesses.sums, &since.accesses).chunks(stride))
            {
                let row = access.row as usize;
                left[row * stride..]
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(left, sum)| *left = left.wrapping_sub(*sum));
                grouping.add(&self.rows[row], Some(access), sums);
            }
        }
        self.rows
            .iter()
            .zip(left.chunks(stride))
            .for_each(|(row, sums)| grouping.add(row, None, sums));

        let rows = grouping.groups.into_iter().map(|(cells, (own, total, _))| Row {
            cells: cells
                .iter()
                .map(|&number| grouping.numbering.0[number as usize].clone())
                .collect(),
            own,
            total: grouping.callers.then_some(total),
        });
        let tallies = self.tallies.iter().map(|tally| Event::secondary(&tally.name));
        let mut table = Table {
            keys: keys.to_vec(),
            events: self.events.iter().cloned().chain(tallies).collect(),
            ratios: Vec::new(),
            rows: rows.collect(),
            whole: grouping.exploded.map(|_| grouping.whole),
        };
        table.sort(None);
        table
    }

    fn value(&self, row: &StoredRow, key: &Key) -> Value {
        if [Key::STACK, Key::BRANCH, Key::BLOCK].contains(key) {
            Value::Stack(self.named_stack(row.stack))
        } else if *key == Key::EVENT {
            Value::Text(self.events[row.event as usize].name.clone())
        } else if *key == Key::CPU {
            match row.cpu {
                StoredCpu::Known(cpu) => Value::Number(cpu.0.into()),
                StoredCpu::Absent => Value::Absent,
                StoredCpu::Other => Value::OTHER.into(),
            }
        } else {
            let labelled = [row.task, row.detail]
                .into_iter()
                .find_map(|labels| self.labels[labels as usize].get(key));
            labelled.cloned().unwrap_or(Value::Absent)
        }
    }
}
