//! What the stack of a waiting thread says: where the program waits, and for what.
//!
//! From the leaf, a stack has the kernel, then libraries and other functions through which one
//! waits, and then the **site**: the function of the application that has called those.

mod functions;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use cgperf_record::WaitKind;

use crate::Frame;
pub use functions::is_standard;
use functions::{Role, role_of};

/// So many functions that are not known may lie between two through which one waits.
const MAX_GAP: usize = 2;
/// Threads that wait on a condition in the function that they start in are a pool, if they are so many.
const POOL_THREADS: usize = 3;

/// The frames through which a thread waits.
struct Approach {
    /// Of each frame before the site that has one, innermost first.
    roles: Vec<(usize, Role)>,
    /// The number of frames, if none is the application's.
    site: usize,
}

fn is_of_runtime(frame: &Frame) -> bool {
    let name = frame.dso.file_name();
    ["libjvm.so", "libjli.so", "java", "node", "nodejs"].contains(&name)
        || name.starts_with("libnode.")
}

impl Approach {
    fn of(frames: &[Arc<Frame>]) -> Self {
        // Under an interpreter, all native code is a library's.
        let is_interpreted = frames.iter().any(|frame| frame.kind.is_application());
        let (mut roles, mut site, mut gap) = (Vec::new(), None, 0);
        for (index, frame) in frames.iter().enumerate() {
            let role = role_of(frame);
            // An event loop's callback may poll too, so only the loop's own call counts.
            let is_direct =
                site.is_none_or(|site| frames[site..index].iter().all(|it| it.is_unnamed()));
            match role {
                Some(Role::RunsTask) => return Self { roles, site: site.unwrap_or(index) },
                Some(Role::Loops | Role::Idles) if !is_direct => break,
                Some(role) => {
                    roles.push((index, role));
                    (site, gap) = (None, 0);
                }
                None if is_standard(frame) || frame.is_placeholder() || is_of_runtime(frame) => {}
                None if frame.kind.is_application() => return Self { roles, site: index },
                None if is_interpreted => {}
                None if gap == MAX_GAP => break,
                None => (site, gap) = (site.or(Some(index)), gap + 1),
            }
            if matches!(role, Some(Role::Idles)) {
                return Self { roles, site: index };
            }
        }
        Self { roles, site: site.unwrap_or(frames.len()) }
    }
}

/// The index of the frame that a wait is ranked by.
pub fn site_of(frames: &[Arc<Frame>]) -> usize {
    let Approach { roles, site } = Approach::of(frames);
    let in_user = |index: &usize| !frames[*index].is_kernel();
    let of_loop = roles.iter().find(|(_, role)| *role == Role::Loops).map(|(index, _)| *index);
    let of_runtime = frames.iter().position(|frame| is_of_runtime(frame));
    let outermost_known = roles.last().map(|(index, _)| *index).filter(in_user);
    let innermost = (0..frames.len()).find(in_user);
    let found = of_loop.or(Some(site).filter(|&site| site < frames.len()));
    found.or(of_runtime).or(outermost_known).or(innermost).unwrap_or(0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub kind: WaitKind,
    /// It is a wait for work after all, once so many threads of a process have had this stack.
    pub pool_from: Option<usize>,
}

/// CPython's own calls of a condition variable are for the GIL, whose function has no name when stripped.
fn waits_for_gil(frames: &[Arc<Frame>]) -> bool {
    let caller = frames.iter().position(|frame| !is_standard(frame)).unwrap_or(0);
    let is_of_python =
        |frame: &Arc<Frame>| frame.dso.file_name().trim_start_matches("lib").starts_with("python");
    frames.get(caller).is_some_and(is_of_python)
        && frames[..caller].iter().any(|frame| role_of(frame) == Some(Role::WaitsForSignal))
}

/// Whether nothing but the start of a thread has called the site.
fn is_start_of_thread(site: &Frame, callers: &[Arc<Frame>]) -> bool {
    let is_start = |frame: &Arc<Frame>| match frame.kind.is_application() {
        true => is_standard(frame) && role_of(frame) != Some(Role::RunsTask),
        false if site.kind.is_application() => !frame.is_placeholder(),
        false => {
            is_standard(frame)
                || ["std::", "core::", "<"].iter().any(|it| frame.name.starts_with(it))
        }
    };
    // Without debug information, what was inlined and what it was inlined into are one frame.
    let inlined = std::iter::once(site).chain(callers.iter().map(|it| &**it));
    let outer =
        inlined.take_while(|it| it.inlined && !it.kind.is_application()).count().min(callers.len());
    let function = callers[..outer].last().map_or(site, |it| it);
    let is_main =
        ["main", "<module>"].contains(&function.name.rsplit('.').next().unwrap_or_default());
    !is_main && callers[outer..].iter().all(is_start)
}

/// `frames` must have those of a runtime's machinery. `call` is what the system call says, if known.
pub fn classify(frames: &[Arc<Frame>], call: Option<WaitKind>) -> Verdict {
    use WaitKind::*;
    let plainly = |kind| Verdict { kind, pool_from: None };
    let Approach { roles, site } = Approach::of(frames);
    let (in_kernel, in_user): (Vec<_>, Vec<_>) =
        roles.into_iter().partition(|(index, _)| frames[*index].is_kernel());
    let of_kernel = in_kernel.iter().find_map(|(_, role)| match role {
        Role::Waits(kind) => Some(*kind),
        _ => None,
    });
    let blocked_in = of_kernel.or(call).unwrap_or(Other);
    if ![Network, Pipe, Poll, Condition, Sleep].contains(&blocked_in) {
        return plainly(blocked_in);
    }
    if waits_for_gil(frames) {
        return plainly(Lock);
    }

    // Each caller knows better what the wait is for.
    let mut verdict = plainly(blocked_in);
    for (index, role) in in_user {
        verdict = match role {
            // HotSpot's monitors are built on a condition variable, and Java's `wait` on those.
            Role::Waits(kind) => plainly(kind),
            Role::WaitsForSignal if frames[index].kind.is_application() => plainly(Condition),
            Role::WaitsForSignal => Verdict { kind: Condition, pool_from: Some(POOL_THREADS) },
            Role::Takes if verdict.kind == Lock => verdict,
            Role::Takes => Verdict { kind: Condition, pool_from: Some(1) },
            Role::Loops if verdict.kind == Poll => return plainly(Idle),
            Role::Idles => return plainly(Idle),
            Role::Loops | Role::Passes | Role::RunsTask => verdict,
        };
    }
    let Some((site, callers)) = frames[site..].split_first() else {
        // A runtime's own threads, such as its collectors, wait for something to do.
        let is_of_runtime_alone = frames.iter().any(|frame| is_of_runtime(frame))
            && frames.iter().all(|frame| !frame.kind.is_application() && !frame.is_placeholder());
        let is_passive = [Poll, Condition, Sleep].contains(&blocked_in);
        return plainly(if is_of_runtime_alone && is_passive { Idle } else { verdict.kind });
    };
    let may_be_pool = verdict.pool_from.is_some() && is_start_of_thread(site, callers);
    if may_be_pool { verdict } else { plainly(verdict.kind) }
}

/// Only there is a futex part of a lock that has its holder's id.
pub fn is_in_pthread_lock(frames: &[Arc<Frame>]) -> bool {
    let mut of_library =
        frames.iter().take_while(|frame| is_standard(frame) || role_of(frame).is_some());
    of_library.any(|it| it.name.contains("pthread_mutex_") || it.name.contains("pthread_rwlock_"))
}
