//! Single values of the config, read as people write them.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use cgperf_proto::text::{duration, parsed};
use serde::{Deserialize, Deserializer};

/// `None` when it is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HttpListener(pub Option<SocketAddr>);

impl FromStr for HttpListener {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.trim().to_lowercase().replace("localhost:", "127.0.0.1:").as_str() {
            "off" => Ok(Self(None)),
            address => address.parse().map(|address| Self(Some(address))).map_err(|_| {
                format!("`{typed}` is not an address; write one like 127.0.0.1:7471, or `off`")
            }),
        }
    }
}

impl<'de> Deserialize<'de> for HttpListener {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parsed(from, Self::from_str)
    }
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

pub fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parsed(from, duration::parse)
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
