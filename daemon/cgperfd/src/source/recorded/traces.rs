//! The SPE rings of a file.

use cgperf_pipeline::gather::{Runner, Trace};
use cgperf_process::ProcessTable;
use cgperf_profile::Counters;
use cgperf_record::perf_data::{TraceChunk, Traces};
use cgperf_record::{CpuId, Pid, Record, Tid, Timestamp, Trailer};
use indexmap::IndexMap;

const MAX_RINGS: usize = 4096;

#[derive(Default)]
pub struct RecordedTraces {
    /// By CPU, or else by thread, each with how many of its records are from the older window.
    rings: IndexMap<(Option<CpuId>, Option<Tid>), (Trace, usize)>,
}

impl RecordedTraces {
    fn ring(
        &mut self,
        cpu: Option<CpuId>,
        tid: Option<Tid>,
        traces: &Traces,
    ) -> Option<&mut Trace> {
        let key = (cpu, tid.filter(|_| cpu.is_none()));
        let new = || (Trace::new(cpu, traces.model_of(cpu)), 0);
        (self.rings.len() < MAX_RINGS || self.rings.contains_key(&key))
            .then(|| &mut self.rings.entry(key).or_insert_with(new).0)
    }

    pub fn notice(&mut self, record: Record<'_>, trailer: Trailer, traces: &Traces) -> Option<()> {
        let trace = self.ring(trailer.cpu, trailer.task.map(|task| task.1), traces)?;
        match record {
            Record::Aux { end, flags } => trace.written(end, flags),
            Record::SwitchIn => trace.current = trailer.task.map(Runner::of),
            Record::SwitchOut { next, .. } => {
                // An exiting thread's last switch no longer carries its id.
                let runner = trailer
                    .task
                    .filter(|task| task.1 != Tid::RELEASED)
                    .map(Runner::of)
                    .or(trace.current);
                trace.ran_until(trailer.time?, runner.unwrap_or(Runner::UNKNOWN));
                trace.current = next.map(Runner::of);
            }
            _ => {}
        }
        Some(())
    }

    /// Returns how many records the bytes held, and the time of the last. `now` is for those without one.
    pub fn decode(
        &mut self,
        chunk: TraceChunk,
        bytes: &[u8],
        traces: &Traces,
        now: Timestamp,
    ) -> Option<(usize, Timestamp)> {
        let trace = self.ring(chunk.cpu, chunk.tid, traces)?;
        let before = trace.waiting();
        trace.time = trace.time.max(now);
        trace.current = trace.current.or(chunk.tid.map(|tid| Runner::of((Pid(tid.0), tid))));
        trace.decode(chunk.position, bytes, traces.clock.as_ref());
        Some((trace.waiting() - before, trace.time))
    }

    pub fn end(&mut self) {
        self.rings.values_mut().for_each(|(trace, _)| trace.end());
    }

    /// No record that is still to be played is older than this.
    pub fn done_before(&self) -> Option<Timestamp> {
        self.rings.values().map(|(trace, _)| trace.earliest().unwrap_or(trace.time)).min()
    }

    /// The time of the oldest record that has been decoded and not played.
    pub fn earliest(&self) -> Option<Timestamp> {
        self.rings.values().filter_map(|(trace, _)| trace.earliest()).min()
    }

    /// Appends the older window's records to `samples`.
    pub fn play(&mut self, processes: &ProcessTable, samples: &mut Vec<u8>) -> Counters {
        let mut counters = Counters::default();
        let process_of = |tid: Tid| processes.process_of(tid).unwrap_or(Runner::UNKNOWN.task.0);
        for ((cpu, _), (trace, older)) in &mut self.rings {
            counters += trace.release(
                Some(*older),
                |tid| Some(process_of(tid)),
                |record, mut origin| {
                    origin.task.0 =
                        if cpu.is_none() { process_of(origin.task.1) } else { origin.task.0 };
                    samples.extend_from_slice(&record.as_sample(&origin));
                },
            );
            *older = trace.waiting();
        }
        counters
    }
}
