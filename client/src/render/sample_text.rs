//! One line for each sample, for people.

use std::io::{self, Write};

use cgperf_profile::printable;
use cgperf_proto as api;

use crate::wire::Code;

pub struct SampleText<'a> {
    batch: &'a api::SampleBatch,
    code: &'a Code,
    tasks: Vec<String>,
    stacks: Vec<String>,
}

impl<'a> SampleText<'a> {
    pub fn new(batch: &'a api::SampleBatch, code: &'a Code) -> Self {
        let id = |id: Option<u32>| id.map_or("-".into(), |id| id.to_string());
        let task = |task: &api::Task| {
            format!("{} {}/{}", printable(&task.comm), id(task.pid), id(task.tid))
        };
        let stack = |stack: &cgperf_profile::Stack| {
            stack
                .frames()
                .iter()
                .map(|frame| printable(&frame.name))
                .collect::<Vec<_>>()
                .join(" < ")
        };
        Self {
            batch,
            code,
            tasks: batch.tasks.iter().map(task).collect(),
            stacks: code.stacks.iter().map(stack).collect(),
        }
    }

    fn event(&self, index: u32) -> &str {
        self.batch.events.get(index as usize).map_or("", String::as_str)
    }

    fn counters(&self, counters: &[api::Count]) -> impl Iterator<Item = String> {
        counters.iter().map(|count| {
            format!(
                "{}{}{}",
                self.event(count.event),
                if count.saturated { ">=" } else { "=" },
                count.value
            )
        })
    }

    fn branch(&self, branch: &api::Branch) -> String {
        let name =
            |frame: u32| self.code.frames.get(frame as usize).map_or("", |frame| &frame.name);
        let facts = [
            (branch.mispredicted == Some(true)).then(|| "mispredicted".into()),
            branch.cycles.map(|cycles| format!("{cycles}cyc")),
            branch.r#type.clone(),
        ];
        let facts: Vec<_> =
            facts.into_iter().flatten().chain(self.counters(&branch.counters)).collect();
        format!("[{} -> {} {}]", name(branch.from_frame), name(branch.to_frame), facts.join(" "))
    }

    fn detail(&self, detail: &api::SampleDetail) -> Vec<String> {
        let fixed = [
            detail.addr.map(|address| format!("addr={address:#x}")),
            detail
                .data_symbol
                .as_ref()
                .map(|name| format!("data_symbol={name}+{:#x}", detail.data_symbol_offset())),
            detail.data_dso.as_ref().map(|name| format!("data_dso={name}")),
            detail.phys_addr.map(|address| format!("phys_addr={address:#x}")),
            detail.data_page_size.map(|size| format!("data_page_size={size}")),
            detail.code_page_size.map(|size| format!("code_page_size={size}")),
            detail.weight.first().map(|_| format!("weight={:?}", detail.weight)),
            detail
                .data_src
                .as_ref()
                .map(|source| format!("mem_op={} mem_lvl={}", source.op, source.lvl)),
            detail.transaction.map(|flags| format!("txn={flags:#x}")),
            detail.spe.as_ref().map(|spe| {
                format!(
                    "spe_op={} spe_event={}",
                    spe.operation
                        .iter()
                        .chain(&spe.subclass)
                        .cloned()
                        .collect::<Vec<_>>()
                        .join("+"),
                    spe.events.join("+")
                )
            }),
            detail
                .spe
                .as_ref()
                .and_then(|spe| spe.target)
                .map(|target| format!("target={target:#x}")),
        ];
        let fields = detail.fields.iter().chain(&detail.user_regs).chain(&detail.intr_regs);
        let fields = fields.filter_map(|field| {
            Some(format!("{}={}", field.name, self.code.value(field.value.as_ref()?)))
        });
        let branches = detail
            .branches
            .iter()
            .flat_map(|stack| &stack.entries)
            .map(|branch| self.branch(branch));
        fixed.into_iter().flatten().chain(fields).chain(branches).collect()
    }

    pub fn write(&self, sample: &api::Sample, out: &mut impl Write) -> io::Result<()> {
        let (time, task) =
            (sample.time(), self.tasks.get(sample.task as usize).map_or("", String::as_str));
        write!(out, "{}.{:09} {task} ", time / 1_000_000_000, time % 1_000_000_000)?;
        sample.cpu.iter().try_for_each(|cpu| write!(out, "[{cpu:03}] "))?;
        write!(out, "{} {}: ", sample.period.unwrap_or(1), printable(self.event(sample.event)))?;
        let facts = self
            .counters(&sample.counters)
            .chain(sample.detail.iter().flat_map(|detail| self.detail(detail)));
        facts.into_iter().try_for_each(|fact| write!(out, "{} ", printable(&fact)))?;
        writeln!(out, "{}", self.stacks.get(sample.stack as usize).map_or("", String::as_str))
    }
}
