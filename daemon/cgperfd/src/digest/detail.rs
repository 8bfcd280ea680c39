//! The rarer fields of a sample, as keys to group by.

use cgperf_profile::{Key, Labels, Value};
use cgperf_record::tracepoint::FieldValue;
use cgperf_record::{Registers, Sample, SampleFields as F, Weight};

use super::DataPlace;
use crate::shape::{Shape, Writer};

const DATA_DSO: Key = Key::fixed("data_dso");
const DATA_SYMBOL: Key = Key::fixed("data_symbol");
const CODE_PAGE_SIZE: Key = Key::fixed("code_page_size");
const TRANSACTION: Key = Key::fixed("txn");
const WEIGHTS: [Key; 3] = [Key::fixed("weight"), Key::fixed("weight2"), Key::fixed("weight3")];

/// Names that a tracepoint's field cannot have for itself.
const RESERVED: &str = "function line dso stack pid tid comm cpu cgroup event branch block samples values total ratios";

/// The keys of one writer's samples, in the order of [`Self::labels`].
pub struct DetailKeys {
    fixed: Vec<Key>,
    user_registers: Vec<Key>,
    interrupt_registers: Vec<Key>,
    fields: Vec<Key>,
    /// For samples that were summed without a look at their fields.
    pub unseen: Labels,
}

/// The flag without which a session lacks the key.
pub fn flag_for(key: &str) -> Option<&'static str> {
    Some(match key {
        "addr" | "page" | "data_dso" | "data_symbol" | "data_src" => "-d",
        _ if key.starts_with("mem_") => "-d",
        "phys_addr" | "phys_page" => "--phys-data",
        "data_page_size" => "--data-page-size",
        "code_page_size" => "--code-page-size",
        "weight" | "weight2" | "weight3" => "-W",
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

impl DetailKeys {
    pub fn new(shape: &Shape, writer: &Writer) -> Self {
        let attr = &writer.attr;
        let [weight, second, third] = WEIGHTS;
        let fixed = [
            (F::ADDR, Key::ADDRESS),
            (F::ADDR, DATA_DSO),
            (F::ADDR, DATA_SYMBOL),
            (F::PHYS_ADDR, Key::PHYSICAL_ADDRESS),
            (F::DATA_PAGE_SIZE, Key::DATA_PAGE_SIZE),
            (F::CODE_PAGE_SIZE, CODE_PAGE_SIZE),
            (F::DATA_SRC, Key::DATA_SOURCE),
            (F::TRANSACTION, TRANSACTION),
            (F::WEIGHT | F::WEIGHT_STRUCT, weight),
            (F::WEIGHT_STRUCT, second),
            (F::WEIGHT_STRUCT, third),
        ];
        let fixed: Vec<_> = fixed
            .into_iter()
            .filter(|(field, _)| attr.fields.intersects(*field))
            .map(|(_, key)| key)
            .collect();
        let registers = |field, mask, prefix| {
            let named = shape.registers().named(mask).filter(|_| attr.fields.contains(field));
            named.map(|(name, _)| Key::new(format!("{prefix}_{name}"))).collect()
        };
        let is_taken = |name: &str| {
            let mut sampled =
                fixed.iter().flat_map(|key| [vec![key.clone()], key.derived()].concat());
            RESERVED.split(' ').any(|reserved| reserved == name)
                || sampled.any(|key| key.as_ref() == name)
        };
        let format = writer
            .event
            .and_then(|event| shape.events[event].tracepoint.as_ref())
            .filter(|_| writer.is_tracepoint);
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
            fixed,
        };
        keys.unseen = keys.stored().map(|key| (key.clone(), Value::OTHER.into())).collect();
        keys
    }

    fn stored(&self) -> impl Iterator<Item = &Key> {
        self.fixed
            .iter()
            .chain(&self.user_registers)
            .chain(&self.interrupt_registers)
            .chain(&self.fields)
    }

    pub fn all(&self) -> impl Iterator<Item = Key> {
        self.stored().cloned().chain(self.fixed.iter().flat_map(Key::derived))
    }

    pub fn labels(
        &self,
        sample: &Sample<'_>,
        data: &DataPlace,
        payload: impl Iterator<Item = Option<Value>>,
    ) -> Labels {
        let text = |text: Option<&cgperf_profile::Text>| {
            text.map_or(Value::Absent, |text| Value::Text(text.clone()))
        };
        let parts = match sample.weight {
            Some(Weight::Parts(_, second, third)) => {
                Some([second, third].map(|part| Value::Number(part.into())))
            }
            _ => None,
        };
        let fixed = [
            sample.address.map(|address| Value::Address(address.0)),
            sample.address.map(|_| text(data.mapping.as_ref())),
            sample.address.map(|_| text(data.variable.as_ref().map(|(name, _)| name))),
            sample.physical_address.map(Value::Address),
            sample.data_page_size.map(Value::Number),
            sample.code_page_size.map(Value::Number),
            sample.data_source.map(|source| Value::Number(source.0)),
            sample.transaction.map(Value::Address),
            sample.weight.map(|weight| Value::Number(weight.first())),
        ];
        let fixed =
            self.fixed.iter().zip(fixed.into_iter().flatten().chain(parts.into_iter().flatten()));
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
