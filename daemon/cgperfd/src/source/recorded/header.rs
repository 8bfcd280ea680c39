//! Between a session's schema and the header of a perf.data file.

use cgperf_kernel::event::{Software, generic_name};
use cgperf_record::perf_data::write::READ_FORMAT;
use cgperf_record::perf_data::{FileEvent, Header};
use cgperf_record::spe::decoded_attr;
use cgperf_record::{
    Attr, AttrFlags as A, BranchFilter, EventId, PmuType, Rate, SampleFields as F,
};

use hashbrown::HashMap;

use cgperf_pipeline::{EventLayout, Schema};

/// In a file that we write, each event has one id.
pub fn id_of(event: usize) -> EventId {
    EventId(event as u64 + 1)
}

pub fn event_of(id: EventId) -> Option<usize> {
    usize::try_from(id.0).ok()?.checked_sub(1)
}

pub fn header_for(schema: &Schema) -> Header {
    let slots = |layout: &EventLayout| {
        layout.branch_counters.iter().flat_map(|(_, slots)| slots.clone()).collect::<Vec<_>>()
    };
    let members = |layout: &EventLayout| {
        layout
            .reads
            .iter()
            .flatten()
            .copied()
            .chain(slots(layout))
            .chain(layout.event)
            .collect::<Vec<_>>()
    };
    let mut groups: Vec<std::ops::Range<usize>> = Vec::new();
    let mut spans: Vec<_> = schema
        .samplers()
        .map(members)
        .filter_map(|all| Some(*all.iter().min()?..all.iter().max()? + 1))
        .collect();
    spans.sort_by_key(|span| span.start);
    for span in spans.into_iter().filter(|span| span.len() > 1) {
        match groups.last_mut() {
            Some(last) if span.start < last.end => last.end = last.end.max(span.end),
            _ => groups.push(span),
        }
    }
    let events = schema.events.iter().enumerate().map(|(index, event)| {
        let own = schema.samplers().find(|layout| layout.event == Some(index));
        // perf reads a member's share of a sample with the member's own attr.
        let borrowed = || {
            let leader = schema.samplers().find(|layout| members(layout).contains(&index));
            let kept = leader.map(EventLayout::kept_attr).unwrap_or_default();
            Attr {
                pmu: event.attr.pmu,
                config: event.attr.config,
                flags: event.attr.flags - A::DISABLED,
                rate: Rate::Never,
                ..kept
            }
        };
        let mut attr = own.map_or_else(borrowed, EventLayout::kept_attr);
        attr.fields |= F::IDENTIFIER;
        attr.read_format = READ_FORMAT;
        // It tells a reader that the chains are of frame pointers, and have yet to be checked.
        let unchecked = own.filter(|layout| !layout.has_companions);
        attr.max_stack = unchecked.and_then(|layout| layout.frame_pointer_limit).unwrap_or(0);
        attr.flags = (attr.flags - A::INHERIT) | A::SAMPLE_ID_ALL | A::BUILD_ID;
        if schema.samplers().any(|layout| layout.branch_counters.is_some()) {
            attr.branch_filter.set(
                BranchFilter::COUNTERS,
                schema.samplers().any(|layout| slots(layout).contains(&index)),
            );
        }
        FileEvent { attr, ids: vec![id_of(index)], name: Some(event.name.to_string()) }
    });
    Header {
        events: events.collect(),
        groups,
        architecture: schema.architecture.clone(),
        branch_counters: schema
            .layouts
            .iter()
            .find_map(|layout| Some(layout.branch_counters.as_ref()?.0)),

        formats: schema.events.iter().filter_map(|event| event.tracepoint.clone()).collect(),
        ..Header::default()
    }
}

/// After how many frames the kernel stopped walking frame pointers, unless the chains were unwound.
fn frame_pointer_limit(header: &Header, attr: &Attr) -> Option<u16> {
    const KERNELS_DEFAULT: u16 = 127;
    let is_ours = header.host_name.is_empty()
        && header.events.iter().enumerate().all(|(index, event)| event.ids == [id_of(index)]);
    match attr.max_stack {
        0 if is_ours => None,
        0 => Some(KERNELS_DEFAULT),
        limit => Some(limit),
    }
}

/// Splits `cycles:ppu` or `cpu/mem-loads/P`.
fn without_modifiers(name: &str) -> (&str, &str) {
    let start = name.trim_end_matches(|letter| "ukhIGHpPSDWebR".contains(letter));
    match (start.strip_suffix(':'), start.ends_with('/')) {
        (Some(bare), _) => (bare, &name[start.len()..]),
        (None, true) => name.split_at(start.len()),
        (None, false) => (name, ""),
    }
}

/// One layout for each of the file's events, and a last for decoded SPE. `reads` has the ids in the first group read of each.
pub fn schema_of(header: &Header, reads: &HashMap<usize, Vec<Option<EventId>>>) -> Schema {
    let mut schema = Schema {
        architecture: header.architecture.clone(),
        nodes: header.nodes.clone(),
        ..Schema::default()
    };
    let only_tracks = |attr: &Attr| {
        Software::Dummy.is(attr)
            && header.events.iter().any(|event| !Software::Dummy.is(&event.attr))
    };
    let is_spe = |attr: &Attr| header.traces.spe_pmus.contains(&attr.pmu);
    // Each core type's SPE is an event in the file, and all of them are one here.
    let first_spe = header.events.iter().position(|event| is_spe(&event.attr));
    let columns: Vec<_> = (header.events.iter().enumerate())
        .map(|(index, FileEvent { attr, name, .. })| {
            let name = name.clone().unwrap_or_else(|| {
                if is_spe(attr) { "arm_spe".into() } else { generic_name(attr) }
            });
            let (name, modifiers) = without_modifiers(&name);
            let format = header
                .formats
                .iter()
                .find(|format| attr.pmu == PmuType::TRACEPOINT && format.id == attr.config[0]);
            (!only_tracks(attr) && (!is_spe(attr) || first_spe == Some(index)))
                .then(|| schema.add_event(name, &modifiers.replace('S', ""), attr, format.cloned()))
        })
        .collect();
    for (index, FileEvent { attr, .. }) in header.events.iter().enumerate() {
        let (group, mut attr) = (header.group_of(index), attr.clone());
        let flagged: Vec<_> = group
            .clone()
            .filter(|&member| {
                header.events[member].attr.branch_filter.contains(BranchFilter::COUNTERS)
            })
            .collect();
        attr.branch_filter.set(BranchFilter::COUNTERS, !flagged.is_empty());
        let by_id = |id: &Option<EventId>| {
            header.events.iter().position(|event| id.is_some_and(|id| event.ids.contains(&id)))
        };
        let ids = reads.get(&index).map_or(&[][..], Vec::as_slice);
        let first = if attr.read_format.contains(cgperf_record::ReadFormat::GROUP) {
            group.start
        } else {
            index
        };
        let read =
            ids.iter().zip(first..).map(|(id, place)| *columns.get(by_id(id).unwrap_or(place))?);
        let slots: Vec<_> = flagged.iter().filter_map(|&member| columns[member]).collect();
        schema.layouts.push(EventLayout {
            event: columns[index].filter(|_| {
                !is_spe(&attr)
                    && (attr.rate != Rate::Never || reads.contains_key(&index) || group.len() == 1)
            }),
            reads: read.collect(),
            branch_counters: header
                .branch_counters
                .filter(|_| !slots.is_empty())
                .map(|packing| (packing, slots)),
            unwinding: attr
                .fields
                .contains(F::REGS_USER | F::STACK_USER)
                .then_some(F::empty())
                .filter(|_| cgperf_pipeline::can_unwind(&header.architecture)),
            frame_pointer_limit: frame_pointer_limit(header, &attr),
            is_tracepoint: attr.fields.contains(F::RAW)
                && columns[index].is_some_and(|event| schema.events[event].tracepoint.is_some()),
            attr,
            ..EventLayout::default()
        });
    }
    for layout in schema.layouts.iter_mut().filter(|layout| !layout.walks_frame_pointers()) {
        layout.frame_pointer_limit = None;
    }
    schema.layouts.extend(first_spe.map(|index| EventLayout {
        attr: decoded_attr(header.events[index].attr.rate_word()),
        event: columns[index],
        ..EventLayout::default()
    }));
    schema
}
