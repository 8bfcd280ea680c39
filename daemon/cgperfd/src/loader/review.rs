//! Lets go of held files within half a second of their last unmapping, if they keep a mount busy.
//!
//! A program is held until its process ends, which a record tells. A library that its path leads to
//! is let go after a moment, and opened again when needed. Only the rest, such as one that was
//! deleted, is watched for its unmapping.
//!
//! A file on the mount of a running process's root is in nobody's way. No session is hurried for it, and
//! the next program of a build finds it still open.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_process::{Backing, SpaceId};
use cgperf_record::{Pid, Timestamp};
use cgperf_symbols::FileIdentity;
use hashbrown::HashMap;

use super::holds::{HeldFile, HeldProcess, Holds, State, Term};
use super::open::{self, Root};
use crate::io_pool::{self, Resource};
use crate::procfs;

// A file goes within the sum of these, and one more sweep.
pub const REVIEW_INTERVAL: Duration = Duration::from_millis(150);
const HURRY_INTERVAL: Duration = Duration::from_millis(150);
const SWEEP_INTERVAL: Duration = Duration::from_millis(40);

/// For a session that does not get round to its samples.
const LONGEST_FAREWELL_NS: u64 = 10_000_000_000;
const MAX_WATCHED: usize = 128;

struct Review {
    space: SpaceId,
    pid: Pid,
    root: Option<Arc<Root>>,
    backing: Arc<Backing>,
    file: FileIdentity,
    is_watched: bool,
}

enum Verdict {
    KeepUntilExit,
    Watch,
    LetGo,
}

impl Review {
    /// It can block.
    fn verdict(&self) -> Verdict {
        if !self.is_watched {
            if self.backing.is_jitdump() || open::is_executable_of(self.pid, self.file) {
                return Verdict::KeepUntilExit;
            }
            if open::is_reachable(self.root.as_deref(), &self.backing, self.file) {
                return Verdict::LetGo;
            }
        }
        if open::is_still_mapped(self.pid, &self.backing) { Verdict::Watch } else { Verdict::LetGo }
    }
}

impl HeldProcess {
    /// `None` if it is sure to run on, and else whether it has ended by now.
    fn has_ended(&self) -> Option<bool> {
        match self.space.upgrade() {
            Some(space) if !space.is_superseded() => {
                space.has_lost_leader().then(|| procfs::has_exited(self.pid))
            }
            _ => Some(true),
        }
    }

    fn is_outside_its_root(&self, held: &HeldFile) -> bool {
        self.root.as_ref().is_none_or(|root| root.mount != held.file.mount)
    }

    /// When the last file began to leave that may keep a mount busy.
    fn latest_urgent_leaving(&self) -> Option<Timestamp> {
        let leaving = |held: &HeldFile| match held.term {
            Term::Leaving(time) if self.is_outside_its_root(held) => Some(time),
            _ => None,
        };
        self.files.iter().filter_map(leaving).max()
    }
}

impl State {
    fn is_root_of_a_running_process(&self, root: &Arc<Root>) -> bool {
        let mut running = self.processes.values().filter(|process| process.ended.is_none());
        running.any(|process| process.root.as_ref().is_some_and(|it| Arc::ptr_eq(it, root)))
    }

    /// Of processes that have ended, lets those linger that keep no mount busy. Returns when the last of
    /// the others ended.
    fn sort_out(&mut self, ended: Vec<(Timestamp, SpaceId)>) -> Option<Timestamp> {
        let (mut roots_in_use, mut latest_urgent) = (HashMap::new(), None);
        for (time, id) in ended {
            let Some(process) = self.processes.get(&id) else { continue };
            let is_in_use = |root: &Arc<Root>| {
                let search = || self.is_root_of_a_running_process(root);
                let is_in_use = *roots_in_use.entry(Arc::as_ptr(root)).or_insert_with(search);
                root.is_in_use.store(is_in_use, Ordering::Relaxed);
                is_in_use
            };
            if process.root.as_ref().is_none_or(is_in_use)
                && process.jit.is_none()
                && !process.files.iter().any(|held| process.is_outside_its_root(held))
            {
                self.due.remove(&id);
                self.lingering.push_back((time, id));
            } else {
                latest_urgent = latest_urgent.max(Some(time));
            }
        }
        latest_urgent
    }

    fn forget_lingering(&mut self, named_until: Timestamp) {
        while let Some((time, id)) = self.lingering.pop_front_if(|(time, _)| *time <= named_until) {
            // One whose late samples have asked for more time is due again.
            if self.processes.get(&id).is_some_and(|process| process.ended == Some(time)) {
                self.processes.remove(&id);
            }
        }
    }

    fn named_until(&self) -> Timestamp {
        let readers = self.readers.iter().filter_map(|reader| reader.upgrade());
        let slowest = readers.map(|reader| reader.named_until()).min().unwrap_or(Timestamp::MAX);
        slowest.max(Timestamp(cgperf_kernel::now().0.saturating_sub(LONGEST_FAREWELL_NS)))
    }

    /// Has the readers name their samples up to `time`, unless they were asked a moment ago.
    fn hurry(&mut self, time: Timestamp, now: Instant) {
        if self.last_hurried.is_some_and(|last| now - last < HURRY_INTERVAL) {
            return;
        }
        self.last_hurried = Some(now);
        for reader in self.readers.iter().filter_map(|reader| reader.upgrade()) {
            if reader.named_until() < time {
                (reader.hurry)();
            }
        }
    }

    /// Whether one more process may watch the file. One is enough to keep it.
    fn may_watch(&self, file: FileIdentity) -> bool {
        let due = self.due.iter().filter_map(|id| self.processes.get(id));
        let held = due.flat_map(|process| &process.files);
        let watched: Vec<_> = held
            .filter(|it| matches!(it.term, Term::WhileMapped(_)))
            .map(|it| it.file.identity)
            .collect();
        watched.len() < MAX_WATCHED && !watched.contains(&file)
    }

    fn apply(&mut self, review: &Review, verdict: Verdict) {
        let is_watched =
            matches!(verdict, Verdict::Watch) && (review.is_watched || self.may_watch(review.file));
        let Some(process) = self.processes.get_mut(&review.space) else { return };
        let is_it = |held: &HeldFile| {
            Arc::ptr_eq(&held.backing, &review.backing) && held.term == Term::UnderReview
        };
        let Some(index) = process.files.iter().position(is_it) else { return };
        let held = &mut process.files[index];
        if matches!(verdict, Verdict::KeepUntilExit) {
            held.term = Term::UntilExit;
        } else if is_watched {
            held.term = Term::WhileMapped(Instant::now() + REVIEW_INTERVAL);
            held.is_awaited = true;
        } else if held.is_awaited || process.ended.is_some() {
            held.term = Term::Leaving(cgperf_kernel::now());
        } else {
            process.files.swap_remove(index);
        }
    }
}

impl Holds {
    /// Returns once a sweep is due, or else false at `deadline`.
    pub(super) fn wait_for_work(&self, deadline: Instant) -> bool {
        let mut state = self.state.lock();
        self.has_work.wait_while_until(&mut state, |state| state.due.is_empty(), deadline);
        drop(state);
        let is_due = Instant::now() < deadline;
        if is_due {
            std::thread::sleep(SWEEP_INTERVAL);
        }
        is_due
    }

    /// Finds the processes whose end no record has told of.
    pub(super) fn review_all(&self) {
        let state = &mut *self.state.lock();
        state.forget_lingering(state.named_until());
        let State { processes, due, .. } = state;
        for (id, process) in processes.iter().filter(|(_, process)| process.ended.is_none()) {
            if process.space.upgrade().is_none_or(|space| space.is_superseded()) {
                due.insert(*id);
            }
        }
        processes.shrink_to(4 * processes.len());
        self.files.forget_closed();
    }

    pub(super) fn sweep(self: &Arc<Self>) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let named_until = state.named_until();
        let mut reviews = HashMap::<Resource, Vec<Review>>::new();
        let (mut latest_leaving, mut all_ended) = (None, Vec::new());
        state.forget_lingering(named_until);
        let State { processes, due, .. } = &mut *state;
        due.retain(|&id| {
            let Some(process) = processes.get_mut(&id) else { return false };
            let has_ended = if process.ended.is_some() { Some(true) } else { process.has_ended() };
            if has_ended == Some(true) {
                process.jit.iter().for_each(|jit| jit.end());
                let ended = *process.ended.get_or_insert_with(cgperf_kernel::now);
                if ended <= named_until {
                    processes.remove(&id);
                    return false;
                }
                all_ended.push((ended, id));
                return true;
            }
            process
                .files
                .retain(|held| !matches!(held.term, Term::Leaving(time) if time <= named_until));
            latest_leaving = latest_leaving.max(process.latest_urgent_leaving());
            for held in &mut process.files {
                match (held.term, held.backing.inode) {
                    (Term::Until(time) | Term::WhileMapped(time), Some(inode)) if time <= now => {
                        reviews.entry(Resource::mount_of(inode)).or_default().push(Review {
                            space: id,
                            pid: process.pid,
                            root: process.root.clone(),
                            backing: held.backing.clone(),
                            file: held.file.identity,
                            is_watched: matches!(held.term, Term::WhileMapped(_)),
                        });
                        held.term = Term::UnderReview;
                    }
                    _ => {}
                }
            }
            has_ended.is_some() || process.files.iter().any(|held| held.term != Term::UntilExit)
        });
        if let Some(time) = latest_leaving.max(state.sort_out(all_ended)) {
            state.hurry(time, now);
        }
        drop(state);
        for (mount, reviews) in reviews {
            self.start_reviews(mount, reviews);
        }
    }

    fn start_reviews(self: &Arc<Self>, mount: Resource, reviews: Vec<Review>) {
        let reviews = Arc::new(reviews);
        let (holds, own) = (self.clone(), reviews.clone());
        let review_each = move || {
            let mut latest_leaving = None;
            for review in own.iter() {
                let verdict = review.verdict();
                let mut state = holds.state.lock();
                state.apply(review, verdict);
                let process = state.processes.get(&review.space);
                latest_leaving =
                    latest_leaving.max(process.and_then(HeldProcess::latest_urgent_leaving));
            }
            // This saves waiting for the next sweep.
            if let Some(time) = latest_leaving {
                holds.state.lock().hurry(time, Instant::now());
            }
        };
        if io_pool::spawn(mount, review_each).is_err() {
            let mut state = self.state.lock();
            reviews.iter().for_each(|review| state.apply(review, Verdict::LetGo));
        }
    }
}
