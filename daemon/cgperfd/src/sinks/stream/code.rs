//! The tables of files, frames and stacks that each message carries for itself.

use std::sync::Arc;

use cgperf_profile::{Dso, Frame, Stack, Value};
use cgperf_proto as api;
use hashbrown::HashMap;

#[derive(Default)]
pub struct CodeEncoder {
    pub tables: api::CodeTables,
    /// About what the tables take in memory, which is more than on the wire.
    pub bytes: usize,
    dsos: HashMap<Dso, u32>,
    frames: HashMap<Arc<Frame>, u32>,
    stacks: HashMap<Stack, u32>,
}

impl CodeEncoder {
    fn dso(&mut self, dso: &Dso) -> u32 {
        if let Some(&index) = self.dsos.get(dso) {
            return index;
        }
        self.bytes += size_of::<api::Dso>() + dso.path.len() + 40;
        self.tables.dsos.push(api::Dso {
            path: dso.path.to_string(),
            build_id: dso.build_id.as_deref().unwrap_or_default().to_owned(),
            layout: dso.layout.map(|at| api::LinkLayout {
                bias: at.bias,
                code_start: at.code_start,
                image_start: at.image_start,
            }),
        });
        *self.dsos.entry(dso.clone()).or_insert(self.tables.dsos.len() as u32 - 1)
    }

    pub fn frame(&mut self, frame: &Arc<Frame>) -> u32 {
        if let Some(&index) = self.frames.get(frame) {
            return index;
        }
        let source = frame.source.as_ref().map(|at| api::SourceLine {
            file: at.file.to_string(),
            line: at.line,
            function_line: at.function_line,
        });
        self.bytes += size_of::<api::Frame>()
            + frame.name.len()
            + source.as_ref().map_or(0, |at| at.file.len());
        let dso = self.dso(&frame.dso);
        self.tables.frames.push(api::Frame {
            function: frame.name.to_string(),
            dso,
            offset: frame.offset,
            kernel: frame.is_kernel(),
            inlined: frame.inlined,
            kind: frame.kind.name().into(),
            source,
        });
        *self.frames.entry(frame.clone()).or_insert(self.tables.frames.len() as u32 - 1)
    }

    pub fn stack(&mut self, stack: &Stack) -> u32 {
        if let Some(&index) = self.stacks.get(stack) {
            return index;
        }
        let frames: Vec<_> = stack.frames().iter().map(|frame| self.frame(frame)).collect();
        self.bytes += size_of::<api::Stack>() + size_of_val(&frames[..]);
        self.tables.stacks.push(api::Stack { frames });
        *self.stacks.entry(stack.clone()).or_insert(self.tables.stacks.len() as u32 - 1)
    }

    pub fn cell(&mut self, value: &Value) -> api::Cell {
        use api::cell::Value as Wire;
        self.bytes +=
            size_of::<api::Cell>() + if let Value::Text(text) = value { text.len() } else { 0 };
        let value = match *value {
            Value::Absent => None,
            Value::Text(ref text) => Some(Wire::Text(text.to_string())),
            Value::Number(number) => Some(Wire::Number(number)),
            Value::Signed(number) => Some(Wire::Signed(number)),
            Value::Address(address) => Some(Wire::Address(address)),
            Value::Stack(ref stack) => Some(Wire::Stack(self.stack(stack))),
        };
        api::Cell { value }
    }
}
