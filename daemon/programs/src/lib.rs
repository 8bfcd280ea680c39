//! The BPF program of an event: it filters the sample, and then writes its companion, which has the
//! used part of the stack and the frames of an interpreter.
//! The one in [`census`] runs on no event, and looks at threads that are off the CPU.
//!
//! Programs only copy. Unwinding and naming are the daemon's. They share state with it through
//! mapped memory, since a sample that interrupts a system call on a map is dropped.

pub mod census;
mod cpython;
mod emitter;
mod frames;
mod interpreters;
mod kernel_types;
mod repeats;
mod scratch;
mod stack;
mod tallies;
mod v8;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use cgperf_bpf::Arithmetic::Move;
use cgperf_bpf::Register::{R0, R1, R2, R8, R9};
use cgperf_bpf::{Assembler, Condition, Helper};
use cgperf_filter::{Filter, Target};
use cgperf_kernel::bpf::{Map, ProgramKind, load_program};

use emitter::Emitter;
pub use interpreters::{Interpreters, Lineage, Registration};
pub use kernel_types::KernelTypes;
pub use stack::Depth;
pub use tallies::Tallies;

/// What the programs of all sessions share.
pub struct Capturer {
    types: KernelTypes,
    cpus: usize,
    scratch: Map,
    /// The state that each thread of Python last had.
    thread_states: Map,
    /// Tags of the functions that the daemon has been told of.
    told: Map,
    /// The events through which it is told, by CPU.
    pub new_frames: Map,
    pub interpreters: Arc<Interpreters>,
}

/// One event's share of the copying.
#[derive(Clone, Copy)]
pub struct Copying<'a> {
    pub capturer: &'a Capturer,
    /// The events that write to the rings, by CPU.
    pub outputs: &'a Map,
    pub depth: Depth,
    /// How much of a ring companions may take before it is drained.
    pub credit: usize,
    /// Its rate is the workload's to decide.
    pub has_bursts: bool,
}

/// All that one program does.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub tallies: &'a Tallies,
    /// The index of its event's layout.
    pub layout: usize,
    /// On a tracepoint, where it runs for the whole host: a map of the cgroups that count, and its size.
    pub cgroups: Option<(&'a Map, usize)>,
    pub filter: Option<(&'a Filter, &'a Target<'a>)>,
    pub copying: Option<Copying<'a>>,
}

/// For a program that was loaded only to see whether any can be.
pub fn explain_failed_trial(error: io::Error) -> String {
    format!("the daemon cannot load a BPF program, which needs CAP_BPF and CAP_PERFMON: {error}")
}

impl Capturer {
    /// Finds out by loading a program whether this kernel can run them. The error says what it lacks.
    pub fn probe(btf: &[u8], architecture: &str) -> Result<KernelTypes, String> {
        let types = KernelTypes::from_btf(btf, architecture)
            .ok_or("this kernel's types are not ones that the daemon knows")?;
        let try_with = |types| Self::new(types, 1)?.try_loading().map(|_| types);
        try_with(types)
            .or_else(|_| try_with(KernelTypes { has_register_helper: false, ..types }))
            .map_err(explain_failed_trial)
    }

    /// `cpus` is one more than the highest CPU's number.
    pub fn new(types: KernelTypes, cpus: usize) -> io::Result<Self> {
        Ok(Self {
            types,
            cpus,
            scratch: Map::array(scratch::BYTES, cpus)?,
            thread_states: Map::array(size_of::<u64>(), cpython::THREAD_STATES)?,
            told: Map::array(size_of::<u64>(), frames::TOLD_WORDS)?,
            new_frames: Map::of_perf_events(cpus)?,
            interpreters: Arc::new(Interpreters::new()?),
        })
    }

    fn try_loading(&self) -> io::Result<OwnedFd> {
        let copying = Copying {
            capturer: self,
            outputs: &self.new_frames,
            depth: Depth::FULL,
            credit: 0,
            has_bursts: true,
        };
        let tallies = &Tallies::new(1, 1)?;
        let job = Job { tallies, layout: 0, cgroups: None, filter: None, copying: Some(copying) };
        job.load(ProgramKind::PerfEvent)
    }
}

impl Job<'_> {
    /// In the main function, R9 has the context and R8 this CPU's tallies.
    pub fn load(&self, kind: ProgramKind) -> io::Result<OwnedFd> {
        let mut code = Assembler::default();
        let keep = code.label();
        code.combine(Move, R9, R1);
        if let Some((cgroups, count)) = self.cgroups {
            let inside = code.label();
            for index in 0..count {
                code.map(R1, cgroups.descriptor());
                code.apply(Move, R2, index as i32);
                code.call(Helper::IsUnderCgroup);
                code.jump_if(R0, Condition::Equal, 1, inside);
            }
            // To return 0 would take the occurrence from other tools too.
            code.jump(keep);
            code.place(inside);
        }
        emitter::look_up_by_cpu(&mut code, self.tallies.map(), keep);
        code.combine(Move, R8, R0);
        tallies::count(&mut code, tallies::RUNS + self.layout);
        if let Some((filter, target)) = self.filter {
            let (reject, accept) = (code.label(), code.label());
            code.combine(Move, R1, R9);
            filter.compile(&mut code, target, reject);
            code.jump(accept);
            code.place(reject);
            tallies::count(&mut code, tallies::REJECTED);
            code.exit_with(0);
            code.place(accept);
        }
        let bursts = self.copying.filter(|copying| copying.has_bursts);
        let previous =
            bursts.map(|it| Map::array(repeats::ENTRY_BYTES, it.capturer.cpus)).transpose()?;
        match self.copying {
            Some(copying) => {
                Emitter::new(&mut code, copying).emit(self.layout, previous.as_ref(), keep)
            }
            None => {
                code.place(keep);
                code.exit_with(1);
            }
        }
        load_program(kind, &code.finish())
    }
}
