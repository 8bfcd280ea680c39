//! Grouping a profile's rows by keys.

use indexmap::{IndexMap, IndexSet};

use crate::profile::{StoredCpu, StoredRow};
use crate::{Counts, Frame, Hasher, Key, Profile, Row, Snapshot, Table, Value};

/// Values are numbered, so that grouping compares integers and not text.
#[derive(Default)]
struct Numbering(IndexSet<Value, Hasher>);

impl Numbering {
    fn of(&mut self, value: Value) -> u32 {
        self.0.insert_full(value).0 as u32
    }
}

fn of_frame(key: &Key, frame: &Frame) -> Option<Value> {
    (*key == Key::FUNCTION)
        .then(|| Value::Text(frame.name.clone()))
        .or_else(|| (*key == Key::DSO).then(|| Value::Text(frame.dso.path.clone())))
}

impl Profile {
    /// Sums what was added after `since`, by `keys`. With `callers`, where a key is the function
    /// or the DSO, each row also gets the total of the samples that have it anywhere on their
    /// stack, and those that are only ever callers get rows too.
    pub fn query(&self, keys: &[Key], since: &Snapshot, callers: bool) -> Table {
        let of_code = |key: &Key| *key == Key::FUNCTION || *key == Key::DSO;
        let callers = callers && keys.iter().any(of_code);
        let empty = || Counts { samples: 0, values: vec![0; self.events.len()] };
        let mut numbering = Numbering::default();
        let mut of_frames: IndexMap<*const Frame, Vec<u32>, Hasher> = IndexMap::default();
        // Own counts, total counts, and the last row to add to the total: recursion adds once.
        let mut groups: IndexMap<Vec<u32>, (Counts, Counts, usize), Hasher> = IndexMap::default();
        let mut earlier = since.0.chunks(self.stride());
        let (mut added, mut cells) = (Vec::new(), Vec::new());

        for (index, (row, sums)) in
            self.rows.iter().zip(self.sums.chunks(self.stride())).enumerate()
        {
            let before = earlier.next().unwrap_or_default().iter().chain(std::iter::repeat(&0));
            added.clear();
            added.extend(sums.iter().zip(before).map(|(now, before)| now.wrapping_sub(*before)));
            if added.iter().all(|&sum| sum == 0) {
                continue;
            }
            cells.clear();
            cells.extend(keys.iter().map(|key| numbering.of(self.value(row, key))));
            let frames = self.stacks[row.stack as usize].frames();
            for depth in 0..if callers { frames.len().max(1) } else { 1 } {
                if let Some(frame) = frames.get(depth).filter(|_| keys.iter().any(of_code)) {
                    let named = of_frames.entry(&raw const **frame).or_insert_with(|| {
                        keys.iter()
                            .filter_map(|key| of_frame(key, frame))
                            .map(|value| numbering.of(value))
                            .collect()
                    });
                    let slots = cells.iter_mut().zip(keys).filter(|(_, key)| of_code(key));
                    slots.zip(named).for_each(|((cell, _), number)| *cell = *number);
                }
                let at = (groups.get_index_of(&cells)).unwrap_or_else(|| {
                    groups.insert_full(cells.clone(), (empty(), empty(), usize::MAX)).0
                });
                let (own, total, last) = &mut groups[at];
                if depth == 0 {
                    own.add(added[0], &added[1..]);
                }
                if std::mem::replace(last, index) != index {
                    total.add(added[0], &added[1..]);
                }
            }
        }

        let rows = groups.into_iter().map(|(cells, (own, total, _))| Row {
            cells: cells.iter().map(|&number| numbering.0[number as usize].clone()).collect(),
            own,
            total: callers.then_some(total),
        });
        let mut table = Table {
            keys: keys.to_vec(),
            events: self.events.clone(),
            ratios: Vec::new(),
            rows: rows.collect(),
        };
        table.sort(None);
        table
    }

    fn value(&self, row: &StoredRow, key: &Key) -> Value {
        if [Key::STACK, Key::BRANCH, Key::BLOCK].contains(key) {
            Value::Stack(self.stacks[row.stack as usize].clone())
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
            let derived = || crate::derived::value(key, &self.labels[row.detail as usize]);
            labelled.cloned().or_else(derived).unwrap_or(Value::Absent)
        }
    }
}
