//! Which thread is in which wait, and whose stack is to be copied next.
//!
//! A stack is copied once for each wait. Where many threads have run since the scan before, only some
//! are copied, at random, and each stands for as many as make up for that. One that was passed over
//! and is still waiting has twice the chance in the next scan, so long waits are soon all known.

use std::time::Duration;

use cgperf_programs::census::{Mark, Marks, Sighting, ThreadState};
use cgperf_record::census::Weight;
use cgperf_record::{Tid, Timestamp};
use hashbrown::HashMap;

/// About so many of those that were passed over are copied in one scan.
const MOST_CAUGHT_UP: f32 = 2048.0;
/// A wait's stack is copied again after this, in case its files were late. The pauses then grow.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const PAUSE_GROWTH: u32 = 12;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Ignored,
    /// Its waits count, and its memory is not to be read.
    WithoutCopies,
    WithCopies,
}

/// What a scan has had of a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copied {
    Nothing,
    Part,
    All,
}

/// What the session must be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub has_ended: bool,
    pub begins: Option<Weight>,
    pub has_stayed: bool,
}

#[derive(Clone, Copy)]
enum Standing {
    Ignored {
        until: Timestamp,
    },
    /// With its chance in the next scan, unless it could not be marked and so has everyone's.
    PassedOver {
        chance: Option<f32>,
    },
    Sampled {
        is_weighted: bool,
        pause: Duration,
        again_at: Timestamp,
    },
}

struct Known {
    key: u64,
    standing: Standing,
    is_wanted: bool,
    is_seen: bool,
}

pub struct Roll<'a> {
    threads: HashMap<Tid, Known>,
    marks: Option<&'a Marks>,
    random: fastrand::Rng,
    /// These are of the present scan.
    time: Timestamp,
    chance: f32,
    passed_over: f32,
    pub new_waits: usize,
}

impl<'a> Roll<'a> {
    pub fn new(marks: Option<&'a Marks>, random: fastrand::Rng) -> Self {
        let (threads, time, chance, passed_over, new_waits) = Default::default();
        Self { threads, marks, random, time, chance, passed_over, new_waits }
    }

    /// `chance` is that of a thread in a new wait. With 0, all are copied in the next scan.
    pub fn begin_scan(&mut self, time: Timestamp, chance: f32) {
        (self.time, self.chance, self.passed_over, self.new_waits) = (time, chance, 0.0, 0);
    }

    pub fn wants_copy(&mut self, sighting: &Sighting) -> bool {
        match self.threads.get(&sighting.tid).filter(|known| known.key == sighting.key) {
            Some(known) => known.is_wanted,
            None => self.random.f32() < self.chance,
        }
    }

    fn after(&mut self, pause: Duration) -> Timestamp {
        let spread = pause.mul_f32(0.75 + self.random.f32() / 2.0);
        Timestamp(self.time.0.saturating_add(spread.as_nanos() as u64))
    }

    /// Returns whether the program will heed it.
    fn set(&mut self, sighting: &Sighting, standing: Standing, is_wanted: bool) -> bool {
        let known = Known { key: sighting.key, standing, is_wanted, is_seen: true };
        self.threads.insert(sighting.tid, known);
        let mark = if is_wanted { Mark::Copy } else { Mark::Skip };
        self.marks.is_none_or(|marks| marks.set(sighting.key, mark))
    }

    fn pass_over(&mut self, sighting: &Sighting, last_chance: f32) {
        self.passed_over += 1.0;
        let doubled = if last_chance == 0.0 { 1.0 } else { 2.0 * last_chance };
        let chance = doubled.min(MOST_CAUGHT_UP / self.passed_over).min(1.0);
        let is_wanted = self.random.f32() < chance;
        if !self.set(sighting, Standing::PassedOver { chance: Some(chance) }, is_wanted) {
            self.threads
                .entry(sighting.tid)
                .and_modify(|it| it.standing = Standing::PassedOver { chance: None });
        }
    }

    fn sample(&mut self, sighting: &Sighting, chance: f32, pause: Duration) -> Option<Weight> {
        let (weight, again_at) = (Weight::of_chance(chance), self.after(pause));
        self.set(
            sighting,
            Standing::Sampled { is_weighted: weight != Weight::ONE, pause, again_at },
            false,
        );
        Some(weight)
    }

    fn draw(&mut self, sighting: &Sighting, chance: f32, copied: Copied) -> Option<Weight> {
        match copied {
            Copied::All if chance > 0.0 => self.sample(sighting, chance, FIRST_PAUSE),
            Copied::Part if chance > 0.0 => self.sample(sighting, chance, PAUSE_AFTER_FAILURE),
            _ => {
                self.pass_over(sighting, chance);
                None
            }
        }
    }

    /// Returns whether it had been sampled.
    fn remove(&mut self, tid: Tid) -> bool {
        let Some(known) = self.threads.remove(&tid) else { return false };
        self.marks.inspect(|marks| marks.remove(known.key));
        matches!(known.standing, Standing::Sampled { .. })
    }

    fn begin_wait(
        &mut self,
        sighting: &Sighting,
        chance: f32,
        copied: Copied,
        interest: Interest,
    ) -> Option<Weight> {
        match interest {
            Interest::Ignored => {
                let until = self.after(FIRST_PAUSE);
                self.set(sighting, Standing::Ignored { until }, false);
                None
            }
            Interest::WithoutCopies => self.sample(sighting, 1.0, Duration::from_hours(1 << 16)),
            Interest::WithCopies => {
                self.new_waits += 1;
                self.draw(sighting, chance, copied)
            }
        }
    }

    pub fn note(
        &mut self,
        sighting: &Sighting,
        copied: Copied,
        interest: impl FnOnce() -> Interest,
    ) -> Change {
        let is_running = sighting.state == ThreadState::Running;
        let same =
            self.threads.get_mut(&sighting.tid).filter(|it| it.key == sighting.key && !is_running);
        let Some(known) = same else {
            let has_ended = self.remove(sighting.tid);
            let begins =
                (!is_running).then(|| self.begin_wait(sighting, self.chance, copied, interest()));
            return Change { has_ended, begins: begins.flatten(), has_stayed: false };
        };
        known.is_seen = true;
        let mut change = Change::default();
        match &mut known.standing {
            Standing::Ignored { until } if self.time < *until => {}
            Standing::Ignored { .. } => {
                change.begins = self.begin_wait(sighting, 0.0, Copied::Nothing, interest());
            }
            &mut Standing::PassedOver { chance } => {
                change.begins = self.draw(sighting, chance.unwrap_or(self.chance), copied);
            }
            &mut Standing::Sampled { pause, again_at, .. }
                if self.time >= again_at && copied != Copied::Nothing =>
            {
                change.has_ended = true;
                change.begins =
                    self.sample(sighting, 1.0, (pause * PAUSE_GROWTH).min(LONGEST_PAUSE));
            }
            Standing::Sampled { is_weighted, again_at, .. } => {
                change.has_stayed = std::mem::take(is_weighted);
                if self.time >= *again_at && !known.is_wanted {
                    let standing = known.standing;
                    self.set(sighting, standing, true);
                }
            }
        }
        change
    }

    /// Returns the sampled threads that the scan has not seen.
    pub fn end_scan(&mut self) -> Vec<Tid> {
        let all = self.threads.iter_mut();
        let mut gone: Vec<_> = all
            .filter_map(|(tid, known)| (!std::mem::take(&mut known.is_seen)).then_some(*tid))
            .collect();
        gone.retain(|&tid| self.remove(tid));
        gone
    }
}

#[cfg(test)]
mod tests {
    use cgperf_record::{CgroupId, Pid};

    use super::*;

    const PERIOD_NS: u64 = 100_000_000;

    /// Of threads whose waits last for so many scans each: the share of their time that is credited.
    /// Also how many copies a scan takes.
    fn credited(lengths: &[u64], threads_each: u32, chance: f32) -> (Vec<f64>, f64) {
        const SCANS: u64 = 600;
        let mut roll = Roll::new(None, fastrand::Rng::with_seed(7));
        let (mut weights, mut sums, mut copies) = (HashMap::new(), vec![0; lengths.len()], 0);
        for scan in 0..SCANS {
            roll.begin_scan(Timestamp(scan * PERIOD_NS), chance);
            for tid in 0..threads_each * lengths.len() as u32 {
                let group = (tid / threads_each) as usize;
                let key = (scan + u64::from(tid)) / lengths[group];
                let sighting = Sighting {
                    pid: Pid(1),
                    tid: Tid(tid),
                    cgroup: CgroupId(1),
                    state: ThreadState::Blocked,
                    key,
                };
                let copied = if roll.wants_copy(&sighting) { Copied::All } else { Copied::Nothing };
                copies += u64::from(copied == Copied::All);
                let change = roll.note(&sighting, copied, || Interest::WithCopies);
                if change.has_ended {
                    weights.remove(&tid);
                }
                weights.extend(
                    change.begins.or(change.has_stayed.then_some(Weight::ONE)).map(|it| (tid, it)),
                );
                sums[group] += weights.get(&tid).map_or(0, |weight| weight.apply(PERIOD_NS));
            }
            assert_eq!(roll.end_scan(), []);
        }
        let whole = (SCANS * PERIOD_NS * u64::from(threads_each)) as f64;
        (sums.iter().map(|&sum| sum as f64 / whole).collect(), copies as f64 / SCANS as f64)
    }

    #[test]
    fn few_copies_give_waits_of_every_length_their_true_time() {
        let (shares, copies) = credited(&[1, 2, 7, 40, u64::MAX], 400, 0.02);
        assert!(shares.iter().all(|share| (0.95..1.05).contains(share)), "{shares:?}");
        assert!((0.995..1.005).contains(&shares[4]), "{shares:?}");
        assert!(copies < 100.0, "{copies} of 2000 threads are copied in a scan");
    }
}
