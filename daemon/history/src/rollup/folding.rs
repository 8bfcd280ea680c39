//! What a rollup gives up, so that its size follows the host's code and not its churn.

use cgperf_profile::{Key, Labels, Value};
use hashbrown::HashMap;
use indexmap::IndexMap;

use crate::Hasher;
use crate::ids::TaskId;
use crate::tasks::{Task, Tasks};

/// How many series keep their cgroup, and then how many more keep their service.
const MAX_SERIES: usize = 8192;
const MAX_FOLDED_SERIES: usize = 2048;
/// Those that do not tell one instance of a service from another.
const LASTING_LABELS: [&str; 7] =
    ["service_name", "namespace", "container", "image", "exe", "exe_build_id", "wait_kind"];

/// How much one service's block may have.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// Stacks of callers count too.
    pub stacks: usize,
    pub lines: usize,
    /// Beyond this many tasks or rows of functions, light tasks lose their pid. Beyond twice as many,
    /// they lose their thread's name.
    tasks: usize,
    rows: usize,
}

impl Allowance {
    /// `share` is the service's part of the rollup, from 0 to 1.
    pub fn for_share(share: f32) -> Self {
        let part = |whole: f32, least: usize, most| ((whole * share) as usize).clamp(least, most);
        Self {
            stacks: part(160e3, 512, 1 << 16),
            lines: part(48e3, 128, 1 << 15),
            tasks: part(8e3, 16, 1 << 11),
            rows: part(200e3, 2048, 1 << 17),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct TaskSize {
    pub weight: f32,
    pub rows: usize,
}

fn blurred(value: &Value) -> Value {
    if *value == Value::Absent { Value::Absent } else { Value::OTHER.into() }
}

fn without_pid(task: &Task) -> Task {
    Task { pid: blurred(&task.pid), ..task.clone() }
}

fn without_thread(task: &Task) -> Task {
    Task { comm: blurred(&task.comm), ..without_pid(task) }
}

/// The task that each one is to count as.
pub fn fold_tasks(
    sizes: &IndexMap<TaskId, TaskSize, Hasher>,
    tasks: &mut Tasks,
    allowance: Allowance,
) -> HashMap<TaskId, TaskId> {
    let mut targets: HashMap<_, _> = sizes.keys().map(|&task| (task, task)).collect();
    for (times, blur) in [(1, without_pid as fn(&Task) -> Task), (2, without_thread)] {
        // Tasks that have been merged mostly run the same functions.
        let mut merged = IndexMap::<TaskId, TaskSize, Hasher>::default();
        for (task, size) in sizes {
            let sum = merged.entry(targets[task]).or_default();
            *sum = TaskSize { weight: sum.weight + size.weight, rows: sum.rows.max(size.rows) };
        }
        merged.sort_by(|_, a, _, b| b.weight.total_cmp(&a.weight));

        let (mut rows, mut light) = (0, IndexMap::<Task, Vec<TaskId>, Hasher>::default());
        for (rank, (&task, size)) in merged.iter().enumerate() {
            rows += size.rows;
            if rank >= times * allowance.tasks || rows > times * allowance.rows {
                light.entry(blur(tasks.task(task))).or_default().push(task);
            }
        }
        // One that would merge with no other may as well stay as it is.
        let mut moves = HashMap::new();
        for (task, members) in light.into_iter().filter(|(_, members)| members.len() > 1) {
            let target = tasks.add_task(task);
            moves.extend(members.into_iter().map(|member| (member, target)));
        }
        targets.values_mut().for_each(|it| *it = moves.get(it).copied().unwrap_or(*it));
    }
    targets
}

fn only(series: &Labels, kept: &[&str]) -> Labels {
    let known = series.iter().filter(|(key, _)| kept.contains(&key.as_ref())).cloned();
    known.chain([(Key::CGROUP, Value::OTHER.into())]).collect()
}

/// The labels that light series are to have instead of their own.
pub fn fold_series(mut weights: IndexMap<Labels, f32, Hasher>) -> HashMap<Labels, Labels> {
    weights.sort_by(|_, a, _, b| b.total_cmp(a));
    let light = weights.get_range(MAX_SERIES..).unwrap_or_default();
    let mut services = IndexMap::<Labels, f32, Hasher>::default();
    for (series, weight) in light {
        *services.entry(only(series, &LASTING_LABELS)).or_default() += weight;
    }
    services.sort_by(|_, a, _, b| b.total_cmp(a));
    services.truncate(MAX_FOLDED_SERIES);
    let fold = |series: &Labels| {
        let service = services.get_key_value(&only(series, &LASTING_LABELS));
        (series.clone(), service.map_or_else(|| only(series, &[]), |(labels, _)| labels.clone()))
    };
    light.keys().map(fold).collect()
}
