//! From what a caller typed, a path, a pid or labels, to cgroups.

use cgperf_history::Selector;
use cgperf_kernel::cgroup::{Cgroup, CgroupPath, Hierarchy};
use cgperf_proto::SessionSpec;
use cgperf_record::Pid;

use super::Registry;
use crate::access::Caller;
use crate::collect::BoundFilter;
use crate::plan;
use crate::refusal::{Cause, Refusal};

/// These name one thing, which has one cgroup on a host.
const NAMING_LABELS: [&str; 4] = ["unit", "container", "container_id", "pod"];

fn hierarchy() -> Result<Hierarchy, Refusal> {
    Hierarchy::find().map_err(|error| Refusal::of_cgroup("", &error))
}

/// It is checked before anything is opened, so that no error tells of other cgroups.
fn path_of(
    caller: &Caller,
    typed: &str,
    pid: Option<u32>,
    field: &'static str,
) -> Result<CgroupPath, Refusal> {
    let all = hierarchy()?;
    let path = pid.map_or_else(|| all.parse_path(typed), |pid| all.path_of(Pid(pid)));
    let path = path.map_err(|error| Refusal::of_cgroup(field, &error))?;
    // A query is narrowed afterwards, so it may start from above.
    let is_above = field == "target" && caller.cgroups.iter().any(|own| path.contains(own));
    if is_above { Ok(path) } else { caller.check_cgroup(&path, field).map(|()| path) }
}

impl Registry {
    fn parse_selector(&self, typed: &str, field: &'static str) -> Result<Selector, Refusal> {
        self.config().discovery.selector(typed).map_err(|why| Cause::Invalid.at(field, why))
    }

    /// Those that exist, parents first.
    pub fn cgroups_matching(&self, selector: &Selector) -> Result<Vec<CgroupPath>, Refusal> {
        self.catalog.read_logs();
        let mut paths = hierarchy()?.subtree(&CgroupPath::root());
        paths.retain(|path| selector.matches(&self.catalog.labels_of(&path.to_string())));
        Ok(paths)
    }

    /// The cgroup to profile and, where labels choose among its descendants, those labels.
    pub(super) fn resolve(
        &self,
        caller: &Caller,
        spec: &SessionSpec,
    ) -> Result<(Cgroup, Option<Selector>), Refusal> {
        let field = if spec.pid.is_some() { "spec.pid" } else { "spec.cgroup" };
        if spec.cgroup.trim().is_empty() == spec.pid.is_none() {
            return Err(Cause::Invalid.at(
                field,
                "a session needs one target; give either a cgroup, such as /system.slice, or a pid",
            ));
        }
        let open = |path: &CgroupPath| {
            hierarchy()?.open(path).map_err(|error| Refusal::of_cgroup(field, &error))
        };
        if !cgperf_proto::text::is_labels(&spec.cgroup) {
            return Ok((open(&path_of(caller, &spec.cgroup, spec.pid, field)?)?, None));
        }
        let selector = self.parse_selector(&spec.cgroup, field)?;
        let matching = self.cgroups_matching(&caller.narrow(selector.clone()))?;
        let names_one = NAMING_LABELS.iter().any(|label| selector.pins(label));
        match matching.first() {
            None if names_one || !caller.is_config() => Err(nothing_matches(&spec.cgroup, field)),
            Some(top) if names_one && matching.iter().all(|path| top.contains(path)) => {
    let is_whole = hierarchy()?.subtree(top).iter().all(|path| selector.matches(&self.catalog.labels_of(&path.to_string())));
    Ok((open(top)?, (!is_whole).then_some(selector)))
}
            _ if caller.is_confined() => Err(Cause::Privilege.at(field, "those labels could match any cgroup of the host, and you are confined to some; name one pod, container, unit or path")),
            _ => Ok((open(&CgroupPath::root())?, Some(selector))),
        }
    }

    /// For a query, whose cgroups need not exist any more. An empty target is all that the caller may see.
    pub fn selector_for(
        &self,
        caller: &Caller,
        typed: &str,
        pid: Option<u32>,
    ) -> Result<Selector, Refusal> {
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
    pub fn check_exists(&self, caller: &Caller, typed: &str) -> Result<(), Refusal> {
        if cgperf_proto::text::is_labels(typed) {
            let matching = self.cgroups_matching(&self.selector_for(caller, typed, None)?)?;
            return matching.first().map(drop).ok_or_else(|| nothing_matches(typed, "target"));
        }
        hierarchy()?
            .open(&path_of(caller, typed, None, "target")?)
            .map(drop)
            .map_err(|error| Refusal::of_cgroup("target", &error))
    }
}

fn nothing_matches(typed: &str, field: &'static str) -> Refusal {
    Cause::NotFound.at(
        field,
        format!(
            "no cgroup has the labels {}; `perfctl cgroups` lists them with their labels",
            typed.trim()
        ),
    )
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
