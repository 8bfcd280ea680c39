//! Unary calls of the Connect protocol, in protobuf or JSON.

use std::sync::{Arc, LazyLock};

use axum::Extension;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use prost::Message;
use prost_reflect::{DescriptorPool, DeserializeOptions, DynamicMessage, MethodDescriptor};

use super::Querier;
use super::querier::DESCRIPTORS;
use crate::auth::Caller;
use crate::error::{Cause, Error, connect_response};
use crate::query::Queries;

const JSON: &str = "application/json";
const PROTO: &str = "application/proto";

fn malformed(error: impl std::fmt::Display) -> Error {
    Cause::Invalid
        .at("", format!("the request cannot be decoded: {error}; send the method's own message"))
}

fn with<In: Message + Default, Out: Message>(
    bytes: &[u8],
    answer: impl FnOnce(In) -> Result<Out, Error>,
) -> Result<Vec<u8>, Error> {
    Ok(answer(In::decode(bytes).map_err(malformed)?)?.encode_to_vec())
}

impl Querier<'_> {
    fn answer(self, method: &str, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        match method {
            "ProfileTypes" => with(bytes, |asked| Ok(self.profile_types(asked))),
            "LabelNames" => with(bytes, |asked| self.label_names(asked)),
            "LabelValues" => with(bytes, |asked| self.label_values(asked)),
            "Series" => with(bytes, |asked| self.series(asked)),
            "SelectSeries" => with(bytes, |asked| self.select_series(asked)),
            "SelectMergeStacktraces" => with(bytes, |asked| self.merge_stacktraces(asked)),
            "SelectMergeProfile" => with(bytes, |asked| self.merge_profile(asked)),
            "SelectMergeSpanProfile" => with(bytes, |asked| Ok(Self::merge_spans(asked))),
            "GetProfileStats" => with(bytes, |asked| Ok(self.profile_stats(asked))),
            _ => with(bytes, |asked| self.diff(asked)),
        }
    }

    fn answer_json(self, method: &MethodDescriptor, json: &[u8]) -> Result<Vec<u8>, Error> {
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let asked = DynamicMessage::deserialize_with_options(
            method.input(),
            &mut serde_json::Deserializer::from_slice(json),
            &options,
        );
        let answer = self.answer(method.name(), &asked.map_err(malformed)?.encode_to_vec())?;
        serde_json::to_vec(
            &DynamicMessage::decode(method.output(), &answer[..]).map_err(malformed)?,
        )
        .map_err(malformed)
    }
}

fn content_type(headers: &HeaderMap) -> Option<&'static str> {
    let given = headers.get(header::CONTENT_TYPE)?.to_str().ok()?.to_lowercase();
    [JSON, PROTO].into_iter().find(|kind| given.starts_with(kind))
}

fn unknown_content_type() -> Response {
    connect_response(
        StatusCode::UNSUPPORTED_MEDIA_TYPE,
        "invalid_argument",
        "the content type is not Connect's; send application/json or application/proto",
    )
}

/// For lists that the daemon has nothing to put in, such as the settings of Profiles Drilldown.
pub async fn empty_answer(headers: HeaderMap, _request: Bytes) -> Response {
    match content_type(&headers) {
        Some(kind) => {
            ([(header::CONTENT_TYPE, kind)], if kind == JSON { "{}" } else { "" }).into_response()
        }
        None => unknown_content_type(),
    }
}

pub async fn call(
    State(queries): State<Arc<Queries>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap_or_default());
    let Ok(bytes) = to_bytes(body, queries.sessions.config().limits.message_size.0 as usize).await
    else {
        let message =
            "the request is cut short, or over limits.message_size; send less, or raise the limit";
        return Cause::Limit.at("", message).to_connect_response();
    };
    let Some(method) = POOL
        .services()
        .flat_map(|service| service.methods().collect::<Vec<_>>())
        .find(|method| method.name() == name)
    else {
        return connect_response(
            StatusCode::NOT_IMPLEMENTED,
            "unimplemented",
            "cgperfd has no such method; it keeps no exemplars, and draws no heat maps for Grafana",
        );
    };
    let Some(kind) = content_type(&headers) else { return unknown_content_type() };
    let answer = queries.run(move |context| {
        let querier = Querier { context, caller: &caller };
        if kind == JSON {
            querier.answer_json(&method, &bytes)
        } else {
            querier.answer(method.name(), &bytes)
        }
    });
    answer.await.map_or_else(
        |error| error.to_connect_response(),
        |bytes| ([(header::CONTENT_TYPE, kind)], bytes).into_response(),
    )
}
