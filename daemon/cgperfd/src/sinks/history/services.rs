//! Running totals for a bounded number of services and their top functions. None ever goes down.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cgperf_history::{Entry, Window};
use cgperf_profile::{Event, Key, Text, Value, WaitKind};

/// A service that has been idle for this many windows gives way to a new one.
const IDLE_WINDOWS: u32 = 30;
/// Ranks follow about the last two minutes.
const DECAY: f64 = 0.92;
/// Keeps two functions of nearly equal weight from trading places.
const INCUMBENCY: f64 = 1.5;
const CANDIDATES: usize = 64;

#[derive(Clone, Default)]
struct Function {
    score: f64,
    /// While it was among the top. In between, its samples go to `[other]`.
    samples: u64,
    is_top: bool,
}

#[derive(Clone, Default)]
pub struct Service {
    pub events: BTreeMap<Text, u64>,
    pub throttled_ns: u64,
    /// Of a census, which has no other series.
    pub waits_ns: BTreeMap<WaitKind, u64>,
    functions: BTreeMap<Text, Function>,
    other_samples: u64,
    idle_windows: u32,
}

impl Service {
    /// With `[other]`, so that their rises add up to the service's.
    pub fn top_functions(&self) -> impl Iterator<Item = (&str, u64)> {
        let top = self
            .functions
            .iter()
            .filter(|(_, function)| function.is_top)
            .map(|(name, function)| (&**name, function.samples));
        top.chain((!self.functions.is_empty()).then_some((Value::OTHER, self.other_samples)))
    }

    fn rank(&mut self, samples: BTreeMap<Text, u64>, places: usize) {
        self.functions.values_mut().for_each(|function| function.score *= DECAY);
        samples.iter().for_each(|(name, &count)| {
            self.functions.entry(name.clone()).or_default().score += count as f64
        });
        let mut ranked: Vec<_> = std::mem::take(&mut self.functions).into_iter().collect();
        let standing =
            |function: &Function| function.score * if function.is_top { INCUMBENCY } else { 1.0 };
        ranked.sort_by(|a, b| standing(&b.1).total_cmp(&standing(&a.1)));
        for (place, (name, function)) in ranked.iter_mut().enumerate() {
            function.is_top = place < places && **name != *Value::OTHER;
            *(if function.is_top { &mut function.samples } else { &mut self.other_samples }) +=
                samples.get(name).unwrap_or(&0);
        }
        // A function that has had a series must come back with the value that it left with.
        ranked.sort_by_key(|(_, function)| (!function.is_top, function.samples == 0));
        let kept =
            ranked.iter().take(4 * CANDIDATES).filter(|(_, function)| function.samples > 0).count()
                + CANDIDATES;
        self.functions = ranked.into_iter().take(kept).collect();
    }
}

#[derive(Clone)]
pub struct Services {
    /// `[other]` has those beyond the limit.
    pub by_name: BTreeMap<String, Service>,
    pub cpu_clock: Option<Text>,
    max_series: usize,
}

impl Services {
    pub fn new(max_series: usize) -> Self {
        Self { by_name: BTreeMap::new(), cpu_clock: None, max_series }
    }

    fn admit(&mut self, name: &str) -> &mut Service {
        let has_room = |services: &Self| services.by_name.len() + 1 < services.max_series / 12;
        if !self.by_name.contains_key(name) && !has_room(self) {
            let idlest = self
                .by_name
                .iter()
                .filter(|(name, service)| {
                    *name != Value::OTHER && service.idle_windows > IDLE_WINDOWS
                })
                .max_by_key(|(_, service)| service.idle_windows);
            idlest.map(|(name, _)| name.clone()).and_then(|name| self.by_name.remove(&name));
        }
        let is_admitted = !name.is_empty() && (self.by_name.contains_key(name) || has_room(self));
        self.by_name.entry(if is_admitted { name } else { Value::OTHER }.to_owned()).or_default()
    }

    /// Services that only wait for work are the last to get series.
    fn add_waits(&mut self, mut by_service: Vec<(&str, Vec<&Entry>)>) {
        by_service.sort_by_key(|(_, entries)| entries.iter().all(|entry| entry.task.is_idle()));
        for (name, entries) in by_service {
            let service = self.admit(name);
            service.idle_windows = 0;
            for entry in entries {
                let sum = service
                    .waits_ns
                    .entry(entry.task.wait_kind().unwrap_or(WaitKind::Other))
                    .or_default();
                *sum = sum.saturating_add(entry.counts.weight(Some(0)));
            }
        }
    }

    pub fn add(&mut self, window: &Window) {
        self.cpu_clock = window
            .columns
            .iter()
            .find(|column| column.is_cpu_clock())
            .map(|column| column.event.name.clone());
        self.by_name.values_mut().for_each(|service| service.idle_windows += 1);
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        window.entries.iter().for_each(|entry| {
            by_service.entry(entry.task.text(Key::SERVICE.as_ref())).or_default().push(entry)
        });
        let mut busiest: Vec<_> = by_service.into_iter().collect();
        busiest.sort_by_cached_key(|(_, entries)| {
            Reverse(
                entries.iter().map(|entry| u128::from(entry.counts.weight(Some(0)))).sum::<u128>(),
            )
        });
        if window.columns.first().is_some_and(|column| *column.event.name == *Event::WAIT) {
            return self.add_waits(busiest);
        }
        let mut leaves = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (name, entries) in busiest {
            let service = self.admit(name);
            service.idle_windows = 0;
            for entry in &entries {
                for (column, value) in window.columns.iter().zip(&entry.counts.values) {
                    let sum = service.events.entry(column.event.name.clone()).or_default();
                    *sum = sum.saturating_add(*value);
                }
            }
            let leaves = leaves
                .entry(if self.by_name.contains_key(name) { name } else { Value::OTHER })
                .or_default();
            entries
                .iter()
                .filter_map(|entry| Some((entry.stack.frames().first()?, entry.counts.samples)))
                .for_each(|(leaf, samples)| {
                    *leaves.entry(leaf.name.clone()).or_default() += samples
                });
        }
        let places =
            (self.max_series * 2 / 5 / self.by_name.len().max(1)).saturating_sub(1).min(10);
        self.by_name.iter_mut().for_each(|(name, service)| {
            service.rank(leaves.remove(&**name).unwrap_or_default(), places)
        });
        for (task, starvation) in window.starvation.iter().filter(|(_, it)| it.is_own_throttling())
        {
            self.admit(task.text(Key::SERVICE.as_ref())).throttled_ns += starvation.throttled_ns;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_function_goes_down_as_the_ranking_turns_over_and_rises_add_up() {
        let (mut service, mut last) = (Service::default(), BTreeMap::<String, u64>::new());
        for window in 0..400 {
            let hot = format!("f{}", window / 40 % 5);
            service.rank(
                [
                    (hot.as_str().into(), 90),
                    ("steady".into(), 30),
                    (format!("rare{window}").into(), 1),
                ]
                .into(),
                2,
            );
            let rise = |(name, now): (&str, u64)| {
                now.checked_sub(last.insert(name.into(), now).unwrap_or(0)).unwrap()
            };
            assert_eq!(service.top_functions().map(rise).sum::<u64>(), 121);
            assert!(window % 40 < 39 || service.top_functions().any(|(name, _)| name == hot));
        }
    }
}
