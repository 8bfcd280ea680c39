//! Named samples as one message.

use std::sync::Arc;

use cgperf_profile::Value;
use cgperf_proto as api;
use cgperf_record::{Branch, DataSource, Registers, SampleFields as F, spe};
use hashbrown::HashMap;

use super::code::CodeEncoder;
use cgperf_pipeline::Schema;
use cgperf_pipeline::{NamedSample, NamedTask, Resolver, field_value};

#[derive(Default)]
pub struct BatchEncoder {
    code: CodeEncoder,
    batch: api::SampleBatch,
    /// By address, which the value keeps from being reused.
    tasks: HashMap<usize, (u32, Arc<NamedTask>)>,
}

impl BatchEncoder {
    pub fn bytes(&self) -> usize {
        self.code.bytes
    }

    pub fn samples(&self) -> u64 {
        self.batch.samples.len() as u64
    }

    pub fn finish(self, schema: &Schema) -> api::SampleBatch {
        let events = schema.events.iter().map(|event| event.name.to_string()).collect();
        api::SampleBatch { events, code: Some(self.code.tables), ..self.batch }
    }

    fn task(&mut self, task: &Arc<NamedTask>) -> u32 {
        let add = || {
            let cgroup = task.cgroup.as_ref().map(ToString::to_string);
            self.code.bytes +=
                size_of::<api::Task>() + task.comm.len() + cgroup.as_ref().map_or(0, String::len);
            let (pid, tid) = (task.pid.map(|pid| pid.0), task.tid.map(|tid| tid.0));
            let (comm, wait_kind) = (task.comm.to_string(), task.labels.wait_kind());
            let wait_kind = wait_kind.map(|kind| kind.name().to_owned());
            self.batch.tasks.push(api::Task { pid, tid, comm, cgroup, wait_kind });
            (self.batch.tasks.len() as u32 - 1, task.clone())
        };
        self.tasks.entry(Arc::as_ptr(task).addr()).or_insert_with(add).0
    }

    pub fn add(&mut self, named: &NamedSample<'_>, schema: &Schema, resolver: &mut Resolver) {
        let (sample, layout) = (named.sample, named.layout);
        let has_detail = layout.has_detail()
            || sample.raw.is_some()
            || layout.kept_fields().intersects(F::BRANCH_STACK | F::STACK_USER | F::ID);
        let count = |&cgperf_pipeline::Count { event, value }| api::Count {
            event: event as u32,
            value,
            saturated: false,
        };
        // A spool has no other way to say that the counts are not known.
        let is_known = named.counters.iter().any(|count| count.value != 0);
        let encoded = api::Sample {
            event: named.event as u32,
            time: sample.exact_time().map(|time| time.0),
            task: self.task(named.task),
            cpu: sample.cpu.map(|cpu| cpu.0),
            ip: sample.ip.map(|ip| ip.0),
            period: sample.period,
            stack: self.code.stack(named.stack),
            counters: if is_known {
                named.counters.iter().map(count).collect()
            } else {
                Vec::new()
            },
            detail: has_detail.then(|| Box::new(self.detail(named, schema, resolver))),
        };
        self.code.bytes += size_of::<api::Sample>() + size_of_val(&encoded.counters[..]);
        self.batch.samples.push(encoded);
    }

    fn field(&mut self, name: String, value: &Value) -> api::Field {
        self.code.bytes += size_of::<String>() + name.len();
        api::Field { name, value: Some(self.code.cell(value)) }
    }

    fn registers(&mut self, registers: Option<Registers<'_>>, schema: &Schema) -> Vec<api::Field> {
        let values = registers.into_iter().flat_map(Registers::iter);
        values
            .map(|(number, value)| {
                self.field(schema.registers().name(number), &Value::Address(value))
            })
            .collect()
    }

    fn detail(
        &mut self,
        named: &NamedSample<'_>,
        schema: &Schema,
        resolver: &mut Resolver,
    ) -> api::SampleDetail {
        let (sample, format) = (named.sample, schema.events[named.event].tracepoint.as_ref());
        let fields = format.iter().flat_map(|format| &format.fields);
        let payload =
            fields.filter_map(|field| Some((field, field_value(field.read(sample.raw?)?))));
        let variable = named.data.variable.as_ref();
        let texts =
            named.data.mapping.iter().chain(variable.map(|(name, _)| name)).map(|text| text.len());
        let copies = sample.user_stack.iter().chain(&sample.raw).map(|bytes| bytes.len());
        self.code.bytes += size_of::<api::SampleDetail>() + texts.chain(copies).sum::<usize>();
        api::SampleDetail {
            addr: sample.address.map(|address| address.0),
            data_dso: named.data.mapping.as_deref().map(str::to_owned),
            data_symbol: variable.map(|(name, _)| name.to_string()),
            data_symbol_offset: variable.map(|(_, inside)| *inside),
            phys_addr: sample.physical_address,
            data_page_size: sample.data_page_size,
            code_page_size: sample.code_page_size,
            weight: sample.weights().into_iter().map_while(|part| part).collect(),
            spe: sample.spe.map(|facts| Box::new(self.spe(facts, sample.latencies()))),
            data_src: sample.data_source.map(data_source),
            transaction: sample.transaction,
            user_regs: self.registers(sample.user_registers, schema),
            intr_regs: self.registers(sample.interrupt_registers, schema),
            user_stack: sample.user_stack.map(<[u8]>::to_vec),
            fields: payload.map(|(field, value)| self.field(field.name.clone(), &value)).collect(),
            raw: sample.raw.filter(|_| format.is_none()).map(<[u8]>::to_vec),
            branches: sample.branches.map(|stack| api::BranchStack {
                entries: stack.iter().map(|branch| self.branch(branch, named, resolver)).collect(),
                hw_idx: stack.hardware_index,
            }),
            id: sample.id.filter(|_| named.layout.attr.fields.contains(F::ID)).map(|id| id.0),
        }
    }

    fn spe(&mut self, facts: spe::Facts<'_>, latencies: [Option<u64>; 3]) -> api::SpeDetail {
        let mut names =
            facts.operation().into_iter().flat_map(spe::Operation::names).map(str::to_owned);
        let [total_latency, issue_latency, translation_latency] =
            latencies.map(|cycles| cycles.map(|cycles| cycles as u32));
        self.code.bytes +=
            size_of::<api::SpeDetail>() + 48 * (2 + facts.events().count_ones() as usize);
        api::SpeDetail {
            operation: names.next(),
            subclass: names.collect(),
            vector_bits: facts.operation().and_then(spe::Operation::vector_bits),
            events: spe::event_names(facts.events()).collect(),
            total_latency,
            issue_latency,
            translation_latency,
            target: facts.target().map(|target| target.0),
            source: facts.source(),
        }
    }

    fn branch(
        &mut self,
        branch: Branch,
        named: &NamedSample<'_>,
        resolver: &mut Resolver,
    ) -> api::Branch {
        let mut end =
            |address| self.code.frame(&resolver.branch_end(named.image, address, named.time));
        let (from_frame, to_frame) = (end(branch.from), end(branch.to));
        let counters = branch.counters.zip(named.layout.branch_counters.as_ref()).into_iter();
        let counters =
            counters.flat_map(|(word, (packing, slots))| slots.iter().zip(packing.unpack(word)));
        let counters: Vec<_> = counters
            .map(|(&event, (value, saturated))| api::Count {
                event: event as u32,
                value,
                saturated,
            })
            .collect();
        self.code.bytes += size_of::<api::Branch>() + size_of_val(&counters[..]);
        api::Branch {
            from: branch.from.0,
            to: branch.to.0,
            from_frame,
            to_frame,
            mispredicted: branch.mispredicted(),
            cycles: branch.cycles().map(u32::from),
            r#type: branch.kind().map(str::to_owned),
            speculation: branch.speculation().map(str::to_owned),
            privilege: branch.privilege().map(str::to_owned),
            in_transaction: branch.in_transaction(),
            abort: branch.aborted(),
            counters,
        }
    }
}

fn data_source(source: DataSource) -> api::DataSource {
    api::DataSource {
        raw: source.0,
        op: source.operation(),
        lvl: source.level(),
        snoop: source.snoop(),
        dtlb: source.tlb(),
        lock: source.lock(),
        blk: source.blocked(),
        hops: source.hops().to_owned(),
    }
}
