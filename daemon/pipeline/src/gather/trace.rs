//! Makes samples of one SPE ring's bytes, by working out whose each record is.
//!
//! Live rings and recordings both come through here.

use std::collections::VecDeque;

use cgperf_profile::{Counter, Counters};
use cgperf_record::spe::{Decoder, Midr, Origin, SpeRecord, TimeConversion};
use cgperf_record::{AuxFlags, CgroupId, CpuId, Pid, Tid, Timestamp};
use hashbrown::HashMap;

use super::router::UNKNOWN_TASK;

const MAX_TURNS: usize = 1 << 17;
const MAX_WAITING: usize = 1 << 17;
const MAX_KNOWN_THREADS: usize = 4096;
const MAX_CUTS: usize = 4096;
/// One CPU's records are in order, so one that is this far ahead has a damaged timestamp.
const ABSURD_LEAD_NS: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runner {
    pub task: (Pid, Tid),
    pub cgroup: CgroupId,
}

impl Runner {
    pub const UNKNOWN: Self = Self::of(UNKNOWN_TASK);

    pub const fn of(task: (Pid, Tid)) -> Self {
        Self { task, cgroup: CgroupId(0) }
    }
}

#[derive(Default)]
pub struct Trace {
    /// Who has had the CPU since the last turn ended, where that is known.
    pub current: Option<Runner>,
    /// That of the last record to have one.
    pub time: Timestamp,
    /// For a live stream: the time now, which no record is later than.
    pub present: Option<Timestamp>,
    /// What `time` was before that record.
    earlier_time: Timestamp,
    cpu: Option<CpuId>,
    model: Midr,
    decoder: Decoder,
    /// Positions at which the bytes break off, and whether the kernel says that a record did too.
    cuts: VecDeque<(u64, bool)>,
    /// Who had the CPU up to each time.
    turns: VecDeque<(Timestamp, Runner)>,
    /// Turns before this have been forgotten.
    known_from: Timestamp,
    threads: HashMap<Tid, Runner>,
    waiting: VecDeque<(Timestamp, bool, SpeRecord)>,
    counters: Counters,
}

impl Trace {
    pub fn new(cpu: Option<CpuId>, model: Midr) -> Self {
        Self { cpu, model, ..Self::default() }
    }

    pub fn ran_until(&mut self, time: Timestamp, runner: Runner) {
        if self.threads.len() >= MAX_KNOWN_THREADS {
            self.threads.clear();
        }
        self.threads.insert(runner.task.1, runner);
        if self.turns.len() >= MAX_TURNS {
            self.known_from = self.turns.pop_front().map_or(time, |(until, _)| until);
        }
        match self.turns.back_mut() {
            Some((until, last)) if *last == runner => *until = time,
            _ => self.turns.push_back((time, runner)),
        }
    }

    pub fn written(&mut self, end: u64, flags: AuxFlags) {
        self.counters.add(Counter::AuxTruncated, flags.contains(AuxFlags::TRUNCATED).into());
        self.counters.add(Counter::AuxCollisions, flags.contains(AuxFlags::COLLISION).into());
        if flags.intersects(AuxFlags::TRUNCATED | AuxFlags::PARTIAL) && self.cuts.len() < MAX_CUTS {
            self.cuts.push_back((end, flags.contains(AuxFlags::PARTIAL)));
        }
    }

    /// Without a clock, or a timestamp, a record is taken to be as old as the one before it.
    pub fn decode(&mut self, mut position: u64, mut bytes: &[u8], clock: Option<&TimeConversion>) {
        loop {
            let cut = self
                .cuts
                .pop_front_if(|(end, _)| end.saturating_sub(position) <= bytes.len() as u64);
            let part;
            (part, bytes) = bytes.split_at(
                cut.map_or(bytes.len(), |(end, _)| end.saturating_sub(position) as usize),
            );
            position = position.wrapping_add(part.len() as u64);
            self.decoder.feed(part, |record| {
                let time = clock.zip(record.timestamp).map(|(clock, ticks)| clock.time_of(ticks));
                // A record in the future would keep all later ones waiting for their turns.
                let is_past = |time: &Timestamp| {
                    self.present.is_none_or(|now| time.0 <= now.0.saturating_add(ABSURD_LEAD_NS))
                };
                let time = time.filter(is_past);
                if let Some(time) = time {
                    let was_ahead = time >= self.earlier_time
                        && self.time.0.saturating_sub(time.0) > ABSURD_LEAD_NS;
                    if was_ahead {
                        let suspects =
                            self.waiting.iter_mut().rev().take_while(|(at, ..)| *at == self.time);
                        suspects.for_each(|(at, is_timed, _)| (*at, *is_timed) = (time, false));
                    } else {
                        self.earlier_time = self.time;
                    }
                    self.time = time;
                }
                self.waiting.push_back((self.time, time.is_some(), *record));
            });
            let Some((_, is_damaged)) = cut else { return };
            let before = self.decoder.partial;
            self.decoder.cut();
            self.decoder.partial = self.decoder.partial.max(before + u64::from(is_damaged));
        }
    }

    /// No more bytes are to come.
    pub fn end(&mut self) {
        self.decoder.cut();
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// The time of the oldest record that waits.
    pub fn earliest(&self) -> Option<Timestamp> {
        self.waiting.front().map(|(time, ..)| *time)
    }

    /// Gives out the first `count` records, or else each whose turn has been seen to end.
    /// `process_of` is for a thread that only a context packet tells of.
    pub fn release(
        &mut self,
        count: Option<usize>,
        process_of: impl Fn(Tid) -> Option<Pid>,
        mut emit: impl FnMut(&SpeRecord, Origin),
    ) -> Counters {
        let mut overdue = count.unwrap_or(self.waiting.len().saturating_sub(MAX_WAITING));
        while let Some(&(time, is_timed, ref record)) =
            self.waiting.front().filter(|_| overdue > 0 || count.is_none())
        {
            while is_timed
                && let Some((until, _)) = self.turns.pop_front_if(|(until, _)| *until <= time)
            {
                self.known_from = until;
            }
            let turn = match self.turns.front() {
                None if overdue == 0 => break,
                None => self.current,
                Some((_, runner)) => Some(*runner).filter(|_| is_timed),
            };
            let turn = turn.filter(|_| time >= self.known_from);
            // A switch is reported a little before the CPU's context changes.
            let of_context =
                record.context.filter(|&tid| turn.is_none_or(|turn| turn.task.1 != tid));
            let of_context = of_context.and_then(|tid| {
                self.threads
                    .get(&tid)
                    .copied()
                    .or_else(|| Some(Runner::of((process_of(tid)?, tid))))
            });
            let Runner { task, cgroup } = of_context.or(turn).unwrap_or(Runner::UNKNOWN);
            emit(record, Origin { task, cgroup, cpu: self.cpu, time, is_timed, midr: self.model });
            self.waiting.pop_front();
            overdue = overdue.saturating_sub(1);
        }
        self.counters.add(Counter::AuxPartial, std::mem::take(&mut self.decoder.partial));
        self.counters.add(Counter::AuxUnknownPackets, std::mem::take(&mut self.decoder.unknown));
        std::mem::take(&mut self.counters)
    }
}
