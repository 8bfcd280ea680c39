//! Code that the kernel makes and frees as it runs, such as BPF programs, and when each was there.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cgperf_record::{Address, Timestamp};

use crate::Span;

const MAX_FUNCTIONS: usize = 1 << 16;
const MAX_REMOVED: usize = 1 << 13;

#[derive(Clone, Debug)]
pub struct KernelFunction {
    pub addresses: Range<u64>,
    pub name: Arc<str>,
    since: Timestamp,
}

#[derive(Debug, Default)]
pub struct KernelCode {
    by_start: BTreeMap<u64, KernelFunction>,
    /// With the time of the removal, oldest first. Their addresses are soon used again.
    removed: Vec<(KernelFunction, Timestamp)>,
}

impl KernelCode {
    /// It takes the place of whatever was there.
    pub fn add(&mut self, addresses: Range<u64>, name: &str, since: Timestamp) {
        while let Some((&start, old)) = self.by_start.range(..addresses.end).next_back()
            && old.addresses.end > addresses.start
        {
            self.remove(Address(start), since);
        }
        if self.by_start.len() < MAX_FUNCTIONS && !addresses.is_empty() {
            self.by_start
                .insert(addresses.start, KernelFunction { addresses, name: name.into(), since });
        }
    }

    /// For one that a listing has, unless a record has told of its place since `listed`.
    pub fn add_listed(&mut self, addresses: Range<u64>, name: &str, listed: Timestamp) {
        let overlaps = |other: &KernelFunction| {
            other.addresses.start < addresses.end && addresses.start < other.addresses.end
        };
        let is_known =
            self.by_start.range(..addresses.end).next_back().is_some_and(|(_, it)| overlaps(it));
        let has_gone = self.removed.iter().any(|(old, until)| *until >= listed && overlaps(old));
        if !is_known && !has_gone {
            self.add(addresses, name, listed);
        }
    }

    pub fn remove(&mut self, start: Address, time: Timestamp) {
        if self.removed.len() >= MAX_REMOVED {
            self.removed.drain(..MAX_REMOVED / 2);
        }
        if let Some(function) = self.by_start.remove(&start.0) {
            let place = self.removed.partition_point(|(_, until)| *until <= time);
            self.removed.insert(place, (function, time));
        }
    }

    /// After lost records, any of them may have gone.
    pub fn remove_all(&mut self, time: Timestamp) {
        while let Some(&start) = self.by_start.keys().next() {
            self.remove(Address(start), time);
        }
    }

    pub fn find(&self, address: Address, time: Timestamp) -> Option<&KernelFunction> {
        let holds = |it: &&KernelFunction| it.addresses.contains(&address.0) && it.since <= time;
        let present = self.by_start.range(..=address.0).next_back().map(|(_, it)| it);
        let later = self.removed.partition_point(|(_, until)| *until <= time);
        present.filter(holds).or_else(|| self.removed[later..].iter().map(|(it, _)| it).find(holds))
    }

    /// The span around `time` in which nothing was removed, so an address keeps its meaning.
    pub fn unchanged_around(&self, time: Timestamp) -> Span {
        let (earlier, later) =
            self.removed.split_at(self.removed.partition_point(|(_, until)| *until <= time));
        Span {
            from: earlier.last().map_or(Timestamp(0), |(_, until)| *until),
            until: later.first().map_or(Timestamp::MAX, |(_, until)| *until),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_name_of_the_program_that_was_there_at_the_time() {
        let mut code = KernelCode::default();
        code.add_listed(100..200, "first", Timestamp(0));
        code.remove(Address(100), Timestamp(10));
        code.add(100..150, "second", Timestamp(20));
        code.add_listed(100..200, "first", Timestamp(5));
        let name = |address, time| code.find(Address(address), Timestamp(time)).map(|it| &*it.name);
        assert_eq!(
            [name(120, 9), name(120, 15), name(120, 20), name(170, 20)],
            [Some("first"), None, Some("second"), None]
        );
        assert!(!code.unchanged_around(Timestamp(9)).contains(Timestamp(20)));
    }
}
