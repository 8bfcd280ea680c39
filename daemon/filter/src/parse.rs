//! `filter = clause {"," clause}`, `clause = comparison {"||" comparison}`.

use std::ops::Range;

use cgperf_record::data_source::{SNOOP, TLB};
use cgperf_record::spelling::nearest;
use cgperf_record::tracepoint::Field;

use crate::term::{COMM, FIELD};
use crate::{
    Comparison, Filter, FilterError, MAX_COMPARISONS, MAX_TEXT_BYTES, Operator, Quantity, TERMS,
    Term,
};

/// Longer spellings first, so that `>=` is not read as `>`.
const OPERATORS: [(&str, Operator); 7] = [
    ("==", Operator::Equal),
    ("!=", Operator::NotEqual),
    (">=", Operator::GreaterOrEqual),
    ("<=", Operator::LessOrEqual),
    (">", Operator::Greater),
    ("<", Operator::Less),
    ("&", Operator::AnyBit),
];

impl Filter {
    pub fn parse(text: &str) -> Result<Self, FilterError> {
        Self::read(text, false)
    }

    /// Any name that is no term is taken for a tracepoint's field, until [`Self::check_fields`].
    pub fn parse_with_fields(text: &str) -> Result<Self, FilterError> {
        Self::read(text, true)
    }

    fn read(text: &str, takes_fields: bool) -> Result<Self, FilterError> {
        if text.len() > MAX_TEXT_BYTES {
            let size = text.len();
            return Err(FilterError(format!(
                "the filter has {size} bytes and the limit is {MAX_TEXT_BYTES}; shorten it"
            )));
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        let mut parser = Parser { text, at: 0, cgroups: Vec::new(), takes_fields };
        let (mut clauses, mut clause) = (Vec::new(), Vec::new());
        for _ in 0..MAX_COMPARISONS {
            clause.push(parser.comparison()?);
            if parser.take("||") {
                continue;
            }
            clauses.push(std::mem::take(&mut clause));
            if parser.rest().is_empty() {
                return Ok(Self { text: text.to_owned(), clauses, cgroups: parser.cgroups });
            }
            if !parser.take(",") && !parser.take("&&") {
                let (_, place) = parser.run(|c| !c.is_whitespace());
                let message = "a comparison ends before this; join two with `,` (and) or `||` (or)";
                return Err(parser.error(&place, message));
            }
        }
        let message =
            format!("a filter may have {MAX_COMPARISONS} comparisons; use ranges instead");
        Err(parser.error(&(parser.at..text.len()), &message))
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    takes_fields: bool,
    cgroups: Vec<(String, Range<usize>)>,
}

impl<'a> Parser<'a> {
    fn error(&self, place: &Range<usize>, message: &str) -> FilterError {
        FilterError::at(self.text, place, message)
    }

    /// What is left after any spaces.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn take(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    fn run(&mut self, belongs: impl Fn(char) -> bool) -> (&'a str, Range<usize>) {
        let rest = self.rest();
        let word = rest[..rest.find(|c| !belongs(c)).unwrap_or(rest.len())].trim_end();
        self.at += word.len();
        (word, self.at - word.len()..self.at)
    }

    fn word(&mut self) -> (&'a str, Range<usize>) {
        self.run(|c| c.is_alphanumeric() || "_-.".contains(c))
    }

    fn comparison(&mut self) -> Result<Comparison, FilterError> {
        let (name, place) = self.word();
        let term = TERMS.iter().chain([&COMM]).find(|term| term.name.eq_ignore_ascii_case(name));
        let term = term.or((self.takes_fields && !name.is_empty()).then_some(&FIELD));
        let unknown = self.error(&place, &unknown_term(name, &[]));
        let term = term.ok_or_else(|| unknown.clone())?;
        let comparison = self.rest_of_comparison(term, place);
        let names: Vec<_> = TERMS.iter().map(|term| term.name).collect();
        let is_misspelt = term.quantity == Quantity::Field && nearest(name, &names).is_some();
        comparison.map_err(|error| if is_misspelt { unknown } else { error })
    }

    fn rest_of_comparison(
        &mut self,
        term: &'static Term,
        place: Range<usize>,
    ) -> Result<Comparison, FilterError> {
        let (symbol, symbol_place) = self.run(|c| "=!<>&~".contains(c));
        let mut operator = (OPERATORS.iter().find(|(known, _)| *known == symbol))
            .ok_or_else(|| self.error(&symbol_place, "expected an operator: == != > >= < <= &"))?
            .1;
        if term.quantity == Quantity::Cgroup {
            if !matches!(operator, Operator::Equal | Operator::NotEqual) {
                return Err(self.error(&symbol_place, "`cgroup` takes only == and !="));
            }
            return Ok(Comparison { term, operator, value: self.cgroup()?, text: None, place });
        }
        if matches!(term.quantity, Quantity::Comm | Quantity::Field) {
            let (value, text) = self.number_or_text(term)?;
            if text.is_some() && !matches!(operator, Operator::Equal | Operator::NotEqual) {
                return Err(self.error(&symbol_place, "text takes only == and !="));
            }
            return Ok(Comparison { term, operator, value, text, place });
        }
        let (typed, value_place) = self.word();
        let constant = term.constant(typed);
        let value = constant.or_else(|| number(typed));
        let value = value.ok_or_else(|| self.error(&value_place, &unknown_value(term, typed)))?;
        if operator == Operator::Equal && value > term.maximum() {
            let (name, maximum) = (term.name, term.maximum());
            let message = format!("`{name}` is never above {maximum}; compare it with less");
            return Err(self.error(&value_place, &message));
        }
        // The newer snoop bits come with `na` or another of the older ones.
        let is_newer_snoop = term.quantity == Quantity::Snoop && value >> SNOOP.width != 0;
        if (term.quantity == Quantity::DataSource(TLB) || term.is_of_spe() || is_newer_snoop)
            && constant.is_some()
        {
            operator = match operator {
                Operator::Equal | Operator::AnyBit => Operator::AllBits,
                Operator::NotEqual => Operator::NotAllBits,
                other => other,
            };
        }
        Ok(Comparison { term, operator, value, text: None, place })
    }

    /// In quotes, or up to the next comparison. The flag is whether it has quotes.
    fn phrase(&mut self, expected: &str) -> Result<(&'a str, Range<usize>, bool), FilterError> {
        let quote = ['"', '\''].into_iter().find(|quote| self.take(&quote.to_string()));
        let (text, place) = self.run(|c| quote.map_or(!",|&".contains(c), |quote| c != quote));
        if text.is_empty() || quote.is_some_and(|quote| !self.take(&quote.to_string())) {
            return Err(self.error(&place, &format!("expected {expected}")));
        }
        Ok((text, place, quote.is_some()))
    }

    fn number_or_text(&mut self, term: &Term) -> Result<(u64, Option<String>), FilterError> {
        let (typed, _, is_quoted) = self.phrase("a value, such as 42 or \"nginx\"")?;
        let value = match typed.strip_prefix('-') {
            _ if is_quoted || term.quantity == Quantity::Comm => None,
            Some(digits) => number(digits).map(u64::wrapping_neg),
            None => number(typed),
        };
        Ok((value.unwrap_or(0), value.is_none().then(|| typed.to_owned())))
    }

    fn cgroup(&mut self) -> Result<u64, FilterError> {
        let (path, place, _) = self.phrase("a cgroup's path, such as /system.slice")?;
        self.cgroups.push((path.to_owned(), place));
        Ok(self.cgroups.len() as u64 - 1)
    }
}

/// Decimal, `0x` hex, or a size in powers of 1024.
fn number(typed: &str) -> Option<u64> {
    let typed = typed.to_lowercase();
    if let Some(hex) = typed.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok();
    }
    let (digits, unit) = typed.split_at(typed.find(char::is_alphabetic).unwrap_or(typed.len()));
    let shift = match unit {
        "" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}

pub fn unknown_term(typed: &str, fields: &[&Field]) -> String {
    let terms = TERMS.iter().chain([&COMM]).map(|term| term.name);
    let names: Vec<_> = fields.iter().map(|field| &*field.name).chain(terms).collect();
    let cause = match (typed, nearest(typed, &names)) {
        ("", _) => "expected a term (there are no parentheses)".to_owned(),
        (_, Some(near)) => format!("`{typed}` is not a term (did you mean `{near}`?)"),
        (_, None) => format!("`{typed}` is not a term"),
    };
    format!("{cause}; the terms are {}", names.join(", "))
}

fn unknown_value(term: &Term, typed: &str) -> String {
    let cause = match TERMS.iter().find(|other| other.constant(typed).is_some()) {
        Some(owner) => format!("`{typed}` belongs to `{}`", owner.name),
        None if typed.is_empty() => "expected a value".to_owned(),
        None => format!("`{typed}` is not a value"),
    };
    let names: Vec<_> = term.constants.iter().map(|(name, _)| *name).collect();
    let choices = match names.is_empty() {
        true => "a 64-bit number, such as 4096, 0x1000 or 4K".to_owned(),
        false => format!("a number or one of {}", names.join(", ")),
    };
    format!("{cause}; `{}` takes {choices}", term.name)
}
