//! One target's thread: follows every session's history, and sends each window until it is taken.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cgperf_history::{Cursor, Extent, Moment, Span, UnixMs, WINDOW, Window};
use parking_lot::Mutex;

use super::receiver::{Failure, Receiver};
use super::refused::{RefusedWindow, RefusedWindows};
use super::series::{Origin, requests};
use super::{Progress, otlp, pyroscope};
use crate::backoff::Backoff;
use crate::config::{Protocol, Push};
use crate::disk::state;
use crate::sessions::Sessions;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A refusal may mean that we send too fast. This keeps us under Pyroscope's 4 MB a second.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(300);
/// After this long without a new window, a session's dictionary is let go.
const IDLE_TIME: Duration = Duration::from_secs(60);

pub struct Pusher {
    pub name: String,
    pub config: Push,
    pub sessions: Arc<Sessions>,
    pub progress: Arc<Mutex<Progress>>,
    pub stop: mpsc::Receiver<()>,
}

struct Followed {
    cursor: Cursor,
    /// The history's extent when the cursor last reached its end, and when that was.
    caught_up: Option<(Extent, Instant)>,
}

/// What became of one request.
enum Outcome {
    Taken,
    Refused,
    Rejected,
    Expired,
}

impl Pusher {
    /// `None`, here and below, once it is to stop.
    fn sleep(&self, time: Duration) -> Option<()> {
        (self.stop.recv_timeout(time) == Err(mpsc::RecvTimeoutError::Timeout)).then_some(())
    }

    pub fn run(&self) -> Option<()> {
        let store = &self.sessions.env.history;
        let file = self.sessions.config().state_dir.join(format!("push/{}.json", self.name));
        let mut positions = state::load::<BTreeMap<String, u64>>(&file);
        let mut refused = RefusedWindows::load(file.with_extension("refused"));
        let mut followed = BTreeMap::new();
        loop {
            let (contents, mut has_more) = (store.contents(), false);
            followed.retain(|session, _| contents.contains_key(session));
            positions.retain(|session, _| contents.contains_key(session));
            for (session, extent) in contents {
                let Followed { cursor, caught_up } =
                    followed.entry(session.clone()).or_insert_with(|| {
                        let start = self.first_time(positions.get(&session).copied().map(UnixMs));
                        Followed { cursor: Cursor::at(store, start), caught_up: None }
                    });
                if let Some((_, since)) = caught_up.filter(|(known, _)| *known == extent) {
                    if since.elapsed() > IDLE_TIME {
                        cursor.free_memory();
                    }
                    continue;
                }
                match cursor.next(store, &session) {
                    Ok(None) => *caught_up = Some((extent, Instant::now())),
                    Ok(Some(window)) => {
                        if let Some(&position) = positions.get(&session) {
                            self.count_coarsened(
                                &session,
                                Span { start: UnixMs(position), end: window.span.start },
                            );
                        }
                        if let Some(left) = self.deliver(&session, &window, |_| true)? {
                            refused.add(left);
                        }
                        positions.insert(session, window.span.end.0);
                        // Without it, a restart sends some windows again, under the same ids.
                        let _ = state::save(&file, &positions);
                        has_more = true;
                    }
                    Err(damage) => tracing::warn!(to = self.name, "{damage}"),
                }
            }
            has_more |= self.try_again(&mut refused)?;
            self.progress.lock().sending.take_if(|_| !has_more);
            self.sleep(if has_more { Duration::ZERO } else { POLL_INTERVAL })?;
        }
    }

    /// A position in the future is from a clock that has been set back since.
    fn first_time(&self, saved: Option<UnixMs>) -> UnixMs {
        let now = UnixMs::now();
        saved
            .filter(|time| *time <= crate::query::present())
            .unwrap_or(now.minus(self.config.max_age))
    }

    /// Windows that had to make room in the history before they could be sent.
    fn count_coarsened(&self, session: &str, skipped: Span) {
        let skipped = Span { start: skipped.start.max(self.first_time(None)), ..skipped };
        if skipped.length() < WINDOW {
            return;
        }
        let time = self.sessions.env.history.coarsened_time(session, skipped);
        if time >= WINDOW {
            tracing::warn!(
                to = self.name,
                session,
                "{time:?} of windows made room for history.max_size unsent"
            );
            self.progress.lock().expired += time.div_duration_f64(WINDOW) as u64;
        }
    }

    fn is_expired(&self, session: &str, window: Span) -> bool {
        self.sessions.env.history.age_of(session, window, Moment::now()) > self.config.max_age
    }

    /// Sends one refused window, if that is due. Returns whether one has left the queue.
    fn try_again(&self, refused: &mut RefusedWindows) -> Option<bool> {
        let expired = refused.expire(|window| self.is_expired(&window.session, window.span()));
        self.progress.lock().expired += expired;
        let Some(due) = refused.take_due() else { return Some(false) };
        let mut found = None;
        self.sessions.env.history.select(&due.session, due.span()).read(|window| {
            if window.span == due.span() {
                found = Some(window);
            }
        });
        let left = match found {
            Some(window) => {
                self.deliver(&due.session, &window, |number| due.requests.contains(&number))?
            }
            None => {
                self.progress.lock().expired += 1;
                None
            }
        };
        let is_done = left.is_none();
        if let Some(left) = left {
            refused.put_back(left);
        }
        refused.save();
        Some(is_done)
    }

    /// Sends the window's requests whose numbers are wanted. Returns what is left for another try.
    fn deliver(
        &self,
        session: &str,
        window: &Window,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Option<Option<RefusedWindow>> {
        self.progress.lock().sending = Some(window.span.end);
        let is_always_on = crate::query::always_on(&self.sessions).as_deref() == Some(session);
        let origin = Origin {
            host: &self.sessions.env.host.name,
            name: crate::query::profile_name(session, is_always_on, &window.columns),
            session,
            window,
        };
        let encode =
            if self.config.protocol == Protocol::Otlp { otlp::encode } else { pyroscope::encode };
        let (mut refused, mut was_rejected) = (Vec::new(), false);
        for (number, request) in requests(&origin, encode).iter().enumerate() {
            if !is_wanted(number) {
                continue;
            }
            match self.send(&origin, request)? {
                Outcome::Taken => {}
                Outcome::Refused => refused.push(number),
                Outcome::Rejected => was_rejected = true,
                Outcome::Expired => {
                    self.progress.lock().expired += 1;
                    return Some(None);
                }
            }
        }
        let progress = &mut *self.progress.lock();
        progress.rejected += u64::from(was_rejected);
        if refused.is_empty() {
            progress.sent += u64::from(!was_rejected);
            return Some(None);
        }
        Some(Some(RefusedWindow {
            session: session.to_owned(),
            start_unix_ms: window.span.start.0,
            end_unix_ms: window.span.end.0,
            requests: refused,
        }))
    }

    /// Waits out an outage.
    fn send(&self, Origin { session, window, .. }: &Origin<'_>, request: &[u8]) -> Option<Outcome> {
        let (mut backoff, start) = (Backoff::default(), window.span.start);
        while !self.is_expired(session, window.span) {
            // Made anew, so that tokens and certificates are read again.
            let receiver = Receiver::new(&self.config).map_err(Failure::Outage);
            match receiver.and_then(|receiver| receiver.send(request)) {
                Ok(()) => return Some(Outcome::Taken),
                Err(Failure::Final(why)) => {
                    tracing::warn!(
                        to = self.name,
                        session,
                        why,
                        "the receiver rejected the window of {start}"
                    );
                    return Some(Outcome::Rejected);
                }
                Err(Failure::Refused(why)) => {
                    self.progress.lock().failures += 1;
                    tracing::warn!(
                        to = self.name,
                        session,
                        why,
                        "the receiver refused the window of {start}, which is tried again later"
                    );
                    self.sleep(PAUSE_AFTER_REFUSAL)?;
                    return Some(Outcome::Refused);
                }
                Err(Failure::Outage(why)) => {
                    self.progress.lock().failures += 1;
                    if !backoff.has_failed() {
                        tracing::warn!(to = self.name, why, "cannot push, and will keep trying");
                    }
                    self.sleep(backoff.fail())?;
                }
            }
        }
        Some(Outcome::Expired)
    }
}
