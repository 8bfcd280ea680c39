//! Labels for cgroups, from their paths, the kubelet's logs and the container runtimes.

mod cri;
mod docker;
mod layout;
mod names;
mod remembered;
mod runtimes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cgperf_history::Selector;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_pipeline::gather::CgroupSelection;
use cgperf_profile::Labels;
use cgperf_record::spelling::suggest;
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use names::{Names, Pending, STANDARD_LABELS, label_name};
use remembered::Remembered;

use crate::config::Discovery;
use crate::io_pool::{self, Resource};

const MAX_LABELLED: usize = 16_384;
/// How long the runtime gets to add its labels to those of a container that the logs have just shown.
const LONGEST_WAIT_FOR_CRI: Duration = Duration::from_millis(400);
const RESERVED_LABELS: &str = "function line instruction dso stack pid tid comm cpu cgroup event \
                               build_id exe exe_build_id wait_kind holder branch block time samples values total ratios";

impl Discovery {
    pub fn label_names(&self) -> Vec<String> {
        let own: BTreeSet<_> =
            self.labels.keys().chain(&self.pod_labels).map(|name| label_name(name)).collect();
        STANDARD_LABELS.map(String::from).into_iter().chain(own).collect()
    }

    /// Refuses a label that no cgroup can have.
    pub fn selector(&self, typed: &str) -> Result<Selector, String> {
        let (selector, mut known) = (typed.parse::<Selector>()?, self.label_names());
        known.push("cgroup".into());
        let unknown = selector.labels().find(|label| !known.iter().any(|name| name == label));
        let remedy =
            |label| suggest(label, &known, &format!("the labels are {}", known.join(", ")));
        unknown
            .map(|label| format!("cgroups have no label `{label}`; {}", remedy(label)))
            .map_or(Ok(selector), Err)
    }

    fn exclusions(&self) -> Result<Vec<Selector>, String> {
        let parse = |typed: &String| match CgroupPath::new(typed.trim()) {
            _ if cgperf_proto::text::is_labels(typed) => self.selector(typed),
            Some(path) if typed.trim().starts_with('/') => {
                Ok(Selector::default().and_within(vec![path.to_string()]))
            }
            _ => Err(format!(
                "`{typed}` is neither a path nor labels; write it like /user.slice or \
                 namespace=dev"
            )),
        };
        self.exclude.iter().map(parse).collect()
    }

    /// The error has the key that is to blame.
    pub fn check(&self) -> Result<(), (&'static str, String)> {
        for (key, typed) in self
            .labels
            .keys()
            .map(|name| ("labels", name))
            .chain(self.pod_labels.iter().map(|name| ("pod_labels", name)))
        {
            let name = label_name(typed);
            if !name.starts_with(|c: char| c.is_ascii_alphabetic())
                || RESERVED_LABELS.split(' ').chain(STANDARD_LABELS).any(|taken| taken == name)
            {
                return Err((
                    key,
                    format!(
                        "`{typed}` is taken, or does not start with a letter; choose another name"
                    ),
                ));
            }
        }
        self.exclusions().map(drop).map_err(|why| ("exclude", why))
    }
}

/// In order of trust.
#[derive(Clone, Copy)]
enum Source {
    Cri,
    Docker,
    Logs,
}

#[derive(Default)]
struct Knowledge {
    config: Discovery,
    exclusions: Vec<Selector>,
    sources: [Remembered; 3],
    labels: HashMap<String, (Labels, Pending)>,
    /// How often the kubelet's logs have changed, and how often they had when the runtime was last asked.
    log_changes: u64,
    log_changes_asked_about: u64,
}

impl Knowledge {
    fn awaits_cri(&self) -> bool {
        self.config.cri_socket.is_some()
            && !self.sources[Source::Cri as usize].is_down
            && self.log_changes_asked_about < self.log_changes
    }

    fn labels_of(&mut self, path: &str) -> (Labels, Pending) {
        if self.labels.len() > MAX_LABELLED {
            self.labels.clear();
        }
        let sources = self.sources.each_ref().map(|source| &source.names);
        self.labels
            .entry_ref(path)
            .or_insert_with(|| names::labels_of(path, &sources, &self.config))
            .clone()
    }
}

#[derive(Default)]
pub struct Catalog {
    /// Never held while a file or a runtime is read.
    knowledge: Mutex<Knowledge>,
    changes: AtomicU64,
    logs_have_changed: Notify,
    cri_was_asked: Condvar,
}

impl Catalog {
    fn change(&self, change: impl FnOnce(&mut Knowledge) -> bool) {
        let knowledge = &mut *self.knowledge.lock();
        if change(knowledge) {
            knowledge.labels.clear();
            self.changes.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn configure(&self, config: &Discovery) {
        self.change(|knowledge| {
            knowledge.exclusions = config.exclusions().unwrap_or_default();
            std::mem::replace(&mut knowledge.config, config.clone()) != *config
        });
    }

    /// They include `cgroup`.
    pub fn labels_of(&self, path: &str) -> Labels {
        self.knowledge.lock().labels_of(path).0
    }

    pub fn excludes(&self, path: &CgroupPath) -> bool {
        let labels = self.labels_of(&path.to_string());
        self.knowledge.lock().exclusions.iter().any(|selector| selector.matches(&labels))
    }

    pub fn label_names(&self) -> Vec<String> {
        self.knowledge.lock().config.label_names()
    }

    fn hear_logs(&self, found: Names) {
        self.change(|knowledge| {
            let has_changed = knowledge.sources[Source::Logs as usize].update(found);
            if has_changed {
                knowledge.log_changes += 1;
                self.logs_have_changed.notify_one();
            }
            has_changed
        });
    }

    pub fn read_logs(&self) {
        let directory = self.knowledge.lock().config.log_dir.clone();
        // If they stall, the names that are known stay.
        if let Ok(found) =
            io_pool::call_once(Resource::KubeletLogs, (), move || Names::in_logs(&directory))
        {
            self.hear_logs(found);
        }
    }

    /// Does not wait for them.
    pub fn read_logs_soon(self: &Arc<Self>) {
        let (catalog, directory) = (self.clone(), self.knowledge.lock().config.log_dir.clone());
        io_pool::spawn_once(Resource::KubeletLogs, (), move || {
            catalog.hear_logs(Names::in_logs(&directory));
        });
    }

    /// For labels that are to be stored, so that a pod of the last second has them all.
    pub fn catch_up(&self) {
        self.read_logs();
        let mut knowledge = self.knowledge.lock();
        let is_awaited = |knowledge: &mut Knowledge| knowledge.awaits_cri();
        self.cri_was_asked.wait_while_for(&mut knowledge, is_awaited, LONGEST_WAIT_FOR_CRI);
    }

    /// For each runtime in the config, whether it answered when last asked.
    pub fn runtimes(&self) -> Vec<(&'static str, bool)> {
        let Knowledge { config, sources, .. } = &*self.knowledge.lock();
        let configured = [("cri", &config.cri_socket), ("docker", &config.docker_socket)]
            .into_iter()
            .zip(sources);
        configured
            .filter(|((_, socket), _)| socket.is_some())
            .map(|((name, _), source)| (name, !source.is_down))
            .collect()
    }
}

/// Which of the cgroups under its own a session wants.
#[derive(Clone)]
pub struct Membership {
    pub catalog: Arc<Catalog>,
    pub selector: Selector,
    pub obeys_exclusions: bool,
}

impl Membership {
    pub fn is_everything(&self) -> bool {
        self.selector.is_everything()
            && (!self.obeys_exclusions || self.catalog.knowledge.lock().exclusions.is_empty())
    }
}

impl CgroupSelection for Membership {
    fn version(&self) -> u64 {
        self.catalog.changes.load(Ordering::Relaxed)
    }

    /// `None` if that depends on names that have not been learnt.
    fn includes(&self, path: &CgroupPath) -> Option<bool> {
        if self.is_everything() {
            return Some(true);
        }
        let knowledge = &mut *self.catalog.knowledge.lock();
        let (labels, pending) = knowledge.labels_of(&path.to_string());
        let awaits = |label: &str| match label {
            "cgroup" | "unit" | "container_id" => false,
            "container" | "image" | "service_name" => pending.pod || pending.container,
            _ => pending.pod,
        };
        // What is known of it may rule it out already.
        let mut known = self.selector.clone();
        self.selector
            .labels()
            .filter(|label| awaits(label))
            .for_each(|label| drop(known.split_off(label)));
        let is_pending = self.selector.labels().any(awaits) && known.matches(&labels);
        let is_excluded = self.obeys_exclusions
            && knowledge.exclusions.iter().any(|selector| selector.matches(&labels));
        (is_excluded || !is_pending).then(|| !is_excluded && self.selector.matches(&labels))
    }
}
