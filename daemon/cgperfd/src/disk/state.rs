//! The state directory, and the small files in it.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

pub fn create_directory(path: &Path) -> io::Result<()> {
    // On a frozen filesystem, even making one that exists would wait.
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Keeps other daemons out for as long as the file is open. A daemon can run without the directory.
pub fn claim(directory: &Path) -> Result<Option<File>, String> {
    let Ok(file) = create_directory(directory).and_then(|()| File::open(directory)) else {
        return Ok(None);
    };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(format!(
            "another daemon uses the state directory {}; stop it, or choose another with \
             --state-dir",
            directory.display()
        )),
        _ => Ok(Some(file)),
    }
}

/// Whole or not at all, and for the daemon's user alone.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    create_directory(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

pub fn save(path: &Path, content: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec_pretty(&Versioned { version: VERSION, content })?)
}

/// A file that cannot be understood is logged and moved aside.
pub fn load<T: DeserializeOwned + Default>(path: &Path) -> T {
    let Ok(bytes) = std::fs::read(path) else { return T::default() };
    let why = match serde_json::from_slice(&bytes) {
        Ok(Versioned { version: VERSION, content }) => return content,
        Ok(Versioned { version, .. }) => {
            format!("it has version {version}, which needs a newer cgperfd")
        }
        Err(error) => error.to_string(),
    };
    let aside = path.with_extension("unreadable");
    tracing::warn!("cannot use {}, which is now {}: {why}", path.display(), aside.display());
    let _ = std::fs::rename(path, aside);
    T::default()
}

/// A token or a password, without what editors put around it.
pub fn read_secret(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        format!("cannot read {}: {error}; give a file that holds the token", path.display())
    })?;
    Ok(secret_in(&text).to_owned())
}

pub fn secret_in(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}
