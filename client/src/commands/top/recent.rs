//! The last few intervals, as one.

use std::collections::VecDeque;
use std::time::Duration;

use cgperf_profile::{Table, printable};
use cgperf_proto as api;

use crate::arguments::Grouping;
use crate::failure::Failure;
use crate::fleet::Interval;
use crate::render::session::footnotes;
use crate::render::{self, rows, seconds};

/// At 99 Hz, one interval alone has too few samples to hold still.
const INTERVALS_ON_SCREEN: usize = 5;

#[derive(Default)]
pub struct Recent(VecDeque<Interval>);

pub struct Summary {
    pub table: Table,
    pub weight: Option<usize>,
    /// The title, and the footnotes.
    pub heading: Vec<String>,
}

/// The quota to show is the latest that held it back.
fn add_starvation(
    earlier: Option<api::Starvation>,
    later: Option<api::Starvation>,
) -> Option<api::Starvation> {
    let (Some(a), Some(b)) = (&earlier, &later) else { return later.or(earlier) };
    let sum = |of: fn(&api::Starvation) -> Option<u64>| {
        of(a).into_iter().chain(of(b)).reduce(u64::saturating_add)
    };
    let shown = if b.throttled_ns() == 0 && a.throttled_ns() > 0 { a } else { b };
    Some(api::Starvation {
        throttled_ns: sum(|it| it.throttled_ns),
        throttled_periods: sum(|it| it.throttled_periods),
        pressure_some_ns: sum(|it| it.pressure_some_ns),
        pressure_full_ns: sum(|it| it.pressure_full_ns),
        ..shown.clone()
    })
}

impl Recent {
    /// `usual` is how long one lasts.
    pub fn add(&mut self, interval: Interval, usual: Duration) {
        // The first interval goes back to the session's start, which may be long ago.
        self.0.retain(|earlier| u128::from(earlier.session.elapsed_ns) < 2 * usual.as_nanos());
        self.0.push_back(interval);
        self.0.drain(..self.0.len().saturating_sub(INTERVALS_ON_SCREEN));
    }

    /// `None` before the first. `target` is the part of the session that they are of.
    pub fn summary(&self, target: &str, grouping: &Grouping) -> Result<Option<Summary>, Failure> {
        let Some(last) = self.0.back() else { return Ok(None) };
        let (mut table, mut accounting) = (Table::default(), api::Accounting::default());
        let mut session = api::Session {
            notes: Vec::new(),
            cpu: None,
            gaps: Vec::new(),
            elapsed_ns: 0,
            ..last.session.clone()
        };
        for Interval { table: rows, session: part, .. } in &self.0 {
            table.merge(rows.clone());
            part.accounting.iter().for_each(|more| accounting.add(more));
            // One that differs only in its numbers is the same note, of another interval.
            let words = |note: &str| note.replace(|c: char| c.is_ascii_digit() || c == '.', "");
            session.notes.retain(|known| part.notes.iter().all(|it| words(it) != words(known)));
            session.notes.extend(part.notes.clone());
            session.cpu = add_starvation(session.cpu.take(), part.cpu.clone());
            session.gaps.extend(part.gaps.clone());
            session.elapsed_ns += part.elapsed_ns;
        }
        // Their figures would pass for those of all that is shown.
        let with_figures = session.notes.iter_mut().filter(|it| it.contains(char::is_numeric));
        for note in with_figures.filter(|_| self.0.len() > 1) {
            note.insert_str(0, "In one interval: ");
        }
        let weight = grouping.weight(&table, rows::default_weight(&table))?;
        session.accounting = Some(accounting);
        session.notes.extend(table.too_few_samples(weight));
        session.notes.extend(render::topdown::verdict(&table));
        let target = if target.is_empty() { &session.cgroup } else { target };
        let title = format!(
            "{} {target} {}, the last {}",
            session.name,
            session.events.join(","),
            seconds(session.elapsed_ns)
        );
        let heading = [vec![printable(&title).into_owned()], footnotes(&session)].concat();
        Ok(Some(Summary { table, weight, heading }))
    }
}
