//! The watch for drains, which are an annotation on the `kubernetes` Service.

use std::collections::BTreeMap;
use std::time::SystemTime;

use lifeline_policy::{DrainList, DrainListError, ProbeFailure};
use serde::Deserialize;
use serde_json::Value;

use crate::connection::{ApiRequest, Body};
use crate::error::RequestError;
use crate::request::ApiClient;

/// It starts with the Service as the apiserver's cache has it, so etcd is never asked.
const WATCH: ApiRequest = ApiRequest::get(
    "/api/v1/namespaces/default/services?watch=1&fieldSelector=metadata.name%3Dkubernetes&resourceVersion=0",
);
/// Kubernetes allows 256 KiB of annotations, and their names stand in the object twice.
const LARGEST_EVENT: usize = 1 << 20;

/// What the Service says now.
#[derive(Debug, PartialEq)]
pub struct DrainNews {
    pub list: Result<DrainList, DrainListError>,
    /// When the annotation was last written, as far as the Service's managed fields tell.
    pub written: Option<SystemTime>,
}

#[derive(Debug, thiserror::Error)]
pub enum WatchError {
    #[error("probes have no HTTP/2 connection for it to share")]
    NoConnection,
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("the apiserver answers {0}")]
    Status(u16),
    #[error("the answer is not the watch that was asked for")]
    Malformed,
}

/// It does not keep its connection open, and so ends when the probes replace that.
pub struct DrainWatch {
    body: Body,
    unread: Vec<u8>,
}

impl DrainWatch {
    pub async fn open(client: &ApiClient) -> Result<DrainWatch, WatchError> {
        let response = client
            .stream(WATCH)
            .await
            .ok_or(WatchError::NoConnection)??;
        match response.status().as_u16() {
            200 => Ok(DrainWatch {
                body: response.into_body(),
                unread: Vec::new(),
            }),
            status => Err(WatchError::Status(status)),
        }
    }

    /// `None` when the apiserver has ended the watch.
    pub async fn next(&mut self) -> Result<Option<DrainNews>, WatchError> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread[searched..].iter().position(|&it| it == b'\n') {
                let rest = self.unread.split_off(searched + at + 1);
                return parse(&std::mem::replace(&mut self.unread, rest)).map(Some);
            }
            searched = self.unread.len();
            if searched > LARGEST_EVENT {
                return Err(RequestError::Broken(ProbeFailure::ReplyTooLarge).into());
            }
            match self.body.next_chunk().await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    }
}

#[derive(Deserialize)]
struct WatchEvent {
    #[serde(rename = "type")]
    kind: String,
    object: Object,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    /// Of an error.
    code: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    annotations: BTreeMap<String, String>,
    managed_fields: Vec<Manager>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manager {
    time: String,
    fields_v1: Value,
}

fn parse(line: &[u8]) -> Result<DrainNews, WatchError> {
    let event: WatchEvent = serde_json::from_slice(line).map_err(|_| WatchError::Malformed)?;
    let metadata = match event.kind.as_str() {
        "ADDED" | "MODIFIED" => event.object.metadata,
        // The apiservers make it anew, with no annotation.
        "DELETED" => Metadata::default(),
        _ => return Err((event.object.code).map_or(WatchError::Malformed, WatchError::Status)),
    };
    let field = format!("f:{}", DrainList::ANNOTATION);
    let owns_it = |it: &&Manager| it.fields_v1["f:metadata"]["f:annotations"][&field].is_object();
    let owners = metadata.managed_fields.iter().filter(owns_it);
    let times = owners.filter_map(|owner| humantime::parse_rfc3339(&owner.time).ok());
    let text = metadata.annotations.get(DrainList::ANNOTATION);
    Ok(DrainNews {
        list: text.map_or("", String::as_str).parse(),
        written: times.min(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVENT: &str = r#"{"type": "ADDED", "object": {"metadata": {
        "annotations": {"kube-lifeline/drain": "192.0.2.1"},
        "managedFields": [
            {"time": "2020-01-01T00:00:00Z", "fieldsV1": {"f:metadata": {"f:labels": {}}}},
            {"time": "2026-01-02T03:04:05Z",
             "fieldsV1": {"f:metadata": {"f:annotations": {"f:kube-lifeline/drain": {}}}}}
        ]}}}"#;

    fn parse_with(from: &str, to: &str) -> Result<DrainNews, WatchError> {
        parse(EVENT.replace(from, to).as_bytes())
    }

    #[test]
    fn an_event_gives_the_list_and_the_time_of_the_manager_that_wrote_it() {
        let news = parse_with("ADDED", "MODIFIED").unwrap();
        assert_eq!(news.list, "192.0.2.1".parse());
        let written = humantime::parse_rfc3339("2026-01-02T03:04:05Z");
        assert_eq!(news.written, written.ok());
    }

    #[test]
    fn no_annotation_and_no_service_drain_nothing_and_an_error_says_nothing() {
        for (from, to) in [("kube-lifeline/", "other/"), ("ADDED", "DELETED")] {
            assert_eq!(parse_with(from, to).unwrap().list, Ok(DrainList::default()));
        }
        assert!(parse_with("192.0.2.1", "all").unwrap().list.is_err());
        let error = br#"{"type": "ERROR", "object": {"metadata": {}, "code": 410}}"#;
        assert!(matches!(parse(error), Err(WatchError::Status(410))));
        assert!(matches!(parse(b"<html>"), Err(WatchError::Malformed)));
    }
}
