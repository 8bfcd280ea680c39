//! One line of JSON for each sample. What many samples share is rendered once for each batch.

use std::io::{self, Write};

use cgperf_proto as api;
use serde_json::{Map, Value as Json, json};

use super::rows::{frame_json, value_json};
use crate::wire::Code;

/// Writes the members of an object, leaving out those that are absent.
struct Members<'a, W>(&'a mut W);

impl<W: Write> Members<'_, W> {
    fn raw(&mut self, key: &str, json: &str) -> io::Result<()> {
        [",\"", key, "\":", json].iter().try_for_each(|part| self.0.write_all(part.as_bytes()))
    }

    fn number(&mut self, key: &str, number: Option<impl Into<u64>>) -> io::Result<()> {
        number.map_or(Ok(()), |number| self.raw(key, itoa::Buffer::new().format(number.into())))
    }

    fn address(&mut self, key: &str, address: Option<u64>) -> io::Result<()> {
        address.map_or(Ok(()), |address| {
            self.raw(key, "").and_then(|()| write!(self.0, "\"{address:#x}\""))
        })
    }

    fn value(&mut self, key: &str, value: Option<impl serde::Serialize>) -> io::Result<()> {
        value.map_or(Ok(()), |value| {
            self.raw(key, "").and_then(|()| Ok(serde_json::to_writer(&mut *self.0, &value)?))
        })
    }
}

pub struct SampleJson<'a> {
    batch: &'a api::SampleBatch,
    code: &'a Code,
    events: Vec<String>,
    tasks: Vec<Vec<u8>>,
    stacks: Vec<String>,
}

impl<'a> SampleJson<'a> {
    pub fn new(
        batch: &'a api::SampleBatch,
        code: &'a Code,
        host: Option<&str>,
    ) -> io::Result<Self> {
        let task = |task: &api::Task| {
            let mut text = Vec::new();
            let mut members = Members(&mut text);
            members.value("host", host)?;
            members.number("pid", task.pid)?;
            members.number("tid", task.tid)?;
            members.value("comm", Some(&task.comm))?;
            members.value("wait_kind", task.wait_kind.as_ref())?;
            members.value("cgroup", task.cgroup.as_ref()).map(|()| text)
        };
        let frames: std::collections::HashMap<_, _> =
            code.frames.iter().map(|frame| (frame, frame_json(frame).to_string())).collect();
        let stack = |stack: &cgperf_profile::Stack| {
            format!(
                "[{}]",
                stack.frames().iter().map(|frame| &*frames[frame]).collect::<Vec<_>>().join(",")
            )
        };
        Ok(Self {
            events: batch.events.iter().map(|name| json!(name).to_string()).collect(),
            tasks: batch.tasks.iter().map(task).collect::<io::Result<_>>()?,
            stacks: code.stacks.iter().map(stack).collect(),
            batch,
            code,
        })
    }

    fn event(&self, index: u32) -> &str {
        self.events.get(index as usize).map_or("\"\"", String::as_str)
    }

    fn counters(
        &self,
        counters: &[api::Count],
        members: &mut Members<'_, impl Write>,
    ) -> io::Result<()> {
        if counters.is_empty() {
            return Ok(());
        }
        let pairs: Vec<_> = counters
            .iter()
            .map(|count| format!("{}:{}", self.event(count.event), count.value))
            .collect();
        members.raw("counters", &format!("{{{}}}", pairs.join(",")))?;
        let saturated: Vec<_> = counters
            .iter()
            .filter(|count| count.saturated)
            .filter_map(|count| self.batch.events.get(count.event as usize))
            .collect();
        members.value("saturated", Some(saturated).filter(|events| !events.is_empty()))
    }

    pub fn write(&self, sample: &api::Sample, out: &mut impl Write) -> io::Result<()> {
        out.write_all(b"{\"event\":")?;
        out.write_all(self.event(sample.event).as_bytes())?;
        Members(out).number("time", sample.time)?;
        out.write_all(self.tasks.get(sample.task as usize).map_or(&[], Vec::as_slice))?;
        let members = &mut Members(out);
        members.number("cpu", sample.cpu)?;
        members.address("ip", sample.ip)?;
        members.number("period", sample.period)?;
        members
            .raw("stack", self.stacks.get(sample.stack as usize).map_or("[]", String::as_str))?;
        self.counters(&sample.counters, members)?;
        sample.detail.iter().try_for_each(|detail| self.detail(detail, members))?;
        out.write_all(b"}\n")
    }

    fn detail(
        &self,
        detail: &api::SampleDetail,
        members: &mut Members<'_, impl Write>,
    ) -> io::Result<()> {
        members.number("id", detail.id)?;
        members.address("addr", detail.addr)?;
        members.value("data_dso", detail.data_dso.as_ref())?;
        members.value("data_symbol", detail.data_symbol.as_ref())?;
        members.number("data_symbol_offset", detail.data_symbol_offset)?;
        members.address("phys_addr", detail.phys_addr)?;
        members.number("data_page_size", detail.data_page_size)?;
        members.number("code_page_size", detail.code_page_size)?;
        ["weight", "weight2", "weight3"]
            .iter()
            .zip(&detail.weight)
            .try_for_each(|(key, part)| members.number(key, Some(*part)))?;
        let source = |it: &api::DataSource| json!({"raw": format!("{:#x}", it.raw), "op": it.op, "lvl": it.lvl, "snoop": it.snoop, "dtlb": it.dtlb, "lock": it.lock, "blk": it.blk, "hops": it.hops});
        members.value("data_src", detail.data_src.as_ref().map(source))?;
        members.address("txn", detail.transaction)?;
        detail.spe.iter().try_for_each(|spe| Self::spe(spe, members))?;
        for (key, fields) in [
            ("user_regs", &detail.user_regs),
            ("intr_regs", &detail.intr_regs),
            ("fields", &detail.fields),
        ] {
            let named = fields.iter().filter_map(|field| {
                Some((field.name.clone(), value_json(&self.code.value(field.value.as_ref()?))?))
            });
            members.value(
                key,
                Some(named.collect::<Map<String, Json>>()).filter(|fields| !fields.is_empty()),
            )?;
        }
        members.value("user_stack", detail.user_stack.as_ref().map(hex::encode))?;
        members.value("raw", detail.raw.as_ref().map(hex::encode))?;
        let Some(branches) = &detail.branches else { return Ok(()) };
        members.number("hw_idx", branches.hw_idx)?;
        members.raw("branches", "[")?;
        for (index, branch) in branches.entries.iter().enumerate() {
            write!(
                members.0,
                "{}{{\"from\":\"{:#x}\"",
                if index == 0 { "" } else { "," },
                branch.from
            )?;
            self.branch(branch, members)?;
        }
        members.0.write_all(b"]")
    }

    fn spe(spe: &api::SpeDetail, members: &mut Members<'_, impl Write>) -> io::Result<()> {
        members.raw("spe", "{\"events\":")?;
        serde_json::to_writer(&mut *members.0, &spe.events)?;
        members.value("operation", spe.operation.as_ref())?;
        members.value("subclass", spe.operation.as_ref().map(|_| &spe.subclass))?;
        members.number("vector_bits", spe.vector_bits)?;
        members.address("target", spe.target)?;
        members.number("source", spe.source)?;
        let latencies = [
            ("total", spe.total_latency),
            ("issue", spe.issue_latency),
            ("translation", spe.translation_latency),
        ];
        members.value(
            "latency",
            Some(
                latencies
                    .into_iter()
                    .filter_map(|(name, cycles)| Some((name.into(), cycles?.into())))
                    .collect::<Map<String, Json>>(),
            ),
        )?;
        members.0.write_all(b"}")
    }

    fn branch(
        &self,
        branch: &api::Branch,
        members: &mut Members<'_, impl Write>,
    ) -> io::Result<()> {
        members.address("to", Some(branch.to))?;
        for (function, dso, frame) in [
            ("from_function", "from_dso", branch.from_frame),
            ("to_function", "to_dso", branch.to_frame),
        ] {
            let frame = self.code.frames.get(frame as usize);
            members.value(function, frame.map(|frame| &*frame.name))?;
            members.value(dso, frame.map(|frame| &*frame.dso.path))?;
        }
        members.value("mispredicted", branch.mispredicted)?;
        members.number("cycles", branch.cycles)?;
        members.value("type", branch.r#type.as_ref())?;
        members.value("speculation", branch.speculation.as_ref())?;
        members.value("privilege", branch.privilege.as_ref())?;
        members.value("in_transaction", branch.in_transaction.then_some(true))?;
        members.value("abort", branch.abort.then_some(true))?;
        self.counters(&branch.counters, members)?;
        members.0.write_all(b"}")
    }
}
