//! From a request to a session.

use std::sync::Arc;
use std::time::Duration;

use cgperf_kernel::Host;
use cgperf_kernel::cgroup::Hierarchy;
use cgperf_profile::{Event, Table};
use cgperf_proto::{self as api, Attach, CallGraph, FilterPlace, SessionSpec};

use super::{Sessions, admission, giving_way};
use crate::auth::Caller;
use crate::budget::Priority;
use crate::error::{Cause, Error};
use crate::plan::{self, CensusPlan, Load, Plan, PlanContext, PmuUser};
use crate::procfs;
use crate::session::{self, Footprint, Restored, Session, Start, Upload, live_reader};
use crate::sinks::stream::SampleStream;
use crate::source::{Capture, Definition, Part, bind_filter};

#[derive(Default)]
pub struct StartRequest {
    /// Empty to have one made up.
    pub name: String,
    pub spec: SessionSpec,
    /// The filter of a stream that is to have the very first sample.
    pub stream: Option<String>,
    pub restored: Option<Restored>,
}

pub struct Started {
    pub session: Arc<Session>,
    pub stream: Option<SampleStream>,
    pub is_new: bool,
}

impl Sessions {
    /// The spec as it will run, if the caller may ask for it.
    fn complete(&self, caller: &Caller, spec: &SessionSpec) -> Result<SessionSpec, Error> {
        let config = self.config();
        let mut spec = plan::with_preset(spec, &config.presets)?;
        caller.check_spec(&spec)?;
        let is_path =
            !spec.cgroup.trim().is_empty() && !cgperf_proto::text::is_labels(&spec.cgroup);
        if is_path && let Ok(path) = Hierarchy::find().and_then(|all| all.parse_path(&spec.cgroup))
        {
            spec.cgroup = path.to_string();
        }
        if caller.is_remote && spec.duration_ns.is_none() {
            spec.duration_ns = Some(config.limits.remote_duration.as_nanos() as u64);
        }
        Ok(spec)
    }

    fn define(&self, caller: &Caller, spec: &SessionSpec) -> Result<Definition, Error> {
        let target = self.targets().resolve(caller, spec)?;
        let mut spec = spec.clone();
        if matches!(target.part, Part::Selected(_)) {
            if !matches!(spec.attach(), Attach::Unspecified | Attach::Shared) {
                return Err(Cause::Invalid.at(
                    "spec.attach",
                    "those labels can match many cgroups, which only shared events cover; leave \
                     out --attach",
                ));
            }
            spec.attach = Attach::Shared.into();
        }
        Ok(Definition { spec, target, is_declared: caller.is_config(), slowdown: 1 })
    }

    fn plan_on(&self, host: &Host, definition: &Definition) -> Result<Plan, Error> {
        self.plan_beside(admission::load(&self.all()), host, definition)
    }

    pub(super) fn plan_beside(
        &self,
        load: Load,
        host: &Host,
        definition: &Definition,
    ) -> Result<Plan, Error> {
        let spec = &definition.spec;
        let may_use_bpf = !spec.filter.trim().is_empty() && spec.filter_in() != FilterPlace::Daemon;
        let may_capture =
            !spec.counting && matches!(spec.call_graph(), CallGraph::Auto | CallGraph::Unspecified);
        let may_leave_out_idle = spec.events.iter().any(|list| list.contains('I'));
        let config = self.config();
        let context = PlanContext {
            interrupt_code: if may_leave_out_idle {
                procfs::interrupt_code()
            } else {
                Arc::default()
            },
            load,
            declared: definition.is_declared,
            bpf_obstacle: may_use_bpf.then(|| self.bpf.filters().err().cloned()).flatten(),
            capture_obstacle: may_capture.then(|| self.bpf.capture(host).err().cloned()).flatten(),
            census_obstacle: (plan::takes_census(spec)
                .then(|| self.bpf.census(host).err().cloned()))
            .flatten(),
            ..PlanContext::new(host, &config.limits, definition.target.for_planning())
        };
        let mut plan = plan::plan(spec, &context)?;
        plan.slow_down(definition.slowdown);
        Ok(plan)
    }

    fn admit(&self, capture: &Capture, plan: &Plan, definition: &Definition) -> Result<(), Error> {
        let (budget, others) = (&self.env.budget, self.all());
        admission::check_room_for_sums(budget, definition.priority())?;
        admission::check_spe_is_free(&capture.rivals_for_spe(&plan.event_set), &others)?;
        if capture.has_source_for(plan) {
            return Ok(());
        }
        let needed = Footprint::of(plan, definition);
        admission::check_limits(&needed, &admission::taken_by(&others), &self.config().limits)?;
        admission::check_room_for_rings(&needed, budget, definition.priority())
    }

    pub fn plan(&self, caller: &Caller, spec: &SessionSpec) -> Result<Plan, Error> {
        let spec = self.complete(caller, spec)?;
        let definition = self.define(caller, &spec)?;
        let plan = self.plan_on(&self.env.host.refreshed(), &definition)?;
        self.admit(&self.capture.lock(), &plan, &definition)?;
        bind_filter(&spec.filter, "spec.filter", true)?;
        Ok(plan)
    }

    /// Asking again for a session that exists, with the same spec, gives that one.
    pub fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
    ) -> Result<Started, Error> {
        let config = self.config();
        let spec = self.complete(caller, &request.spec)?;
        let wants_stream = request.stream.is_some();
        let mut stream_filter = None;
        if let Some(text) = &request.stream {
            caller.check_filter(text, "filter")?;
            stream_filter = bind_filter(text, "filter", true)?;
        }

        let mut capture = self.capture.lock();
        if let Ok(session) = self.get(caller, &request.name)
            && session.published().session.spec.as_ref() == Some(&spec)
        {
            drop(capture);
            let stream =
                wants_stream.then(|| session.stream(stream_filter, &self.env)).transpose()?;
            return Ok(Started { session, stream, is_new: false });
        }
        let wanted = request.name.trim();
        if !caller.is_config() && config.sessions.contains_key(wanted) {
            return Err(Cause::Exists.at(
                "name",
                format!("the config declares a session `{wanted}`; choose another name"),
            ));
        }
        let definition = self.define(caller, &spec)?;
        let name = self.free_name(wanted)?;
        let host = self.env.host.refreshed();
        let mut plan = self.plan_on(&host, &definition)?;
        self.admit(&capture, &plan, &definition)?;
        if let (true, None, Some(time)) =
            (caller.is_remote, request.spec.duration_ns, spec.duration_ns)
        {
            let time = humantime::format_duration(Duration::from_nanos(time));
            plan.notes.push(format!(
                "It ends after {time}, unless it is started with another --duration."
            ));
        }

        let reader = wants_stream.then(|| {
            live_reader(&Arc::new(plan.schema.clone()), stream_filter, &config, &self.env)
        });
        let (subscriber, stream) = reader.transpose()?.unzip();
        if !plan.gives_way && !plan.demands.is_empty() {
            giving_way::review(
                self,
                &mut capture,
                Some(PmuUser {
                    name: name.clone(),
                    demands: plan.demands.clone(),
                    gives_way: false,
                }),
            );
        }
        let start = Start {
            name,
            owner: caller.clone(),
            spec,
            definition,
            plan,
            subscriber,
            restored: request.restored,
        };
        let session = start.run(&self.env, |plan, definition, hooks| {
            capture.open(&host, &config.limits, plan, definition, hooks)
        })?;
        tracing::info!(
            session = session.name,
            by = caller.to_string(),
            cgroup = session.published().session.cgroup,
            "started"
        );
        if wants_stream {
            session.tether();
        }
        self.add(&session);
        if session.published().gives_way {
            giving_way::review(self, &mut capture, None);
        }
        drop(capture);
        self.save();
        Ok(Started { session, stream, is_new: true })
    }

    /// `target` is a spec with nothing but a target and the options for names.
    pub fn dump_threads(
        &self,
        caller: &Caller,
        target: &SessionSpec,
    ) -> Result<(Table, api::Session), Error> {
        let spec = SessionSpec { events: vec![Event::WAIT.into()], ..target.clone() };
        let definition = self.define(caller, &self.complete(caller, &spec)?)?;
        let host = self.env.host.refreshed();
        let mut plan = self.plan_on(&host, &definition)?;
        plan.census = plan.census.map(|it| CensusPlan { pacing: None, is_dump: true, ..it });
        // One at a time, since each can take as much memory as a session.
        let _turn = self.dumping.lock();
        admission::check_room_for_sums(&self.env.budget, Priority::Ordinary)?;
        session::dump_threads(&self.env, &plan, |hooks| {
            self.capture.lock().open(&host, &self.config().limits, &plan, &definition, hooks)
        })
    }

    /// `is_abandoned` is asked now and then.
    pub fn import(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        upload: Upload,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<api::Session, Error> {
        admission::check_room_for_sums(&self.env.budget, Priority::Ordinary)?;
        let imported = session::import(&self.env, upload, || is_abandoned() || self.is_closing());
        cgperf_kernel::release_free_memory();
        let imported = imported?;
        let _turn = self.capture.lock();
        let session = imported.into_session(self.free_name(name)?, caller, &self.env);
        self.add(&session);
        Ok(session.status())
    }
}
