//! Closes a running session's events and opens them again, at another rate or on other CPUs.

use super::{Sessions, admission};
use crate::error::{Cause, Error};
use crate::plan::{Load, Plan};
use crate::session::{Pause, Session};
use crate::source::{Attachment, Capture};

fn open_again(
    sessions: &Sessions,
    capture: &mut Capture,
    pause: &Pause,
) -> Result<(Plan, Attachment), Error> {
    let host = sessions.env.host.refreshed();
    // Sessions that have come since must not make it fail.
    let load = Load { pmu_users: Vec::new(), ..admission::load(&sessions.all()) };
    let mut plan = sessions.plan_beside(load, &host, &pause.definition)?;
    if plan.schema.layouts.len() != pause.plan.schema.layouts.len() {
        return Err(Cause::Precondition.at("", "its groups would differ now; start it again"));
    }
    plan.notes.clone_from(&pause.plan.notes);
    plan.duration = pause.plan.duration;
    let attachment = capture.open(
        &host,
        &sessions.config().limits,
        &plan,
        &pause.definition,
        pause.hooks.clone(),
    )?;
    Ok((plan, attachment))
}

fn reopen(sessions: &Sessions, session: &Session, slowdown: u64, reason: &'static str) {
    with_capture(sessions, &mut sessions.capture.lock(), session, slowdown, reason);
}

pub fn with_capture(
    sessions: &Sessions,
    capture: &mut Capture,
    session: &Session,
    slowdown: u64,
    reason: &'static str,
) {
    // Without another session, the tracker would go, and with it the names of what has exited.
    let _tracker = capture.running_tracker();
    if let Some(mut pause) = session.pause() {
        pause.definition.slowdown = slowdown;
        let opened = open_again(sessions, capture, &pause);
        pause.resume(opened, reason);
    }
}

pub fn set_slowdown(sessions: &Sessions, session: &Session, slowdown: u64) {
    reopen(sessions, session, slowdown, "the CPU budget changed its rate");
}

pub fn cover_wider_cpusets(sessions: &Sessions) {
    for session in sessions.all() {
        let published = session.published();
        if published.misses_cpus {
            reopen(sessions, &session, published.slowdown, "its cpuset widened");
        }
    }
}

/// Sessions share the tracker and sources, so all close before any opens.
pub fn cover_new_cpus(sessions: &Sessions) {
    let mut capture = sessions.capture.lock();
    if !capture.misses_a_cpu() {
        return;
    }
    tracing::info!("a CPU has come online, so every session's events are opened again");
    let mut open = sessions.all();
    open.retain(|session| !session.published().is_suspended);
    let pauses: Vec<_> = open.iter().filter_map(|session| session.pause()).collect();
    capture.forget();
    for pause in pauses {
        let opened = open_again(sessions, &mut capture, &pause);
        pause.resume(opened, "a CPU came online");
    }
}
