//! Chooses cgroups by their labels: `unit=nginx.service`, or Prometheus's `{a="x",b=~"y.*"}`.

use std::path::Path;
use std::str::FromStr;

use cgperf_profile::Labels;
use regex::{Regex, RegexBuilder};
use winnow::ascii::multispace0;
use winnow::combinator::{alt, delimited, opt, preceded, repeat, separated, terminated};
use winnow::error::EmptyError;
use winnow::prelude::*;
use winnow::token::{any, none_of, take_till, take_while};

const MAX_BYTES: usize = 8192;
const MAX_MATCHERS: usize = 32;
const MAX_REGEX_BYTES: usize = 1 << 20;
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

impl FromStr for Selector {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        if typed.len() > MAX_BYTES {
            return Err("the selector is over the limit of 8 KiB; shorten it".into());
        }
        let typed = typed.trim();
        let parsed = alt((delimited('{', matchers, '}'), matchers)).parse(typed).map_err(|_| {
            format!("`{typed}` is not a selector; write one like unit=nginx.service, or {{namespace=\"prod\",pod=~\"web-.*\"}}")
        })?;
        if parsed.len() > MAX_MATCHERS {
            return Err(format!("a selector may have {MAX_MATCHERS} labels; name fewer"));
        }
        let build = |(label, operator, value): (String, &str, String)| {
            let pattern = || {
                RegexBuilder::new(&format!("^(?s:{value})$")).size_limit(MAX_REGEX_BYTES).build()
            };
            let test = match operator.ends_with('~') {
                true => Test::Matches(pattern().map_err(|_| format!("`{value}` is not a regular expression of modest size; write one like web-.*"))?),
                false => Test::Equals(value),
            };
            Ok(Matcher { label: label.to_lowercase(), test, is_negated: operator.starts_with('!') })
        };
        parsed.into_iter().map(build).collect::<Result<_, _>>().map(Self)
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

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|matcher| matcher.passes(labels))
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

    /// Takes out the matchers of one label.
    pub fn split_off(&mut self, label: &str) -> Self {
        Self(self.0.extract_if(.., |matcher| matcher.label == label).collect())
    }
}
