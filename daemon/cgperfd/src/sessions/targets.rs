//! From what a caller typed, a path, a pid or labels, to cgroups.

use std::sync::Arc;

use crate::procfs::{self, StartTime};
use cgperf_history::Selector;
use cgperf_kernel::cgroup::{Cgroup, CgroupError, CgroupPath, Hierarchy};
use cgperf_proto::SessionSpec;
use cgperf_record::{Pid, Tid};
use parking_lot::Mutex;

use crate::auth::Caller;
use crate::discovery::Membership;
use crate::error::{Cause, Error};
use crate::session::Environment;
use crate::source::{Matches, Part, Target, Task};
use cgperf_process::Family;

/// These name something that has few cgroups on a host.
const NAMING_LABELS: [&str; 4] = ["unit", "container", "container_id", "pod"];

fn hierarchy() -> Result<Hierarchy, Error> {
    Hierarchy::find().map_err(|error| Error::of_cgroup("", &error))
}

/// It is checked before anything is opened, so that no error tells of other cgroups.
fn path_of(
    caller: &Caller,
    typed: &str,
    pid: Option<u32>,
    field: &'static str,
) -> Result<CgroupPath, Error> {
    let all = hierarchy()?;
    let path = pid.map_or_else(|| all.parse_path(typed), |pid| all.path_of(Pid(pid)));
    let path = path.map_err(|error| Error::of_cgroup(field, &error))?;
    // A query is narrowed afterwards, so it may start from above.
    let is_above = field == "target" && caller.cgroups.iter().any(|own| path.contains(own));
    if is_above { Ok(path) } else { caller.check_cgroup(&path, field).map(|()| path) }
}

fn open(path: &CgroupPath, field: &'static str) -> Result<Arc<Cgroup>, Error> {
    hierarchy()?.open(path).map(Arc::new).map_err(|error| Error::of_cgroup(field, &error))
}

/// A target that can move or grow is followed as far as the caller may go.
fn reach_around(
    caller: &Caller,
    home: &CgroupPath,
    field: &'static str,
) -> Result<Arc<Cgroup>, Error> {
    caller.check_cgroup(home, field)?;
    open(caller.cgroups.iter().filter(|own| own.contains(home)).min().unwrap_or(home), field)
}

fn whole(path: CgroupPath, field: &'static str) -> Result<Target, Error> {
    Ok(Target { reach: open(&path, field)?, home: path, part: Part::Whole })
}

fn task_target(caller: &Caller, id: u32, is_process: bool) -> Result<Target, Error> {
    let field = if is_process { "spec.process" } else { "spec.thread" };
    let home = path_of(caller, "", Some(id), field)?;
    let find = || {
        let pid = procfs::status(Tid(id))?.pid;
        let tid = if is_process { Tid::leader_of(pid) } else { Tid(id) };
        Some(StartTime::of(tid).map(|started| Some(Task { pid, tid, started: started? })))
    };
    let stalled = |_| {
        Cause::Unavailable
            .at(field, format!("/proc does not answer for {id}; try again, or name its cgroup"))
    };
    let task = find().transpose().map_err(stalled)?.flatten();
    let task = task.ok_or_else(|| Error::of_cgroup(field, &CgroupError::NoProcess(Pid(id))))?;
    let part =
        if is_process { Part::Process(task, Family::of(task.pid)) } else { Part::Thread(task) };
    Ok(Target { reach: reach_around(caller, &home, field)?, home, part })
}

pub struct Targets<'a>(pub(super) &'a Environment);

impl Targets<'_> {
    fn parse_selector(&self, typed: &str, field: &'static str) -> Result<Selector, Error> {
        self.0.config().discovery.selector(typed).map_err(|why| Cause::Invalid.at(field, why))
    }

    /// Those that exist, parents first.
    pub fn cgroups_matching(&self, selector: &Selector) -> Result<Vec<CgroupPath>, Error> {
        self.0.catalog.read_logs();
        let mut paths = hierarchy()?.subtree(&CgroupPath::root());
        paths.retain(|path| selector.matches(&self.0.catalog.labels_of(&path.to_string())));
        Ok(paths)
    }

    fn labelled_target(&self, caller: &Caller, typed: &str) -> Result<Target, Error> {
        let field = "spec.cgroup";
        let selector = self.parse_selector(typed, field)?;
        let matching = self.cgroups_matching(&caller.narrow(selector.clone()))?;
        let is_named = NAMING_LABELS.iter().any(|label| selector.pins(label));
        if matching.is_empty() && (is_named || !caller.is_config()) {
            return Err(nothing_matches(typed, field));
        }
        let is_top = |path: &&CgroupPath| {
            path.parent().is_none_or(|parent| matching.binary_search(&parent).is_err())
        };
        let tops: Vec<_> = matching.iter().filter(is_top).collect();
        let all = hierarchy()?;
        let is_whole = tops
            .iter()
            .flat_map(|top| all.subtree(top))
            .all(|path| selector.matches(&self.0.catalog.labels_of(&path.to_string())));
        // A container's id is the only label that no second cgroup can come to have.
        if let ([top], true) = (&tops[..], is_whole && selector.pins("container_id")) {
            return whole((*top).clone(), field);
        }
        let home = tops
            .iter()
            .copied()
            .cloned()
            .reduce(|a, b| a.common_ancestor(&b))
            .filter(|_| is_named)
            .unwrap_or_else(CgroupPath::root);
        if !caller.covers(&home) {
            return Err(Cause::Privilege.at(
                field,
                "those labels could match any cgroup of the host, and you are confined to some; \
                 name one pod, container, unit or path",
            ));
        }
        let membership =
            Membership { catalog: self.0.catalog.clone(), selector, obeys_exclusions: false };
        let part = if is_named && is_whole {
            let tops = tops.into_iter().filter_map(|top| open(top, field).ok()).collect();
            Part::Named(Arc::new(Matches { membership, tops: Mutex::new(tops) }))
        } else {
            Part::Selected(membership)
        };
        Ok(Target { reach: reach_around(caller, &home, field)?, home, part })
    }

    pub(super) fn resolve(&self, caller: &Caller, spec: &SessionSpec) -> Result<Target, Error> {
        match (spec.cgroup.trim(), spec.pid, spec.process, spec.thread) {
            ("", Some(pid), None, None) => {
                whole(path_of(caller, "", Some(pid), "spec.pid")?, "spec.pid")
            }
            ("", None, Some(pid), None) => task_target(caller, pid, true),
            ("", None, None, Some(tid)) => task_target(caller, tid, false),
            (typed, None, None, None) if cgperf_proto::text::is_labels(typed) => {
                self.labelled_target(caller, typed)
            }
            (typed, None, None, None) if !typed.is_empty() => {
                whole(path_of(caller, typed, None, "spec.cgroup")?, "spec.cgroup")
            }
            _ => Err(Cause::Invalid.at(
                if spec.pid.is_some() { "spec.pid" } else { "spec.cgroup" },
                "a session needs one target; give either a cgroup, such as /system.slice, or \
                 labels, a process or a thread",
            )),
        }
    }

    /// For a query, whose cgroups need not exist any more. An empty target is all that the caller may see.
    pub fn selector_for(
        &self,
        caller: &Caller,
        typed: &str,
        pid: Option<u32>,
    ) -> Result<Selector, Error> {
        Ok(caller.narrow(match (typed.trim(), pid) {
            ("", None) => Selector::default(),
            (typed, None) if cgperf_proto::text::is_labels(typed) => {
                self.parse_selector(typed, "target")?
            }
            (typed, None) | (typed @ "", Some(_)) => Selector::default()
                .and_within(vec![path_of(caller, typed, pid, "target")?.to_string()]),
            _ => {
                return Err(
                    Cause::Invalid.at("pid", "there is both a target and a pid; give just one")
                );
            }
        }))
    }

    /// Refuses a target that stands for no cgroup now.
    pub fn check_exists(&self, caller: &Caller, typed: &str) -> Result<(), Error> {
        if cgperf_proto::text::is_labels(typed) {
            let matching = self.cgroups_matching(&self.selector_for(caller, typed, None)?)?;
            return matching.first().map(drop).ok_or_else(|| nothing_matches(typed, "target"));
        }
        hierarchy()?
            .open(&path_of(caller, typed, None, "target")?)
            .map(drop)
            .map_err(|error| Error::of_cgroup("target", &error))
    }
}

fn nothing_matches(typed: &str, field: &'static str) -> Error {
    Cause::NotFound.at(
        field,
        format!(
            "no cgroup has the labels {}; `perfctl cgroups` lists them with their labels",
            typed.trim()
        ),
    )
}
