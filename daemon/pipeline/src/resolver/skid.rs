//! Joins a precise event's instruction to a call chain that was taken a little later, at the interrupt.

use std::sync::Arc;

use cgperf_profile::Frame;

/// How many calls can begin between the two.
const MOST_CALLS: usize = 2;

/// The frames of `chain` that are callers of `leaf`, and whether some may be missing in between.
pub(super) fn callers_of<'a>(leaf: &Frame, chain: &'a [Arc<Frame>]) -> (&'a [Arc<Frame>], bool) {
    // The thread may have entered the kernel since.
    let entered = chain.iter().take_while(|frame| frame.is_kernel() && !leaf.is_kernel()).count();
    let chain = &chain[entered..];
    let Some(first) = chain.first() else { return (chain, false) };
    if first.is_kernel() != leaf.is_kernel() || *first.name == *Frame::TRUNCATED {
        // It has left the kernel, and so all of the chain is outside the leaf.
        return (chain, true);
    }

    let functions = chain.iter().enumerate().filter(|(_, frame)| !frame.inlined);
    let is_leaf =
        |(_, frame): &(usize, &Arc<Frame>)| frame.name == leaf.name && frame.dso == leaf.dso;
    match functions.clone().take(1 + MOST_CALLS).find(is_leaf) {
        Some((place, _)) => (&chain[place + 1..], false),
        // The leaf has returned. The chain's first function called it, or was called after it.
        None => (functions.map(|(place, _)| &chain[place + 1..]).next().unwrap_or_default(), true),
    }
}
