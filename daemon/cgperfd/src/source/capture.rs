//! From a plan to live events, and what running sessions share for that.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cgperf_filter::Ancestor;
use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_kernel::{Host, Scope, cpu_incarnations};
use cgperf_pipeline::gather::{
    BoundFilter, Claim, InputOwner, Router, SessionInput, TaskClaim, WindowGrid,
};
use cgperf_programs::Capturer;
use cgperf_proto::{Attach, FilterPlace};
use cgperf_record::{CpuId, SampleFields};
use cgperf_unwind::Architecture;
use hashbrown::HashMap;
use rustix::io::Errno;

use super::census::{self, Census};
use super::cgroups::CgroupCoverage;
use super::follower::Follower;
use super::programs::{Inputs, KernelFilter, Programs};
use super::threads::ThreadCoverage;
use super::{Bpf, Definition, PageInspector, Part, Source, Target, Totals, bind_filter, errors};
use crate::budget::{Budget, Use};
use crate::collect::Collectors;
use crate::config::Limits;
use crate::discovery::{Catalog, Membership};
use crate::error::{Cause, Error};
use crate::loader::Holds;
use crate::plan::{EventSet, Plan};
use crate::tracker::{DataLease, Interest, InterestLease, Tracker};

/// The session's side of its input, which outlasts any one opening of its events.
#[derive(Clone)]
pub struct InputHooks {
    pub owner: Option<Arc<dyn InputOwner>>,
    pub windows: Option<Arc<WindowGrid>>,
    pub wants_each_sample: bool,
    pub wants_credentials: bool,
}

/// One session's hold on a source. Samples come to its input until this is dropped.
pub struct Attachment {
    pub source: Arc<Source>,
    pub input: Arc<SessionInput>,
    /// Where the target can come to need more events.
    pub follower: Option<Follower>,
    pub census: Option<Census>,
    /// For a session that follows growth.
    pub inspector: Option<PageInspector>,
    /// A shared source, and the tracker, have counted for others before.
    pub baseline: Totals,
    pub sideband_lost_before: u64,
    /// The kernel counts each event's lost samples.
    pub has_exact_loss: bool,
    _data: Option<DataLease>,
    _interest: Option<InterestLease>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.source.leave(&self.input);
    }
}

/// The tracker and the sources last only as long as some session uses them.
pub struct Capture {
    bpf: Arc<Bpf>,
    catalog: Arc<Catalog>,
    holds: Arc<Holds>,
    budget: Arc<Budget>,
    collectors: Option<Arc<Collectors>>,
    tracker: Weak<Tracker>,
    /// As they were when the tracker started.
    cpus: BTreeSet<(CpuId, u64)>,
    shared_sources: HashMap<EventSet, Weak<Source>>,
}

fn task_claim(target: &Target) -> Option<TaskClaim> {
    match &target.part {
        Part::Process(_, family) => Some(TaskClaim::Process(family.clone())),
        Part::Thread(task) => Some(TaskClaim::Thread(task.tid)),
        _ => None,
    }
}

/// Opens the session's own events.
fn attach(
    source: &Arc<Source>,
    mode: Attach,
    target: &Target,
    limits: &Limits,
) -> Result<Option<Follower>, Error> {
    match (mode, &target.part) {
        (Attach::Shared | Attach::Unspecified, _) => {}
        (Attach::Tasks, Part::Thread(task)) => {
            _ = source.attach(Scope::Thread(task.tid)).map_err(|it| it.error)?
        }
        (Attach::Tasks, _) => {
            let coverage = ThreadCoverage::new(source, target, limits.tasks_descriptors);
            return Follower::start(coverage, target, &source.tracker).map(Some);
        }
        (Attach::Cgroup, Part::Named(_)) => {
            return Follower::start(CgroupCoverage::new(source, target), target, &source.tracker)
                .map(Some);
        }
        (Attach::Cgroup, _) => {
            if let Some(cgroup) = target.cgroups().first() {
                source.attach_to_cgroup(cgroup).map_err(|it| it.error)?;
            }
        }
    }
    Ok(None)
}

impl Capture {
    pub fn new(
        bpf: &Arc<Bpf>,
        catalog: &Arc<Catalog>,
        holds: &Arc<Holds>,
        budget: &Arc<Budget>,
    ) -> Self {
        Self {
            bpf: bpf.clone(),
            catalog: catalog.clone(),
            holds: holds.clone(),
            budget: budget.clone(),
            collectors: None,
            tracker: Weak::new(),
            cpus: BTreeSet::new(),
            shared_sources: HashMap::new(),
        }
    }

    pub fn has_source_for(&self, plan: &Plan) -> bool {
        plan.attach == Attach::Shared
            && self.shared_sources.get(&plan.event_set).is_some_and(|it| it.strong_count() > 0)
    }

    /// The addresses of the sources that have the SPE of some CPU which `wanted` needs too.
    pub fn rivals_for_spe(&self, wanted: &EventSet) -> Vec<usize> {
        let is_rival = |other: &EventSet| {
            other != wanted
                && wanted
                    .cpus()
                    .iter()
                    .any(|cpu| wanted.tracer_on(cpu).and(other.tracer_on(cpu)).is_some())
        };
        let rivals = self.shared_sources.iter().filter(|(other, _)| is_rival(other));
        rivals.map(|(_, source)| source.as_ptr().addr()).collect()
    }

    pub fn collectors_cpu_time(&self) -> Duration {
        self.collectors.as_ref().map_or(Duration::ZERO, |it| it.cpu_time())
    }

    /// Holding it keeps what is known of processes while a session's events are closed.
    pub fn running_tracker(&self) -> Option<Arc<Tracker>> {
        self.tracker.upgrade()
    }

    /// A CPU that goes offline takes its events with it, for good.
    pub fn misses_a_cpu(&self) -> bool {
        self.tracker.strong_count() > 0 && !cpu_incarnations().is_subset(&self.cpus)
    }

    /// Whatever opens next starts afresh.
    pub fn forget(&mut self) {
        self.shared_sources.clear();
        self.tracker = Weak::new();
    }

    fn collectors(&mut self, host: &Host) -> Result<Arc<Collectors>, Error> {
        let collectors = match self.collectors.take() {
            Some(running) => running,
            None => Arc::new(Collectors::start(host.cpus.len()).map_err(Error::out_of_resources)?),
        };
        Ok(self.collectors.insert(collectors).clone())
    }

    fn tracker(&mut self, host: &Host, hierarchy: &Hierarchy) -> Result<Arc<Tracker>, Error> {
        if let Some(running) = self.tracker.upgrade() {
            return Ok(running);
        }
        self.cpus =
            cpu_incarnations().into_iter().filter(|(cpu, _)| host.cpus.contains(*cpu)).collect();
        let tracker = Tracker::start(host, hierarchy, &self.holds, &self.budget)
            .map_err(errors::tracker_error)?;
        self.tracker = Arc::downgrade(&tracker);
        Ok(tracker)
    }

    fn source(
        &mut self,
        host: &Host,
        plan: &Plan,
        definition: &Definition,
        tracker: &Arc<Tracker>,
        filter: Option<&BoundFilter>,
        capturer: Option<&Capturer>,
    ) -> Result<Arc<Source>, Error> {
        let is_shared = plan.attach == Attach::Shared;
        self.shared_sources.retain(|_, source| source.strong_count() > 0);
        if is_shared
            && let Some(source) = self.shared_sources.get(&plan.event_set).and_then(Weak::upgrade)
        {
            return Ok(source);
        }
        let mut memory = self.budget.share(Use::Rings, definition.priority());
        memory.set(plan.cost.locked_bytes as usize);
        let (schema, collectors) = (Arc::new(plan.schema.clone()), self.collectors(host)?);
        let programs = self.load_programs(plan, &definition.target, filter, capturer)?;
        let source = Arc::new(Source::new(
            &plan.event_set,
            &schema,
            programs,
            tracker,
            &collectors,
            memory,
        )?);
        if is_shared {
            source.attach(Scope::Host).map_err(|it| it.error)?;
            self.shared_sources.insert(plan.event_set.clone(), Arc::downgrade(&source));
        }
        Ok(source)
    }

    fn load_programs(
        &self,
        plan: &Plan,
        target: &Target,
        filter: Option<&BoundFilter>,
        capturer: Option<&Capturer>,
    ) -> Result<Option<Programs>, Error> {
        let ancestor = |path: &CgroupPath| Ancestor {
            level: path.ancestry().count() as u32 - 1,
            id: target.reach.hierarchy.id_of(path).unwrap_or_default(),
        };
        let inputs = Inputs {
            filter: filter.and_then(|BoundFilter { filter, cgroups }| {
                let cgroups = cgroups.iter().map(ancestor).collect();
                Some(KernelFilter { filter, layout: self.bpf.filters().ok()?, cgroups })
            }),
            capturer,
            cgroups: if plan.attach == Attach::Shared { Vec::new() } else { target.cgroups() },
        };
        Programs::load(plan, &inputs).map_err(|why| match why.raw_os_error().map(Errno::from_raw_os_error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Error::out_of_resources(why),
            _ if filter.is_some() => Cause::Precondition.at(
                "spec.filter",
                format!("the kernel will not load the filter: {why}; use --filter-in daemon"),
            ),
            _ => Cause::Precondition.at(
                "spec.call_graph",
                format!("the kernel will not run the program that copies stacks: {why}; use --call-graph dwarf"),
            ),
        })
    }

    /// `None` for a plan that copies no stacks with BPF.
    fn capturer(
        &self,
        host: &Host,
        plan: &Plan,
        tracker: &Tracker,
    ) -> Result<Option<Arc<Capturer>>, Error> {
        let is_needed = plan.schema.kernel_layouts().any(|layout| layout.has_companions);
        let types = is_needed.then(|| self.bpf.capture(host).ok()).flatten();
        types
            .map(|&types| tracker.capturer(types, host))
            .transpose()
            .map_err(Error::out_of_resources)
    }

    /// `None` where the session wants every cgroup that it reaches.
    fn membership(
        &self,
        plan: &Plan,
        Definition { target, is_declared, .. }: &Definition,
    ) -> Option<Membership> {
        // A session that is declared on an excluded cgroup means it.
        let is_meant = target.home.parent().is_some() && self.catalog.excludes(&target.home);
        let obeys_exclusions = *is_declared && plan.attach == Attach::Shared && !is_meant;
        let selector = target.membership().map(|membership| membership.selector.clone());
        (obeys_exclusions || selector.is_some()).then(|| Membership {
            catalog: self.catalog.clone(),
            selector: selector.unwrap_or_default(),
            obeys_exclusions,
        })
    }

    /// Has the files of the target's processes opened, now and as they come.
    fn follow_target(
        &self,
        tracker: &Arc<Tracker>,
        plan: &Plan,
        definition: &Definition,
    ) -> Result<InterestLease, Error> {
        let target = &definition.target;
        let lease = tracker.follow(Interest {
            cgroup: target.reach.clone(),
            has_cgroup_events: plan.attach == Attach::Cgroup,
            membership: self.membership(plan, definition),
            task: task_claim(target),
        });
        let lease = lease.map_err(|error| errors::of_cgroup(&target.reach, error))?;
        match target.task() {
            Some(task) => tracker.preload(vec![task.pid]),
            None => target.cgroups().iter().for_each(|cgroup| tracker.expect(cgroup)),
        }
        Ok(lease)
    }

    fn start_census(
        &self,
        host: &Host,
        plan: &Plan,
        target: &Target,
        Attachment { source, input, .. }: &Attachment,
    ) -> Result<Option<Census>, Error> {
        let Some(census) = plan.census else { return Ok(None) };
        let paths = || target.cgroups().iter().map(|cgroup| cgroup.path.clone()).collect();
        let setup = census::Setup {
            plan: census,
            types: census.uses_bpf.then(|| self.bpf.census(host).ok().copied()).flatten(),
            architecture: Architecture::of(&host.architecture),
            cpus: host.cpus.without(&host.isolated),
            target: target.clone(),
            tops: matches!(input.claim, Claim::All).then(paths),
            input: input.clone(),
            tracker: source.tracker.clone(),
            holds: self.holds.clone(),
        };
        let router = Router::new(Arc::new(plan.schema.clone()), source.tracker.processes.clone());
        Census::start(setup, router).map(Some).map_err(Error::out_of_resources)
    }

    pub fn open(
        &mut self,
        host: &Host,
        limits: &Limits,
        plan: &Plan,
        definition: &Definition,
        hooks: InputHooks,
    ) -> Result<Attachment, Error> {
        let Definition { spec, target, .. } = definition;
        let reach = &target.reach;
        let mut filter = bind_filter(&spec.filter, "spec.filter", true)?;
        let kernel_filter = filter.clone().filter(|_| plan.filter_in == FilterPlace::Kernel);
        if let Some(bound) = &kernel_filter {
            // A thread can fork between the opening of its event and the attaching of the program.
            let may_escape = plan.attach == Attach::Tasks && !bound.filter.needs_credentials();
            filter = filter.filter(|_| may_escape);
        }
        if let (Some(cgroup), Some(cpu), None) =
            (target.cgroups().first(), host.cpus.iter().next(), target.task())
        {
            super::check_takes_events(cgroup, cpu)?;
        }

        let tracker = self.tracker(host, &reach.hierarchy)?;
        // Before the target's processes are read, so that their first samples have their frames.
        let capturer = self.capturer(host, plan, &tracker)?;
        let has_addresses = plan
            .schema
            .samplers()
            .any(|it| it.attr.fields.contains(SampleFields::ADDR) && it.has_accesses());
        let data = has_addresses
            .then(|| tracker.follow_data())
            .transpose()
            .map_err(Error::out_of_resources)?;
        if let Part::Process(_, family) = &target.part {
            tracker.catch_up();
            tracker.listeners.add_family(family);
        }
        let interest = (!plan.schema.counting)
            .then(|| self.follow_target(&tracker, plan, definition))
            .transpose()?;

        let input = Arc::new(SessionInput {
            claim: match plan.attach {
                Attach::Shared => Claim::Share(reach.path.clone(), reach.id),
                Attach::Tasks => Claim::UnlessForeign(reach.path.clone(), reach.id),
                Attach::Cgroup | Attach::Unspecified => Claim::All,
            },
            task: task_claim(target).filter(|_| plan.attach != Attach::Tasks),
            selection: self.membership(plan, definition).map(|it| Arc::new(it) as _),
            filter,
            windows: hooks.windows,
            wants_each_sample: hooks.wants_each_sample.into(),
            wants_credentials: hooks.wants_credentials.into(),
            room: (limits.session_memory.0 as usize).clamp(1 << 20, 1 << 30),
            owner: hooks.owner,
        });
        let source = self.source(
            host,
            plan,
            definition,
            &tracker,
            kernel_filter.as_ref(),
            capturer.as_deref(),
        )?;
        source.join(&input);
        let mut attachment = Attachment {
            baseline: source.totals(),
            sideband_lost_before: tracker.lost(),
            // Reading an inherited group gives a living clone's count of losses, which is always 0.
            has_exact_loss: host.features.exact_loss && plan.attach != Attach::Tasks,
            inspector: plan.schema.is_of_growth().then(|| PageInspector::new(&source, target)),
            source,
            input,
            follower: None,
            census: None,
            _data: data,
            _interest: interest,
        };
        attachment.follower = attach(&attachment.source, plan.attach, target, limits)?;
        attachment.census = self.start_census(host, plan, target, &attachment)?;
        Ok(attachment)
    }
}
