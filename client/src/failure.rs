//! How a command fails.

use std::io;
use std::process::ExitCode;

use cgperf_profile::printable;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::render::tell;

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// Whoever read our output has had enough, which is no error.
    ClosedPipe,
    Usage(String),
    Failed {
        code: Code,
        message: String,
        field: Option<String>,
        host: Option<String>,
    },
}

impl Failure {
    pub fn old_daemon() -> Self {
        Self::new(
            Code::Unimplemented,
            "the daemon is older than this perfctl, and cannot answer that; upgrade it",
        )
    }

    pub fn usage(message: impl ToString) -> Self {
        Self::Usage(message.to_string())
    }

    pub fn new(code: Code, message: impl ToString) -> Self {
        Self::Failed { code, message: message.to_string(), field: None, host: None }
    }

    pub fn has_code(&self, wanted: Code) -> bool {
        matches!(self, Self::Failed { code, .. } if *code == wanted)
    }

    pub fn on_host(mut self, name: &str) -> Self {
        if let Self::Failed { host, message, .. } = &mut self {
            (*host, *message) = (Some(name.to_owned()), format!("{name}: {message}"));
        }
        self
    }

    pub fn report(self, json: bool) -> ExitCode {
        let (status, code, message, details) = match self {
            Self::ClosedPipe => return ExitCode::SUCCESS,
            Self::Usage(message) => (2, "Usage".to_owned(), message, [None, None]),
            Self::Failed { code, message, field, host } => {
                (1, format!("{code:?}"), message, [field, host])
            }
        };
        if json {
            let mut error = json!({"code": code, "message": message});
            ["field", "host"].into_iter().zip(details).for_each(|(key, value)| {
                value.into_iter().for_each(|value| error[key] = value.into())
            });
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

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string()
        .split(": https://")
        .next()
        .unwrap_or_default()
        .to_owned()
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        if std::error::Error::source(&status).is_some() {
            let cause = root_cause(&status);
            let remedy = if cause.contains("alert") {
                "check that your certificate is current, and from the daemon's client_ca"
            } else {
                "check that cgperfd is still running, and that its log has no refusal"
            };
            let message = format!("lost the connection to the daemon ({cause}); {remedy}");
            return Self::new(Code::Unavailable, message);
        }
        let field = status
            .get_details_bad_request()
            .and_then(|details| Some(details.field_violations.into_iter().next()?.field));
        Self::Failed {
            code: status.code(),
            message: status.message().to_owned(),
            field,
            host: None,
        }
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
