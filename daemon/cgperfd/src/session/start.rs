//! From a request to a running session.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use cgperf_filter::{Ancestor, Filter};
use cgperf_kernel::cgroup::{Cgroup, CgroupPath, Hierarchy};
use cgperf_kernel::{Host, Scope};
use cgperf_proto::{self as api, Attach, FilterPlace, SessionSpec, State};
use cgperf_record::{Pid, SampleFields};
use cgperf_symbols::RecordedFiles;
use hashbrown::HashMap;
use tokio::sync::Notify;

use super::live::Live;
use super::outlets::Outlets;
use super::{Registry, SampleStream, Session, Work, check_streamable};
use crate::collect::{BoundFilter, Claim, Collectors, Inlet};
use crate::digest::Digest;
use crate::plan::{self, Circumstances, Layout, Plan, Target};
use crate::recording::Spool;
use crate::refusal::{Cause, Refusal};
use crate::source::{self, Follower, KernelFilter, Source};
use crate::stream::{Subscriber, WhenFull};
use crate::tracker::Tracker;

#[derive(Default)]
pub struct StartRequest {
    /// Empty to have one made up.
    pub name: String,
    pub spec: SessionSpec,
    pub declared: bool,
    /// The filter of a stream that is to have the very first sample.
    pub stream: Option<String>,
}

pub struct Started {
    pub session: Arc<Session>,
    pub stream: Option<SampleStream>,
    pub is_new: bool,
}

/// What running sessions share. It lasts only as long as they do, but for the idle collectors.
#[derive(Default)]
pub struct Machinery {
    collectors: Option<Arc<Collectors>>,

    sources: HashMap<Layout, Weak<Source>>,
}

impl Machinery {
    fn tracker(
        &mut self,
        host: &Host,
        cgroup: &Cgroup,
        registry: &Registry,
    ) -> std::io::Result<(Arc<Tracker>, Arc<Collectors>)> {
        let collectors = match &self.collectors {
            Some(collectors) => collectors.clone(),
            None => self.collectors.insert(Arc::new(Collectors::start(host.cpus.len())?)).clone(),
        };
        let start = || Tracker::start(host, &cgroup.hierarchy, &registry.config, &collectors);
        let running = registry.tracker.lock().upgrade();
        let tracker = running.map_or_else(start, Ok)?;
        *registry.tracker.lock() = Arc::downgrade(&tracker);
        Ok((tracker, collectors))
    }

    fn shared_source(
        &mut self,
        layout: &Layout,
        make: impl FnOnce() -> Result<Source, Refusal>,
    ) -> Result<Arc<Source>, Refusal> {
        self.sources.retain(|_, source| source.strong_count() > 0);
        if let Some(source) = self.sources.get(layout).and_then(Weak::upgrade) {
            return Ok(source);
        }
        let source = Arc::new(make()?);
        source.attach(Scope::Host).map_err(|error| error.refusal)?;
        self.sources.insert(layout.clone(), Arc::downgrade(&source));
        Ok(source)
    }
}

fn target_of(spec: &SessionSpec) -> Result<Cgroup, Refusal> {
    let field = if spec.pid.is_some() { "spec.pid" } else { "spec.cgroup" };
    if spec.cgroup.trim().is_empty() == spec.pid.is_none() {
        return Err(Cause::Invalid.at(
            field,
            "a session needs one target; give either a cgroup, such as /system.slice, or a pid",
        ));
    }
    let open = || {
        let hierarchy = Hierarchy::find()?;
        hierarchy.open(&spec.pid.map_or_else(
            || hierarchy.parse_path(&spec.cgroup),
            |pid| hierarchy.path_of(Pid(pid)),
        )?)
    };
    open().map_err(|error| Refusal::of_cgroup(field, &error))
}

/// With `live`, the cgroups that the filter names must exist here. A recording's need not.
pub fn bind_filter(
    text: &str,
    field: &'static str,
    live: bool,
) -> Result<Option<BoundFilter>, Refusal> {
    let Some(filter) = plan::parse_filter(text, field)? else { return Ok(None) };
    let path_of = |(typed, place): &(String, std::ops::Range<usize>)| {
        let on_this_host = || {
            Hierarchy::find()
                .and_then(|all| Ok(all.open(&all.parse_path(typed)?)?.path))
                .map_err(|error| error.to_string())
        };
        let path = if live {
            on_this_host()
        } else {
            CgroupPath::new(typed)
                .ok_or("the path has `..`; give it from the hierarchy's root".into())
        };
        path.map_err(|why| Cause::Invalid.at(field, filter.error_at(place, &why)))
    };
    let cgroups = filter.cgroups.iter().map(path_of).collect::<Result<_, _>>()?;
    Ok(Some(BoundFilter { filter, cgroups }))
}

impl Registry {
    fn plan_on(
        &self,
        host: &Host,
        spec: &SessionSpec,
        cgroup: &Cgroup,
        declared: bool,
    ) -> Result<Plan, Refusal> {
        let target = Target {
            path: cgroup.path.clone(),
            threads: cgroup.threads().len(),
            has_children: cgroup.hierarchy.subtree(&cgroup.path).len() > 1,
            cpuset: cgroup.cpuset(),
            is_v2: cgroup.hierarchy.mount().is_v2(),
        };
        let may_use_bpf = !spec.filter.trim().is_empty() && spec.filter_in() != FilterPlace::Daemon;
        let bpf_obstacle = may_use_bpf.then(|| self.bpf.obstacle()).flatten();
        plan::plan(
            spec,
            &Circumstances {
                host,
                limits: &self.config.limits,
                target,
                load: self.load(),
                declared,
                bpf_obstacle,
            },
        )
    }

    pub fn plan(&self, spec: &SessionSpec) -> Result<Plan, Refusal> {
        let spec = plan::with_preset(spec, &self.config.presets)?;
        let plan = self.plan_on(&self.host.refreshed(), &spec, &target_of(&spec)?, false)?;
        bind_filter(&spec.filter, "spec.filter", true).map(|_| plan)
    }

    pub fn start(self: &Arc<Self>, request: StartRequest) -> Result<Started, Refusal> {
        let mut spec = plan::with_preset(&request.spec, &self.config.presets)?;
        if let (Ok(path), false) = (
            Hierarchy::find().and_then(|all| all.parse_path(&spec.cgroup)),
            spec.cgroup.trim().is_empty(),
        ) {
            spec.cgroup = path.to_string();
        }
        let stream_filter =
            request.stream.as_deref().map(|text| bind_filter(text, "filter", true)).transpose()?;
        let mut machinery = self.machinery.lock();
        if let Ok(session) = self.get(&request.name)
            && session.published().session.spec.as_ref() == Some(&spec)
        {
            drop(machinery);
            let stream = stream_filter.map(|filter| session.stream(filter)).transpose()?;
            return Ok(Started { session, stream, is_new: false });
        }
        let name = self.free_name(&request.name)?;
        let (host, cgroup) = (self.host.refreshed(), Arc::new(target_of(&spec)?));
        let plan = self.plan_on(&host, &spec, &cgroup, request.declared)?;
        let (shape, limits, wake) =
            (Arc::new(plan.shape.clone()), &self.config.limits, Arc::new(Notify::new()));
        let first_reader = stream_filter.map(|filter| {
            check_streamable(&shape)?;
            filter
                .iter()
                .try_for_each(|bound| plan::check_recorded_fields(&bound.filter, &shape, true))?;
            Ok::<_, Refusal>(Subscriber::new(
                &shape,
                filter,
                limits.stream_buffer.0 as usize,
                WhenFull::Drop,
            ))
        });
        let (subscriber, stream) = first_reader.transpose()?.unzip();
        let files = || Arc::new(RecordedFiles::of_this_boot(self.config.symbol_roots.clone()));
        let spool = spec
            .keep_samples
            .then(|| Spool::new(&shape, files(), &self.disk, limits.spool.0))
            .transpose()?;
        let status = api::Session {
            name,
            state: State::Running.into(),
            cgroup: cgroup.path.to_string(),
            attach: plan.attach.into(),
            filter_in: plan.filter_in.into(),
            spec: Some(spec.clone()),
            ..api::Session::default()
        };
        let (inlet, kernel_filter) = self.inlet_for(&spec, &plan, &cgroup, &wake)?;
        inlet
            .wants_points
            .store(spool.is_some() || subscriber.is_some(), std::sync::atomic::Ordering::Relaxed);
        inlet.wants_credentials.store(
            subscriber.as_ref().is_some_and(Subscriber::needs_credentials),
            std::sync::atomic::Ordering::Relaxed,
        );
        let digest = Digest::new(&shape, Some(cgroup.path.clone()), limits);
        let live = self.open(&mut machinery, &host, (plan, cgroup), inlet, kernel_filter)?;
        let session = Session::new(
            shape,
            &self.config,
            Work { digest, outlets: Outlets::with_spool(spool), live: Some(live), status },
            wake,
        );
        if let Some(subscriber) = subscriber {
            session.work.lock().outlets.subscribe(subscriber, &session.published().session);
        }
        tracing::info!(session = session.name, "started");
        self.add(&session);
        Ok(Started {
            session,
            stream: stream.map(|stream| Box::pin(stream) as SampleStream),
            is_new: true,
        })
    }

    /// The kernel would say only that the PMU is busy.
    fn refuse_rival_spe(&self, machinery: &Machinery, layout: &Layout) -> Result<(), Refusal> {
        let is_rival = |other: &Layout| {
            other != layout
                && layout
                    .cpus()
                    .iter()
                    .any(|cpu| layout.tracer_on(cpu).and(other.tracer_on(cpu)).is_some())
        };
        let rivals: Vec<_> = machinery
            .sources
            .iter()
            .filter(|(other, _)| is_rival(other))
            .map(|(_, source)| source.as_ptr().addr())
            .collect();
        let holds = |session: &Arc<Session>| {
            session.published().rings.is_some_and(|(_, source)| rivals.contains(&source))
        };
        self.all().into_iter().find(holds).map_or(Ok(()), |holder| {
  let (name, events) = (&holder.name, holder.published().session.events.join(","));
  Err(Cause::Unavailable.at("spec.events", format!("a CPU's SPE has one owner, and the session `{name}` holds it with other settings ({events}); \
   stop that one, or ask for the same terms, period and ring size")))
 })
    }

    fn inlet_for(
        &self,
        spec: &SessionSpec,
        plan: &Plan,
        cgroup: &Cgroup,
        wake: &Arc<Notify>,
    ) -> Result<(Inlet, Option<KernelFilter>), Refusal> {
        let filter = bind_filter(&spec.filter, "spec.filter", true)?;
        let in_kernel = filter.as_ref().filter(|_| plan.filter_in == FilterPlace::Kernel);
        let kernel_filter = in_kernel
            .map(|bound| self.load_filter(&bound.filter, &bound.cgroups, plan, cgroup))
            .transpose()?;
        // A thread can fork between the opening of its event and the attaching of the program.
        let may_escape =
            |bound: &BoundFilter| plan.attach == Attach::Tasks && !bound.filter.needs_credentials();
        let wake = wake.clone();
        let inlet = Inlet {
            claim: match plan.attach {
                Attach::Shared => Claim::Share(cgroup.path.clone(), cgroup.id),
                Attach::Tasks => Claim::UnlessForeign(cgroup.path.clone(), cgroup.id),
                Attach::Cgroup | Attach::Unspecified => Claim::All,
            },
            filter: filter.filter(|bound| kernel_filter.is_none() || may_escape(bound)),
            wants_points: AtomicBool::new(false),
            wants_credentials: AtomicBool::new(false),
            room: (self.config.limits.session_memory.0 as usize).clamp(1 << 20, 1 << 30),
            wake: Box::new(move || wake.notify_one()),
        };
        Ok((inlet, kernel_filter))
    }

    fn load_filter(
        &self,
        filter: &Filter,
        named: &[CgroupPath],
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<KernelFilter, Refusal> {
        let ancestor = |path: &CgroupPath| Ancestor {
            level: path.ancestry().count() as u32 - 1,
            id: cgroup.hierarchy.id_of(path).unwrap_or_default(),
        };
        let (ancestors, attrs) = (
            named.iter().map(ancestor).collect::<Vec<_>>(),
            plan.shape.writers.iter().map(|writer| &writer.attr),
        );
        self.bpf.load(filter, &ancestors, attrs).map_err(|why| {
            Cause::Unavailable.at(
                "spec.filter",
                format!("the kernel will not load the filter: {why}; use --filter-in daemon"),
            )
        })
    }

    fn open(
        &self,
        machinery: &mut Machinery,
        host: &Host,
        (plan, cgroup): (Plan, Arc<Cgroup>),
        inlet: Inlet,
        filter: Option<KernelFilter>,
    ) -> Result<Live, Refusal> {
        host.cpus.iter().take(1).try_for_each(|cpu| source::check_takes_events(&cgroup, cpu))?;
        let (tracker, collectors) =
            machinery.tracker(host, &cgroup, self).map_err(source::tracker_refusal)?;
        let has_addresses =
            plan.shape.samplers().any(|writer| writer.attr.fields.contains(SampleFields::ADDR));
        let data =
            has_addresses.then(|| tracker.follow_data()).transpose().map_err(Refusal::starved)?;
        if !plan.shape.counting {
            tracker.expect(&cgroup);
        }
        self.refuse_rival_spe(machinery, &plan.layout)?;
        let make = || {
            Source::new(&plan.layout, &Arc::new(plan.shape.clone()), filter, &tracker, &collectors)
        };
        let source = if plan.attach == Attach::Shared {
            machinery.shared_source(&plan.layout, make)?
        } else {
            Arc::new(make()?)
        };
        let mut live =
            Live::new(plan, cgroup, (source, Arc::new(inlet)), data, host.features.exact_loss);
        match live.plan.attach {
            Attach::Tasks => {
                live.follower = Some(Follower::start(
                    &live.source,
                    &live.cgroup,
                    self.config.limits.tasks_descriptors,
                )?)
            }
            Attach::Cgroup => drop(
                live.source
                    .attach(Scope::Cgroup(live.cgroup.as_fd()))
                    .map_err(|error| error.refusal)?,
            ),
            Attach::Shared | Attach::Unspecified => {}
        }
        live.started = Instant::now();
        Ok(live)
    }
}
