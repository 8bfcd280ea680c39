//! What a report is of: a session, a target, or part of a session, and a range of time.

use cgperf_proto::QueryRequest;
use cgperf_proto::text::{duration, is_labels};
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ToSpan, ZonedDateTime};

/// `NAME`, `TARGET` or `NAME:TARGET`. A target alone is in the always-on session.
pub fn subject(typed: &str) -> QueryRequest {
    let is_target = |text: &str| text.contains('/') || is_labels(text);
    let (name, target) = match typed.trim().split_once(':') {
        Some((name, target)) if !is_target(name) && is_target(target) => (name, target),
        _ if is_target(typed) => ("", typed),
        _ => (typed, ""),
    };
    QueryRequest {
        name: name.trim().into(),
        target: target.trim().into(),
        ..QueryRequest::default()
    }
}

fn moment_at(typed: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let text = typed.trim().to_lowercase();
    let ago =
        text.trim_start_matches("now").trim_start().trim_start_matches('-').trim_end_matches("ago");
    let on = |day: &ZonedDateTime, time: &str| {
        day.with()
            .time(
                time.trim()
                    .parse::<Time>()
                    .or_else(|_| format!("0{}", time.trim()).parse())
                    .ok()?,
            )
            .build()
            .ok()
    };
    let local = || match text.split_once(' ') {
        Some(("today", time)) => on(now, time),
        Some(("yesterday", time)) => on(&now.yesterday().ok()?, time),
        None if text == "today" => now.start_of_day().ok(),
        None if text == "yesterday" => now.yesterday().ok()?.start_of_day().ok(),
        _ => match text.parse::<DateTime>() {
            Ok(time) => time.to_zoned_datetime(now.time_zone().clone()).ok(),
            Err(_) => on(now, &text).and_then(|time| {
                if time > *now { time.checked_sub(1.day()).ok() } else { Some(time) }
            }),
        },
    };
    match (text.parse::<f64>(), duration::parse(ago)) {
        _ if text == "now" => Some(now.timestamp()),
        (Ok(seconds @ 1e9..1e10), _) => {
            Timestamp::from_millisecond((seconds * 1000.0).round() as i64).ok()
        }
        (Ok(milliseconds @ 1e12..1e13), _) => Timestamp::from_millisecond(milliseconds as i64).ok(),
        (Ok(_), _) => None,
        (_, Ok(ago)) => now.timestamp().checked_sub(ago).ok(),
        _ => text.replace(" utc", "z").parse().ok().or_else(|| Some(local()?.timestamp())),
    }
}

/// In nanoseconds since 1970.
pub fn moment(typed: &str) -> Result<u64, String> {
    let time = moment_at(typed, &ZonedDateTime::now())
        .map(|time| time.as_nanosecond().clamp(0, u64::MAX.into()) as u64);
    time.ok_or_else(|| {
        format!(
            "`{typed}` is not a time; write it like 10m, 03:12, 'yesterday 03:12', '2026-01-31 \
             03:12' or 2026-01-31T03:12:00Z"
        )
    })
}

/// `SUBJECT`, `SUBJECT@SINCE` or `SUBJECT@SINCE..UNTIL`.
pub fn subject_in_range(typed: &str) -> Result<QueryRequest, String> {
    // Units have an `@` too, as in getty@tty1.service.
    let is_range = |range: &str| {
        range.contains("..")
            || moment(range).is_ok()
            || range.split_once('-').is_some_and(|(since, _)| moment(since).is_ok())
    };
    let Some((what, range)) = typed
        .rsplit_once('@')
        .filter(|(what, range)| is_range(range) || subject(what).target.is_empty())
    else {
        return Ok(subject(typed));
    };
    let (since, until) = range.split_once("..").unwrap_or((range, ""));
    let time = |text: &str| {
        Some(text)
            .filter(|text| !text.trim().is_empty())
            .map(moment)
            .transpose()
            .map_err(|why| why + ", and a range like 2h..1h")
    };
    Ok(QueryRequest {
        since_unix_ns: time(since)?.or(Some(0)),
        until_unix_ns: time(until)?,
        ..subject(what)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        let now: ZonedDateTime = "2026-03-10T12:00:00+01:00[+01:00]".parse().unwrap();
        let cases = [
            (
                "10m| -10M|now-10m|10 min ago|11:50|2026-03-10 \
                 11:50|2026-03-10t10:50:00z|2026-03-10 10:50 UTC|1773139800|1773139800000",
                "2026-03-10T10:50:00Z",
            ),
            (
                "11:50:07.251|1773139807.251|1773139807251|2026-03-10T10:50:07.251Z|592.749s",
                "2026-03-10T10:50:07.251Z",
            ),
            ("13:00|Yesterday 13:00", "2026-03-09T12:00:00Z"),
            ("3:12|today 03:12", "2026-03-10T02:12:00Z"),
            ("today|2026-03-10", "2026-03-09T23:00:00Z"),
        ];
        for (spellings, expected) in cases {
            spellings.split('|').for_each(|typed| {
                assert_eq!(moment_at(typed, &now), expected.parse().ok(), "{typed}")
            });
        }
        ["10", "soon", "25:00", ""]
            .iter()
            .for_each(|typed| assert_eq!(moment_at(typed, &now), None, "{typed}"));
    }

    #[test]
    fn an_at_sign_in_a_unit_is_no_range() {
        let parts = |typed| {
            subject_in_range(typed).map(|it| (it.name, it.target, it.since_unix_ns.is_some()))
        };
        assert_eq!(
            parts("unit=getty@tty1.service"),
            Ok(("".into(), "unit=getty@tty1.service".into(), false))
        );
        assert_eq!(
            parts("db:/a/getty@tty1.service@2h..1h"),
            Ok(("db".into(), "/a/getty@tty1.service".into(), true))
        );
        assert!(parts("db@soon").is_err());
    }
}
