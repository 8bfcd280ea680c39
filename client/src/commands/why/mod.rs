//! Sets a range of the history beside the time before it, and says what changed most.

mod facts;
mod measure;
mod text;
mod verdict;

use std::time::{Duration, SystemTime};

use crate::arguments::Why;
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::print_json;
use facts::{Facts, Range};

const USUAL_LENGTH: Duration = Duration::from_mins(5);
const SHORTEST_LENGTH: Duration = Duration::from_secs(1);

pub async fn why(fleet: &Fleet, options: &Why, json: bool) -> Result<(), Failure> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let until = options.until.unwrap_or(now).min(now);
    let since = options.since.unwrap_or(until.saturating_sub(USUAL_LENGTH.as_nanos() as u64));
    let during = Range { since, until };
    if during.length() < SHORTEST_LENGTH {
        return Err(Failure::usage(
            "the range must be in the past and last a second or more; give the earlier time as --since",
        ));
    }
    let facts = Facts::gather(fleet, options.target.trim(), during).await?;
    let verdict = verdict::of(&facts);
    Ok(if json {
        print_json(&text::to_json(&facts, &verdict))
    } else {
        text::print(&facts, &verdict)
    }?)
}
