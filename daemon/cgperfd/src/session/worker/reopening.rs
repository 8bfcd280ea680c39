//! Closing a running session's events and opening them again, with the gap that this leaves.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use cgperf_history::UnixMs;
use cgperf_proto::{self as api, State};

use super::{Ending, LAST_WRITE, Worker};
use crate::error::Error;
use crate::plan::Plan;
use crate::sinks::history::Now;
use crate::source::{Attachment, Definition, InputHooks};

const MAX_GAPS: usize = 16;

/// A session whose events are closed. Its worker does nothing until this is resumed or dropped.
pub struct Pause {
    pub definition: Definition,
    pub plan: Plan,
    pub hooks: InputHooks,
    resume: Sender<Resumption>,
}

struct Resumption {
    definition: Definition,
    opened: Result<(Plan, Attachment), Error>,
    reason: &'static str,
    /// It is dropped once the outcome has been published.
    done: Sender<()>,
}

impl Pause {
    /// `reason` is for the gap. With an error the session fails.
    pub fn resume(self, opened: Result<(Plan, Attachment), Error>, reason: &'static str) {
        let (done, is_done) = mpsc::channel();
        let _ = self.resume.send(Resumption { definition: self.definition, opened, reason, done });
        let _ = is_done.recv_timeout(LAST_WRITE * 2);
    }
}

impl Worker {
    pub(super) fn pause(&mut self, reply: &Sender<Pause>) -> Result<(), Ending> {
        let since = UnixMs::now();
        self.close_events();
        self.publish();
        let mut definition = self.live.definition.clone();
        // The accounting so far depends on both.
        definition.spec.attach = self.live.plan.attach.into();
        definition.spec.filter_in = self.live.plan.filter_in.into();
        let (resume, resumptions) = mpsc::channel();
        let _ = reply.send(Pause {
            definition,
            plan: self.live.plan.clone(),
            hooks: self.hooks(),
            resume,
        });

        let failure = |reason| Ending { state: State::Failed, reason, _done: None };
        let Resumption { definition, opened, reason, done } = resumptions
            .recv()
            .map_err(|_| failure("its events were closed, and not opened again".into()))?;
        let (plan, attachment) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                return Err(failure(format!(
                    "{reason}, and its events could not be opened again: {error}"
                ))
                .awaited_by(done));
            }
        };
        Arc::make_mut(&mut self.sums).schema = Arc::new(plan.schema.clone());
        self.live.definition = definition;
        self.live.plan = plan;
        self.attach(attachment);
        if self.is_suspended {
            self.end_suspension();
        } else {
            self.note_gap(since, reason);
        }
        self.publish();
        Ok(())
    }

    pub(super) fn suspend(&mut self, reason: &str) {
        if self.is_suspended {
            return;
        }
        self.close_events();
        self.update_status();
        if let Some(windows) = &mut self.windows {
            windows.note(format!("Some time is missing, in which {reason}."));
            windows.close_early(Arc::make_mut(&mut self.sums), &self.accounts, Now::read());
        }
        self.forget_closed_windows();
        self.note_gap(UnixMs::now(), reason);
        self.is_suspended = true;
        self.publish();
    }

    pub(super) fn suspension_note(&self) -> Option<String> {
        let api::Gap { reason, .. } = self.status.gaps.last().filter(|_| self.is_suspended)?;
        Some(format!("It counts nothing for now, since {reason}. It comes back by itself."))
    }

    /// Brings the end of a suspension's gap up to now.
    pub(super) fn lengthen_open_gap(&mut self) {
        if let Some(gap) = self.status.gaps.last_mut().filter(|_| self.is_suspended) {
            gap.end_unix_ns = UnixMs::now().nanoseconds();
        }
    }

    fn end_suspension(&mut self) {
        self.lengthen_open_gap();
        self.is_suspended = false;
        // Throttling in the gap belongs to no window.
        self.meter.read_all();
        self.meter.take();
        if let Some(windows) = &mut self.windows {
            windows.start_anew(Now::read());
        }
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
