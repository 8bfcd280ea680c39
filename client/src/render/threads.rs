//! A dump of threads, with those that have equal stacks grouped.

use std::collections::BTreeMap;
use std::io;

use cgperf_profile::{Frame, Row, Stack, Table, Value, WaitKind, printable};
use serde::{Serialize, Serializer};

use super::rows::frame_json;

const NAMED_IN_A_GROUP: usize = 8;

#[derive(Serialize)]
pub struct Thread {
    pid: u64,
    tid: u64,
    comm: String,
    cgroup: String,
    /// `None` for one that is running.
    #[serde(skip_serializing_if = "Option::is_none")]
    wait_kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<u64>,
    /// The lowest tid of the cycle that it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    deadlock: Option<u64>,
    #[serde(serialize_with = "write_stack")]
    stack: Stack,
}

fn write_stack<S: Serializer>(stack: &Stack, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(stack.frames().iter().map(|frame| frame_json(frame)))
}

/// All that the threads of a group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness<'a> {
    wait_kind: Option<&'a str>,
    waits_for: Option<u64>,
    frames: Vec<String>,
}

fn describe_frame(frame: &Frame) -> String {
    match frame.source.as_ref().filter(|source| source.line > 0) {
        Some(source) => format!("{} ({}:{})", frame.name, source.file, source.line),
        None if frame.is_placeholder() || frame.is_unnamed() => frame.name.to_string(),
        None => format!("{} ({})", frame.name, frame.dso.file_name()),
    }
}

impl Thread {
    fn of(table: &Table, row: &Row) -> Option<Self> {
        let cell = |name: &str| {
            let cell = row.cells.get(table.keys.iter().position(|key| key.as_ref() == name)?);
            cell.filter(|cell| **cell != Value::Absent)
        };
        let number =
            |name| if let Some(&Value::Number(number)) = cell(name) { Some(number) } else { None };
        let text = |name| cell(name).map(Value::to_string);
        let Some(Value::Stack(stack)) = cell("stack") else { return None };
        Some(Self {
            pid: number("pid")?,
            tid: number("tid")?,
            comm: text("comm")?,
            cgroup: text("cgroup").unwrap_or_default(),
            wait_kind: text("wait_kind"),
            waits_for: number("waits_for"),
            deadlock: number("deadlock"),
            stack: stack.clone(),
        })
    }

    fn kind(&self) -> Option<WaitKind> {
        WaitKind::from_name(self.wait_kind.as_ref()?)
    }

    fn name(&self) -> String {
        format!("{} {}", self.tid, self.comm)
    }

    /// The kernel's frames are shown where they say more than the kind does.
    fn likeness(&self) -> Likeness<'_> {
        let shows_kernel =
            matches!(self.kind(), Some(WaitKind::Disk | WaitKind::Memory | WaitKind::Other));
        let has_user = self.stack.frames().iter().any(|frame| !frame.is_kernel());
        let shown =
            self.stack.frames().iter().filter(|it| shows_kernel || !has_user || !it.is_kernel());
        let frames = shown.map(|frame| describe_frame(frame)).collect();
        Likeness { wait_kind: self.wait_kind.as_deref(), waits_for: self.waits_for, frames }
    }
}

#[derive(Serialize)]
pub struct Dump {
    pub threads: Vec<Thread>,
    pub notes: Vec<String>,
}

impl Dump {
    pub fn new(table: &Table, notes: Vec<String>) -> Self {
        Self {
            threads: table.rows.iter().filter_map(|row| Thread::of(table, row)).collect(),
            notes,
        }
    }

    fn name_of(&self, tid: u64) -> String {
        self.threads.iter().find(|it| it.tid == tid).map_or_else(|| tid.to_string(), Thread::name)
    }

    fn deadlocks(&self) -> impl Iterator<Item = String> {
        let holder_of = |tid: &u64| self.threads.iter().find(|it| it.tid == *tid)?.waits_for;
        self.threads.iter().filter(|it| it.deadlock == Some(it.tid)).map(move |first| {
            let others = std::iter::successors(first.waits_for, holder_of).take(self.threads.len());
            let cycle = others.take_while(|&tid| tid != first.tid).chain([first.tid]);
            let holders: Vec<_> = cycle.map(|tid| self.name_of(tid)).collect();
            format!(
                "A deadlock: {} waits for {}.",
                first.name(),
                holders.join(", which waits for ")
            )
        })
    }

    fn heading(&self, likeness: &Likeness<'_>, members: &[&Thread]) -> String {
        let mut names: Vec<_> = members.iter().take(NAMED_IN_A_GROUP).map(|it| it.name()).collect();
        names.extend(
            (members.len() > names.len())
                .then(|| format!("and {} more", members.len() - names.len())),
        );
        let holder = likeness
            .waits_for
            .map_or(String::new(), |tid| format!(" held by {}", self.name_of(tid)));
        let threads = if members.len() == 1 { "thread" } else { "threads" };
        let kind = likeness.wait_kind.unwrap_or("running");
        format!("{} {threads}, {kind}{holder}: {}", members.len(), names.join(", "))
    }

    pub fn print(&self) -> io::Result<()> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.threads
            .iter()
            .for_each(|thread| groups.entry(thread.likeness()).or_default().push(thread));
        let holders: Vec<_> = groups.keys().filter_map(|likeness| likeness.waits_for).collect();
        let mut groups: Vec<_> = groups.into_iter().collect();
        // Those that hold others up come first, and those without work last.
        groups.sort_by_cached_key(|(likeness, members)| {
            let is_holder = members.iter().any(|it| holders.contains(&it.tid));
            let is_idle = members[0].kind() == Some(WaitKind::Idle);
            (!is_holder, likeness.waits_for.is_none(), is_idle, std::cmp::Reverse(members.len()))
        });
        let mut lines: Vec<_> = self.deadlocks().flat_map(|line| [line, String::new()]).collect();
        for (likeness, members) in &groups {
            lines.push(self.heading(likeness, members));
            lines.extend(likeness.frames.iter().map(|frame| format!("    {frame}")));
            lines.push(String::new());
        }
        lines.push(format!("{} threads", super::count(self.threads.len() as u64)));
        lines.iter().chain(&self.notes).try_for_each(|line| super::print(printable(line)))
    }
}
