//! Which session a reader means, and what other tools call it.

use std::sync::Arc;

use cgperf_history::Column;

use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::session::Session;
use crate::sessions::Sessions;

const ALWAYS_ON: &str = "always-on";
/// What Pyroscope calls the profile of CPU time.
pub const PROCESS_CPU: &str = "process_cpu";

/// A session with history that samples: the config's before others, and then the one of that name.
pub fn always_on(sessions: &Sessions) -> Option<String> {
    let mut candidates = sessions.all();
    candidates.retain(|session| !session.schema.counting && session.published().services.is_some());
    let best = candidates.iter().min_by_key(|session| {
        (!session.owner.is_config(), session.name != ALWAYS_ON, !session.published().is_running())
    });
    match best {
        Some(session) => Some(session.name.clone()),
        None => sessions.env.history.contents().into_keys().min_by_key(|name| name != ALWAYS_ON),
    }
}

/// Only one session may be `process_cpu`, or the same time would be counted twice.
pub fn profile_name(session: &str, is_always_on: bool, columns: &[Column]) -> String {
    match columns.first() {
        Some(first) if is_always_on && first.is_cpu_clock() => PROCESS_CPU.into(),
        _ => cgperf_profile::Event::counting(session).identifier(),
    }
}

/// An empty name stands for the always-on session.
pub fn name_of(sessions: &Sessions, typed: &str) -> Result<String, Error> {
    if !typed.trim().is_empty() {
        return Ok(typed.trim().to_owned());
    }
    let message = "the daemon has no always-on session; name a session, use `perfctl record`, or \
                   start cgperfd with the shipped config and see its log";
    always_on(sessions).ok_or_else(|| Cause::Precondition.at("name", message))
}

/// One that exists now, and whose sums the caller may read.
pub fn session_of(
    sessions: &Sessions,
    caller: &Caller,
    typed: &str,
) -> Result<Arc<Session>, Error> {
    let name = name_of(sessions, typed)?;
    let session = sessions.find(&name).ok_or_else(|| sessions.no_such_session(caller, &name))?;
    caller.check_sums(&session.published().session)?;
    Ok(session)
}
