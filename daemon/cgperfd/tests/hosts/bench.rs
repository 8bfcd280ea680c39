//! A host that runs the shipped config, and a command on it: planned, opened and judged by the model.

use std::os::fd::AsFd;
use std::path::Path;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{Host, Opener, Scope, open_group};
use cgperf_proto::{Attach, SessionSpec};
use cgperf_record::Tid;
use cgperf_tests::words;
use cgperfd::config::{Config, ConfigFile};
use cgperfd::plan::{Member, Plan, PlanContext, PmuScheduler, PmuUser, Target, plan, with_preset};
use clap::Parser;
use perfctl::arguments::{Arguments, Command};

use crate::kernel::{Counter, Event, Kernel};

/// As `perfctl` sends it. `None` for a command that starts no session.
pub fn spec_of(line: &str) -> Option<SessionSpec> {
    match Arguments::try_parse_from(words(&format!("perfctl {line}"))).unwrap().command {
        Command::Start { target, session, .. } | Command::Record { target, session, .. } => {
            Some(session.spec(&target))
        }
        Command::Run { session, .. } => Some(session.spec(&Default::default())),
        Command::Stat(stat) => Some(stat.spec()),
        _ => None,
    }
}

pub struct Bench<'a> {
    pub kernel: Kernel<'a>,
    pub host: Host,
    pub config: Config,
    counters: Plan,
}

pub struct Running {
    pub plan: Plan,
    /// The shipped `counters` had to give way.
    pub displaces_counters: bool,
}

/// Whether a column's name is true of what the hardware counts for it.
fn is_true_name(name: &str, counter: &Counter, model: &str) -> bool {
    match counter.meaning {
        "software" => true,
        "something else" => name.starts_with("r") && u64::from_str_radix(&name[1..], 16).is_ok(),
        "operations" => ["memory-accesses", "ibs_op", "arm_spe", "cycles", "rc1"]
            .iter()
            .any(|it| name.starts_with(it)),
        "cache" => name.contains("-load"),
        "branches" if name == "taken-branches" => model == "A later Intel",
        "branches" | "branch-instructions" => {
            name == "branches" || name.contains("branch-instructions")
        }
        "branch-misses" if name == "br_mis_pred" => true,
        meaning => {
            name == meaning
                || name.starts_with(&format!("cpu/{meaning}"))
                || name.starts_with(&format!("{meaning}/"))
        }
    }
}

impl<'a> Bench<'a> {
    pub fn new(kernel: Kernel<'a>) -> Self {
        let shipped =
            ConfigFile::new(Path::new("shipped"), include_str!("../../../../config/cgperfd.yaml"));
        let (config, host) = (shipped.parse().unwrap().with_built_ins().unwrap(), kernel.host());
        let counters = Self::declared(&kernel, &host, &config, "counters");
        let bench = Self { kernel, host, config, counters };
        for plan in [
            &bench.counters,
            &Self::declared(&bench.kernel, &bench.host, &bench.config, "always-on"),
        ] {
            assert!(
                plan.not_supported.is_empty()
                    && bench.open(plan).iter().all(|leader| bench.kernel.gets_a_turn(leader))
            );
        }
        bench
    }

    pub fn declared(kernel: &Kernel<'_>, host: &Host, config: &Config, name: &str) -> Plan {
        let root = Target { has_children: true, ..Target::whole_host() };
        let context = PlanContext {
            trials: kernel,
            declared: true,
            ..PlanContext::new(host, &config.limits, root)
        };
        plan(&config.sessions[name], &context).unwrap()
    }

    pub fn label(&self) -> String {
        format!("{} on {}", self.kernel.model.name, self.host.kernel)
    }

    /// Slices have children, and other targets are single cgroups.
    pub fn context(&self, spec: &SessionSpec) -> PlanContext<'_> {
        let path = CgroupPath::new(if spec.cgroup.starts_with('/') { &spec.cgroup } else { "/db" })
            .unwrap();
        let target = Target {
            path,
            threads: 10,
            has_children: spec.cgroup.ends_with(".slice"),
            ..Target::whole_host()
        };
        PlanContext {
            trials: &self.kernel,
            ..PlanContext::new(&self.host, &self.config.limits, target)
        }
    }

    /// Returns the leaders, having checked that each member counts what its column says.
    fn open(&self, plan: &Plan) -> Vec<Event> {
        let any_directory = std::io::stdin();
        let scope = match plan.attach {
            Attach::Tasks => Scope::Thread(Tid(1)),
            Attach::Cgroup => Scope::Cgroup(any_directory.as_fd()),
            _ => Scope::Host,
        };
        let mut leaders = Vec::new();
        for group in &plan.event_set.groups {
            for cpu in group.cpus.iter() {
                let opened = open_group(
                    &self.kernel,
                    group.members.iter().map(|member| (&member.attr, scope)),
                    cpu,
                );
                let leader = opened
                    .unwrap_or_else(|refused| panic!("{}: {refused:?} in {group:#?}", self.label()))
                    .remove(0);
                for (Member { name, .. }, counter) in
                    group.members.iter().zip(leader.group.borrow().iter())
                {
                    assert!(
                        is_true_name(name, counter, self.kernel.model.name),
                        "{}: `{name}` is {counter:?}",
                        self.label()
                    );
                }
                leaders.push(leader);
            }
        }
        leaders
    }

    /// A plan that it returns opens, counts the right things and gets on the PMU.
    pub fn run(&self, line: &str) -> Result<Running, String> {
        let spec = with_preset(&spec_of(line).unwrap(), &self.config.presets).unwrap();
        let plan = plan(&spec, &self.context(&spec)).map_err(|error| error.message)?;
        let leaders = self.open(&plan);
        let all_run = |kernel: &Kernel<'_>| leaders.iter().all(|leader| kernel.gets_a_turn(leader));

        let user = PmuUser { name: line.into(), demands: plan.demands.clone(), gives_way: false };
        let scheduler = PmuScheduler { host: &self.host, trials: &self.kernel };
        let displaces_counters = !scheduler.fits_beside(&self.counters.demands, &[user]);
        let is_counters_own = plan.event_set == self.counters.event_set;
        let runs_beside =
            is_counters_own || all_run(&self.kernel.with_running(&self.open(&self.counters)));
        assert_eq!(displaces_counters, !runs_beside, "{}: {line}", self.label());
        assert!(
            all_run(&self.kernel) && (runs_beside || self.counters.gives_way),
            "{}: {line}",
            self.label()
        );
        Ok(Running { plan, displaces_counters })
    }
}
