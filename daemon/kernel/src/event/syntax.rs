//! The grammar of perf's `-e`. It knows no names.

use winnow::ascii::multispace0;
use winnow::combinator::{alt, cut_err, delimited, opt, preceded, separated, terminated};
use winnow::error::{ContextError, ErrMode};
use winnow::prelude::*;
use winnow::token::take_while;

use super::EventError;

const MAX_TEXT_BYTES: usize = 4096;

/// `key` or `key=value`.
pub type Term<'a> = (&'a str, Option<&'a str>);

/// `name:qualifier:qualifier/terms/modifiers`. A qualifier is a tracepoint's name or modifiers,
/// which only a host's catalogue can tell apart.
#[derive(Debug, PartialEq, Eq)]
pub struct EventText<'a> {
    pub name: &'a str,
    pub qualifiers: Vec<&'a str>,
    pub terms: Option<(Vec<Term<'a>>, &'a str)>,
    pub modifiers: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub struct GroupText<'a> {
    pub members: Vec<EventText<'a>>,
    pub modifiers: &'a str,
}

pub fn parse(text: &str) -> Result<Vec<GroupText<'_>>, EventError> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(EventError::Invalid(format!(
            "the event list has {} bytes and the limit is {MAX_TEXT_BYTES}; split it over several \
             -e",
            text.len()
        )));
    }
    separated(1.., spaced(group), ',').parse(text).map_err(|error| {
        let place = match text.get(error.offset()..).unwrap_or_default() {
            "" => "its end".to_owned(),
            rest => format!("`{rest}`"),
        };
        EventError::Invalid(format!(
            "the event list `{text}` cannot be read at {place}; write events as in `cycles:u`, \
             `sched:sched_switch`, `cpu/event=0x3c/` or `{{cycles,instructions}}:S`"
        ))
    })
}

/// The body of a sysfs alias, such as `event=0x3c,umask=1`.
pub fn parse_terms(text: &str) -> Option<Vec<Term<'_>>> {
    terms.parse(text).ok()
}

fn spaced<'a, T>(
    inner: impl Parser<&'a str, T, ErrMode<ContextError>>,
) -> impl Parser<&'a str, T, ErrMode<ContextError>> {
    delimited(multispace0, inner, multispace0)
}

fn word<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    (
        take_while(1.., |c: char| c.is_ascii_alphanumeric() || "_-*".contains(c)),
        take_while(0.., |c: char| c.is_ascii_alphanumeric() || "_-*.".contains(c)),
    )
        .take()
        .parse_next(input)
}

fn modifiers<'a>(input: &mut &'a str) -> ModalResult<&'a str> {
    preceded(opt(':'), take_while(0.., |c: char| c.is_ascii_alphabetic())).parse_next(input)
}

fn terms<'a>(input: &mut &'a str) -> ModalResult<Vec<Term<'a>>> {
    let quoted =
        delimited('\'', take_while(1.., |c: char| c.is_ascii_graphic() && c != '\''), '\'');
    let value = preceded('=', cut_err(spaced(alt((word, quoted, "?")))));
    separated(0.., (spaced(word), opt(value)), ',').parse_next(input)
}

fn event<'a>(input: &mut &'a str) -> ModalResult<EventText<'a>> {
    let name = word.parse_next(input)?;
    let qualifiers =
        winnow::combinator::repeat(0..=2, preceded(':', cut_err(word))).parse_next(input)?;
    let terms =
        opt(preceded('/', cut_err(terminated(terms.with_taken(), '/')))).parse_next(input)?;
    let modifiers = if terms.is_some() { modifiers(input)? } else { "" };
    Ok(EventText { name, qualifiers, terms, modifiers })
}

fn group<'a>(input: &mut &'a str) -> ModalResult<GroupText<'a>> {
    let members = terminated(separated(1.., spaced(event), ','), '}');
    let braced = preceded('{', cut_err((members, modifiers)));
    let lone = event.map(|event| (vec![event], ""));
    alt((braced, lone))
        .map(|(members, modifiers)| GroupText { members, modifiers })
        .parse_next(input)
}
