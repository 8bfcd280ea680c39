//! From a request to a running session.

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Appender, UnixMs};
use cgperf_kernel::Host;
use cgperf_kernel::cgroup::Hierarchy;
use cgperf_proto::{self as api, Attach, FilterPlace, SessionSpec, State};
use cgperf_symbols::RecordedFiles;
use tokio::sync::Notify;

use super::Registry;
use super::saved::Resumed;
use super::target::bind_filter;
use crate::auth::Caller;
use crate::collect::BoundFilter;
use crate::config::Limits;
use crate::digest::Aggregator;
use crate::error::{Cause, Error};
use crate::plan::{self, Plan, PlanContext};
use crate::schema::{EventLayout, Schema};
use crate::session::Recipe;
use crate::session::streams::live_reader;
use crate::session::{SampleStream, Session, Work};
use crate::sinks::Sinks;
use crate::sinks::history::HistoryWriter;
use crate::sinks::recording::Spool;
use crate::source::Part;

#[derive(Default)]
pub struct StartRequest {
    /// Empty to have one made up.
    pub name: String,
    pub spec: SessionSpec,
    /// The filter of a stream that is to have the very first sample.
    pub stream: Option<String>,
    pub resumed: Option<Resumed>,
}

pub struct Started {
    pub session: Arc<Session>,
    pub stream: Option<SampleStream>,
    pub is_new: bool,
}

impl Registry {
    /// The spec as it will run, if the caller may ask for it.
    fn complete(&self, caller: &Caller, spec: &SessionSpec) -> Result<SessionSpec, Error> {
        let config = self.config();
        let mut spec = plan::with_preset(spec, &config.presets)?;
        caller.check_spec(&spec)?;
        let is_path =
            !spec.cgroup.trim().is_empty() && !cgperf_proto::text::is_labels(&spec.cgroup);
        if let (true, Ok(path)) =
            (is_path, Hierarchy::find().and_then(|all| all.parse_path(&spec.cgroup)))
        {
            spec.cgroup = path.to_string();
        }
        spec.duration_ns = spec
            .duration_ns
            .or(caller.is_remote.then_some(config.limits.remote_duration.as_nanos() as u64));
        Ok(spec)
    }

    fn recipe(&self, caller: &Caller, spec: &SessionSpec) -> Result<Recipe, Error> {
        let (target, mut spec) = (self.resolve(caller, spec)?, spec.clone());
        if matches!(target.part, Part::Selected(_)) {
            if !matches!(spec.attach(), Attach::Unspecified | Attach::Shared) {
                return Err(Cause::Invalid.at("spec.attach", "those labels can match many cgroups, which only shared events cover; leave out --attach"));
            }
            spec.attach = Attach::Shared.into();
        }
        Ok(Recipe { spec, target, is_declared: caller.is_config(), slowdown: 1 })
    }

    pub(super) fn plan_on(&self, host: &Host, recipe: &Recipe) -> Result<Plan, Error> {
        let (spec, target) = (&recipe.spec, recipe.target.for_planning());
        let may_use_bpf = !spec.filter.trim().is_empty() && spec.filter_in() != FilterPlace::Daemon;
        let bpf_obstacle = may_use_bpf.then(|| self.bpf.obstacle()).flatten();
        let context = PlanContext {
            host,
            limits: &self.config().limits,
            target,
            load: self.load(),
            declared: recipe.is_declared,
            bpf_obstacle,
        };
        let mut plan = plan::plan(spec, &context)?;
        plan.slow_down(recipe.slowdown);
        Ok(plan)
    }

    pub fn plan(&self, caller: &Caller, spec: &SessionSpec) -> Result<Plan, Error> {
        let spec = self.complete(caller, spec)?;
        let plan = self.plan_on(&self.host.refreshed(), &self.recipe(caller, &spec)?)?;
        self.admit(&self.machinery.lock(), &plan)?;
        bind_filter(&spec.filter, "spec.filter", true).map(|_| plan)
    }

    /// `reader` is the filter of the first stream, if there is one.
    fn sinks_for(
        &self,
        schema: &Arc<Schema>,
        spec: &SessionSpec,
        reader: Option<Option<BoundFilter>>,
    ) -> Result<(Sinks, Option<SampleStream>), Error> {
        let config = self.config();
        let files = || Arc::new(RecordedFiles::of_this_boot(config.symbol_roots.clone()));
        let spool = spec
            .keep_samples
            .then(|| Spool::new(schema, files(), &self.disk, config.limits.spool.0));
        let mut sinks = Sinks::with_spool(spool.transpose()?);
        let Some(filter) = reader else { return Ok((sinks, None)) };
        let (subscriber, stream) = live_reader(schema, filter, &config.limits)?;
        sinks.subscribe(subscriber);
        Ok((sinks, Some(stream)))
    }

    fn work_for(
        &self,
        name: String,
        spec: &SessionSpec,
        plan: &Plan,
        recipe: &Recipe,
        sinks: Sinks,
    ) -> Work {
        let (config, path) = (self.config(), &recipe.target.home);
        // Its series are by service, since a host's cgroups come and go with every deploy.
        let is_host_wide = spec.history
            && path.parent().is_none()
            && !plan.schema.samplers().any(EventLayout::is_spe);
        let limits = Limits {
            metric_cgroups: if is_host_wide { 1 } else { config.limits.metric_cgroups },
            ..config.limits.clone()
        };
        let journal = spec.history.then(|| {
            let disk = self.disk.clone();
            let appender = Appender::new(
                &self.history,
                &name,
                Box::new(move |file, offset, bytes| disk.write_and_wait(file, offset, bytes)),
            );
            HistoryWriter::new(appender, &self.catalog, limits.metric_series)
        });
        let status = api::Session {
            name,
            state: State::Running.into(),
            cgroup: path.to_string(),
            reach: Some(&recipe.target.reach.path)
                .filter(|reach| *reach != path)
                .map(ToString::to_string)
                .unwrap_or_default(),
            attach: plan.attach.into(),
            filter_in: plan.filter_in.into(),
            spec: Some(spec.clone()),
            ..api::Session::default()
        };
        let aggregator =
            Aggregator::new(&Arc::new(plan.schema.clone()), Some(path.clone()), &limits);
        Work {
            journal,
            has_rolled: spec.history && recipe.is_declared,
            ..Work::new(aggregator, sinks, status)
        }
    }

    pub fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
    ) -> Result<Started, Error> {
        let spec = self.complete(caller, &request.spec)?;
        let bind = |text| {
            caller.check_filter(text, "filter").and_then(|()| bind_filter(text, "filter", true))
        };
        let reader = request.stream.as_deref().map(bind).transpose()?;
        let mut machinery = self.machinery.lock();
        if let Ok(session) = self.get(caller, &request.name)
            && session.published().session.spec.as_ref() == Some(&spec)
        {
            drop(machinery);
            let stream = reader.map(|filter| session.stream(filter)).transpose()?;
            return Ok(Started { session, stream, is_new: false });
        }
        if !caller.is_config() && self.config().sessions.contains_key(request.name.trim()) {
            return Err(Cause::Exists.at(
                "name",
                format!(
                    "the config declares a session `{}`; choose another name",
                    request.name.trim()
                ),
            ));
        }
        let (recipe, name, host) =
            (self.recipe(caller, &spec)?, self.free_name(&request.name)?, self.host.refreshed());
        let mut plan = self.plan_on(&host, &recipe)?;
        self.admit(&machinery, &plan)?;
        if let (true, None, Some(time)) =
            (caller.is_remote, request.spec.duration_ns, spec.duration_ns)
        {
            let time = humantime::format_duration(Duration::from_nanos(time));
            plan.notes.push(format!(
                "It ends after {time}, unless it is started with another --duration."
            ));
        }
        let (schema, wake) = (Arc::new(plan.schema.clone()), Arc::new(Notify::new()));
        let (sinks, stream) = self.sinks_for(&schema, &spec, reader)?;
        let mut work = self.work_for(name, &spec, &plan, &recipe, sinks);
        let born =
            request.resumed.map_or_else(UnixMs::now, |resumed| resumed.apply(&mut plan, &mut work));
        work.live =
            Some(self.open(&mut machinery, &host, (plan, recipe), None, &work.sinks, &wake)?);
        let session = Session::new(schema, &self.config(), work, wake, (caller.clone(), born));
        session
            .work
            .lock()
            .sinks
            .subscribers
            .iter_mut()
            .for_each(|first| first.announce(&session.published().session));
        tracing::info!(
            session = session.name,
            by = caller.to_string(),
            cgroup = session.published().session.cgroup,
            "started"
        );
        self.add(&session);
        if stream.is_some() {
            session.tether();
        }
        self.save_roster();
        Ok(Started { session, stream, is_new: true })
    }
}
