//! What can be said of a spec without a host.

use std::collections::BTreeMap;

use cgperf_proto::{Attach, CallGraph, FilterPlace, SessionSpec};
use cgperf_record::spelling::suggest;
use prost::Message;

use crate::error::{Cause, Error};

const MAX_NAME_BYTES: usize = 64;
const MAX_SPEC_BYTES: usize = 64 << 10;

pub fn check_name(name: &str) -> Result<(), Error> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    (starts_well && name.len() <= MAX_NAME_BYTES && name.chars().all(allowed))
        .then_some(())
        .ok_or_else(|| {
            Cause::Invalid.at(
                "name",
                format!(
                    "`{name}` cannot name a session; use up to {MAX_NAME_BYTES} letters, digits, \
                     `.`, `_` and `-`, starting with a letter or a digit"
                ),
            )
        })
}

/// The spec, with its preset's value for each field that it leaves unset.
pub fn with_preset(
    spec: &SessionSpec,
    presets: &BTreeMap<String, SessionSpec>,
) -> Result<SessionSpec, Error> {
    if spec.encoded_len() > MAX_SPEC_BYTES {
        return Err(Cause::Invalid.at("spec", "the spec is over the limit of 64 KiB; shorten it"));
    }
    let wanted = spec.preset.trim();
    if wanted.is_empty() {
        return Ok(spec.clone());
    }
    let found = presets.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    let (name, preset) = found.ok_or_else(|| {
        let names: Vec<_> = presets.keys().map(String::as_str).collect();
        let remedy = suggest(wanted, &names, &format!("the presets are {}", names.join(", ")));
        Cause::Invalid.at("spec.preset", format!("there is no preset `{wanted}`; {remedy}"))
    })?;
    let mut merged = preset.clone();
    // Merging appends lists, and would leave both a frequency and a period.
    for (inherited, own) in [
        (&mut merged.events, &spec.events),
        (&mut merged.branch_filter, &spec.branch_filter),
        (&mut merged.user_regs, &spec.user_regs),
        (&mut merged.intr_regs, &spec.intr_regs),
    ] {
        inherited.retain(|_| own.is_empty());
    }
    if spec.frequency.is_some() || spec.period.is_some() || spec.counting {
        (merged.frequency, merged.period) = (None, None);
    }
    merged.merge(&spec.encode_to_vec()[..]).map_err(|error| Cause::Internal.at("spec", error))?;
    Ok(SessionSpec { preset: name.clone(), ..merged })
}

pub(super) fn check(spec: &SessionSpec) -> Result<(), Error> {
    let in_range = |value: Option<u64>| value.is_none_or(|value| (1..1 << 63).contains(&value));
    let stack_fits = |bytes: u32| bytes.is_multiple_of(8) && (8..=56 << 10).contains(&bytes);
    let rules = [
        (
            in_range(spec.frequency),
            "spec.frequency",
            "the frequency is out of range; give one from 1 up",
        ),
        (
            in_range(spec.period),
            "spec.period",
            "the period is out of range; give one from 1 to 2^63 - 1",
        ),
        (
            in_range(spec.duration_ns),
            "spec.duration_ns",
            "the duration is out of range; give one such as 30s, or none",
        ),
        (
            spec.frequency.is_none() || spec.period.is_none(),
            "spec.period",
            "there is both a frequency and a period; give just one",
        ),
        (
            spec.user_stack_bytes.is_none_or(stack_fits),
            "spec.user_stack_bytes",
            "the stack copy would not fit a record; give a multiple of 8 up to 57344",
        ),
        (
            spec.unwind_bytes.is_none_or(stack_fits),
            "spec.unwind_bytes",
            "the stack copy would not fit a record; give a multiple of 8 up to 57344",
        ),
        (
            spec.ring_bytes.is_none_or(|bytes| (1..=1 << 30).contains(&bytes)),
            "spec.ring_bytes",
            "the ring's size is out of range; give one up to 1 GiB",
        ),
        (
            Attach::try_from(spec.attach).is_ok(),
            "spec.attach",
            "this daemon does not know that way to attach; use cgroup, shared or tasks",
        ),
        (
            CallGraph::try_from(spec.call_graph).is_ok(),
            "spec.call_graph",
            "this daemon does not know that kind of call graph; use auto, fp, dwarf, lbr or none",
        ),
        (
            FilterPlace::try_from(spec.filter_in).is_ok(),
            "spec.filter_in",
            "this daemon does not know that place for a filter; use kernel or daemon",
        ),
        (
            spec.filter_in == 0 || !spec.filter.trim().is_empty(),
            "spec.filter_in",
            "there is a place for a filter but no filter; give one with --filter",
        ),
    ];
    if let Some((_, field, message)) = rules.into_iter().find(|(holds, ..)| !holds) {
        return Err(Cause::Invalid.at(field, message));
    }
    let for_counting = SessionSpec {
        cgroup: spec.cgroup.clone(),
        preset: spec.preset.clone(),
        events: spec.events.clone(),
        pid: spec.pid,
        process: spec.process,
        thread: spec.thread,
        attach: spec.attach,
        duration_ns: spec.duration_ns,
        ring_bytes: spec.ring_bytes,
        history: spec.history,
        optional: spec.optional,
        include_isolated: spec.include_isolated,
        counting: true,
        ..SessionSpec::default()
    };
    if spec.counting && *spec != for_counting {
        let message = "a counting session takes no samples, so a rate, a filter, stacks and \
                       sample fields mean nothing to it; leave them out";
        return Err(Cause::Invalid.at("spec.counting", message));
    }
    Ok(())
}

pub(super) fn names_event(spec: &SessionSpec, event: &str) -> bool {
    let mut names = spec.events.iter().flat_map(|list| list.split(','));
    names.any(|it| it.trim().eq_ignore_ascii_case(event))
}

/// The part of a spec that has a meaning for any event, those that the daemon makes up too.
pub(super) fn target_and_stacks(spec: &SessionSpec) -> SessionSpec {
    SessionSpec {
        cgroup: spec.cgroup.clone(),
        preset: spec.preset.clone(),
        events: spec.events.clone(),
        pid: spec.pid,
        process: spec.process,
        thread: spec.thread,
        attach: spec.attach,
        call_graph: spec.call_graph,
        duration_ns: spec.duration_ns,
        symbols_only: spec.symbols_only,
        runtime_frames: spec.runtime_frames,
        optional: spec.optional,
        include_isolated: spec.include_isolated,
        ..SessionSpec::default()
    }
}
