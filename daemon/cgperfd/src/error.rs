//! Why a request was not carried out.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use cgperf_kernel::cgroup::CgroupError;
use cgperf_kernel::event::EventError;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub const INTERNAL_ERROR: &str =
    "the daemon met an internal error; please report it with the daemon's log";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Wrong on any host.
    Invalid,
    NotFound,
    Exists,
    /// Beyond this host, or beyond the session in its present state.
    Precondition,
    Privilege,
    /// The caller has no identity.
    Anonymous,
    Limit,
    Unavailable,
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub cause: Cause,
    /// The request's field that is to blame, such as `spec.events`; empty where none is.
    pub field: &'static str,
    /// One sentence with the cause and the remedy.
    pub message: String,
}

impl Cause {
    pub fn at(self, field: &'static str, message: impl ToString) -> Error {
        Error { cause: self, field, message: message.to_string() }
    }
}

impl Error {
    pub fn of_cgroup(field: &'static str, error: &CgroupError) -> Self {
        let cause = match error {
            CgroupError::NoHierarchy | CgroupError::OutsideNamespace(_) => Cause::Precondition,
            CgroupError::Escapes(_) => Cause::Invalid,
            CgroupError::Missing { .. } | CgroupError::NoProcess(_) => Cause::NotFound,
            CgroupError::Unreadable { .. } => Cause::Privilege,
        };
        cause.at(field, error)
    }

    pub fn left_behind() -> Self {
        Cause::NotFound.at(
            "name",
            "the session was removed while this reader was stuck, so the rest is lost; read it to \
             its end before `perfctl rm`",
        )
    }

    /// For a descriptor or a thread that the host would not give.
    pub fn out_of_resources(error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        let remedy = "stop a session, or raise the daemon's LimitNOFILE and TasksMax";
        Cause::Limit.at("", format!("the daemon is out of resources ({error}); {remedy}"))
    }
}

impl Cause {
    /// The Connect protocol's name for it, and its HTTP status.
    pub fn over_http(self) -> (&'static str, StatusCode) {
        match self {
            Self::Invalid => ("invalid_argument", StatusCode::BAD_REQUEST),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Self::Exists => ("already_exists", StatusCode::CONFLICT),
            Self::Precondition => ("failed_precondition", StatusCode::BAD_REQUEST),
            Self::Privilege => ("permission_denied", StatusCode::FORBIDDEN),
            Self::Anonymous => ("unauthenticated", StatusCode::UNAUTHORIZED),
            Self::Limit => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
            Self::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            Self::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

/// An error in the Connect protocol, which Grafana speaks.
pub fn connect_response(status: StatusCode, code: &str, message: &str) -> Response {
    let body = serde_json::json!({"code": code, "message": message}).to_string();
    (status, [(axum::http::header::CONTENT_TYPE, "application/json")], body).into_response()
}

impl Error {
    pub fn to_connect_response(&self) -> Response {
        let (code, status) = self.cause.over_http();
        connect_response(status, code, &self.message)
    }
}

/// As plain text, which `go tool pprof` shows only with its own header.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.cause.over_http().1, [("x-go-pprof", "1")], format!("{self}\n")).into_response()
    }
}

/// For work that waits for a session's worker, a file or the kernel, which no runtime thread may.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Cause::Internal.at("", INTERNAL_ERROR))?
}

impl From<EventError> for Error {
    fn from(error: EventError) -> Self {
        match error {
            EventError::Invalid(message) => Cause::Invalid.at("spec.events", message),
            EventError::Unavailable(message) => Cause::Precondition.at("spec.events", message),
        }
    }
}

impl From<Error> for Status {
    fn from(Error { cause, field, mut message }: Error) -> Self {
        // Messages quote their input, and travel in headers, whose size clients limit.
        const MAX_BYTES: usize = 1500;
        if message.len() > MAX_BYTES {
            let tail = message.ceil_char_boundary(message.len() - MAX_BYTES / 2);
            message.replace_range(message.floor_char_boundary(MAX_BYTES / 2)..tail, "...");
        }
        let code = match cause {
            Cause::Invalid => Code::InvalidArgument,
            Cause::NotFound => Code::NotFound,
            Cause::Exists => Code::AlreadyExists,
            Cause::Precondition => Code::FailedPrecondition,
            Cause::Privilege => Code::PermissionDenied,
            Cause::Anonymous => Code::Unauthenticated,
            Cause::Limit => Code::ResourceExhausted,
            Cause::Unavailable => Code::Unavailable,
            Cause::Internal => Code::Internal,
        };
        let mut details = ErrorDetails::new();
        if !field.is_empty() {
            details.add_bad_request_violation(field, &message);
        }
        Status::with_error_details(code, message, details)
    }
}
