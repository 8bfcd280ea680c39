//! What a request asks beyond its keys, alike for a report and for intervals.

use cgperf_pipeline::Schema;
use cgperf_profile::{Key, Pattern, Relatives, StackQuestion};
use cgperf_proto as api;

use crate::error::{Cause, Error};

pub fn parse_stacks(asked: Option<api::StackQuestion>) -> Result<StackQuestion, Error> {
    let api::StackQuestion { focus, ignore, callers_of, callees_of } = asked.unwrap_or_default();
    let pattern =
        |text: &str, field| Pattern::parse(text).map_err(|why| Cause::Invalid.at(field, why));
    let relatives = match (callers_of.trim(), callees_of.trim()) {
        ("", "") => None,
        (function, "") => Some(Relatives::Callers(function.into())),
        ("", function) => Some(Relatives::Callees(function.into())),
        _ => {
            return Err(Cause::Invalid
                .at("stacks", "callers and callees are two tables; ask for one at a time"));
        }
    };
    Ok(StackQuestion {
        focus: pattern(&focus, "stacks.focus")?,
        ignore: pattern(&ignore, "stacks.ignore")?,
        relatives,
    })
}

/// The key of the tracepoint's field that `typed` names, if it names one and no event.
pub fn summed_key(typed: &str, schema: &Schema, keys: &[Key]) -> Result<Option<Key>, Error> {
    let typed = typed.trim();
    let is_event = schema.events.iter().any(|event| event.name.eq_ignore_ascii_case(typed));
    let fields = schema.fields();
    let Some(field) = fields.iter().find(|field| field.is_called(typed) && !is_event) else {
        return Ok(None);
    };
    if !field.is_number() {
        return Err(Cause::Invalid
            .at("weight_by", format!("`{typed}` is no amount; group by it with --by")));
    }
    let names = [format!("field_{}", field.name), field.name.clone()].map(Key::new);
    Ok(names.into_iter().find(|key| keys.contains(key)))
}

/// Whether the keys are those of a plain table of functions, to which their files can be added.
pub fn takes_files(by: &[String], keys: &[Key]) -> bool {
    by.is_empty() && keys.contains(&Key::FUNCTION)
}
