//! The API's tables, as the types that exports and reports work on.

use std::sync::Arc;

use cgperf_profile::{
    Counts, Detail, Dso, Event, Frame, Key, LinkLayout, Quotient, Ratio, Row, SourceLine, Stack,
    Table, Term, Value,
};
use cgperf_proto as api;

#[derive(Default)]
pub struct Code {
    pub frames: Vec<Arc<Frame>>,
    pub stacks: Vec<Stack>,
}

impl Code {
    pub fn new(tables: api::CodeTables) -> Self {
        let dso = |dso: api::Dso| Dso {
            path: dso.path.into(),
            build_id: Some(dso.build_id).filter(|id| !id.is_empty()).map(Into::into),
            layout: dso.layout.map(|at| LinkLayout {
                bias: at.bias,
                code_start: at.code_start,
                image_start: at.image_start,
            }),
            detail: Detail::default(),
        };
        let dsos: Vec<_> = tables.dsos.into_iter().map(dso).collect();
        let frame = |frame: api::Frame| {
            let Some(dso) = dsos.get(frame.dso as usize) else {
                return Frame::placeholder(&frame.function);
            };
            let source = frame.source.map(|at| SourceLine {
                file: at.file.into(),
                line: at.line,
                function_line: at.function_line,
            });
            Frame::new(
                dso.clone(),
                frame.offset,
                Some(frame.function.into()),
                cgperf_profile::FrameKind::of(&dso.path, frame.kernel),
            )
            .with_source(source, frame.inlined)
        };
        let frames: Vec<_> = tables.frames.into_iter().map(frame).map(Arc::new).collect();
        let stack = |stack: &api::Stack| {
            Stack::new(
                &stack
                    .frames
                    .iter()
                    .filter_map(|&index| frames.get(index as usize).cloned())
                    .collect::<Vec<_>>(),
            )
        };
        Self { stacks: tables.stacks.iter().map(stack).collect(), frames }
    }

    pub fn value(&self, cell: &api::Cell) -> Value {
        use api::cell::Value as Wire;
        match cell.value {
            Some(Wire::Text(ref text)) => text.as_str().into(),
            Some(Wire::Number(number)) => Value::Number(number),
            Some(Wire::Signed(number)) => Value::Signed(number),
            Some(Wire::Address(address)) => Value::Address(address),
            Some(Wire::Stack(index)) => {
                self.stacks.get(index as usize).cloned().map_or(Value::Absent, Value::Stack)
            }
            None => Value::Absent,
        }
    }
}

fn quotient(ratio: &api::Ratio) -> Ratio {
    let (numerator, denominator) = (ratio.numerator as usize, ratio.denominator as usize);
    Ratio::quotient(&ratio.name, Quotient { numerator, denominator, scale: ratio.scale })
}

fn formula(formula: &api::Formula) -> Ratio {
    let columns = |columns: &[u32]| columns.iter().map(|&column| column as usize).collect();
    let term = |term: &api::Term| Term {
        factor: term.factor,
        times: columns(&term.times),
        over: columns(&term.over),
    };
    Ratio {
        name: formula.name.as_str().into(),
        numerator: formula.numerator.iter().map(term).collect(),
        denominator: formula.denominator.iter().map(term).collect(),
        is_share: formula.is_share,
    }
}

/// Adds one part's rows.
pub fn append(table: &mut Table, part: api::Table) {
    let code = Code::new(part.code.unwrap_or_default());
    table.keys = part.keys.into_iter().map(Key::new).collect();
    table.events = part
        .columns
        .into_iter()
        .map(|column| Event {
            name: column.name.into(),
            is_time: column.is_time,
            is_secondary: column.is_secondary,
        })
        .collect();
    table.ratios =
        part.ratios.iter().map(quotient).chain(part.formulas.iter().map(formula)).collect();
    let counts = |sums: api::Sums| Counts { samples: sums.samples, values: sums.values };
    table.whole = part.whole.map(counts);
    table.remarks.is_exact = part.is_exact;
    table.remarks.details.extend(part.files.into_iter().map(|file| {
        let detail = match file {
            _ if file.has_inlined_calls => Detail::Inlined,
            _ if file.is_stripped => Detail::Stripped,
            _ => Detail::Symbols,
        };
        (file.name.into(), detail)
    }));
    table.rows.extend(part.rows.into_iter().map(|row| Row {
        cells: row.cells.iter().map(|cell| code.value(cell)).collect(),
        own: counts(row.own.unwrap_or_default()),
        total: row.total.map(counts),
    }));
}
