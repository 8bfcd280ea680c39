//! One target's thread: follows every session's history, and sends each window until it is taken.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cgperf_history::{Cursor, UnixMs, Window};
use parking_lot::Mutex;

use super::receiver::{Failure, Receiver};
use super::series::{Origin, requests};
use super::{Progress, otlp, pyroscope};
use crate::config::{Protocol, Push};
use crate::session::Registry;
use crate::state;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// After this long without a new window, a session's file is closed.
const IDLE_TIME: Duration = Duration::from_secs(60);

pub struct Pusher {
    pub name: String,
    pub config: Push,
    pub registry: Arc<Registry>,
    pub progress: Arc<Mutex<Progress>>,
    pub stop: mpsc::Receiver<()>,
}

struct Followed {
    cursor: Cursor,
    /// The history's extent when the cursor last reached its end, and when that was.
    caught_up: Option<((UnixMs, u64), Instant)>,
}

impl Pusher {
    /// `None`, here and below, once it is to stop.
    fn sleep(&self, time: Duration) -> Option<()> {
        (self.stop.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout)).then_some(())
    }

    pub fn run(&self) -> Option<()> {
        let (store, file) = (
            &self.registry.history,
            self.registry.config().state_dir.join(format!("push/{}.json", self.name)),
        );
        let (mut positions, mut followed) =
            (state::load::<BTreeMap<String, u64>>(&file), BTreeMap::new());
        loop {
            let (contents, mut has_more) = (store.contents(), false);
            followed.retain(|session, _| contents.contains_key(session));
            positions.retain(|session, _| contents.contains_key(session));
            for (session, extent) in contents {
                let start = positions
                    .get(&session)
                    .map_or(UnixMs::now().minus(self.config.max_age), |&ms| UnixMs(ms));
                let Followed { cursor, caught_up } = followed
                    .entry(session.clone())
                    .or_insert(Followed { cursor: Cursor::at(start), caught_up: None });
                if let Some((_, since)) = caught_up.filter(|(known, _)| *known == extent) {
                    if since.elapsed() > IDLE_TIME {
                        *cursor = Cursor::at(cursor.position);
                    }
                    continue;
                }
                match cursor.next(store, &session) {
                    Ok(None) => *caught_up = Some((extent, Instant::now())),
                    Ok(Some(window)) => {
                        self.deliver(&session, &window)?;
                        positions.insert(session, window.span.end.0);
                        // Without it, a restart sends some windows again, under the same ids.
                        let _ = state::save(&file, &positions);
                        has_more = true;
                    }
                    Err(damage) => tracing::warn!(to = self.name, "{damage}"),
                }
            }
            self.progress.lock().sending.take_if(|_| !has_more);
            self.sleep(if has_more { Duration::ZERO } else { POLL_INTERVAL })?;
        }
    }

    fn deliver(&self, session: &str, window: &Window) -> Option<()> {
        self.progress.lock().sending = Some(window.span.end);
        let is_always_on = crate::query::always_on(&self.registry).as_deref() == Some(session);
        let origin = Origin {
            host: &self.registry.host.name,
            name: crate::query::profile_name(session, is_always_on, &window.columns),
            session,
            window,
        };
        let encode =
            if self.config.protocol == Protocol::Otlp { otlp::encode } else { pyroscope::encode };
        let (mut backoff, mut was_rejected) = (FIRST_BACKOFF, false);
        for request in requests(&origin, encode) {
            loop {
                if UnixMs::now().since(window.span.start) > self.config.max_age {
                    self.progress.lock().expired += 1;
                    return Some(());
                }
                // Made anew, so that tokens and certificates are read again.
                match Receiver::new(&self.config)
                    .map_err(Failure::Passing)
                    .and_then(|receiver| receiver.send(&request))
                {
                    Ok(()) => break,
                    Err(Failure::Final(why)) => {
                        tracing::warn!(
                            to = self.name,
                            session,
                            why,
                            "the receiver rejected the window of {}",
                            window.span.start
                        );
                        was_rejected = true;
                        break;
                    }
                    Err(Failure::Passing(why)) => {
                        self.progress.lock().failures += 1;
                        if backoff == FIRST_BACKOFF {
                            tracing::warn!(
                                to = self.name,
                                why,
                                "cannot push, and will keep trying"
                            );
                        }
                        // A fleet's hosts all close their windows at once, and should not all retry at once.
                        let jitter = fastrand::f64();
                        self.sleep(backoff.mul_f64(0.5 + jitter / 2.0))?;
                        backoff = LONGEST_BACKOFF.min(2 * backoff);
                    }
                }
            }
        }
        let progress = &mut *self.progress.lock();
        *(if was_rejected { &mut progress.rejected } else { &mut progress.sent }) += 1;
        Some(())
    }
}
