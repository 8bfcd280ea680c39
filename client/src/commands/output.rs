//! Where a report goes. A file is opened at once, and emptied only when there is a report for it.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use tonic::Code;

use super::launch::sudo_user;
use crate::failure::Failure;

pub struct Output {
    pub path: Option<PathBuf>,
    file: Option<File>,
    /// We made it, and have written nothing yet.
    is_blank: bool,
}

impl Output {
    pub fn open(path: Option<&Path>) -> Result<Self, Failure> {
        let Some(path) = path.filter(|path| *path != Path::new("-")) else {
            return Ok(Self { path: None, file: None, is_blank: false });
        };
        let (file, is_blank) = match File::create_new(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                (File::options().write(true).open(path), false)
            }
            made => (made, true),
        };
        let file = file.map_err(|error| {
            Failure::new(
                Code::InvalidArgument,
                format!("cannot write {}: {error}; give -o another path", path.display()),
            )
        })?;
        if let (Some(user), true) = (sudo_user(), is_blank) {
            // Some file systems have no owners.
            let _ = std::os::unix::fs::fchown(&file, Some(user.uid), Some(user.gid));
        }
        Ok(Self { path: Some(path.to_owned()), file: Some(file), is_blank })
    }

    pub fn is_terminal(&self) -> bool {
        self.file.as_ref().map_or_else(|| io::stdout().is_terminal(), File::is_terminal)
    }

    pub fn writer(&mut self) -> io::Result<BufWriter<Box<dyn Write + '_>>> {
        self.is_blank = false;
        let Some(file) = &self.file else {
            return Ok(BufWriter::new(Box::new(io::stdout().lock())));
        };
        if file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok(BufWriter::new(Box::new(file)))
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let (Some(path), true) = (&self.path, self.is_blank) {
            let _ = std::fs::remove_file(path);
        }
    }
}
