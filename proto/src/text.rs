//! How the API's values are spelt in flags, YAML and JSON.

use std::fmt;

use serde::Serializer;
use serde::de::{self, Deserialize, Deserializer};

use crate::{Attach, CallGraph, FilterPlace, State};

/// An enum whose values have names.
pub trait Named: Copy + PartialEq + Into<i32> + TryFrom<i32> + 'static {
    const NAMES: &[(&str, Self)];

    /// Empty for the unspecified value.
    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(_, value)| *value == self).map_or("", |(name, _)| name)
    }

    fn from_name(typed: &str) -> Result<Self, String> {
        let found = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(typed.trim()));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = Self::NAMES.iter().map(|(name, _)| format!("`{name}`")).collect();
            format!("unknown value `{typed}`, expected one of {}", names.join(", "))
        })
    }
}

impl Named for Attach {
    const NAMES: &[(&str, Self)] =
        &[("cgroup", Self::Cgroup), ("shared", Self::Shared), ("tasks", Self::Tasks)];
}

impl Named for CallGraph {
    const NAMES: &[(&str, Self)] = &[
        ("auto", Self::Auto),
        ("fp", Self::Fp),
        ("dwarf", Self::Dwarf),
        ("lbr", Self::Lbr),
        ("none", Self::None),
    ];
}

impl Named for FilterPlace {
    const NAMES: &[(&str, Self)] = &[("kernel", Self::Kernel), ("daemon", Self::Daemon)];
}

impl Named for State {
    const NAMES: &[(&str, Self)] =
        &[("running", Self::Running), ("stopped", Self::Stopped), ("failed", Self::Failed)];
}

/// Whether a target is meant as labels, and not as a path.
pub fn is_labels(target: &str) -> bool {
    let target = target.trim();
    !target.starts_with('/') && (target.starts_with('{') || target.contains(['=', '~']))
}

pub(crate) fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(crate) fn write_name<T: Named, S: Serializer>(value: &i32, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(T::try_from(*value).map_or("", T::name))
}

pub(crate) fn read_name<'de, T: Named, D: Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
    parsed(from, T::from_name).map(Into::into)
}

/// Reads text with `parse`, inside the deserializer, so that an error has the value's own place.
pub fn parsed<'de, T, E: fmt::Display, D: Deserializer<'de>>(
    from: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    struct Text<F>(F);
    impl<T, E: fmt::Display, F: FnOnce(&str) -> Result<T, E>> de::Visitor<'_> for Text<F> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("text")
        }

        fn visit_str<Error: de::Error>(self, text: &str) -> Result<T, Error> {
            self.0(text).map_err(Error::custom)
        }
    }
    from.deserialize_str(Text(parse))
}

/// Templates put quotes around numbers.
pub(crate) fn number<'de, T: std::str::FromStr, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    struct Number<T>(std::marker::PhantomData<T>);
    impl<T: std::str::FromStr> de::Visitor<'_> for Number<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a whole number")
        }

        fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.trim().parse().map_err(|_| {
                E::custom(format!("`{text}` is not a whole number in range; write one like 99"))
            })
        }
    }
    from.deserialize_any(Number(std::marker::PhantomData)).map(Some)
}

/// Lets `events: cycles` stand for `events: [cycles]`.
pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    struct Texts;
    impl<'de> de::Visitor<'de> for Texts {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("text or a list of texts (put quotes around a group in braces)")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<String>, E> {
            Ok(vec![text.to_owned()])
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<String>, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
        }
    }
    from.deserialize_any(Texts)
}

/// Nanoseconds, spelt like `30s` or `1h 30m`.
pub mod duration {
    use std::time::Duration;

    use serde::{Deserializer, Serializer};

    pub fn parse(typed: &str) -> Result<Duration, String> {
        // Letter case is free, so `M` must not mean months.
        match humantime::parse_duration(&typed.trim().to_lowercase()) {
            Ok(Duration::ZERO) => Err("the time is zero; give one such as 30s".into()),
            Ok(time) if u64::try_from(time.as_nanos()).is_ok() => Ok(time),
            _ => Err(format!("`{typed}` is not a length of time; write it like 500ms, 30s or 2h")),
        }
    }

    pub(crate) fn serialize<S: Serializer>(time: &Option<u64>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(Duration::from_nanos(time.unwrap_or(0))))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
        super::parsed(from, parse).map(|time| Some(time.as_nanos() as u64))
    }
}

/// How the refusal of an event begins, where the host has a PMU that lacks it.
pub const PMU_LACKS: &str = "this host's PMU has no";
