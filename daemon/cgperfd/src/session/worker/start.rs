//! From a plan to a worker that runs.

use std::sync::Arc;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use cgperf_history::{Appender, UnixMs};
use cgperf_kernel::Host;
use cgperf_pipeline::{Aggregator, EventLayout, NamedEvent, Resolver, Schema, SumLimits, Sums};
use cgperf_process::Processes;
use cgperf_profile::Key;
use cgperf_proto::{self as api, State};
use indexmap::IndexSet;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::memory::Memory;
use super::round::Schedule;
use super::threads::UnwindingThreads;
use super::{Command, Worker};
use crate::auth::Caller;
use crate::budget::{Priority, Use};
use crate::config::{Config, Limits};
use crate::error::Error;
use crate::loader::{Lookup, RecordedFiles};
use crate::plan::{Group, Plan};
use crate::session::live::Live;
use crate::session::memory_use::MemoryMeter;
use crate::session::starvation::StarvationMeter;
use crate::session::{Environment, Progress, Published, Session};
use crate::sinks::Sinks;
use crate::sinks::history::{Accounts, HistoryWriter, Now, Windows};
use crate::sinks::recording::Spool;
use crate::sinks::stream::Subscriber;
use crate::source::{Attachment, Definition, InputHooks};

/// A session that an earlier run of the daemon had.
#[derive(Clone, Copy)]
pub struct Restored {
    pub born: UnixMs,
    pub last_alive: UnixMs,
}

pub struct Start {
    pub name: String,
    pub owner: Caller,
    /// As it is shown.
    pub spec: api::SessionSpec,
    pub definition: Definition,
    pub plan: Plan,
    /// A reader that is to have the very first sample.
    pub subscriber: Option<Subscriber>,
    pub restored: Option<Restored>,
}

pub fn sum_limits(schema: &Schema, limits: &Limits) -> SumLimits {
    // One session may have two fifths of the host's series.
    let cgroups =
        limits.metric_cgroups.min(limits.metric_series * 2 / 5 / (1 + schema.events.len()));
    SumLimits { bytes: limits.session_memory.0 as usize, cgroups }
}

impl Start {
    fn sums(&self, limits: &Limits, windows: Option<&Windows>) -> Sums {
        let (schema, home) = (&self.plan.schema, &self.definition.target.home);
        let mut limits = sum_limits(schema, limits);
        // Its series are by service, since a host's cgroups come and go with every deploy.
        if self.spec.history
            && home.parent().is_none()
            && !schema.samplers().any(EventLayout::is_spe)
        {
            limits.cgroups = limits.cgroups.min(1);
        }
        let sums = Sums::new(&Arc::new(schema.clone()), Some(home), limits);
        match windows {
            Some(windows) => sums.with_history(&windows.grid, limits.bytes / 4),
            None => sums,
        }
    }

    fn windows(&self, env: &Environment, limits: &Limits) -> Result<Windows, Error> {
        let disk = env.disk.clone();
        let write_at = move |file: &_, offset, bytes| {
            disk.write(file, offset, bytes).wait(Duration::MAX).map(drop)
        };
        let appender = Appender::new(&env.history, &self.name, Box::new(write_at));
        let memory = env.budget.share(Use::History, self.definition.priority());
        let writer =
            HistoryWriter::start(&self.name, appender, memory).map_err(Error::out_of_resources)?;
        Ok(Windows::new(writer, &env.catalog, limits.metric_series, Now::read()))
    }

    fn spool(
        &self,
        env: &Environment,
        config: &Config,
        lookup: &Arc<Lookup>,
    ) -> Result<Spool, Error> {
        let cap = config.limits.spool.0;
        let files =
            RecordedFiles::of_this_boot(config.symbol_roots.clone(), &env.disk, cap.max(1 << 30));
        Spool::new(&self.plan.schema, lookup.clone(), Arc::new(files), &env.disk, cap)
    }

    fn status(&self, sums: &Sums, config: &Config, host: &Host) -> api::Session {
        let target = &self.definition.target;
        let has_hardware = self.plan.event_set.groups.iter().any(Group::has_hardware);
        let unit = |event: &NamedEvent| {
            Some((event.name.to_string(), event.scale.clone()?.unit))
                .filter(|(_, unit)| !unit.is_empty())
        };
        let mut keys: IndexSet<_> = sums.keys().iter().map(Key::to_string).collect();
        keys.extend(config.discovery.label_names());
        keys.extend(self.spec.history.then(|| Key::TIME.to_string()));
        api::Session {
            name: self.name.clone(),
            owner: self.owner.name.clone(),
            state: State::Running.into(),
            cgroup: target.home.to_string(),
            reach: if target.reach.path == target.home {
                String::new()
            } else {
                target.reach.path.to_string()
            },
            attach: self.plan.attach.into(),
            filter_in: self.plan.filter_in.into(),
            spec: Some(self.spec.clone()),
            events: sums.schema.events.iter().map(|event| event.name.to_string()).collect(),
            keys: keys.into_iter().collect(),
            cpu_model: if has_hardware { host.processor.to_string() } else { String::new() },
            units: sums.schema.events.iter().filter_map(unit).collect(),
            ..api::Session::default()
        }
    }

    /// `open` opens the events, once all that is to take their samples is there.
    pub fn run(
        mut self,
        env: &Arc<Environment>,
        open: impl FnOnce(&Plan, &Definition, InputHooks) -> Result<Attachment, Error>,
    ) -> Result<Arc<Session>, Error> {
        let config = env.config();
        let lookup = Lookup::live(&env.loader);
        let windows = self.spec.history.then(|| self.windows(env, &config.limits)).transpose()?;
        let sums = self.sums(&config.limits, windows.as_ref());
        let status = self.status(&sums, &config, &env.host);
        let mut sinks = Sinks::with_spool(
            self.spec.keep_samples.then(|| self.spool(env, &config, &lookup)).transpose()?,
        );
        let first_queue =
            self.subscriber.as_ref().map(|subscriber| Arc::downgrade(&subscriber.queue));
        self.subscriber.take().into_iter().for_each(|subscriber| sinks.subscribe(subscriber));

        let (commands, inbox) = mpsc::channel();
        let progress = Arc::<Progress>::default();
        let hurry = commands.clone();
        let file_reader = (!sums.schema.counting)
            .then(|| env.loader.holds.add_reader(move || _ = hurry.send(Command::Hurry)));
        let priority: Priority = self.definition.priority();
        let mut resolver = Resolver::new(lookup, Processes::default(), &sums.schema);
        resolver.names_programs = self.spec.history;
        resolver.keeps_samples = self.spec.keep_samples;
        // Of the shipped sessions, only one does.
        let keeps_memory = self.spec.history
            && !sums.schema.counting
            && !sums.schema.is_census()
            && self.definition.target.task().is_none();
        let mut worker = Worker {
            env: env.clone(),
            config: config.clone(),
            aggregator: Aggregator::new(resolver, Box::new(UnwindingThreads::new(&progress))),
            sinks,
            is_suspended: false,
            windows,
            taps: Vec::new(),
            meter: StarvationMeter::new(&self.definition.target),
            memory_meter: keeps_memory
                .then(|| MemoryMeter::new(&self.definition.target, env.host.cpus.len())),
            starvation: Arc::default(),
            memory: Memory::new(&env.budget, priority, commands.clone()),
            schedule: Schedule::new(),
            read_until: cgperf_kernel::now(),
            keeps_only_open_window: self.spec.history
                && (self.definition.is_declared || self.restored.is_some()),
            generation: 0,
            accounts: Accounts::default(),
            file_reader,
            inbox,
            progress: progress.clone(),
            published: watch::Sender::new(Arc::new(Published::of(&status, &sums))),
            status,
            sums: Arc::new(sums),
            live: Live::new(self.definition, self.plan),
        };
        if let Some(restored) = self.restored {
            worker.restore(restored);
        }
        let attachment = open(&worker.live.plan, &worker.live.definition, worker.hooks())?;
        worker.begin(attachment);

        let session = Arc::new(Session {
            name: self.name,
            schema: worker.sums.schema.clone(),
            owner: self.owner,
            born: self.restored.map_or_else(UnixMs::now, |restored| restored.born),
            own_keys: worker.sums.keys(),
            readers: Arc::new(Semaphore::new(config.limits.streams_per_session)),
            config,
            is_tethered: false.into(),
            commands,
            published: worker.published.subscribe(),
            progress,
            history: worker.windows.as_ref().map(|windows| windows.writer.clone()),
            imported: None,
            stream_queues: Mutex::new(first_queue.into_iter().collect()),
            is_removed: watch::Sender::new(false),
            _sums_memory: worker.memory.sums.clone(),
        });
        std::thread::Builder::new()
            .name("cgperf-session".into())
            .spawn(move || worker.run())
            .map_err(Error::out_of_resources)?;
        Ok(session)
    }
}

impl Worker {
    fn restore(&mut self, Restored { born, last_alive }: Restored) {
        self.note_gap(last_alive, "the daemon restarted");
        let plan = &mut self.live.plan;
        plan.duration =
            plan.duration.map(|duration| duration.saturating_sub(UnixMs::now().since(born)));
        if self.windows.is_none() {
            plan.notes.push(format!(
                "What it gathered from {born} to {last_alive} went with the daemon; --history \
                 keeps sums across restarts."
            ));
        }
    }

    fn begin(&mut self, attachment: Attachment) {
        self.attach(attachment);
        self.schedule = Schedule::new();
        self.status.start_unix_ns =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let rises = self.meter.take();
        self.add_starvation(&rises);
        self.update_status();
        for first in &mut self.sinks.subscribers {
            first.announce(&self.status);
        }
        self.publish();
    }
}
