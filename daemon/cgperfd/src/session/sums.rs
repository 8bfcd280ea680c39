//! A session's sums: so far, interval by interval, and on their way to the history.

use std::sync::Arc;

use cgperf_history::{Selection, Span, Store, Window};
use cgperf_profile::{Key, Ratio, Snapshot, Table, Value};
use cgperf_proto as api;
use parking_lot::Mutex;

use super::live::Freshness;
use super::{Session, Work};
use crate::config::Config;
use crate::digest::Digest;
use crate::shape::Shape;

/// What is held for a reader that has stalled, before it folds into `[other]`.
const MAX_PENDING_ROWS: usize = 100_000;

/// One reader of intervals.
pub struct Tap {
    keys: Vec<Key>,
    callers: bool,
    since: Snapshot,
    /// From rows that the digest has forgotten.
    pending: Option<Table>,
}

impl Tap {
    fn take(&mut self, digest: &Digest) -> Table {
        let mut table = digest.query(&self.keys, Some(&mut self.since), self.callers);
        self.pending.take().into_iter().for_each(|pending| table.merge(pending));
        table
    }

    fn save(&mut self, digest: &Digest) {
        let mut table = self.take(digest);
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

impl Work {
    /// A session that would outgrow its memory then forgets what the history has.
    pub(super) fn close_window(&mut self, shape: &Shape, is_last: bool) {
        let Some(journal) = &mut self.journal else { return };
        journal.close(&mut self.digest, shape, &self.status, is_last);
        self.has_rolled |=
            !is_last && journal.trouble.is_none() && self.digest.profile().is_half_full();
        if self.has_rolled && !is_last {
            self.taps
                .retain(|tap| tap.upgrade().inspect(|tap| tap.lock().save(&self.digest)).is_some());
            self.digest.forget_rows();
            journal.start_from_nothing();
        }
    }
}

impl Session {
    /// Adds the ratios, and takes out the events that were never counted.
    fn dress(&self, mut table: Table, status: &api::Session) -> (Table, api::Session) {
        if !table.keys.contains(&Key::BRANCH) && !table.keys.contains(&Key::BLOCK) {
            let events: Vec<_> = self
                .shape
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
        (table, status.clone())
    }

    /// The keys that its rows have of their own, unlike labels.
    pub fn own_keys(&self) -> Vec<Key> {
        self.work.lock().digest.keys()
    }

    /// `None` where only the history has the whole. Rows that `will_merge` get no percentiles.
    pub fn query(
        &self,
        keys: &[Key],
        callers: bool,
        will_merge: bool,
    ) -> Option<(Table, api::Session)> {
        let work = &mut *self.work.lock();
        if work.has_rolled {
            return None;
        }
        self.round(work, Freshness::Now, None);
        let table = match &work.live {
            _ if will_merge => work.digest.query(keys, Some(&mut Snapshot::default()), callers),
            Some(live) => {
                work.digest.query_as_if_settled(keys, callers, &live.counted(&work.digest))
            }
            None => work.digest.query(keys, None, callers),
        };
        Some(self.dress(table, &work.status))
    }

    pub fn has_rolled(&self) -> bool {
        self.work.lock().has_rolled
    }

    /// With the session's age at the start of the first interval, which is its own start if it can be.
    pub fn tap(&self, keys: &[Key], callers: bool, from_now: bool) -> (Arc<Mutex<Tap>>, u64) {
        let work = &mut *self.work.lock();
        let (mut tap, mut start) =
            (Tap { keys: keys.to_vec(), callers, since: Snapshot::default(), pending: None }, 0);
        if from_now || work.has_rolled {
            self.round(work, Freshness::Now, None);
            tap.take(&work.digest);
            start = work.status.elapsed_ns;
        }
        let tap = Arc::new(Mutex::new(tap));
        work.taps.retain(|tap| tap.strong_count() > 0);
        work.taps.push(Arc::downgrade(&tap));
        (tap, start)
    }

    pub fn next_interval(&self, tap: &Mutex<Tap>) -> (Table, api::Session) {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        self.dress(tap.lock().take(&work.digest), &work.status)
    }

    /// The stored windows of a span and the open one, with none twice or left out in between.
    pub fn windows(&self, store: &Store, span: Span) -> (Selection, Option<Window>) {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        let accounting = work.status.accounting.clone().unwrap_or_default();
        let open = work
            .journal
            .as_ref()
            .map(|journal| journal.open_window(&work.digest, &self.shape, &accounting));
        (store.select(&self.name, span), open.filter(|window| window.span.overlaps(span)))
    }
}
