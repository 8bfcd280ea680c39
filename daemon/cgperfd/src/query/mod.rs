//! Answers a query from a session's snapshot or from its history, narrowed to what was asked and may be seen.

mod code;
mod coverage;
mod history;
mod keys;
mod names;
mod narrowing;
mod question;
mod refinement;
mod symbols;
mod timeline;
mod turn;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cgperf_history::UnixMs;
use cgperf_profile::{Key, Query, Table};
use cgperf_proto as api;
use tokio::sync::Semaphore;

pub use code::read_code;
pub use history::HistoryReader;
pub use keys::parse_keys;
pub use names::{PROCESS_CPU, always_on, name_of, profile_name, session_of};
pub use narrowing::{Narrowing, Selection};
pub use question::{Question, answer};
pub use refinement::{parse_stacks, summed_key, takes_files};
pub use timeline::Points;
use turn::{Scheduler, Turn};

use crate::error::{Cause, Error, blocking};
use crate::session::{Interval, Session, Tap};
use crate::sessions::Sessions;

/// Each has a thread. Large ones can take only about half of them.
const QUERIES_AT_ONCE: usize = 128;

/// Where a range without an end ends. What a clock that was ahead stamped later is left out.
pub fn present() -> UnixMs {
    UnixMs::now().plus(cgperf_history::WINDOW)
}

/// What all who read the sessions share.
pub struct Queries {
    pub sessions: Arc<Sessions>,
    /// Files of the history that a query could not read to their end.
    pub damaged_reads: AtomicU64,
    scheduler: Arc<Scheduler>,
    threads: Arc<Semaphore>,
    /// Each open stream holds a clone.
    streams: Arc<()>,
}

/// What one query works with.
pub struct Context<'a> {
    pub sessions: &'a Sessions,
    pub turn: Arc<Turn>,
    damaged_reads: &'a AtomicU64,
    unwritten: RefCell<Option<history::Unwritten>>,
}

impl Context<'_> {
    pub fn next_interval(&self, session: &Session, tap: &Tap) -> Result<Interval, Error> {
        self.turn.reserve(session.published().query_bytes());
        self.turn.outcome()?;
        session.next_interval(tap)
    }

    /// A query that stops early when its turn says so.
    pub fn query_by(&self, keys: &[Key]) -> Query {
        let turn = self.turn.clone();
        Query { proceeds: Some(Arc::new(move || turn.proceeds())), ..Query::by(keys) }
    }
}

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Queries {
    pub fn new(sessions: &Arc<Sessions>) -> Arc<Self> {
        Arc::new(Self {
            sessions: sessions.clone(),
            damaged_reads: AtomicU64::new(0),
            scheduler: Scheduler::new(&sessions.env.budget),
            threads: Arc::new(Semaphore::new(QUERIES_AT_ONCE)),
            streams: Arc::default(),
        })
    }

    /// The stream counts for as long as this is held.
    pub fn admit_stream(&self) -> Result<Arc<()>, Error> {
        let (slot, most) = (self.streams.clone(), self.sessions.config().limits.streams);
        if Arc::strong_count(&slot) > most + 1 {
            return Err(Cause::Limit.at(
                "",
                format!("the daemon has {most} streams; close one, or raise limits.streams"),
            ));
        }
        Ok(slot)
    }

    /// Runs `work` off the runtime's threads. It stops when this future is dropped.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Context<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let thread = self.threads.clone().acquire_owned().await;
        let (queries, is_cancelled) = (self.clone(), Arc::<AtomicBool>::default());
        let _cancel = CancelOnDrop(is_cancelled.clone());
        let run = move || {
            let _thread = thread;
            let turn = Arc::new(Turn::new(&queries.scheduler, is_cancelled));
            let context = Context {
                sessions: &queries.sessions,
                turn,
                damaged_reads: &queries.damaged_reads,
                unwritten: RefCell::default(),
            };
            let answer = work(&context);
            // Work that was cut short has only some of the rows.
            context.turn.outcome().and(answer)
        };
        blocking(run).await
    }
}

/// Makes the accounting and the notes those of the table's own samples.
fn fit_status_to_table(table: &Table, session: &mut api::Session, is_part: bool) {
    let remarks = &table.remarks;
    let it = session.accounting.get_or_insert_default();
    it.unattributed.values_mut().for_each(|count| *count = 0);
    it.unattributed
        .extend(remarks.unattributed.iter().map(|(event, count)| (event.to_string(), *count)));
    session.notes.extend(remarks.sentences());
    if !is_part {
        return;
    }
    it.samples = table.sum().samples;
    if remarks.left_out > 0 {
        let all = it.samples + remarks.left_out;
        session.notes.push(match it.samples {
            0 => format!("None of {all} samples has such a stack; a plain report lists the functions that there are."),
            kept => format!("Shares are of the stacks asked for, which have {:.2}% of {all} samples.", 100.0 * kept as f64 / all as f64),
        });
    }
    if remarks.unsure > 0 {
        session.notes.push(format!(
            "{} samples lack some callers, and were judged by the frames that they have.",
            remarks.unsure
        ));
    }
    it.truncated_stacks = remarks.truncated;
    it.folded = remarks.folded;
    it.idle = 0;
    it.counted.clear();
    it.streams.clear();
    if remarks.unselectable > 0 {
        session.notes.push(format!(
            "Up to {} of its samples are missing, having been folded into [other] with those of \
             others. Raise limits.session_memory.",
            remarks.unselectable
        ));
    }
    let losses =
        [it.lost, it.source_lost, it.filtered, it.pmu_throttled, it.undecided, it.history_dropped];
    if losses.iter().any(|&count| count > 0) {
        session.notes.push(
            "Samples that were lost or left out are counted for the whole session, since it is \
             not known whose they were."
                .into(),
        );
    }
}
