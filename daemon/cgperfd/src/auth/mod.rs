//! Who is calling, and what they may do.
//!
//! [`Authorize`] gives every request a [`Caller`] that has its route's [`Permission`], or refuses it. What
//! depends on the request's content, such as a cgroup or a key, is then asked of that caller.

mod caller;
mod identity;
mod layer;
mod masks;
mod permission;
mod routes;
mod tokens;

pub use caller::Caller;
pub use identity::{Certificate, Peer, check, group_id};
pub use layer::{Authorize, Gate};
pub use permission::Permission;
