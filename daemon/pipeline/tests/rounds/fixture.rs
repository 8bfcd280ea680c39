//! A pipeline with a made-up process, its made-up program, and records that the test writes itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cgperf_filter::Credentials;
use cgperf_pipeline::gather::{RingState, Router, SessionInput};
use cgperf_pipeline::{
    Aggregator, CodeLookup, EventLayout, NamedSample, OneThread, Resolver, Schema, Sink, SumLimits,
    Sums, Threads,
};
use cgperf_process::{AddressSpace, Layer, Maps, ProcFs, Processes, Region};
use cgperf_profile::{Key, Query, Value};
use cgperf_record::{
    Address, Attr, CodeAddress, FileOffset, Pid, Rate, RawRecord, SampleFields as F, Tid, Timestamp,
};
use cgperf_symbols::{Answer, Call, CodeName, FileKey, Scope, Shortfall, Step};

pub const SECOND: u64 = 1_000_000_000;
pub const PID: u64 = 7;
pub const KERNEL_MARKER: u64 = -128_i64 as u64;
pub const USER_MARKER: u64 = -512_i64 as u64;
const KERNEL: u64 = 0xffff_ffff_8100_0000;
const CODE: u64 = 0x40_0000;
const FUNCTION_BYTES: u64 = 0x100;

/// An address in the function `f{number}`. A thread starts in `f0`.
pub fn address_in(number: u64) -> u64 {
    CODE + number * FUNCTION_BYTES + 8
}

/// An address in the kernel's function `k{number}`.
pub fn kernel_address_in(number: u64) -> u64 {
    KERNEL + number * FUNCTION_BYTES + 8
}

#[derive(Default)]
pub struct FakeHost {
    pub is_file_stalled: AtomicBool,
    pub is_process_stalled: AtomicBool,
}

impl ProcFs for FakeHost {
    fn maps(&self, pid: Pid, tid: Tid) -> Result<Maps, Shortfall> {
        if self.is_process_stalled.load(Ordering::Relaxed) {
            return Err(Shortfall::Stalled);
        }
        Ok(Maps {
            pid,
            tid,
            text: Arc::new(b"400000-800000 r-xp 0 08:01 5 /srv/program\n".to_vec()),
        })
    }

    fn comm(&self, _: Pid, _: Tid) -> Option<Arc<str>> {
        Some("program".into())
    }

    fn threads(&self, pid: Pid) -> Vec<Tid> {
        vec![Tid::leader_of(pid)]
    }

    fn credentials(&self, _: Pid, _: Tid) -> Option<Credentials> {
        None
    }

    fn followed_since(&self, _: Layer) -> Timestamp {
        Timestamp(1)
    }

    fn catch_up(&self) -> Timestamp {
        Timestamp(1000 * SECOND)
    }
}

impl CodeLookup for FakeHost {
    fn file_key(&self, _: &Arc<AddressSpace>, _: &Region) -> Option<FileKey> {
        Some(FileKey::Vdso(Scope::Live))
    }

    fn is_elf(&self, _: &Arc<AddressSpace>, _: &Region) -> Answer<bool> {
        Answer::whole(true)
    }

    fn name(
        &self,
        _: &Arc<AddressSpace>,
        _: &Region,
        address: Address,
        _: bool,
    ) -> Answer<CodeName> {
        let offset = address.0 - CODE;
        let mut name = CodeName::by_offset("/srv/program", FileOffset(offset));
        if self.is_file_stalled.load(Ordering::Relaxed) {
            return Answer::short(name, Shortfall::Stalled);
        }
        name.calls
            .push(Call { function: Some(format!("f{}", offset / FUNCTION_BYTES)), source: None });
        Answer::whole(name)
    }

    fn step(&self, _: &Arc<AddressSpace>, _: &Region, code: CodeAddress) -> Answer<Step> {
        let (CodeAddress::Instruction(address) | CodeAddress::Return(address)) = code;
        Answer::whole(if address.0 < CODE + FUNCTION_BYTES {
            Step::Entry
        } else {
            Step::FramePointer
        })
    }

    fn kernel_name(&self, address: Address) -> Answer<CodeName> {
        let offset = address.0 - KERNEL;
        let mut name = CodeName::by_offset("[kernel]", FileOffset(offset));
        name.calls
            .push(Call { function: Some(format!("k{}", offset / FUNCTION_BYTES)), source: None });
        Answer::whole(name)
    }
}

/// Keeps the times of the samples that it is shown.
#[derive(Default)]
pub struct Times(pub Option<Vec<u64>>);

impl Sink for Times {
    fn is_open(&self) -> bool {
        self.0.is_some()
    }

    fn sample(&mut self, named: &NamedSample<'_>, _: &mut Resolver) {
        self.0.as_mut().unwrap().push(named.time.0);
    }

    fn missed(&mut self, samples: u64) {
        assert!(samples == 0 || !self.is_open());
    }
}

/// Its samples have the words that [`Pipeline::sample`] writes, and then those of `more`.
pub fn schema(more: F) -> Schema {
    let attr = Attr {
        fields: F::IP | F::TID | F::TIME | F::PERIOD | more,
        rate: Rate::Period(10),
        ..Attr::default()
    };
    let mut schema = Schema { architecture: "x86_64".into(), ..Schema::default() };
    let event = Some(schema.add_event("cycles", "", &attr, None));
    schema.layouts.push(EventLayout { attr, event, ..EventLayout::default() });
    schema
}

pub fn record(kind: u64, body: &[u64]) -> Vec<u8> {
    let header = kind | (8 + 8 * body.len() as u64) << 48;
    [header].iter().chain(body).flat_map(|word| word.to_le_bytes()).collect()
}

pub struct Pipeline {
    pub host: Arc<FakeHost>,
    pub aggregator: Aggregator,
    pub sums: Sums,
    pub sink: Times,
    router: Router,
    input: Arc<SessionInput>,
    ring: RingState,
}

impl Pipeline {
    pub fn new(schema: Schema) -> Self {
        Self::with(schema, SessionInput::all(1 << 26), Box::new(OneThread))
    }

    pub fn with(schema: Schema, input: SessionInput, threads: Box<dyn Threads>) -> Self {
        let (host, schema, input) = (Arc::<FakeHost>::default(), Arc::new(schema), Arc::new(input));
        let processes = Processes::live(host.clone());
        let mut router = Router::new(schema.clone(), processes.clone());
        router.join(input.clone());
        Self {
            aggregator: Aggregator::new(Resolver::new(host.clone(), processes, &schema), threads),
            sums: Sums::new(&schema, None, SumLimits { bytes: 1 << 26, cgroups: 10 }),
            sink: Times(input.wants_each_sample.load(Ordering::Relaxed).then(Vec::new)),
            ring: RingState::default(),
            host,
            router,
            input,
        }
    }

    /// Lays out a user's sample with a period of 10, as perf_event_open(2) describes it.
    pub fn sample(&mut self, time: u64, function: u64, more: &[u64]) {
        self.sample_at(address_in(function), PID, time, more);
    }

    pub fn sample_at(&mut self, ip: u64, pid: u64, time: u64, more: &[u64]) {
        let privilege = if ip >= KERNEL { 1 } else { 2 };
        self.record(9 | privilege << 32, 0, &[&[ip, pid << 32 | pid, time, 10], more].concat());
    }

    /// `kind` has the header's `misc` in its upper half.
    pub fn record(&mut self, kind: u64, layout: u32, body: &[u64]) {
        let bytes = record(kind, body);
        self.router.begin_drain();
        self.router.record(RawRecord::split(&bytes).unwrap().0, Some(layout), &mut self.ring);
        self.router.end_drain();
    }

    pub fn begin_round(&mut self) {
        let batch = self.router.take(&self.input, self.aggregator.spare_batch());
        self.aggregator.begin_round(
            vec![batch],
            Timestamp(1000 * SECOND),
            &mut self.sums,
            &mut self.sink,
        );
    }

    pub fn advance(&mut self, window_end: Timestamp, horizon: Timestamp) {
        self.aggregator.advance(window_end, horizon, &mut self.sums, &mut self.sink);
    }

    pub fn end_round(&mut self) {
        self.aggregator.end_round(&mut self.sums, &mut self.sink);
    }

    pub fn round(&mut self) {
        self.begin_round();
        self.advance(Timestamp::MAX, Timestamp::MAX);
        self.end_round();
    }
}

/// Each function's own samples.
pub fn by_function(sums: &Sums) -> BTreeMap<String, u64> {
    let table = sums.query(&Query::by(&[Key::FUNCTION]), None);
    table.rows.iter().map(|row| (row.cells[0].to_string(), row.own.samples)).collect()
}

/// Such as `f1<f11<f0 2000`, sorted.
pub fn stacks(sums: &Sums) -> Vec<String> {
    let mut found = Vec::new();
    for row in sums.query(&Query::by(&[Key::STACK]), None).rows {
        let Value::Stack(stack) = &row.cells[0] else { panic!("it is no stack") };
        let names: Vec<_> = stack.frames().iter().map(|frame| &*frame.name).collect();
        found.push(format!("{} {}", names.join("<"), row.own.samples));
    }
    found.sort();
    found
}

pub fn rows<const N: usize>(rows: [(&str, u64); N]) -> BTreeMap<String, u64> {
    rows.into_iter().map(|(name, samples)| (name.to_owned(), samples)).collect()
}
