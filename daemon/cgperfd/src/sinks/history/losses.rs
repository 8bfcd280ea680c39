//! The parts of the accounting that a window keeps.

use cgperf_history::Losses;
use cgperf_proto::Accounting;

type Field = fn(&mut Accounting) -> &mut u64;

/// These names are in the files.
const FIELDS: [(&str, Field); 16] = [
    ("lost", |it| &mut it.lost),
    ("source_lost", |it| &mut it.source_lost),
    ("filtered", |it| &mut it.filtered),
    ("pmu_throttled", |it| &mut it.pmu_throttled),
    ("pmu_dropped", |it| &mut it.pmu_dropped),
    ("folded", |it| &mut it.folded),
    ("foreign", |it| &mut it.foreign),
    ("undecided", |it| &mut it.undecided),
    ("malformed", |it| &mut it.malformed),
    ("sideband_lost", |it| &mut it.sideband_lost),
    ("readings_lost", |it| &mut it.readings_lost),
    ("truncated_stacks", |it| &mut it.truncated_stacks),
    ("aux_truncated", |it| &mut it.aux_truncated),
    ("aux_collisions", |it| &mut it.aux_collisions),
    ("aux_partial", |it| &mut it.aux_partial),
    ("history_dropped", |it| &mut it.history_dropped),
];

pub fn since(before: &Losses, now: &Accounting) -> Losses {
    let mut now = now.clone();
    let rises = FIELDS.map(|(name, field)| {
        (name.to_owned(), field(&mut now).saturating_sub(*before.get(name).unwrap_or(&0)))
    });
    rises.into_iter().filter(|(_, rise)| *rise > 0).collect()
}

pub fn accounting_of(samples: u64, losses: &Losses) -> Accounting {
    let mut accounting = Accounting { samples, ..Accounting::default() };
    FIELDS
        .iter()
        .for_each(|(name, field)| *field(&mut accounting) = *losses.get(*name).unwrap_or(&0));
    accounting
}
