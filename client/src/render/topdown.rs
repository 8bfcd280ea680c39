//! What a top-down analysis means, in plain words.

use cgperf_profile::{Ratio, Table};

const MEANINGS: [(&str, &str); 5] = [
    (
        Ratio::RETIRING,
        "the CPU is busy with useful work, so it takes fewer instructions to go faster. `--preset ipc` shows which functions run them.",
    ),
    (
        Ratio::BAD_SPECULATION,
        "the CPU throws away work after guessing branches wrongly. `--preset branch-misses` shows where.",
    ),
    (
        Ratio::FRONTEND_BOUND,
        "the CPU waits for instructions, as with code that is large or scattered. `--preset pgo` gives an optimiser what it needs \
         to lay it out better.",
    ),
    (
        Ratio::BACKEND_BOUND,
        "the CPU waits for data, or for busy execution units. `--preset cache` shows which functions miss, and `--preset memory` \
         which loads.",
    ),
    (
        Ratio::SMT_CONTENTION,
        "the core's other thread has the slots, so the code is not to blame. `--preset ipc` with --by cpu shows which cores are shared.",
    ),
];

/// Of the whole table. Empty for any other than a top-down analysis.
pub fn shares(table: &Table) -> Vec<(&str, f64)> {
    let sum = table.sum();
    let shares = table.ratios.iter().filter(|ratio| ratio.is_share);
    shares.filter_map(|ratio| Some((&*ratio.name, ratio.of(&sum)?))).collect()
}

pub fn verdict(table: &Table) -> Option<String> {
    let (name, share) = shares(table).into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (_, meaning) = MEANINGS.iter().find(|(known, _)| *known == name)?;
    Some(format!("The largest share is {name}, at {:.0}%: {meaning}", 100.0 * share))
}
