//! Counting that the config declares holds counters all the time. It lets go of them for as long as
//! another session could otherwise not run at all.

use super::{Sessions, admission, reopen};
use crate::plan::{PmuUser, fits_beside};
use crate::source::Capture;

/// `newcomer` is a session that is about to open its events.
pub fn review(sessions: &Sessions, capture: &mut Capture, newcomer: Option<PmuUser>) {
    let (host, all) = (&sessions.env.host, sessions.all());
    let mut users = admission::load(&all).pmu_users;
    users.extend(newcomer);

    let mut to_resume = Vec::new();
    for session in &all {
        let published = session.published();
        if !published.gives_way || !published.is_running() {
            continue;
        }
        if fits_beside(&published.demands, &users, host) {
            users.push(PmuUser { name: session.name.clone(), demands: published.demands.clone() });
            to_resume.extend(published.is_suspended.then_some(session));
        } else if !published.is_suspended {
            // Whoever may read this session need not be allowed to know of the other.
            session.suspend("another session needed its counters".into());
            let rivals: Vec<_> = users.iter().map(|user| &user.name).collect();
            tracing::info!(session = session.name, ?rivals, "gives up its counters for a while");
        }
    }
    for session in to_resume {
        reopen::with_capture(sessions, capture, session, 1, "its counters came free");
        tracing::info!(session = session.name, "has its counters back");
    }
}
