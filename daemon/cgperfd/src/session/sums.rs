//! A session's sums: so far, interval by interval, and on their way to the history.

use std::sync::Arc;

use cgperf_history::{Selection, Span, Starvations, Store, Window};
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Key, Labels, Query, Ratio, Snapshot, Table, Value};
use cgperf_proto as api;
use hashbrown::HashSet;
use parking_lot::Mutex;

use super::live::Freshness;
use super::{Session, Work, describe_starvation};
use crate::config::Config;
use crate::digest::Aggregator;
use crate::schema::Schema;

/// What is held for a reader that has stalled, before it folds into `[other]`.
const MAX_PENDING_ROWS: usize = 100_000;

/// One reader of intervals.
pub struct Tap {
    query: Query,
    since: Snapshot,
    /// The session as it was when the interval began.
    before: api::Session,
    pub(super) starvation: Starvations,
    /// From rows that the digest has forgotten.
    pending: Option<Table>,
}

pub struct Interval {
    pub table: Table,
    /// With the times and the accounting of just this interval.
    pub within: api::Session,
    pub so_far: api::Session,
}

impl Tap {
    fn take(&mut self, aggregator: &Aggregator) -> Table {
        let mut table = aggregator.query(&self.query, Some(&mut self.since));
        self.pending.take().into_iter().for_each(|pending| table.merge(pending));
        table
    }

    fn save(&mut self, aggregator: &Aggregator) {
        let mut table = self.take(aggregator);
        if table.rows.len() > MAX_PENDING_ROWS {
            table
                .rows
                .iter_mut()
                .for_each(|row| row.total = row.total.as_ref().map(|_| row.own.clone()));
            table.regroup(table.keys.clone(), |cells| Some(vec![Value::OTHER.into(); cells.len()]));
        }
        (self.pending, self.since) = (Some(table), Snapshot::default());
    }
}

/// Each of the config's ratios whose two events are among these, given by name and generic name.
pub fn ratios(config: &Config, events: &[(&str, &str)]) -> Vec<Ratio> {
    let find = |wanted: &str| {
        let named = events.iter().position(|(name, _)| name.eq_ignore_ascii_case(wanted.trim()));
        named.or_else(|| {
            events.iter().position(|(_, generic)| generic.eq_ignore_ascii_case(wanted.trim()))
        })
    };
    let ratios = config.ratios.iter().filter_map(|(name, rule)| {
        let (numerator, denominator) = (find(&rule.numerator)?, find(&rule.denominator)?);
        Some(Ratio { name: name.as_str().into(), numerator, denominator, scale: rule.scale })
    });
    ratios.collect()
}

/// That of the cgroups which the query selects.
fn starvation_for(
    query: &Query,
    all: &Starvations,
    aggregator: &Aggregator,
) -> Option<api::Starvation> {
    let Some(selects) = &query.selects else { return describe_starvation(all) };
    // A process or a thread is held back where it ran.
    let ran = aggregator
        .query(&Query { selects: query.selects.clone(), ..Query::by(&[Key::CGROUP]) }, None);
    let ran: HashSet<_> = ran.rows.iter().map(|row| row.cells[0].to_string()).collect();
    let is_selected = |cgroup: &str| {
        ran.contains(cgroup)
            || selects(&[(Key::CGROUP, cgroup.into())].into_iter().collect::<Labels>())
                == Some(true)
    };
    describe_starvation(&all.narrowed(is_selected))
}

impl Work {
    /// A session that would outgrow its memory then forgets what the history has.
    pub fn close_window(&mut self, schema: &Schema, is_last: bool) {
        let Some(journal) = &mut self.journal else { return };
        journal.close(&mut self.aggregator, schema, &self.status, is_last);
        self.has_rolled |=
            !is_last && journal.trouble.is_none() && self.aggregator.profile().is_half_full();
        if self.has_rolled && !is_last {
            self.taps.retain(|tap| {
                tap.upgrade().inspect(|tap| tap.lock().save(&self.aggregator)).is_some()
            });
            self.aggregator.forget_rows();
            journal.start_from_nothing();
        }
        self.note_slowdown();
        if let Some(live) = &self.live {
            let hierarchy = &live.recipe.target.reach.hierarchy;
            self.starvation.forget(|path| {
                CgroupPath::new(path).and_then(|path| hierarchy.id_of(&path)).is_some()
            });
        }
    }
}

impl Session {
    /// Adds the ratios, and takes out the events that were never counted. The session comes without
    /// its hints, since the table has its own.
    fn dress(&self, mut table: Table, work: &Work) -> (Table, api::Session) {
        let mut status = work.status.clone();
        let hints: Vec<_> = work.aggregator.remarks.sentences().collect();
        status.notes.retain(|note| !hints.contains(note));
        if !table.keys.contains(&Key::BRANCH) && !table.keys.contains(&Key::BLOCK) {
            let events: Vec<_> = self
                .schema
                .events
                .iter()
                .map(|event| (&*event.name, &*event.generic_name))
                .collect();
            table.ratios.splice(..0, ratios(&self.config, &events));
            let absent = status.accounting.iter().flat_map(|accounting| &accounting.not_counted);
            table.retain_events(|event| {
                !absent.clone().any(|name| events.get(event).is_some_and(|event| name == event.0))
            });
        }
        (table, status)
    }

    /// The keys that its rows have of their own, unlike labels.
    pub fn own_keys(&self) -> Vec<Key> {
        self.work.lock().aggregator.keys()
    }

    /// `None` where only the history has the whole. Rows that `will_merge` get no percentiles.
    pub fn query(&self, query: &Query, will_merge: bool) -> Option<(Table, api::Session)> {
        let work = &mut *self.work.lock();
        if work.has_rolled {
            return None;
        }
        self.round(work, Freshness::Now, None);
        let mut since = will_merge.then(Snapshot::default);
        let table = match &work.live {
            Some(live) => work.aggregator.query_as_if_settled(
                query,
                since.as_mut(),
                &live.counted(&work.aggregator),
            ),
            None => work.aggregator.query(query, since.as_mut()),
        };
        let (table, status) = self.dress(table, work);
        Some((
            table,
            api::Session {
                cpu: starvation_for(query, &work.starvation, &work.aggregator),
                ..status
            },
        ))
    }

    pub fn has_rolled(&self) -> bool {
        self.work.lock().has_rolled
    }

    /// Unless `from_now`, the first interval begins at the session's own start if it can.
    pub fn tap(&self, query: Query, from_now: bool) -> Arc<Mutex<Tap>> {
        let work = &mut *self.work.lock();
        let (since, before, pending) = Default::default();
        let mut tap = Tap { query, since, before, pending, starvation: work.starvation.clone() };
        if from_now || work.has_rolled {
            self.round(work, Freshness::Now, None);
            tap.take(&work.aggregator);
            (tap.before, tap.starvation) = (work.status.clone(), Starvations::default());
        }
        let tap = Arc::new(Mutex::new(tap));
        work.taps.retain(|tap| tap.strong_count() > 0);
        work.taps.push(Arc::downgrade(&tap));
        tap
    }

    pub fn next_interval(&self, tap: &Mutex<Tap>) -> Interval {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        let tap = &mut *tap.lock();
        let (table, mut within) = self.dress(tap.take(&work.aggregator), work);
        let before = std::mem::replace(&mut tap.before, work.status.clone());
        within.start_unix_ns += before.elapsed_ns;
        within.elapsed_ns = within.elapsed_ns.saturating_sub(before.elapsed_ns);
        within.gaps.retain(|gap| !before.gaps.contains(gap));
        within.accounting.get_or_insert_default().subtract(&before.accounting.unwrap_or_default());
        within.cpu =
            starvation_for(&tap.query, &std::mem::take(&mut tap.starvation), &work.aggregator);
        Interval { table, within, so_far: work.status.clone() }
    }

    /// The stored windows of a span and the open one, with none twice or left out in between.
    pub fn windows(&self, store: &Store, span: Span) -> (Selection, Option<Window>) {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        let accounting = work.status.accounting.clone().unwrap_or_default();
        let open = work
            .journal
            .as_ref()
            .map(|journal| journal.open_window(&work.aggregator, &self.schema, &accounting));
        (store.select(&self.name, span), open.filter(|window| window.span.overlaps(span)))
    }
}
