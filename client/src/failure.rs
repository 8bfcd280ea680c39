//! How a command fails.

use std::io;
use std::process::ExitCode;

use cgperf_profile::printable;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::render::tell;

#[derive(Debug)]
pub enum Failure {
    /// Whoever read our output has had enough, which is no error.
    ClosedPipe,
    Usage(String),
    Failed {
        code: Code,
        message: String,
        field: Option<String>,
    },
}

impl Failure {
    pub fn usage(message: impl ToString) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn new(code: Code, message: impl ToString) -> Self {
        Self::Failed { code, message: message.to_string(), field: None }
    }

    pub fn report(self, json: bool) -> ExitCode {
        let (status, code, message, field) = match self {
            Self::ClosedPipe => return ExitCode::SUCCESS,
            Self::Usage(message) => (2, "Usage".to_owned(), message, None),
            Self::Failed { code, message, field } => (1, format!("{code:?}"), message, field),
        };
        if json {
            let mut error = json!({"code": code, "message": message});
            field.into_iter().for_each(|field| error["field"] = field.into());
            tell(json!({"error": error}));
        } else {
            tell(format!(
                "perfctl: {}",
                message.lines().map(printable).collect::<Vec<_>>().join("\n")
            ));
        }
        ExitCode::from(status)
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        if std::error::Error::source(&status).is_some() {
            let message = format!(
                "lost the connection to the daemon ({}); check that cgperfd is still running",
                status.message()
            );
            return Self::new(Code::Unavailable, message);
        }
        let field = status
            .get_details_bad_request()
            .and_then(|details| Some(details.field_violations.into_iter().next()?.field));
        Self::Failed { code: status.code(), message: status.message().to_owned(), field }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::new(
                Code::Unknown,
                format!("cannot write the output: {error}; check that there is room where it goes"),
            ),
        }
    }
}
