//! Reading the file, and saying on which line it is wrong.

use std::path::{Path, PathBuf};

use cgperf_record::spelling::nearest;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::Config;

const MAX_BYTES: u64 = 1 << 20;

pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.to_owned(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }

    pub fn read(path: &Path) -> Result<Self, String> {
        use std::io::Read;
        let shown = path.display();
        let text = std::fs::File::open(path)
            .and_then(|file| std::io::read_to_string(file.take(MAX_BYTES + 1)))
            .map_err(|error| {
                format!("cannot read {shown}: {error}; give --config a UTF-8 YAML file")
            })?;
        if text.len() as u64 > MAX_BYTES {
            return Err(format!(
                "{shown} is over the limit of 1 MiB; give --config a smaller file"
            ));
        }
        Ok(Self::new(path, &text))
    }

    pub fn parse(&self) -> Result<Config, String> {
        let explain = |error: serde_yaml::Error| {
            if let Some((line, what)) = first_odd_space(&self.text) {
                return format!("{}:{line}: this line has {what}", self.path.display());
            }
            let line = error.location().map_or(1, |place| place.line());
            format!("{}:{line}: {}", self.path.display(), with_suggestion(error.to_string()))
        };
        let config: Option<Config> = serde_yaml::from_str(&self.text).map_err(explain)?;
        // Only this notices a preset or a session that is named twice.
        serde_yaml::from_str::<serde_yaml::Value>(&self.text).map_err(explain)?;
        Ok(config.unwrap_or_default())
    }

    /// An error about the value under `keys`, or under as many of them as the file has.
    pub fn error_at(&self, keys: &[&str], message: &str) -> String {
        let line = (1..=keys.len()).rev().find_map(|depth| {
            let yaml = serde_yaml::Deserializer::from_str(&self.text);
            Some(FailAt(&keys[..depth]).deserialize(yaml).err()?.location()?.line())
        });
        format!("{}:{}: {}: {message}", self.path.display(), line.unwrap_or(1), keys.join("."))
    }
}

/// White space that looks like spaces and is none to YAML, with the number of its line.
fn first_odd_space(text: &str) -> Option<(usize, &'static str)> {
    (1..).zip(text.lines()).find_map(|(number, line)| {
        let code = line.split('#').next()?;
        let indentation = &code[..code.len() - code.trim_start().len()];
        if code.contains(['\u{a0}', '\u{2007}', '\u{202f}']) {
            Some((number, "a no-break space, as text from a web page can; write a plain one"))
        } else {
            (indentation.contains('\t') && !code.trim().is_empty())
                .then_some((number, "a tab; indent with spaces and not tabs"))
        }
    })
}

/// serde quotes the unknown name, and then every valid one.
fn with_suggestion(message: String) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let typed = quoted.next().filter(|_| message.contains("unknown "));
    match typed.and_then(|typed| nearest(typed, quoted)) {
        Some(near) => {
            let cause = message.split(", expected").next().unwrap_or_default();
            format!("{cause}; did you mean `{near}`?")
        }
        None if message.contains("cannot start any token") => {
            message + "; put quotes around a value that starts with a sign"
        }
        None if message.contains("duplicate") => {
            message + "; the file has that key twice, so merge the two"
        }
        None => message,
    }
}

/// serde_yaml gives places only in errors, so this fails on reaching the value under its keys.
struct FailAt<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for FailAt<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for FailAt<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (wanted, rest) = self.0.split_first().ok_or(serde::de::Error::custom("here"))?;
        while let Some(key) = map.next_key::<String>()? {
            if key == *wanted {
                map.next_value_seed(FailAt(rest))?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
