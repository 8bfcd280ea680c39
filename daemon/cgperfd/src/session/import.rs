//! From a recording to a session that has ended.

use std::sync::Arc;

use cgperf_history::UnixMs;
use cgperf_pipeline::{EventLayout, Sums};
use cgperf_profile::Counter;
use cgperf_proto::{self as api, FilterPlace, State};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::upload::{ImportedSamples, Reading, Upload};
use super::worker::{set_counters, sum_limits};
use super::{Ended, Environment, Published, Session, Snapshot};
use crate::auth::Caller;
use crate::budget::{Priority, Share, Use};
use crate::error::Error;
use crate::plan;
use crate::source::bind_filter;

/// All of a session but its name.
pub struct Imported {
    sums: Sums,
    memory: Share,
    samples: ImportedSamples,
    status: api::Session,
}

/// `is_abandoned` is asked now and then.
pub fn import(
    env: &Arc<Environment>,
    upload: Upload,
    is_abandoned: impl Fn() -> bool,
) -> Result<Imported, Error> {
    let config = env.config();
    let filter = bind_filter(&upload.filter, "filter", false)?;
    let mut open = upload.open(env, &config)?;
    let schema = open.source.schema.clone();
    if let Some(bound) = &filter {
        plan::check_recorded_fields(&bound.filter, &schema, false)?;
    }
    let filter_in = if filter.is_some() { FilterPlace::Daemon } else { FilterPlace::Unspecified };

    let mut limits = sum_limits(&schema, &config.limits);
    limits.bytes = limits.bytes.min(env.budget.limits().largest_sums());
    let mut sums = Sums::new(&schema, None, limits);
    let mut memory = env.budget.share(Use::Sums, Priority::Ordinary);
    // Its stacks are kept unwound, which takes a fraction of the room, and needs no binary later.
    let keeps_samples = schema.samplers().any(EventLayout::copies_stacks);
    let Reading { played, span_ns, kept } =
        open.read(&mut sums, &mut memory, keeps_samples, is_abandoned)?;
    let source = open.source;
    sums.settle(&[]);

    let mut counters = sums.counters();
    counters.add(Counter::Lost, counters[Counter::PmuDropped]);
    counters[Counter::Lost] = counters[Counter::Lost].max(played.final_lost);
    counters[Counter::SpoolDropped] = kept.as_ref().map_or(0, |kept| kept.dropped);
    let mut accounting = api::Accounting { samples: sums.samples(), ..api::Accounting::default() };
    set_counters(&mut accounting, &counters);
    for (index, event) in
        schema.events.iter().enumerate().filter(|(index, _)| schema.is_read(*index))
    {
        accounting.unattributed.insert(event.name.to_string(), sums.unattributed(index, None));
    }

    let mut notes = Vec::new();
    notes.extend(
        source
            .damage()
            .map(|damage| format!("Only what came before the damage was read, as {damage}.")),
    );
    if played.has_traces {
        notes.push(
            "The file has hardware traces other than Arm SPE, such as Intel PT, which were not \
             decoded."
                .into(),
        );
    }
    if source.has_unreadable_counters() {
        notes.push(
            "The file does not say how its branch counters are packed, so they are left out."
                .into(),
        );
    }
    if sums.limit_growth(memory.room()) {
        notes.push(format!(
            "Some rows were folded into [other], to keep within {}.",
            env.budget.limit_on_sums(Priority::Ordinary)
        ));
    }
    notes.extend(sums.remarks.sentences());
    let status = api::Session {
        state: State::Stopped.into(),
        reason: source.damage().unwrap_or("it was imported".into()),
        filter_in: filter_in.into(),
        elapsed_ns: span_ns,
        events: schema.events.iter().map(|event| event.name.to_string()).collect(),
        keys: sums.keys().iter().map(ToString::to_string).collect(),
        notes,
        accounting: Some(accounting),
        ..api::Session::default()
    };
    Ok(Imported {
        sums,
        memory,
        samples: ImportedSamples::new(env, upload, source.files, kept),
        status,
    })
}

impl Imported {
    pub fn into_session(self, name: String, owner: &Caller, env: &Environment) -> Arc<Session> {
        let Self { sums, memory, samples, status } = self;
        let (config, born) = (env.config(), UnixMs::now());
        let status = api::Session {
            name: name.clone(),
            owner: owner.name.clone(),
            start_unix_ns: born.nanoseconds(),
            ..status
        };
        let sums = Arc::new(sums);
        let hints: Vec<_> = sums.remarks.sentences().collect();
        let snapshot = Snapshot {
            sums: sums.clone(),
            status: status.clone(),
            keeps_only_open_window: false,
            open_window: None,
            unwritten_windows: Vec::new(),
            hints: hints.clone(),
            counted: None,
            starvation: Arc::default(),
            generation: 0,
            config: config.clone(),
            // The others' arithmetic depends on the CPU that made the recording.
            top_down: Some(plan::TopDown::SlotKinds),
        };
        let ended = Some(Ended { snapshot, kept: None });
        let published = Published { passing_notes: hints, ended, ..Published::of(&status, &sums) };
        Arc::new(Session {
            name,
            schema: sums.schema.clone(),
            owner: owner.clone(),
            born,
            own_keys: sums.keys(),
            readers: Arc::new(Semaphore::new(config.limits.streams_per_session)),
            config,
            is_tethered: false.into(),
            // It has no worker.
            commands: std::sync::mpsc::channel().0,
            published: watch::channel(Arc::new(published)).1,
            progress: Arc::default(),
            history: None,
            imported: Some(samples),
            stream_queues: Mutex::default(),
            is_removed: watch::Sender::new(false),
            _sums_memory: Arc::new(Mutex::new(memory)),
        })
    }
}
