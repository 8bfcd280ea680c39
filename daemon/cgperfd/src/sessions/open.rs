//! From a plan to live events, and what running sessions share.

use std::collections::BTreeSet;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use cgperf_filter::{Ancestor, Filter};
use cgperf_kernel::cgroup::{Cgroup, CgroupPath};
use cgperf_kernel::{Host, Scope, cpu_incarnations};
use cgperf_proto::{Attach, FilterPlace};
use cgperf_record::{CpuId, SampleFields};
use hashbrown::HashMap;
use tokio::sync::Notify;

use super::Registry;
use super::target::bind_filter;
use crate::collect::{BoundFilter, Claim, Collectors, SessionInput, TaskClaim};
use crate::discovery::Membership;
use crate::error::{Cause, Error};
use crate::plan::{EventSet, Plan};
use crate::session::Recipe;
use crate::session::Session;
use crate::session::live::{Carryover, Live};
use crate::sinks::Sinks;
use crate::source::{
    self, CgroupCoverage, Follower, KernelFilter, OpenError, Part, Source, Target, ThreadCoverage,
};
use crate::tracker::Tracker;

/// What running sessions share. It lasts only as long as they do, but for the idle collectors.
#[derive(Default)]
pub struct Machinery {
    collectors: Option<Arc<Collectors>>,

    sources: HashMap<EventSet, Weak<Source>>,
    /// As they were when the tracker started.
    cpus: BTreeSet<(CpuId, u64)>,
}

impl Machinery {
    pub fn has_source_for(&self, plan: &Plan) -> bool {
        plan.attach == Attach::Shared
            && self.sources.get(&plan.event_set).is_some_and(|source| source.strong_count() > 0)
    }

    /// A CPU that goes offline takes its events with it, for good.
    pub fn misses_a_cpu(&self) -> bool {
        !cpu_incarnations().is_subset(&self.cpus)
    }

    /// Whatever opens next starts afresh.
    pub fn forget(&mut self, registry: &Registry) {
        self.sources.clear();
        *registry.tracker.lock() = Weak::new();
    }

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
        let start = || {
            self.cpus = cpu_incarnations()
                .into_iter()
                .filter(|(cpu, _)| host.cpus.contains(*cpu))
                .collect();
            Tracker::start(host, &cgroup.hierarchy, &registry.config(), &collectors)
        };
        let running = registry.tracker.lock().upgrade();
        let tracker = running.map_or_else(start, Ok)?;
        *registry.tracker.lock() = Arc::downgrade(&tracker);
        Ok((tracker, collectors))
    }

    fn shared_source(
        &mut self,
        event_set: &EventSet,
        make: impl FnOnce() -> Result<Source, Error>,
    ) -> Result<Arc<Source>, Error> {
        self.sources.retain(|_, source| source.strong_count() > 0);
        if let Some(source) = self.sources.get(event_set).and_then(Weak::upgrade) {
            return Ok(source);
        }
        let source = Arc::new(make()?);
        source.attach(Scope::Host).map_err(|error| error.error)?;
        self.sources.insert(event_set.clone(), Arc::downgrade(&source));
        Ok(source)
    }
}

impl Registry {
    /// The kernel would say only that the PMU is busy.
    pub(super) fn refuse_rival_spe(
        &self,
        machinery: &Machinery,
        event_set: &EventSet,
    ) -> Result<(), Error> {
        let is_rival = |other: &EventSet| {
            other != event_set
                && event_set
                    .cpus()
                    .iter()
                    .any(|cpu| event_set.tracer_on(cpu).and(other.tracer_on(cpu)).is_some())
        };
        let rivals: Vec<_> = machinery
            .sources
            .iter()
            .filter(|(other, _)| is_rival(other))
            .map(|(_, source)| source.as_ptr().addr())
            .collect();
        let holds = |session: &Arc<Session>| {
            session.published().footprint.is_some_and(|it| rivals.contains(&it.source))
        };
        self.all().into_iter().find(holds).map_or(Ok(()), |holder| {
  let (name, events) = (&holder.name, holder.published().session.events.join(","));
  Err(Cause::Precondition.at("spec.events", format!("a CPU's SPE has one owner, and the session `{name}` holds it with other settings ({events}); \
   stop that one, or ask for the same terms, period and ring size")))
 })
    }

    fn input_for(
        &self,
        plan: &Plan,
        Recipe { spec, target, is_declared, .. }: &Recipe,
        sinks: &Sinks,
        wake: &Arc<Notify>,
    ) -> Result<(SessionInput, Option<KernelFilter>), Error> {
        let cgroup = &target.reach;
        let filter = bind_filter(&spec.filter, "spec.filter", true)?;
        let in_kernel = filter.as_ref().filter(|_| plan.filter_in == FilterPlace::Kernel);
        let kernel_filter = in_kernel
            .map(|bound| self.load_filter(&bound.filter, &bound.cgroups, plan, cgroup))
            .transpose()?;
        // A thread can fork between the opening of its event and the attaching of the program.
        let may_escape =
            |bound: &BoundFilter| plan.attach == Attach::Tasks && !bound.filter.needs_credentials();
        let wake = wake.clone();
        // A session that is declared on an excluded cgroup means it.
        let is_meant = target.home.parent().is_some() && self.catalog.excludes(&target.home);
        let selector = target.membership().map(|membership| membership.selector.clone());
        let obeys_exclusions = *is_declared && plan.attach == Attach::Shared && !is_meant;
        let membership = || Membership {
            catalog: self.catalog.clone(),
            selector: selector.clone().unwrap_or_default(),
            obeys_exclusions,
        };
        let input = SessionInput {
            claim: match plan.attach {
                Attach::Shared => Claim::Share(cgroup.path.clone(), cgroup.id),
                Attach::Tasks => Claim::UnlessForeign(cgroup.path.clone(), cgroup.id),
                Attach::Cgroup | Attach::Unspecified => Claim::All,
            },
            task: match &target.part {
                _ if plan.attach == Attach::Tasks => None,
                Part::Process(_, family) => Some(TaskClaim::Process(family.clone())),
                Part::Thread(task) => Some(TaskClaim::Thread(task.tid)),
                _ => None,
            },
            filter: filter.filter(|bound| kernel_filter.is_none() || may_escape(bound)),
            membership: (obeys_exclusions || selector.is_some()).then(membership),
            wants_points: AtomicBool::new(false),
            wants_credentials: AtomicBool::new(false),
            room: (self.config().limits.session_memory.0 as usize).clamp(1 << 20, 1 << 30),
            wake: Box::new(move || wake.notify_one()),
        };
        sinks.inform(&input);
        Ok((input, kernel_filter))
    }

    fn load_filter(
        &self,
        filter: &Filter,
        named: &[CgroupPath],
        plan: &Plan,
        cgroup: &Cgroup,
    ) -> Result<KernelFilter, Error> {
        let ancestor = |path: &CgroupPath| Ancestor {
            level: path.ancestry().count() as u32 - 1,
            id: cgroup.hierarchy.id_of(path).unwrap_or_default(),
        };
        let (ancestors, attrs) = (
            named.iter().map(ancestor).collect::<Vec<_>>(),
            plan.schema.layouts.iter().map(|layout| &layout.attr),
        );
        self.bpf.load(filter, &ancestors, attrs).map_err(|why| {
            Cause::Precondition.at(
                "spec.filter",
                format!("the kernel will not load the filter: {why}; use --filter-in daemon"),
            )
        })
    }

    /// Returns a follower where the target can come to need more events.
    fn attach(
        &self,
        source: &Arc<Source>,
        attach: Attach,
        target: &Target,
    ) -> Result<Option<Follower>, Error> {
        let without_follower =
            |outcome: Result<_, OpenError>| outcome.map(|_| None).map_err(|error| error.error);
        match (attach, &target.part) {
            (Attach::Shared | Attach::Unspecified, _) => Ok(None),
            (Attach::Tasks, Part::Thread(task)) => {
                without_follower(source.attach(Scope::Thread(task.tid)))
            }
            (Attach::Tasks, _) => {
                let coverage =
                    ThreadCoverage::new(source, target, self.config().limits.tasks_descriptors);
                Follower::start(coverage, target, &source.tracker).map(Some)
            }
            (Attach::Cgroup, Part::Named(_)) => {
                Follower::start(CgroupCoverage::new(source, target), target, &source.tracker)
                    .map(Some)
            }
            (Attach::Cgroup, _) => target
                .cgroups()
                .first()
                .map_or(Ok(None), |cgroup| without_follower(source.attach_to_cgroup(cgroup))),
        }
    }

    pub(super) fn open(
        &self,
        machinery: &mut Machinery,
        host: &Host,
        (plan, recipe): (Plan, Recipe),
        carried: Option<Carryover>,
        sinks: &Sinks,
        wake: &Arc<Notify>,
    ) -> Result<Live, Error> {
        let ((input, filter), target) =
            (self.input_for(&plan, &recipe, sinks, wake)?, recipe.target.clone());
        let cgroups = target.cgroups();
        if let (Some(cgroup), Some(cpu), None) =
            (cgroups.first(), host.cpus.iter().next(), target.task())
        {
            source::check_takes_events(cgroup, cpu)?;
        }
        let (tracker, collectors) =
            machinery.tracker(host, &target.reach, self).map_err(source::tracker_error)?;
        let has_addresses =
            plan.schema.samplers().any(|layout| layout.attr.fields.contains(SampleFields::ADDR));
        let data = has_addresses
            .then(|| tracker.follow_data())
            .transpose()
            .map_err(Error::out_of_resources)?;
        if let Part::Process(_, family) = &target.part {
            tracker.follow_family(family);
        }
        match target.task() {
            _ if plan.schema.counting => {}
            Some(task) => tracker.preload(vec![task.pid]),
            None => cgroups.iter().for_each(|cgroup| tracker.expect(cgroup)),
        }

        let make = || {
            Source::new(
                &plan.event_set,
                &Arc::new(plan.schema.clone()),
                filter,
                &tracker,
                &collectors,
            )
        };
        let source = if plan.attach == Attach::Shared {
            machinery.shared_source(&plan.event_set, make)?
        } else {
            Arc::new(make()?)
        };
        let mut live = Live::new(
            (plan, recipe),
            carried,
            (source, Arc::new(input)),
            data,
            host.features.exact_loss,
        );
        live.follower = self.attach(&live.source, live.plan.attach, &target)?;
        live.started = Instant::now();
        Ok(live)
    }
}
