//! The parts of the accounting that a window keeps.

use cgperf_history::Losses;
use cgperf_profile::{Counter, Counters};
use cgperf_proto::Accounting;

pub fn between(before: &Counters, now: &Counters) -> Losses {
    let mut losses = Losses::new();
    for &counter in Counter::ALL.iter().filter(|counter| counter.facts().is_stored) {
        let rise = now[counter].saturating_sub(before[counter]);
        if rise > 0 {
            losses.insert(counter.name().to_owned(), rise);
        }
    }
    losses
}

pub fn add(losses: &mut Losses, more: &Losses) {
    for (name, count) in more {
        let sum = losses.entry(name.clone()).or_default();
        *sum = sum.saturating_add(*count);
    }
}

pub fn accounting_of(samples: u64, losses: &Losses) -> Accounting {
    let mut accounting = Accounting { samples, ..Accounting::default() };
    for (name, &count) in losses {
        accounting.set_count(name, count);
    }
    accounting
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_counter_is_a_field_of_the_api_and_each_field_a_counter() {
        let declared: BTreeSet<_> =
            Counter::ALL.iter().map(|it| it.name()).chain(["samples"]).collect();
        assert_eq!(declared, Accounting::COUNTS.into());
    }
}
