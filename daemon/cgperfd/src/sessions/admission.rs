//! The limits that hold for all sessions together.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use cgperf_proto::Attach;

use crate::budget::{Budget, Priority, Use};
use crate::config::Limits;
use crate::error::{Cause, Error};
use crate::plan::{Load, PmuUser};
use crate::session::{Footprint, Session};

/// With less, a new session would have nothing but `[other]`.
const LEAST_ROOM_FOR_SUMS: usize = 16 << 10;

/// A source that several sessions share counts once.
fn total(footprints: impl Iterator<Item = Footprint>) -> Footprint {
    let by_source: BTreeMap<_, _> = footprints.map(|it| (it.source, it)).collect();
    let mut total = Footprint::default();
    for footprint in by_source.values() {
        total.locked_bytes += footprint.locked_bytes;
        total.descriptors += footprint.descriptors;
        total.sample_rate += footprint.sample_rate;
    }
    total
}

pub fn taken_by(sessions: &[Arc<Session>]) -> Footprint {
    total(sessions.iter().filter_map(|session| session.published().footprint))
}

pub fn load(sessions: &[Arc<Session>]) -> Load {
    let mut load = Load { locked_bytes: taken_by(sessions).locked_bytes, ..Load::default() };
    for session in sessions {
        let published = session.published();
        load.cgroup_sessions +=
            usize::from(published.is_running() && published.session.attach() == Attach::Cgroup);
        let holds_events = published.footprint.is_some();
        if (holds_events || published.is_suspended) && !published.demands.is_empty() {
            load.pmu_users.push(PmuUser {
                name: session.name.clone(),
                demands: published.demands.clone(),
                gives_way: published.gives_way,
            });
        }
    }
    load
}

struct Demand {
    key: &'static str,
    needed: u64,
    taken: u64,
    most: u64,
    show: fn(u64) -> String,
}

pub fn check_limits(needed: &Footprint, taken: &Footprint, limits: &Limits) -> Result<(), Error> {
    let demands = [
        Demand {
            key: "sample_rate",
            needed: needed.sample_rate,
            taken: taken.sample_rate,
            most: limits.sample_rate as u64,
            show: |rate| format!("{rate} samples a second"),
        },
        Demand {
            key: "locked_memory",
            needed: needed.locked_bytes,
            taken: taken.locked_bytes,
            most: limits.locked_memory.0,
            show: |bytes| ByteSize(bytes).to_string(),
        },
        Demand {
            key: "descriptors",
            needed: needed.descriptors,
            taken: taken.descriptors,
            most: limits.descriptors as u64,
            show: |count| format!("{count} descriptors"),
        },
    ];
    for Demand { key, needed, taken, most, show } in demands {
        if needed > 0 && needed.saturating_add(taken) > most {
            let [needed, taken, most] = [needed, taken, most].map(show);
            return Err(Cause::Limit.at(
                "",
                format!(
                    "the session needs {needed}, others have {taken}, and limits.{key} is {most}; \
                     ask for less, stop a session, or raise the limit"
                ),
            ));
        }
    }
    Ok(())
}

pub fn check_room_for_rings(
    needed: &Footprint,
    budget: &Budget,
    priority: Priority,
) -> Result<(), Error> {
    let room = budget.room(Use::Rings, priority) as u64;
    if needed.locked_bytes > room {
        let [needed, room, most] =
            [needed.locked_bytes, room, budget.limits().whole as u64].map(ByteSize);
        return Err(Cause::Limit.at(
            "",
            format!(
                "the session's rings need {needed}, and limits.memory, which is {most}, has room \
                 for {room}; ask for less, remove a session, or raise the limit"
            ),
        ));
    }
    Ok(())
}

pub fn check_room_for_sums(budget: &Budget, priority: Priority) -> Result<(), Error> {
    if budget.room(Use::Sums, priority) < LEAST_ROOM_FOR_SUMS {
        let limit = budget.limit_on_sums(priority);
        return Err(Cause::Limit.at(
            "",
            format!(
                "the sessions' sums have all that they may of {limit}; remove one with `perfctl \
                 rm`, or raise the limit"
            ),
        ));
    }
    Ok(())
}

/// `rivals` are the sources that have an SPE unit which the new session needs.
pub fn check_spe_is_free(rivals: &[usize], sessions: &[Arc<Session>]) -> Result<(), Error> {
    for session in sessions {
        let published = session.published();
        if published.footprint.is_some_and(|it| rivals.contains(&it.source)) {
            let (name, events) = (&session.name, published.session.events.join(","));
            return Err(Cause::Precondition.at(
                "spec.events",
                format!(
                    "a CPU's SPE has one owner, and the session `{name}` holds it with other \
                     settings ({events}); stop that one, or ask for the same terms, period and \
                     ring size"
                ),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::MemoryLimits;

    const MIB: usize = 1 << 20;

    fn footprint(source: usize, sample_rate: u64) -> Footprint {
        Footprint { source, sample_rate, locked_bytes: 10, descriptors: 1, can_slow_down: true }
    }

    #[test]
    fn a_shared_source_counts_once() {
        let all = total([footprint(1, 100), footprint(1, 100), footprint(2, 7)].into_iter());
        assert_eq!((all.sample_rate, all.locked_bytes, all.descriptors), (107, 20, 2));
    }

    #[test]
    fn a_session_fits_up_to_the_last_sample_of_the_limit() {
        let limits = Limits { sample_rate: 1000, ..Limits::default() };
        assert!(check_limits(&footprint(0, 400), &footprint(0, 600), &limits).is_ok());
        let error = check_limits(&footprint(0, 401), &footprint(0, 600), &limits).unwrap_err();
        let expected = "needs 401 samples a second, others have 600 samples a second, and \
                        limits.sample_rate is 1000";
        assert!(error.message.contains(expected), "{error}");
        // One that takes no samples cannot make a lowered limit any worse.
        assert!(check_limits(&footprint(0, 0), &footprint(0, 5000), &limits).is_ok());
    }

    #[test]
    fn full_sums_refuse_all_but_declared_sessions_until_they_are_freed() {
        let budget = Budget::new(MemoryLimits {
            whole: 800 * MIB,
            sums: 8 * MIB,
            symbols: MIB,
            declared_sums: MIB,
        });
        let mut stopped = budget.share(Use::Sums, Priority::Ordinary);
        stopped.set(7 * MIB);
        let error = check_room_for_sums(&budget, Priority::Ordinary).unwrap_err();
        assert!(error.message.contains("limits.aggregate_memory, which is 8.0 MiB"), "{error}");
        assert!(check_room_for_sums(&budget, Priority::Declared).is_ok());
        drop(stopped);
        assert!(check_room_for_sums(&budget, Priority::Ordinary).is_ok());
    }

    #[test]
    fn rings_may_have_what_the_reserves_leave() {
        let budget = Budget::new(MemoryLimits {
            whole: 80 * MIB,
            sums: MIB,
            symbols: MIB,
            declared_sums: 0,
        });
        let check = |bytes: usize| {
            check_room_for_rings(
                &Footprint { locked_bytes: bytes as u64, ..Footprint::default() },
                &budget,
                Priority::Ordinary,
            )
        };
        // An eighth is slack, and an eighth is kept for queries.
        assert!(check(60 * MIB).is_ok());
        assert!(
            check(60 * MIB + 1).unwrap_err().message.contains("limits.memory, which is 80.0 MiB")
        );
    }
}
