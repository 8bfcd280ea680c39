//! The rarer fields of a sample, as keys to group by.

use cgperf_profile::{Key, Labels, Value};
use cgperf_record::tracepoint::FieldValue;
use cgperf_record::{Registers, Sample, SampleFields as F};

use crate::schema::{EventLayout, Schema};

const CODE_PAGE_SIZE: Key = Key::fixed("code_page_size");
const TRANSACTION: Key = Key::fixed("txn");
/// Names that a tracepoint's field cannot have for itself.
const RESERVED: &str = "function line instruction dso stack leaf frame_kind pid tid comm cpu cgroup event branch \
                        block time host samples values total ratios";

pub const MAX_CACHED_DETAILS: usize = 1 << 14;

/// The keys of one layout's samples, in the order of [`Self::labels`].
#[derive(Clone)]
pub struct DetailKeys {
    /// Those that the profile keeps apart from its rows.
    of_accesses: Vec<Key>,
    fixed: Vec<(Key, usize)>,
    user_registers: Vec<Key>,
    interrupt_registers: Vec<Key>,
    fields: Vec<Key>,
    /// For samples that were summed without a look at their fields.
    pub unseen: Labels,
    /// Equal labels are then one allocation, and compare at once.
    known: hashbrown::HashMap<DetailWords, Labels>,
}

/// What the values of a key give away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    Names,
    /// Where a program's data lies.
    VirtualAddresses,
    /// Registers, physical addresses and tracepoints' payloads, which can hold anything.
    RawData,
}

impl Schema {
    pub fn exposure_of(&self, key: &Key) -> Exposure {
        let name = key.as_ref();
        let mut formats = self.events.iter().flat_map(|event| &event.tracepoint);
        let is_payload = !is_reserved(name)
            && formats.any(|format| format.fields.iter().any(|field| field.name == name));
        let prefixes = ["field_", "phys_", "user_", "intr_"];
        if is_payload || prefixes.iter().any(|prefix| name.starts_with(prefix)) {
            Exposure::RawData
        } else if *key.source() == Key::ADDRESS && *key != Key::CACHE_LINE_OFFSET {
            Exposure::VirtualAddresses
        } else {
            Exposure::Names
        }
    }
}

fn is_reserved(name: &str) -> bool {
    RESERVED.split(' ').any(|reserved| reserved == name)
}

/// The flag without which a session lacks the key.
pub fn flag_for(key: &str) -> Option<&'static str> {
    Some(match key {
        "addr" | "page" | "cacheline" | "cacheline_offset" | "data_dso" | "data_symbol"
        | "data_src" => "-d",
        _ if key.starts_with("mem_") => "-d",
        _ if key.starts_with("spe_") => "--preset spe",
        "phys_addr" | "phys_page" | "phys_cacheline" | "numa_node" => "--phys-data",
        "data_page_size" => "--data-page-size",
        "code_page_size" => "--code-page-size",
        "weight" | "weight2" | "weight3" => "-W",
        "wait_kind" | "holder" => "--preset waits",
        "txn" => "--transaction",
        "branch" => "-b",
        "block" => "-b, which records every taken branch",
        _ => return None,
    })
}

pub fn field_value(value: FieldValue<'_>) -> Value {
    match value {
        FieldValue::Unsigned(number) => Value::Number(number),
        FieldValue::Signed(number) => Value::Signed(number),
        FieldValue::Pointer(address) => Value::Address(address),
        FieldValue::Text(text) => Value::Text(String::from_utf8_lossy(text).into()),
        FieldValue::Bytes(bytes) => Value::Text(hex::encode(bytes).into()),
    }
}

pub type DetailWords = [Option<u64>; 6];

pub fn words_of(sample: &Sample<'_>) -> DetailWords {
    let (operation, source) =
        (sample.spe.and_then(|spe| spe.operation()), sample.data_source.map(|source| source.0));
    [
        sample.data_page_size,
        sample.code_page_size,
        source,
        sample.transaction,
        operation.map(|it| it.traits()),
        sample.spe.map(|spe| spe.events()),
    ]
}

impl DetailKeys {
    pub fn new(schema: &Schema, layout: &EventLayout) -> Self {
        let attr = &layout.kept_attr();
        let [weight, second, third] = Key::WEIGHTS;
        let has = |fields| attr.fields.intersects(fields);
        let of_accesses = [
            (has(F::ADDR), Key::ADDRESS),
            (has(F::ADDR), Key::DATA_DSO),
            (has(F::ADDR), Key::DATA_SYMBOL),
            (has(F::PHYS_ADDR), Key::PHYSICAL_ADDRESS),
            (has(F::PHYS_ADDR) && !schema.nodes.is_empty(), Key::NUMA_NODE),
            (layout.has_weights(), weight),
            (has(F::WEIGHT_STRUCT), second),
            (has(F::WEIGHT_STRUCT), third),
        ];
        let of_accesses: Vec<_> =
            of_accesses.into_iter().filter_map(|(sampled, key)| sampled.then_some(key)).collect();
        let fixed = [
            (has(F::DATA_PAGE_SIZE), Key::DATA_PAGE_SIZE),
            (has(F::CODE_PAGE_SIZE), CODE_PAGE_SIZE),
            (has(F::DATA_SRC), Key::DATA_SOURCE),
            (has(F::TRANSACTION), TRANSACTION),
            (layout.is_spe(), Key::SPE_OPERATION_BITS),
            (layout.is_spe(), Key::SPE_EVENT_BITS),
        ];
        let fixed: Vec<_> = fixed
            .into_iter()
            .zip(0..)
            .filter_map(|((sampled, key), word)| sampled.then_some((key, word)))
            .collect();
        let registers = |field, mask, prefix| {
            let named = schema.registers().named(mask).filter(|_| attr.fields.contains(field));
            named.map(|(name, _)| Key::new(format!("{prefix}_{name}"))).collect()
        };
        let is_taken = |name: &str| {
            let mut sampled = fixed
                .iter()
                .map(|(key, _)| key)
                .chain(&of_accesses)
                .flat_map(|key| [vec![key.clone()], key.derived()].concat());
            is_reserved(name) || sampled.any(|key| key.as_ref() == name)
        };
        let format = layout
            .event
            .and_then(|event| schema.events[event].tracepoint.as_ref())
            .filter(|_| layout.is_tracepoint);
        let fields = format.iter().flat_map(|format| &format.fields).map(|field| {
            match is_taken(&field.name) {
                true => Key::new(format!("field_{}", field.name)),
                false => Key::new(&field.name),
            }
        });
        let mut keys = Self {
            user_registers: registers(F::REGS_USER, attr.user_registers, "user"),
            interrupt_registers: registers(F::REGS_INTR, attr.interrupt_registers, "intr"),
            fields: fields.collect(),
            unseen: Labels::default(),
            known: Default::default(),
            fixed,
            of_accesses,
        };
        keys.unseen = keys.stored().map(|key| (key.clone(), Value::OTHER.into())).collect();
        keys
    }

    fn stored(&self) -> impl Iterator<Item = &Key> {
        self.fixed
            .iter()
            .map(|(key, _)| key)
            .chain(&self.user_registers)
            .chain(&self.interrupt_registers)
            .chain(&self.fields)
    }

    pub fn all(&self) -> impl Iterator<Item = Key> {
        let sources = self.of_accesses.iter().chain(self.fixed.iter().map(|(key, _)| key));
        self.of_accesses.iter().chain(self.stored()).cloned().chain(sources.flat_map(Key::derived))
    }

    /// Whether samples with equal [`DetailWords`] have equal labels.
    pub fn is_told_by_words(&self) -> bool {
        self.stored().count() == self.fixed.len()
    }

    pub fn labels(
        &mut self,
        sample: &Sample<'_>,
        payload: impl Iterator<Item = Option<Value>>,
    ) -> Labels {
        let words = words_of(sample);
        self.known.get(&words).cloned().unwrap_or_else(|| {
            let labels = self.read(sample, payload);
            let is_kept = self.is_told_by_words() && self.known.len() < MAX_CACHED_DETAILS;
            self.known.extend(is_kept.then(|| (words, labels.clone())));
            labels
        })
    }

    fn read(&self, sample: &Sample<'_>, payload: impl Iterator<Item = Option<Value>>) -> Labels {
        let words = words_of(sample);
        let fixed = self.fixed.iter().map(|(key, word)| {
            (
                key,
                words[*word].map_or(
                    Value::Absent,
                    if *key == TRANSACTION { Value::Address } else { Value::Number },
                ),
            )
        });
        fn values(registers: Option<Registers<'_>>) -> impl Iterator<Item = Value> {
            registers.into_iter().flat_map(Registers::iter).map(|(_, value)| Value::Address(value))
        }
        let user = self.user_registers.iter().zip(values(sample.user_registers));
        let interrupted = self.interrupt_registers.iter().zip(values(sample.interrupt_registers));
        let fields = self.fields.iter().zip(payload.map(|value| value.unwrap_or(Value::Absent)));
        fixed
            .chain(user)
            .chain(interrupted)
            .chain(fields)
            .map(|(key, value)| (key.clone(), value))
            .collect()
    }
}
