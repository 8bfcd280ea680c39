//! Chooses cgroups by their labels: `unit=nginx.service`, or Prometheus's `{a="x",b=~"y.*"}`.

use std::path::Path;
use std::str::FromStr;

use cgperf_profile::{Labels, Value};
use regex_automata::meta::Regex;
use winnow::ascii::multispace0;
use winnow::combinator::{alt, delimited, opt, preceded, repeat, separated, terminated};
use winnow::error::EmptyError;
use winnow::prelude::*;
use winnow::token::{any, none_of, take_till, take_while};

const MAX_BYTES: usize = 8192;
const MAX_MATCHERS: usize = 32;
const MAX_SELECTORS: usize = 256;
/// For all of one request's regular expressions, once compiled. `\w` alone takes some 50 KiB.
const MAX_REGEX_BYTES: usize = 2 << 20;
/// What each takes to run, which it does not tell.
const REGEX_OVERHEAD_BYTES: usize = 4 << 10;
/// As short as container tools print ids.
const SHORT_ID: usize = 12;

#[derive(Clone, Debug)]
enum Test {
    Equals(String),
    Matches(Regex),
    /// The cgroup is one of these, or below one.
    Within(Vec<String>),
}

#[derive(Clone, Debug)]
struct Matcher {
    label: String,
    test: Test,
    is_negated: bool,
}

/// Passes what all of its matchers pass. A missing label is an empty one.
#[derive(Clone, Debug, Default)]
pub struct Selector(Vec<Matcher>);

type Parsed<T> = Result<T, EmptyError>;

fn quoted(input: &mut &str) -> Parsed<String> {
    let escape = || {
        preceded('\\', any).map(|c| match c {
            'n' => '\n',
            't' => '\t',
            other => other,
        })
    };
    let within =
        |quote: char| delimited(quote, repeat(0.., alt((escape(), none_of(['\\', quote])))), quote);
    alt((within('"'), within('\''), delimited('`', take_till(0.., '`'), '`').map(String::from)))
        .parse_next(input)
}

fn matcher<'a>(input: &mut &'a str) -> Parsed<(String, &'a str, String)> {
    let name = alt((
        quoted,
        take_while(1.., |c: char| c.is_ascii_alphanumeric() || "_.".contains(c)).map(String::from),
    ));
    let bare =
        take_till(1.., [',', '}', '"', '\'', '`']).map(|value: &str| value.trim().to_owned());
    let operator = delimited(multispace0, alt(("=~", "!~", "!=", "=")), multispace0);
    delimited(multispace0, (name, operator, alt((quoted, bare))), multispace0).parse_next(input)
}

fn matchers<'a>(input: &mut &'a str) -> Parsed<Vec<(String, &'a str, String)>> {
    terminated(separated(0.., matcher, ','), (opt(','), multispace0)).parse_next(input)
}

/// Takes the memory that it needs from `room`.
fn compile(pattern: &str, room: &mut usize) -> Result<Regex, String> {
    let too_large = || {
        "the request's regular expressions take over 2 MiB together; send fewer, or write \
         [a-z0-9_] for \\w"
            .to_owned()
    };
    let config =
        Regex::config().nfa_size_limit(Some(*room)).hybrid(false).onepass(false).backtrack(false);
    let regex = match Regex::builder().configure(config).build(&format!("^(?s:{pattern})$")) {
        Ok(regex) => regex,
        Err(error) if error.size_limit().is_some() => return Err(too_large()),
        Err(_) => {
            return Err(format!("`{pattern}` is not a regular expression; write one like web-.*"));
        }
    };
    *room = room.checked_sub(regex.memory_usage() + REGEX_OVERHEAD_BYTES).ok_or_else(too_large)?;
    Ok(regex)
}

fn parse(typed: &str, regex_room: &mut usize) -> Result<Selector, String> {
    if typed.len() > MAX_BYTES {
        return Err("the selector is over the limit of 8 KiB; shorten it".into());
    }
    let typed = typed.trim();
    let parsed = alt((delimited('{', matchers, '}'), matchers)).parse(typed).map_err(|_| {
        format!(
            "`{typed}` is not a selector; write one like unit=nginx.service, or \
             {{namespace=\"prod\",pod=~\"web-.*\"}}"
        )
    })?;
    if parsed.len() > MAX_MATCHERS {
        return Err(format!("a selector may have {MAX_MATCHERS} labels; name fewer"));
    }
    let mut selector = Selector::default();
    for (label, operator, value) in parsed {
        let test = if operator.ends_with('~') {
            Test::Matches(compile(&value, regex_room)?)
        } else {
            Test::Equals(value)
        };
        selector.0.push(Matcher {
            label: label.to_lowercase(),
            test,
            is_negated: operator.starts_with('!'),
        });
    }
    Ok(selector)
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let mut regex_room = MAX_REGEX_BYTES;
        parse(typed, &mut regex_room)
    }
}

impl Matcher {
    fn passes(&self, labels: &Labels) -> bool {
        let found = labels.text(&self.label);
        let holds = match &self.test {
            Test::Matches(pattern) => pattern.is_match(found),
            Test::Within(tops) => {
                tops.iter().any(|top| top == "/" || Path::new(found).starts_with(top))
            }
            Test::Equals(wanted) if found == wanted => true,
            Test::Equals(wanted) => match self.label.as_str() {
                "container" | "container_id" => {
                    wanted.len() >= SHORT_ID
                        && labels.text("container_id").starts_with(&wanted.to_lowercase())
                }
                "pod" => wanted.split_once('/') == Some((labels.text("namespace"), found)),
                "unit" => found.strip_suffix(".service") == Some(wanted),
                _ => false,
            },
        };
        holds != self.is_negated
    }
}

impl Selector {
    /// The selectors of one request, which share its limits.
    pub fn parse_all(typed: &[String]) -> Result<Vec<Self>, String> {
        if typed.len() > MAX_SELECTORS {
            return Err(format!("a request may have {MAX_SELECTORS} selectors; send fewer"));
        }
        let mut regex_room = MAX_REGEX_BYTES;
        typed.iter().map(|typed| parse(typed, &mut regex_room)).collect()
    }

    fn and(mut self, label: &str, test: Test) -> Self {
        self.0.push(Matcher { label: label.into(), test, is_negated: false });
        self
    }

    pub fn and_within(self, cgroups: Vec<String>) -> Self {
        self.and("cgroup", Test::Within(cgroups))
    }

    pub fn and_equals(self, label: &str, value: &str) -> Self {
        self.and(label, Test::Equals(value.into()))
    }

    pub fn and_differs(mut self, label: &str, value: &str) -> Self {
        let test = Test::Equals(value.into());
        self.0.push(Matcher { label: label.into(), test, is_negated: true });
        self
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|matcher| matcher.passes(labels))
    }

    /// For labels that may lack some of those that they had. `None` if the answer depends on those.
    pub(crate) fn matches_folded(&self, labels: &Labels) -> Option<bool> {
        let is_known = |it: &&Matcher| !["", Value::OTHER].contains(&labels.text(&it.label));
        if !self.0.iter().filter(is_known).all(|matcher| matcher.passes(labels)) {
            return Some(false);
        }
        let passes_anything = |it: &Matcher| matches!(&it.test, Test::Within(tops) if tops.iter().any(|top| top == "/"));
        self.0.iter().all(|it| is_known(&it) || passes_anything(it)).then_some(true)
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|matcher| matcher.label.as_str())
    }

    /// Whether it asks for one value of the label.
    pub fn pins(&self, label: &str) -> bool {
        self.0
            .iter()
            .any(|it| it.label == label && !it.is_negated && matches!(it.test, Test::Equals(_)))
    }

    /// For a label that has two names.
    pub fn rename(&mut self, label: &str, to: &str) {
        self.0.iter_mut().filter(|it| it.label == label).for_each(|it| it.label = to.into());
    }

    /// Takes out the matchers of one label.
    pub fn split_off(&mut self, label: &str) -> Self {
        Self(self.0.extract_if(.., |matcher| matcher.label == label).collect())
    }
}
