//! What cgroups' own files say: how long they were kept from a CPU, and what memory they had.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_profile::{Text, Value};

use crate::{MemoryUse, Span};

/// Beyond this many cgroups, the throttling of further ones counts only for the whole.
const MAX_CGROUPS: usize = 1 << 14;

/// A cgroup's `cpu.max`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quota {
    #[default]
    Unknown,
    Unlimited,
    Limited {
        runtime: Duration,
        period: Duration,
    },
}

impl Quota {
    pub fn cpus(self) -> Option<f64> {
        let Self::Limited { runtime, period } = self else { return None };
        Some(runtime.div_duration_f64(period))
    }
}

/// Time in which some, and all, of a cgroup's tasks that were not asleep waited for a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pressure {
    pub some_ns: u64,
    pub full_ns: u64,
}

impl Pressure {
    pub(crate) fn add(sum: &mut Option<Self>, more: Option<Self>) {
        if let Some(more) = more {
            let sum = sum.get_or_insert_default();
            sum.some_ns = sum.some_ns.saturating_add(more.some_ns);
            sum.full_ns = sum.full_ns.saturating_add(more.full_ns);
        }
    }
}

/// One cgroup's, in some span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Starvation {
    pub quota: Quota,
    /// By its own quota, beyond what its descendants were by theirs, so that cgroups add up.
    pub throttled_ns: u64,
    pub throttled_periods: u64,
    pub pressure: Option<Pressure>,
    pub memory: MemoryUse,
    /// It was not profiled, and holds some cgroup that was. Or only its memory was read.
    pub is_above: bool,
}

impl Starvation {
    /// Whether it was profiled, and its quota held it back.
    pub fn is_own_throttling(&self) -> bool {
        self.throttled_ns > 0 && !self.is_above
    }

    pub(crate) fn add(&mut self, later: &Self) {
        // The quota to show is one that held it back.
        if later.quota != Quota::Unknown && (later.throttled_ns > 0 || self.throttled_ns == 0) {
            self.quota = later.quota;
        }
        self.throttled_ns = self.throttled_ns.saturating_add(later.throttled_ns);
        self.throttled_periods = self.throttled_periods.saturating_add(later.throttled_periods);
        Pressure::add(&mut self.pressure, later.pressure);
        self.memory.add(&later.memory);
        self.is_above &= later.is_above;
    }
}

/// That of several cgroups as a whole.
#[derive(Debug, PartialEq, Eq)]
pub struct StarvationTotal {
    /// The quota that held back most, or else the tightest over them.
    pub quota: Quota,
    pub quota_cgroup: Text,
    pub throttled_ns: u64,
    pub throttled_periods: u64,
    /// The pressures of cgroups side by side do not add up, so those have none.
    pub pressure: Option<Pressure>,
}

fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::path::Path::new(path).ancestors().skip(1).filter_map(|it| it.to_str())
}

/// By cgroup.
#[derive(Clone, Debug, Default)]
pub struct Starvations(BTreeMap<Text, Starvation>);

impl Starvations {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Text, &Starvation)> {
        self.0.iter()
    }

    pub fn add(&mut self, cgroup: &str, more: &Starvation) {
        if let Some(known) = self.0.get_mut(cgroup) {
            known.add(more);
        } else if self.0.len() < MAX_CGROUPS {
            self.0.insert(cgroup.into(), *more);
        } else {
            let elsewhere = Starvation { is_above: true, ..Starvation::default() };
            let more = Starvation { pressure: None, is_above: true, ..*more };
            self.0.entry(Value::OTHER.into()).or_insert(elsewhere).add(&more);
        }
    }

    pub fn merge(&mut self, later: &Self) {
        later.iter().for_each(|(cgroup, more)| self.add(cgroup, more));
    }

    /// Takes out that part of each time, from 0 to 1.
    pub fn split_off(&mut self, share: f64) -> Self {
        let split = |whole: &mut u64| {
            let part = ((*whole as f64 * share) as u64).min(*whole);
            *whole -= part;
            part
        };
        let split_pressure = |whole: &mut Pressure| Pressure {
            some_ns: split(&mut whole.some_ns),
            full_ns: split(&mut whole.full_ns),
        };
        let mut parts = BTreeMap::new();
        for (cgroup, it) in &mut self.0 {
            let part = Starvation {
                throttled_ns: split(&mut it.throttled_ns),
                throttled_periods: split(&mut it.throttled_periods),
                pressure: it.pressure.as_mut().map(split_pressure),
                memory: MemoryUse {
                    pressure: it.memory.pressure.as_mut().map(split_pressure),
                    ..it.memory
                },
                ..*it
            };
            parts.insert(cgroup.clone(), part);
        }
        Self(parts)
    }

    /// Forgets cgroups that are gone and were never throttled, once they are many.
    pub fn forget(&mut self, exists: impl Fn(&str) -> bool) {
        if self.0.len() > MAX_CGROUPS / 4 {
            self.0.retain(|cgroup, it| it.throttled_ns > 0 || exists(cgroup));
        }
    }

    /// The selected cgroups, and those above them, whose quotas hold them back too.
    pub fn narrowed(&self, is_selected: impl Fn(&str) -> bool) -> Self {
        let selected = self.iter().filter(|(cgroup, _)| is_selected(cgroup));
        let mut narrowed: BTreeMap<_, _> =
            selected.map(|(cgroup, it)| (cgroup.clone(), *it)).collect();
        for cgroup in narrowed.keys().cloned().collect::<Vec<_>>() {
            for (above, it) in ancestors(&cgroup).filter_map(|above| self.0.get_key_value(above)) {
                narrowed.entry(above.clone()).or_insert(Starvation {
                    is_above: true,
                    memory: MemoryUse::default(),
                    ..*it
                });
            }
        }
        Self(narrowed)
    }

    pub(crate) fn keep_readings_within(&mut self, span: Span) {
        self.0.values_mut().for_each(|it| it.memory.keep_readings_within(span));
    }

    /// The readings of cgroups that were folded into one are of any of them, and are left out.
    pub fn memory(&self) -> MemoryUse {
        MemoryUse::of_cgroups(
            self.0.iter().filter(|(cgroup, _)| ***cgroup != *Value::OTHER).map(|(_, it)| it.memory),
        )
    }

    pub fn total(&self) -> Option<StarvationTotal> {
        let is_profiled = |cgroup| self.0.get(cgroup).is_some_and(|it| !it.is_above);
        let outermost: Vec<_> =
            self.iter().filter(|(cgroup, _)| !ancestors(cgroup).any(is_profiled)).collect();
        let tightness = |it: &Starvation| {
            it.quota.cpus().unwrap_or(if it.quota == Quota::Unknown {
                f64::INFINITY
            } else {
                f64::MAX
            })
        };
        let tightest =
            outermost.iter().copied().min_by(|a, b| tightness(a.1).total_cmp(&tightness(b.1)));
        let throttled = self.iter().filter(|(_, it)| it.throttled_ns > 0);
        let (cgroup, shown) = throttled.max_by_key(|(_, it)| it.throttled_ns).or(tightest)?;
        let tops: Vec<_> = outermost.iter().filter(|(_, it)| !it.is_above).collect();
        let sum = |of: fn(&Starvation) -> u64| self.0.values().map(of).fold(0, u64::saturating_add);
        Some(StarvationTotal {
            quota: shown.quota,
            quota_cgroup: cgroup.clone(),
            throttled_ns: sum(|it| it.throttled_ns),
            throttled_periods: sum(|it| it.throttled_periods),
            pressure: if let [(_, only)] = tops[..] { only.pressure } else { None },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_is_held_back_by_quotas_on_it_above_it_and_below_it_and_by_no_others() {
        let quota = |ms| Quota::Limited {
            runtime: Duration::from_millis(ms),
            period: Duration::from_millis(100),
        };
        let mut all = Starvations::default();
        for (cgroup, quota, throttled_ns, some_ns) in [
            ("/", Quota::Unlimited, 0, 90),
            ("/pods", quota(400), 1, 80),
            ("/pods/a", Quota::Unlimited, 0, 30),
            ("/pods/a/app", quota(10), 20, 29),
            ("/pods/b", quota(50), 0, 7),
            ("/idle", Quota::Unlimited, 0, 0),
        ] {
            let pressure = Some(Pressure { some_ns, full_ns: 0 });
            all.add(cgroup, &Starvation { quota, throttled_ns, pressure, ..Starvation::default() });
        }
        let of = |tops: &[&str]| {
            let total =
                all.narrowed(|it| tops.iter().any(|top| it.starts_with(top))).total().unwrap();
            (total.quota, total.throttled_ns, total.pressure.map(|it| it.some_ns))
        };
        assert_eq!(of(&["/pods/a"]), (quota(10), 21, Some(30)));
        assert_eq!(of(&["/pods/b"]), (quota(400), 1, Some(7)));
        assert_eq!(of(&["/idle"]), (Quota::Unlimited, 0, Some(0)));
        assert_eq!(of(&["/pods/a", "/pods/b"]), (quota(10), 21, None));
    }
}
