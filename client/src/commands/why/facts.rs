//! What the history says of a target, before a range and during it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cgperf_profile::{Change, Comparison, Key, Row, Table, Value, WaitKind};
use cgperf_proto::{self as api, QueryRequest};
use tonic::Code;

use super::measure::{Measure, Precision, Series};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render;

/// The sessions of the shipped config. An empty name stands for the always-on one.
const OF_CPU: &str = "";
pub const OF_WAITS: &str = "waits";
const OF_COUNTERS: &str = "counters";

const LEAST_STEPS: u32 = 10;
const STEP_SECONDS: [u64; 12] = [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 3600, 21600];
/// Several hosts' rows are matched to this.
const WINDOW: Duration = Duration::from_secs(10);
/// The history must have this part of the time before the range.
const LEAST_COVERAGE: f64 = 0.1;
/// A program with less of the samples is a script or a health check.
const LEAST_SHARE_OF_BUILD: f64 = 0.05;

/// In nanoseconds since 1970.
#[derive(Clone, Copy)]
pub struct Range {
    pub since: u64,
    pub until: u64,
}

impl Range {
    pub fn length(self) -> Duration {
        Duration::from_nanos(self.until.saturating_sub(self.since))
    }

    fn before(self) -> Self {
        Self { since: self.since.saturating_sub(self.until - self.since), until: self.since }
    }
}

/// A function, or a service, whose CPU time or waiting grew.
#[derive(Clone)]
pub struct Riser {
    pub name: String,
    pub kind: Option<WaitKind>,
    pub before: f64,
    pub during: f64,
}

impl Riser {
    fn of(change: &Change) -> Self {
        let [before, during] = change.rates.map(|rate| rate / 1e9);
        let kind = change.cells.get(1).and_then(|kind| WaitKind::from_name(&kind.to_string()));
        Self {
            name: change.cells.first().map(Value::to_string).unwrap_or_default(),
            kind,
            before,
            during,
        }
    }

    pub fn rise(&self) -> f64 {
        self.during - self.before
    }
}

/// In bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    /// Anonymous: early in the time before, at the range's start, and at its end.
    pub earlier: u64,
    pub before: u64,
    pub during: u64,
    pub in_files: [u64; 2],
    /// The share of the time in which it stalled for memory.
    pub pressure: Option<[f64; 2]>,
}

pub struct Facts {
    pub target: String,
    pub ranges: [Range; 2],
    pub cpu: Measure,
    /// In threads. Without a census there is only what the cgroups' files say.
    pub waits: BTreeMap<WaitKind, Measure>,
    /// In CPUs, before and during.
    pub quotas: [Option<f64>; 2],
    pub memory: Option<Memory>,
    pub ipc: Option<[f64; 2]>,
    pub new_builds: Vec<api::Build>,
    /// Largest rise first. Those without a kind are of CPU time.
    pub functions: Vec<Riser>,
    /// The other service whose CPU time grew most, if this one's wait for a CPU did.
    pub neighbour: Option<Riser>,
    pub notes: Vec<String>,
}

struct Answer {
    table: Table,
    session: api::Session,
}

impl Answer {
    fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.session.elapsed_ns)
    }

    /// The table must be by time first.
    fn series(&self, step: Duration, is_wanted: impl Fn(&Row) -> bool) -> Series {
        let (step_ns, session) = (step.as_nanos() as u64, &self.session);
        let gaps: u64 =
            session.gaps.iter().map(|it| it.end_unix_ns.saturating_sub(it.start_unix_ns)).sum();
        let end = session.start_unix_ns.saturating_add(session.elapsed_ns).saturating_add(gaps);
        let is_whole = |start: &u64| {
            session
                .gaps
                .iter()
                .all(|it| it.end_unix_ns <= *start || start + step_ns <= it.start_unix_ns)
        };
        let starts =
            (session.start_unix_ns.div_ceil(step_ns)..end / step_ns).map(|index| index * step_ns);
        let mut steps: BTreeMap<_, _> = starts.filter(is_whole).map(|start| (start, 0.0)).collect();
        let mut sum = 0.0;
        for row in self.table.rows.iter().filter(|row| is_wanted(row)) {
            let seconds = row.own.weight(Some(0)) as f64 / 1e9;
            sum += seconds;
            if let Some(Value::Number(ms)) = row.cells.first() {
                steps
                    .entry(ms.saturating_mul(1_000_000))
                    .and_modify(|rate| *rate += seconds / step.as_secs_f64());
            }
        }
        let (elapsed, step_seconds) = (self.elapsed().as_secs_f64(), step.as_secs_f64());
        Series { sum, elapsed, steps: steps.into_values().collect(), step_seconds }
    }

    fn total_of(&self, event: &str) -> Option<f64> {
        let column = self.table.events.iter().position(|known| *known.name == *event)?;
        Some(self.table.sum().weight(Some(column)) as f64).filter(|&total| total > 0.0)
    }
}

struct History<'a> {
    fleet: &'a Fleet,
    target: &'a str,
    ranges: [Range; 2],
    step: Duration,
}

impl History<'_> {
    async fn ask(&self, session: &str, keys: &[Key]) -> Result<[Answer; 2], Failure> {
        let by: Vec<_> = keys.iter().map(Key::to_string).collect();
        let ask = async |Range { since, until }| {
            let request = QueryRequest {
                name: session.into(),
                target: self.target.into(),
                since_unix_ns: Some(since),
                until_unix_ns: Some(until),
                step_ns: keys.contains(&Key::TIME).then_some(self.step.as_nanos() as u64),
                ..QueryRequest::default()
            };
            let answer = self.fleet.query(&request, &by, false).await;
            answer.map(|(table, session)| Answer { table, session })
        };
        Ok([ask(self.ranges[0]).await?, ask(self.ranges[1]).await?])
    }

    /// `None` if the daemon has no such session, or that lacks one of the two times.
    async fn ask_if_there(
        &self,
        session: &str,
        keys: &[Key],
    ) -> Result<Option<[Answer; 2]>, Failure> {
        match self.ask(session, keys).await {
            Err(failure) if failure.has_code(Code::NotFound) => Ok(None),
            answers => Ok(Some(answers?).filter(|both| both.iter().all(|it| self.is_covered(it)))),
        }
    }

    fn is_covered(&self, answer: &Answer) -> bool {
        answer.elapsed() >= self.ranges[1].length().mul_f64(LEAST_COVERAGE)
    }

    async fn changes(&self, session: &str, keys: &[Key]) -> Result<Vec<Change>, Failure> {
        let [mut before, mut during] = self.ask(session, keys).await?;
        before.table.align_with(&mut during.table);
        let elapsed = [before.elapsed(), during.elapsed()];
        let mut changes = Comparison::of([before.table, during.table], Some(0), elapsed).changes;
        changes.sort_by(|a, b| b.rise_of_rate().total_cmp(&a.rise_of_rate()));
        Ok(changes)
    }

    async fn neighbour(&self) -> Result<Option<Riser>, Failure> {
        let own = self.changes(OF_CPU, &[Key::SERVICE]).await?;
        let all = History { target: "/", ..*self }.changes(OF_CPU, &[Key::SERVICE]).await?;
        let mut others =
            all.iter().filter(|it| !it.is_noise && own.iter().all(|own| own.cells != it.cells));
        Ok(others.next().map(Riser::of).filter(|it| it.rise() >= Precision::OF_WAITS.least_change))
    }

    async fn new_builds(&self) -> Result<Vec<api::Build>, Failure> {
        let [before, during] = self.ask(OF_CPU, &[Key::EXE, Key::EXE_BUILD_ID, Key::IMAGE]).await?;
        let least = during.table.sum().samples as f64 * LEAST_SHARE_OF_BUILD;
        let main_rows = during.table.rows.iter().filter(|row| row.own.samples as f64 >= least);
        let main: BTreeSet<_> =
            main_rows.filter_map(|row| Some(row.cells.first()?.to_string())).collect();
        let identity =
            |it: &api::Build| (it.exe.clone(), it.exe_build_id.clone(), it.image.clone());
        let mut known: BTreeSet<_> = before.session.builds.iter().map(identity).collect();
        let programs: BTreeSet<_> = before.session.builds.iter().map(|it| &it.exe).collect();
        let mut builds = during.session.builds;
        builds.retain(|it| {
            main.contains(&it.exe) && programs.contains(&it.exe) && known.insert(identity(it))
        });
        Ok(builds)
    }

    async fn ipc(&self) -> Result<Option<[f64; 2]>, Failure> {
        let Some([before, during]) = self.ask_if_there(OF_COUNTERS, &[Key::EVENT]).await? else {
            return Ok(None);
        };
        let ipc =
            |answer: Answer| Some(answer.total_of("instructions")? / answer.total_of("cycles")?);
        Ok(ipc(before).zip(ipc(during)).map(Into::into))
    }
}

fn memory_in([before, during]: &[Answer; 2]) -> Option<Memory> {
    let (earlier, later) = (before.session.memory, during.session.memory?);
    let (start, end) = (earlier.and_then(|it| it.last).or(later.first)?, later.last?);
    let share = |answer: &Answer| {
        Some(
            answer.session.memory?.pressure_some_ns? as f64
                / answer.session.elapsed_ns.max(1) as f64,
        )
    };
    Some(Memory {
        earlier: earlier.and_then(|it| it.first).unwrap_or(start).anon_bytes,
        before: start.anon_bytes,
        during: end.anon_bytes,
        in_files: [start.file_bytes, end.file_bytes],
        pressure: share(before).zip(share(during)).map(Into::into),
    })
}

/// Throttling and CPU pressure, for want of a census.
fn waits_in_files(answers: &[Answer; 2]) -> BTreeMap<WaitKind, Measure> {
    let measure = |time: fn(&api::Starvation) -> Option<u64>| {
        let series = |answer: &Answer| Series {
            sum: answer.session.cpu.as_ref().and_then(time).unwrap_or(0) as f64 / 1e9,
            elapsed: answer.elapsed().as_secs_f64(),
            ..Series::default()
        };
        Measure::of(&answers.each_ref().map(series), Precision::OF_WAITS)
    };
    let unthrottled = |it: &api::Starvation| {
        Some(it.pressure_some_ns?.saturating_sub(it.throttled_ns.unwrap_or(0)))
    };
    [
        (WaitKind::Throttled, measure(|it| it.throttled_ns)),
        (WaitKind::RunQueue, measure(unthrottled)),
    ]
    .into()
}

fn waits_in_census(answers: &[Answer; 2], step: Duration) -> BTreeMap<WaitKind, Measure> {
    let measure = |kind: WaitKind| {
        let is_of_kind = |row: &Row| row.cells.get(1) == Some(&kind.name().into());
        (
            kind,
            Measure::of(
                &answers.each_ref().map(|it| it.series(step, is_of_kind)),
                Precision::OF_WAITS,
            ),
        )
    };
    WaitKind::ALL.into_iter().filter(|&kind| kind != WaitKind::Idle).map(measure).collect()
}

/// What makes the comparison less sure.
fn caveats(answers: &[Answer; 2], length: Duration, what: &str) -> Vec<String> {
    let mut notes = Vec::new();
    for (answer, when) in answers.iter().zip(["the time before", "the range"]) {
        let (had, accounting) =
            (answer.session.elapsed_ns, answer.session.accounting.clone().unwrap_or_default());
        if !(0.9..1.1).contains(&answer.elapsed().div_duration_f64(length)) {
            notes.push(format!("For {when}, the history of {what} has {}.", render::seconds(had)));
        }
        let lost = accounting.lost + accounting.source_lost + accounting.history_dropped;
        if lost > accounting.samples / 100 {
            notes.push(format!("In {when}, {} samples of {what} were lost.", render::count(lost)));
        }
        notes.extend(
            answer.session.notes.iter().filter(|note| note.starts_with("Some time")).cloned(),
        );
    }
    notes
}

impl Facts {
    pub async fn gather(fleet: &Fleet, target: &str, during: Range) -> Result<Self, Failure> {
        let steps = STEP_SECONDS
            .into_iter()
            .map(Duration::from_secs)
            .filter(|it| !fleet.is_many || *it >= WINDOW);
        let step = steps
            .reduce(|best, next| if next <= during.length() / LEAST_STEPS { next } else { best });
        let ranges = [during.before(), during];
        let history = History { fleet, target, ranges, step: step.unwrap_or(WINDOW) };

        let on_cpu = history.ask(OF_CPU, &[Key::TIME]).await?;
        if let Some(side) = on_cpu.iter().position(|answer| !history.is_covered(answer)) {
            let [since, until] = [ranges[side].since, ranges[side].until].map(render::time);
            let message = format!(
                "the history has next to nothing from {since} to {until}, so there is nothing to compare; \
                 `perfctl list` shows how far back it goes, and --since can shorten the range"
            );
            return Err(Failure::new(Code::FailedPrecondition, message));
        }
        if on_cpu.iter().any(|answer| {
            answer.table.events.first().is_some_and(|it| !it.is_time || it.is_waiting())
        }) {
            let message = "the always-on session does not sample a CPU clock; declare one as the shipped config does";
            return Err(Failure::new(Code::FailedPrecondition, message));
        }
        let cpu = Measure::of(
            &on_cpu.each_ref().map(|it| it.series(history.step, |_| true)),
            Precision::OF_CPU,
        );
        let changes = history.changes(OF_CPU, &[Key::FUNCTION]).await?;
        let mut functions: Vec<_> =
            changes.iter().filter(|it| !it.is_noise).map(Riser::of).collect();
        functions.retain(|it| it.rise() >= Precision::OF_CPU.least_change);
        let mut notes = caveats(&on_cpu, during.length(), "CPU time");

        let waits = match history.ask_if_there(OF_WAITS, &[Key::TIME, Key::WAIT_KIND]).await? {
            Some(answers) => {
                let waits = waits_in_census(&answers, history.step);
                let changes = history.changes(OF_WAITS, &[Key::FUNCTION, Key::WAIT_KIND]).await?;
                let has_risen = |it: &Riser| {
                    it.kind.and_then(|kind| waits.get(&kind)).is_some_and(|it| it.has_risen())
                };
                functions.extend(
                    changes
                        .iter()
                        .map(Riser::of)
                        .filter(|it| has_risen(it) && it.rise() >= Precision::OF_CPU.least_change),
                );
                notes.extend(caveats(&answers, during.length(), "waits"));
                waits
            }
            None => {
                notes.push(format!(
                    "The history has no session `{OF_WAITS}` for those times, so of all waits only those for a CPU \
                     are known. The shipped config declares one."
                ));
                waits_in_files(&on_cpu)
            }
        };
        functions.sort_by(|a, b| b.rise().total_cmp(&a.rise()));
        notes.extend(fleet.shortfall());
        let is_crowded = waits.get(&WaitKind::RunQueue).is_some_and(|it| it.has_risen());
        Ok(Self {
            target: target.into(),
            quotas: on_cpu.each_ref().map(|it| it.session.cpu.as_ref()?.quota_cpus),
            memory: memory_in(&on_cpu),
            ipc: history.ipc().await?,
            new_builds: history.new_builds().await?,
            neighbour: if is_crowded { history.neighbour().await? } else { None },
            ranges,
            cpu,
            waits,
            functions,
            notes,
        })
    }
}
