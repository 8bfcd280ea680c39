//! Merged stacks: as a flame graph's levels, as a comparison of two, or as pprof.

use std::time::{Duration, SystemTime};

use cgperf_history::Request;
use cgperf_profile::export::pprof_messages::Profile;
use cgperf_profile::export::{CallTree, PprofOptions, pprof_message};
use cgperf_profile::{Key, Table};

use super::querier::v1::*;
use super::{Querier, span_of};
use crate::error::{Cause, Error};

const DEFAULT_NODES: usize = 8192;
const MAX_NODES: usize = 1 << 20;

/// The names that stacks must start with.
pub fn call_site(selector: Option<&StackTraceSelector>) -> Vec<String> {
    selector.iter().flat_map(|it| &it.call_site).map(|location| location.name.clone()).collect()
}

fn nodes_wanted(max_nodes: Option<i64>) -> usize {
    max_nodes.filter(|most| *most != 0).map_or(DEFAULT_NODES, |most| (most as usize).min(MAX_NODES))
}

#[derive(Default)]
struct Merged {
    table: Table,
    weight: Option<usize>,
    session: cgperf_proto::Session,
}

impl Merged {
    fn flame_graph(&self, max_nodes: Option<i64>) -> FlameGraph {
        let (names, levels, [total, _], max_self) = flame(&[self], max_nodes);
        FlameGraph { names, levels, total, max_self }
    }

    fn pprof(&self) -> Profile {
        let start = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.session.start_unix_ns);
        let options = PprofOptions {
            weight: self.weight,
            start,
            duration: Duration::from_nanos(self.session.elapsed_ns),
            comments: &self.session.notes,
        };
        let mut profile = pprof_message(&self.table, &options);
        // Grafana reads each sample's first value.
        let column = self.weight.map_or(0, |event| event + 1);
        profile.sample_type = profile.sample_type.get(column).copied().into_iter().collect();
        profile.sample.iter_mut().for_each(|sample| {
            sample.value = sample.value.get(column).copied().into_iter().collect()
        });
        Profile { default_sample_type: 0, ..profile }
    }
}

/// The names, the levels, each side's total, and the largest weight of a node's own.
fn flame(sides: &[&Merged], max_nodes: Option<i64>) -> (Vec<String>, Vec<Level>, [i64; 2], i64) {
    let most = nodes_wanted(max_nodes);
    let tree =
        CallTree::of(&sides.iter().map(|side| (&side.table, side.weight)).collect::<Vec<_>>())
            .pruned(most, "other");
    let (names, levels) = tree.levels();
    let nodes = levels.iter().flat_map(|level| level.chunks(1 + 3 * sides.len()));
    let max_self =
        nodes.flat_map(|node| node.chunks_exact(3)).map(|side| side[2] as i64).max().unwrap_or(0);
    let levels = levels
        .into_iter()
        .map(|level| Level { values: level.into_iter().map(|value| value as i64).collect() });
    (names, levels.collect(), tree.totals().map(|total| total as i64), max_self)
}

impl Querier<'_> {
    fn merge(self, asked: &SelectMergeStacktracesRequest) -> Result<Merged, Error> {
        let Some((history, kind, selector)) =
            self.choose(&asked.profile_type_id, &asked.label_selector)?
        else {
            return Ok(Merged::default());
        };
        // No sample has any such id.
        let ids = [&asked.span_selector, &asked.trace_id_selector, &asked.profile_id_selector];
        if ids.iter().any(|wanted| !wanted.is_empty()) {
            return Ok(Merged::default());
        }
        let request = Request {
            selector,
            call_site: call_site(asked.stack_trace_selector.as_ref()),
            // With some to spare, since two graphs may be merged and then pruned.
            drawn_frames: (asked.format() != ProfileFormat::Pprof)
                .then(|| 2 * nodes_wanted(asked.max_nodes).max(DEFAULT_NODES)),
            ..history.request(&[Key::STACK], span_of(asked.start, asked.end))
        };
        let (mut table, session) = history.summarize(&request)?;
        let weight = table.events.iter().position(|event| Some(&event.name) == kind.event.as_ref());
        table.rows.retain(|_| weight.is_some() == kind.event.is_some());
        Ok(Merged { table, weight, session })
    }

    pub fn merge_stacktraces(
        self,
        asked: SelectMergeStacktracesRequest,
    ) -> Result<SelectMergeStacktracesResponse, Error> {
        match asked.format() {
            ProfileFormat::Tree | ProfileFormat::Dot => Err(Cause::Invalid
                .at("", "cgperfd does not write that format; ask for a flame graph or pprof")),
            ProfileFormat::Pprof => Ok(SelectMergeStacktracesResponse {
                flamegraph: None,
                pprof: Some(PprofProfile { profile: Some(self.merge(&asked)?.pprof()) }),
            }),
            ProfileFormat::Unspecified | ProfileFormat::Flamegraph => {
                let flamegraph = Some(self.merge(&asked)?.flame_graph(asked.max_nodes));
                Ok(SelectMergeStacktracesResponse { flamegraph, pprof: None })
            }
        }
    }

    pub fn merge_spans(_: SelectMergeSpanProfileRequest) -> SelectMergeSpanProfileResponse {
        SelectMergeSpanProfileResponse { flamegraph: Some(Merged::default().flame_graph(None)) }
    }

    pub fn merge_profile(self, asked: SelectMergeProfileRequest) -> Result<Profile, Error> {
        let SelectMergeProfileRequest {
            profile_type_id,
            label_selector,
            start,
            end,
            max_nodes,
            stack_trace_selector,
            profile_id_selector,
            trace_id_selector,
        } = asked;
        self.merge(&SelectMergeStacktracesRequest {
            profile_type_id,
            label_selector,
            start,
            end,
            max_nodes,
            stack_trace_selector,
            profile_id_selector,
            trace_id_selector,
            span_selector: Vec::new(),
            format: ProfileFormat::Pprof.into(),
        })
        .map(|merged| merged.pprof())
    }

    pub fn diff(self, asked: DiffRequest) -> Result<DiffResponse, Error> {
        let (left, right) = (asked.left.unwrap_or_default(), asked.right.unwrap_or_default());
        let (names, levels, [left_ticks, right_ticks], max_self) = flame(
            &[&self.merge(&left)?, &self.merge(&right)?],
            left.max_nodes.max(right.max_nodes),
        );
        Ok(DiffResponse {
            flamegraph: Some(FlameGraphDiff {
                names,
                levels,
                total: left_ticks.saturating_add(right_ticks),
                max_self,
                left_ticks,
                right_ticks,
            }),
        })
    }
}
