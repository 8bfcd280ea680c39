//! What branch records say of each instruction.

use std::collections::BTreeMap;

use cgperf_profile::{Counts, Frame, Row, Table, Value};
use serde_json::{Value as Json, json};

use crate::render::{self, rows};

#[derive(Default)]
pub struct Branches {
    /// With the columns and the ratios.
    heading: Table,
    /// By the branch's offset.
    taken: BTreeMap<u64, Counts>,
    /// The first and the last offset of each block, and how often it ran.
    blocks: Vec<(u64, u64, u64)>,
}

/// A branch and its target, or the ends of a block.
pub fn ends_of(row: &Row) -> Option<[&Frame; 2]> {
    let Some(Value::Stack(stack)) = row.cells.first() else { return None };
    Some([stack.frames().first()?, stack.frames().get(1)?])
}

impl Branches {
    pub fn new(branches: &Table, blocks: &Table, is_wanted: impl Fn(&Frame) -> bool) -> Self {
        let mut taken = BTreeMap::<_, Counts>::new();
        for row in &branches.rows {
            if let Some([from, _]) = ends_of(row).filter(|[from, _]| is_wanted(from)) {
                taken.entry(from.offset).or_default().add(row.own.samples, &row.own.values);
            }
        }
        let block = |row: &Row| {
            let [first, last] = ends_of(row).filter(|[_, last]| is_wanted(last))?;
            Some((first.offset, last.offset, row.own.samples))
        };
        let heading = Table {
            events: branches.events.clone(),
            ratios: branches.ratios.clone(),
            ..Table::default()
        };
        Self { heading, taken, blocks: blocks.rows.iter().filter_map(block).collect() }
    }

    pub fn offsets(&self) -> impl Iterator<Item = u64> {
        self.taken.keys().copied()
    }

    /// Of the times that it was reached, where that is known.
    fn share_taken(&self, offset: u64) -> Option<f64> {
        let through =
            self.blocks.iter().filter(|(first, last, _)| (first..=last).contains(&&offset));
        let left: u64 = through.clone().filter(|(_, last, _)| *last == offset).map(|it| it.2).sum();
        let reached: u64 = through.map(|it| it.2).sum();
        (reached > 0).then(|| left as f64 / reached as f64)
    }

    pub fn heading(&self) -> Vec<String> {
        let names = ["taken", "taken_share"]
            .into_iter()
            .chain(self.heading.ratios.iter().map(|it| &*it.name));
        names.filter(|_| !self.taken.is_empty()).map(String::from).collect()
    }

    pub fn cells(&self, offset: u64) -> Vec<String> {
        let Some(counts) = self.taken.get(&offset) else {
            return vec![String::new(); self.heading().len()];
        };
        let share = self.share_taken(offset).map_or("-".into(), |it| format!("{:.1}%", 100.0 * it));
        let ratios = self.heading.ratios.iter().map(|ratio| render::ratio(ratio, counts));
        [render::count(counts.samples), share].into_iter().chain(ratios).collect()
    }

    pub fn json(&self, offset: u64) -> Option<Json> {
        let counts = self.taken.get(&offset)?;
        let mut json = rows::sums_json(&self.heading, counts);
        json.remove("samples");
        json.insert("taken".into(), counts.samples.into());
        json.extend(self.share_taken(offset).map(|share| ("taken_share".into(), json!(share))));
        Some(json.into())
    }
}
