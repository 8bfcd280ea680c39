//! Closes a running session's events and opens them again, at another rate or on other CPUs.

use cgperf_history::UnixMs;
use cgperf_proto::{self as api, State};

use super::Registry;
use super::open::Machinery;
use crate::error::{Cause, Error};
use crate::session::Recipe;
use crate::session::live::{Carryover, Freshness};
use crate::session::{Session, Work};

const MAX_GAPS: usize = 16;

struct Suspended {
    recipe: Recipe,
    carried: Carryover,
    plan: crate::plan::Plan,
    since: UnixMs,
}

impl Work {
    fn suspend(&mut self) -> Option<Suspended> {
        let since = UnixMs::now();
        self.live.as_mut()?.round(Freshness::Final, &mut self.aggregator, &mut self.sinks);
        self.take_starvation();
        self.describe();
        let live = self.live.take()?;
        let mut recipe = live.recipe.clone();
        // The accounting so far depends on both.
        (recipe.spec.attach, recipe.spec.filter_in) =
            (live.plan.attach.into(), live.plan.filter_in.into());
        Some(Suspended { recipe, carried: live.carryover(), plan: live.plan.clone(), since })
    }

    pub(super) fn note_gap(&mut self, since: UnixMs, reason: &str) {
        let gaps = &mut self.status.gaps;
        gaps.push(api::Gap {
            start_unix_ns: since.nanoseconds(),
            end_unix_ns: UnixMs::now().nanoseconds(),
            reason: reason.into(),
        });
        gaps.drain(..gaps.len().saturating_sub(MAX_GAPS));
    }
}

impl Registry {
    fn resume(
        &self,
        machinery: &mut Machinery,
        (session, work): (&Session, &mut Work),
        suspended: Suspended,
        reason: &str,
    ) {
        let Suspended { recipe, carried, plan: before, since } = suspended;
        let open = || -> Result<_, Error> {
            let host = self.host.refreshed();
            let mut plan = self.plan_on(&host, &recipe)?;
            if plan.schema.layouts.len() != before.schema.layouts.len() {
                return Err(
                    Cause::Precondition.at("", "its groups would differ now; start it again")
                );
            }
            (plan.notes, plan.duration) = (before.notes, before.duration);
            self.open(machinery, &host, (plan, recipe), Some(carried), &work.sinks, &session.wake)
        };
        match open() {
            Ok(live) => {
                work.aggregator.set_schema(&live.plan.schema);
                work.live = Some(live);
                work.note_slowdown();
                work.note_gap(since, reason);
                session.published.send_replace(work.describe());
            }
            Err(error) => {
                let reason = format!("{reason}, and its events could not be opened again: {error}");
                tracing::error!(session = session.name, "ended: {reason}");
                work.close_window(&session.schema, true);
                let last =
                    api::Session { state: State::Failed.into(), reason, ..work.status.clone() };
                session.finish(work, &last);
            }
        }
    }

    /// Returns whether the session is one whose rate can change.
    pub(super) fn set_slowdown(&self, session: &Session, slowdown: u64) -> bool {
        let (machinery, work) = (&mut *self.machinery.lock(), &mut *session.work.lock());
        let can = |live: &crate::session::Live| {
            slowdown < live.recipe.slowdown
                || live.plan.can_slow_down(live.recipe.spec.keep_samples)
        };
        // Without another session, the tracker would go, and with it the names of what has exited.
        let _tracker = self.tracker.lock().upgrade();
        let Some(mut suspended) =
            work.live.as_ref().is_some_and(can).then(|| work.suspend()).flatten()
        else {
            return false;
        };
        suspended.recipe.slowdown = slowdown;
        self.resume(machinery, (session, work), suspended, "the CPU budget changed its rate");
        true
    }

    pub(super) fn cover_wider_cpusets(&self) {
        for session in self.all().into_iter().filter(|session| session.published().misses_cpus) {
            let (machinery, work) = (&mut *self.machinery.lock(), &mut *session.work.lock());
            let _tracker = self.tracker.lock().upgrade();
            if let Some(suspended) = work.suspend() {
                self.resume(machinery, (&session, work), suspended, "its cpuset widened");
            }
        }
    }

    /// Sessions share the tracker and sources, so all close before any opens.
    pub(super) fn cover_new_cpus(&self) {
        let machinery = &mut *self.machinery.lock();
        if self.tracker.lock().strong_count() == 0 || !machinery.misses_a_cpu() {
            return;
        }
        tracing::info!("a CPU has come online, so every session's events are opened again");
        let sessions = self.all();
        let mut works: Vec<_> = sessions.iter().map(|session| session.work.lock()).collect();
        let suspended: Vec<_> = works.iter_mut().map(|work| work.suspend()).collect();
        machinery.forget(self);
        for ((session, work), suspended) in sessions.iter().zip(&mut works).zip(suspended) {
            suspended
                .into_iter()
                .for_each(|it| self.resume(machinery, (session, work), it, "a CPU came online"));
        }
    }
}
