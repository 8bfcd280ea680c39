//! Counting that the config declares holds counters all the time. It lets go of them for as long as
//! another session could otherwise not run at all.

use cgperf_kernel::ThisKernel;

use super::{Sessions, admission, reopen};
use crate::plan::{PmuScheduler, PmuUser};
use crate::source::Capture;

/// `newcomer` is a session that is about to open its events.
pub fn review(sessions: &Sessions, capture: &mut Capture, newcomer: Option<PmuUser>) {
    let scheduler = PmuScheduler { host: &sessions.env.host, trials: &ThisKernel };
    let all = sessions.all();
    let mut users = admission::load(&all).pmu_users;
    users.retain(|user| !user.gives_way);
    users.extend(newcomer);

    let mut to_resume = Vec::new();
    for session in &all {
        let published = session.published();
        if !published.gives_way || !published.is_running() {
            continue;
        }
        if scheduler.fits_beside(&published.demands, &users) {
            users.push(PmuUser {
                name: session.name.clone(),
                demands: published.demands.clone(),
                gives_way: true,
            });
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
