//! A table as messages, each well under the 4 MiB that gRPC clients accept by default.

use cgperf_profile::{Counts, Detail, Quotient, Ratio, Table, Term};
use cgperf_proto as api;

use super::code::CodeEncoder;

const PART_BYTES: usize = 1 << 20;

fn quotient(ratio: &Ratio) -> Option<api::Ratio> {
    let Quotient { numerator, denominator, scale } = ratio.as_quotient()?;
    Some(api::Ratio {
        name: ratio.name.to_string(),
        numerator: numerator as u32,
        denominator: denominator as u32,
        scale,
    })
}

fn formula(ratio: &Ratio) -> api::Formula {
    let columns = |columns: &[usize]| columns.iter().map(|&column| column as u32).collect();
    let term = |term: &Term| api::Term {
        factor: term.factor,
        times: columns(&term.times),
        over: columns(&term.over),
    };
    api::Formula {
        name: ratio.name.to_string(),
        numerator: ratio.numerator.iter().map(term).collect(),
        denominator: ratio.denominator.iter().map(term).collect(),
        is_share: ratio.is_share,
    }
}

/// At least one part. `session` comes with the last.
pub fn table_parts(
    table: Table,
    session: api::Session,
) -> impl Iterator<Item = (api::Table, Option<api::Session>)> {
    let sums = |counts: Counts| api::Sums { samples: counts.samples, values: counts.values };
    let heading = api::Table {
        is_exact: table.remarks.is_exact,
        whole: table.whole.map(sums),
        keys: table.keys.iter().map(ToString::to_string).collect(),
        columns: table
            .events
            .iter()
            .map(|event| api::Column {
                name: event.name.to_string(),
                is_time: event.is_time,
                is_secondary: event.is_secondary,
            })
            .collect(),
        ratios: table.ratios.iter().filter_map(quotient).collect(),
        formulas: table
            .ratios
            .iter()
            .filter(|ratio| ratio.as_quotient().is_none())
            .map(formula)
            .collect(),
        ..api::Table::default()
    };
    let (mut rows, mut session) = (table.rows.into_iter(), Some(session));
    std::iter::from_fn(move || {
        session.as_ref()?;
        let (mut code, mut part) = (CodeEncoder::default(), heading.clone());
        while code.bytes < PART_BYTES
            && let Some(row) = rows.next()
        {
            code.bytes += size_of::<api::Row>() + 20 * row.own.values.len();
            let cells = row.cells.iter().map(|cell| code.cell(cell)).collect();
            part.rows.push(api::Row {
                cells,
                own: Some(sums(row.own)),
                total: row.total.map(sums),
            });
        }
        part.code = Some(code.tables);
        if rows.len() == 0 {
            let file = |(name, detail): &(cgperf_profile::Text, Detail)| api::FileDetail {
                name: name.to_string(),
                has_inlined_calls: *detail == Detail::Inlined,
                is_stripped: *detail == Detail::Stripped,
            };
            part.files = table.remarks.details.iter().map(file).collect();
        }
        Some((part, session.take_if(|_| rows.len() == 0)))
    })
}
