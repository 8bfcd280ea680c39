//! The files that hold tokens, which can change while the daemon runs.

use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::rand::{SystemRandom, generate};
use cgperf_symbols::FileError;

use crate::disk::state;
use crate::io_pool::{self, Resource};

const MIN_TOKEN_BYTES: usize = 16;

/// Comparing hashes gives away nothing of a token through its timing.
#[derive(Clone, PartialEq, Eq)]
pub struct TokenHash(Vec<u8>);

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(digest(&SHA256, token.trim().as_bytes()).as_ref().to_vec())
    }
}

pub fn read(path: &Path) -> Result<TokenHash, String> {
    let token = state::read_secret(path)?;
    if token.len() < MIN_TOKEN_BYTES {
        return Err(format!(
            "the token in {} has under {MIN_TOKEN_BYTES} characters; make one with `openssl rand \
             -hex 32`",
            path.display()
        ));
    }
    Ok(TokenHash::of(&token))
}

/// A token whose file has gone is revoked. One whose file cannot be read just now stays `known`.
pub fn reread(path: &Path, resource: Resource, known: Option<TokenHash>) -> Option<TokenHash> {
    let file = path.to_owned();
    let read = move || match std::fs::read_to_string(&file).map_err(FileError::from) {
        Ok(text) => Some(
            Some(state::secret_in(&text))
                .filter(|it| it.len() >= MIN_TOKEN_BYTES)
                .map(TokenHash::of),
        ),
        Err(FileError::Passing) => None,
        Err(_) => Some(None),
    };
    io_pool::call_once(resource, path, read).ok().flatten().unwrap_or(known)
}

/// Writes the page's token, unless there is one.
pub fn make_own(path: PathBuf) -> Result<(), String> {
    let tag = path.clone();
    let make = move || {
        if path.exists() {
            return Ok(());
        }
        let token = generate::<[u8; 32]>(&SystemRandom::new())
            .map_err(|_| io::Error::other("there is no randomness"))?;
        state::replace(&path, (hex::encode(token.expose()) + "\n").as_bytes())
    };
    let outcome = io_pool::call_once(Resource::StateDirectory, tag, move || {
        make().map_err(|error| error.to_string())
    });
    outcome.unwrap_or_else(|stalled| Err(stalled.to_string()))
}
