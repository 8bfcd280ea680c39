//! Single values of the config, read as people write them.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use cgperf_proto::text::{duration, parsed};
use serde::{Deserialize, Deserializer};

/// `None` when it is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener<const DEFAULT_PORT: u16>(pub Option<SocketAddr>);

impl<const DEFAULT_PORT: u16> FromStr for Listener<DEFAULT_PORT> {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let address = typed.trim().to_lowercase().replace("localhost", "127.0.0.1");
        let without_port = || address.parse().map(|ip| SocketAddr::new(ip, DEFAULT_PORT));
        match address.parse().or_else(|_| without_port()) {
            Ok(address) => Ok(Self(Some(address))),
            Err(_) if address == "off" => Ok(Self(None)),
            Err(_) => Err(format!(
                "`{typed}` is not an address; write one like 127.0.0.1:{DEFAULT_PORT}, or `off`"
            )),
        }
    }
}

impl<'de, const DEFAULT_PORT: u16> Deserialize<'de> for Listener<DEFAULT_PORT> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parsed(from, Self::from_str)
    }
}

/// `None` for `auto`.
pub fn cpus<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    parsed(from, |typed| match typed.trim().parse::<f64>() {
        Ok(cpus) if cpus.is_normal() && cpus > 0.0 => Ok(Some(cpus)),
        _ if typed.trim().eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err(format!("`{typed}` is not a number of CPUs; write one like 0.5, or `auto`")),
    })
}

pub fn in_any_case<'de, T: serde::de::DeserializeOwned, D: Deserializer<'de>>(
    from: D,
) -> Result<T, D::Error> {
    parsed(from, |typed| {
        T::deserialize(serde::de::value::StringDeserializer::<serde::de::value::Error>::new(
            typed.trim().to_lowercase(),
        ))
    })
}

pub fn one_hour() -> Duration {
    Duration::from_hours(1)
}

pub fn whole_hierarchy() -> Vec<String> {
    vec!["/".into()]
}

pub fn count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    parsed(from, |typed| match typed.trim().parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("`{typed}` is not a count; give a whole number from 1 to {}", u32::MAX)),
    })
}

pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<ByteSize, D::Error> {
    parsed(from, |typed| match typed.trim().parse() {
        Ok(size) if (ByteSize::kib(64)..=ByteSize::tib(1)).contains(&size) => Ok(size),
        _ => Err(format!("`{typed}` is not a size from 64 KiB to 1 TiB; write one like 64 MiB")),
    })
}

/// `None` for `auto`.
pub fn memory<'de, D: Deserializer<'de>>(from: D) -> Result<Option<ByteSize>, D::Error> {
    parsed(from, |typed| match typed.trim().parse() {
        Ok(size) if (ByteSize::mib(64)..=ByteSize::tib(1)).contains(&size) => Ok(Some(size)),
        _ if typed.trim().eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err(format!(
            "`{typed}` is not a size from 64 MiB to 1 TiB; write one like 768 MiB, or `auto`"
        )),
    })
}

pub fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parsed(from, duration::parse)
}

pub fn some_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    time(from).map(Some)
}

pub fn one() -> f64 {
    1.0
}

pub fn scale<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    parsed(from, |typed| match typed.trim().parse::<f64>() {
        Ok(scale) if scale.is_normal() && scale > 0.0 => Ok(scale),
        _ => Err(format!("`{typed}` is not a scale; give a number above 0")),
    })
}
