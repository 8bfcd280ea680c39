//! Whose samples are. A series is a cgroup and a program with their labels, and a task is a
//! series's process and thread name.

use cgperf_profile::{Key, Labels, Value};
use indexmap::IndexSet;
use prost::Message;

use crate::Hasher;
use crate::ids::{Id, SeriesId, TaskId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub series: SeriesId,
    /// Each of these may be absent, or `[other]`.
    pub comm: Value,
    pub pid: Value,
}

impl Task {
    /// For what is known only of the series as a whole.
    pub fn whole(series: SeriesId) -> Self {
        Self { series, comm: Value::Absent, pid: Value::Absent }
    }
}

pub fn is_other(value: &Value) -> bool {
    matches!(value, Value::Text(text) if **text == *Value::OTHER)
}

/// A series's service, or its cgroup where it has none. A rollup has a block for each.
pub fn owner_of(series: &Labels) -> Labels {
    let key = if series.get(&Key::SERVICE).is_some() { Key::SERVICE } else { Key::CGROUP };
    series.iter().filter(|(known, _)| *known == key).cloned().collect()
}

/// It stands for several cgroups, and has only the labels that they shared.
pub fn is_folded(series: &Labels) -> bool {
    series.get(&Key::CGROUP).is_some_and(is_other)
}

#[derive(Default)]
pub struct Tasks {
    pub series: IndexSet<Labels, Hasher>,
    pub tasks: IndexSet<Task, Hasher>,
}

impl Tasks {
    pub fn task(&self, id: TaskId) -> &Task {
        &self.tasks[id.index()]
    }

    pub fn labels(&self, id: SeriesId) -> &Labels {
        &self.series[id.index()]
    }

    pub fn add_series(&mut self, labels: &Labels) -> SeriesId {
        Id::at(self.series.insert_full(labels.clone()).0)
    }

    pub fn add_task(&mut self, task: Task) -> TaskId {
        Id::at(self.tasks.insert_full(task).0)
    }

    /// From all of a task's labels.
    pub fn add(&mut self, labels: &Labels) -> TaskId {
        let of_series = labels.iter().filter(|(key, _)| ![Key::COMM, Key::PID].contains(key));
        let series = self.add_series(&of_series.cloned().collect());
        let value = |key| labels.get(&key).cloned().unwrap_or(Value::Absent);
        self.add_task(Task { series, comm: value(Key::COMM), pid: value(Key::PID) })
    }

    /// Undoes [`Self::add`].
    pub fn all_labels(&self, id: TaskId) -> Labels {
        let Task { series, comm, pid } = self.task(id);
        let own = [(Key::COMM, comm.clone()), (Key::PID, pid.clone())];
        let known = own.into_iter().filter(|(_, value)| *value != Value::Absent);
        self.labels(*series).iter().cloned().chain(known).collect()
    }

    pub fn lengths(&self) -> TaskLengths {
        TaskLengths { series: self.series.len(), tasks: self.tasks.len() }
    }

    pub fn bytes(&self) -> usize {
        1024 * self.series.len() + 128 * self.tasks.len()
    }

    pub fn stored_since(&self, before: TaskLengths) -> StoredTasks {
        let series = |labels: &Labels| {
            let texts = labels.iter().flat_map(|(key, value)| [key.to_string(), value.to_string()]);
            StoredSeries { labels: texts.collect() }
        };
        let task = |task: &Task| StoredTask {
            series: task.series.number(),
            comm: (task.comm != Value::Absent).then(|| task.comm.to_string()),
            pid: if let Value::Number(pid) = task.pid { Some(pid) } else { None },
            has_other_pids: is_other(&task.pid),
        };
        StoredTasks {
            series: self.series[before.series..].iter().map(series).collect(),
            tasks: self.tasks[before.tasks..].iter().map(task).collect(),
        }
    }

    /// `None` if they contradict themselves.
    pub fn extend(&mut self, stored: StoredTasks) -> Option<()> {
        for series in stored.series {
            let (mut texts, mut labels) = (series.labels.into_iter(), Vec::new());
            while let (Some(key), Some(value)) = (texts.next(), texts.next()) {
                labels.push((Key::new(key), Value::Text(value.into())));
            }
            self.series.insert(labels.into_iter().collect()).then_some(())?;
        }
        for task in stored.tasks {
            let task = Task {
                series: Id::checked(task.series, self.series.len())?,
                comm: task.comm.map_or(Value::Absent, |comm| Value::Text(comm.into())),
                pid: match task.pid {
                    Some(pid) => Value::Number(pid),
                    None if task.has_other_pids => Value::OTHER.into(),
                    None => Value::Absent,
                },
            };
            self.tasks.insert(task).then_some(())?;
        }
        Some(())
    }
}

#[derive(Clone, Copy, Default)]
pub struct TaskLengths {
    series: usize,
    tasks: usize,
}

#[derive(Clone, Message)]
pub struct StoredTasks {
    #[prost(message, repeated, tag = "1")]
    series: Vec<StoredSeries>,
    #[prost(message, repeated, tag = "2")]
    tasks: Vec<StoredTask>,
}

#[derive(Clone, Message)]
struct StoredSeries {
    /// Names and values, by turns.
    #[prost(string, repeated, tag = "1")]
    labels: Vec<String>,
}

#[derive(Clone, Message)]
struct StoredTask {
    #[prost(uint64, tag = "1")]
    series: u64,
    #[prost(string, optional, tag = "2")]
    comm: Option<String>,
    #[prost(uint64, optional, tag = "3")]
    pid: Option<u64>,
    /// It stands for several processes.
    #[prost(bool, tag = "4")]
    has_other_pids: bool,
}
