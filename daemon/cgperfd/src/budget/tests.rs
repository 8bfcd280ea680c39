use super::*;

const MIB: usize = 1 << 20;

fn budget(whole: usize, sums: usize, declared_sums: usize) -> Arc<Budget> {
    Budget::new(MemoryLimits {
        whole: whole * MIB,
        sums: sums * MIB,
        symbols: 256 * MIB,
        declared_sums: declared_sums * MIB,
    })
}

fn take_all(budget: &Arc<Budget>, purpose: Use, priority: Priority) -> Share {
    let mut share = budget.share(purpose, priority);
    while share.try_grow(MIB) {}
    share
}

#[test]
fn the_default_fits_the_daemons_own_cgroup() {
    let whole = |limit: Option<u64>| MemoryLimits::of(&Config::default(), limit).whole / MIB;
    assert_eq!(
        [None, Some(1 << 30), Some(256 << 20), Some(1 << 40)].map(whole),
        [768, 768, 192, 768]
    );
}

#[test]
fn all_uses_together_stay_within_the_limit_and_leave_room_for_a_query() {
    let budget = budget(800, 1024, 0);
    let uses = [Use::Streams, Use::Batches, Use::Sums, Use::Rings, Use::Queries];
    let shares = uses.map(|purpose| take_all(&budget, purpose, Priority::Ordinary));
    assert_eq!(shares.each_ref().map(|share| share.bytes() / MIB), [200, 200, 200, 0, 100]);
    drop(shares);
    assert_eq!(budget.room(Use::Sums, Priority::Ordinary), 600 * MIB);
}

#[test]
fn declared_sessions_keep_their_room_whatever_others_take() {
    for (sums, kept, limit) in [(1024, 64, "limits.memory"), (8, 4, "limits.aggregate_memory")] {
        let budget = budget(800, sums, 64);
        let _hog = take_all(&budget, Use::Sums, Priority::Ordinary);
        assert!(budget.limit_on_sums(Priority::Ordinary).starts_with(limit));
        assert_eq!(take_all(&budget, Use::Sums, Priority::Declared).bytes(), kept * MIB);
    }
}

#[test]
fn memory_that_no_share_explains_leaves_less_for_all() {
    let budget = budget(800, 1024, 0);
    let mut program = budget.share(Use::Program, Priority::Declared);
    program.set(20 * MIB);
    assert_eq!(budget.reconcile(120 * MIB), 100 * MIB);
    assert_eq!(budget.room(Use::Sums, Priority::Ordinary), 480 * MIB);
}

#[test]
fn a_slow_session_leaves_declared_ones_a_quarter_of_the_room_for_batches() {
    let budget = budget(800, 1024, 64);
    let shares =
        [Priority::Ordinary, Priority::Declared].map(|it| take_all(&budget, Use::Batches, it));
    assert_eq!(shares.map(|share| share.bytes() / MIB), [150, 50]);
}
