//! Which of a file's tasks a request is about.

use cgperf_profile::{Key, Labels, Value};

use super::Request;
use crate::Selector;
use crate::ids::{Memo, SeriesId, TaskId};
use crate::tasks::{Task, Tasks, is_folded, is_other};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Rejected,
    /// It depends on a label that the task has lost.
    Unknown,
    Selected,
}

impl From<Option<bool>> for Verdict {
    fn from(passes: Option<bool>) -> Self {
        passes.map_or(Self::Unknown, |it| if it { Self::Selected } else { Self::Rejected })
    }
}

pub struct Chooser {
    of_series: Selector,
    of_comm: Selector,
    process: Option<u32>,
    /// The present file's.
    has_pids: bool,
    series: Memo<SeriesId, Verdict>,
    tasks: Memo<TaskId, Verdict>,
}

impl Chooser {
    pub fn new(request: &Request) -> Self {
        let mut of_series = request.selector.clone();
        Self {
            of_comm: of_series.split_off(Key::COMM.as_ref()),
            of_series,
            process: request.process,
            has_pids: true,
            series: Memo::default(),
            tasks: Memo::default(),
        }
    }

    pub fn begin_file(&mut self, has_pids: bool) {
        self.has_pids = has_pids;
        self.series.clear();
        self.tasks.clear();
    }

    /// Whatever its threads are.
    pub fn of_labels(&self, labels: &Labels) -> Verdict {
        match is_folded(labels) {
            true => self.of_series.matches_folded(labels).into(),
            false => Some(self.of_series.matches(labels)).into(),
        }
    }

    pub fn series(&mut self, tasks: &Tasks, id: SeriesId) -> Verdict {
        self.series.get(id).unwrap_or_else(|| self.series.set(id, self.of_labels(tasks.labels(id))))
    }

    fn of_thread(&self, Task { comm, pid, .. }: &Task) -> Verdict {
        let by_name = match comm {
            _ if self.of_comm.is_everything() => Some(true),
            comm if is_other(comm) => None,
            comm => Some(self.of_comm.matches(&[(Key::COMM, comm.clone())].into_iter().collect())),
        };
        let by_pid = match (self.process, pid) {
            (None, _) => Some(true),
            (Some(wanted), Value::Number(pid)) => Some(*pid == u64::from(wanted)),
            (_, Value::Absent) if self.has_pids => Some(false),
            _ => None,
        };
        Verdict::from(by_name).min(by_pid.into())
    }

    #[inline]
    pub fn task(&mut self, tasks: &Tasks, id: TaskId) -> Verdict {
        self.tasks.get(id).unwrap_or_else(|| {
            let task = tasks.task(id);
            let verdict = self.series(tasks, task.series).min(self.of_thread(task));
            self.tasks.set(id, verdict)
        })
    }
}

/// The values that a task has for the request's keys.
pub fn cells_of(request: &Request, tasks: &Tasks, id: TaskId) -> Labels {
    let (task, mut cells) = (tasks.task(id), Vec::new());
    let series = tasks.labels(task.series);
    if request.is_by_all_labels {
        cells.extend(series.iter().cloned());
        cells.push((Key::COMM, task.comm.clone()));
    }
    for key in &request.query.keys {
        let value = match series.get(key) {
            _ if *key == Key::COMM => task.comm.clone(),
            _ if *key == Key::PID => task.pid.clone(),
            _ if key.is_of_code() || [Key::EVENT, Key::TIME].contains(key) => continue,
            Some(value) => value.clone(),
            None if is_folded(series) => Value::OTHER.into(),
            None => continue,
        };
        cells.push((key.clone(), value));
    }
    cells.into_iter().filter(|(_, value)| *value != Value::Absent).collect()
}

pub fn has_other(cells: &Labels) -> bool {
    cells.iter().any(|(_, value)| is_other(value))
}
