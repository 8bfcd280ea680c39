//! Counting that the config declares holds counters all the time. It lets go of them for as long as
//! another session could otherwise not run at all.

use super::{Sessions, admission, reopen};
use crate::plan::{PmuUser, all_can_run};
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
        let fits_beside = |users: &[PmuUser]| {
            all_can_run(host, users.iter().flat_map(|it| &it.demands).chain(&published.demands))
        };
        if fits_beside(&users) {
            users.push(PmuUser { name: session.name.clone(), demands: published.demands.clone() });
            to_resume.extend(published.is_suspended.then_some(session));
        } else if !published.is_suspended {
            // Whoever may read this session need not be allowed to know of the other.
            session.suspend("another session needed its counters".into());
            let rival =
                users.iter().rfind(|user| !user.demands.is_empty()).map(|user| user.name.as_str());
            tracing::info!(session = session.name, to = rival, "gives up its counters for a while");
        }
    }
    for session in to_resume {
        reopen::with_capture(sessions, capture, session, 1, "its counters came free");
        tracing::info!(session = session.name, "has its counters back");
    }
}
