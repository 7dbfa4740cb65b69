//! Events about a Node, as `kubectl describe node` shows them.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use lifeline_problem::Problem;
use serde_json::json;

use crate::connection::ApiRequest;
use crate::credentials::Credentials;
use crate::endpoints::TIMEOUT;
use crate::request::ApiClient;

/// A Node has no namespace, so its Events go to the default one.
const PATH: &str = "/api/v1/namespaces/default/events";
const COMPONENT: &str = "kube-lifeline";
const LONGEST_NAME: usize = 253;

pub struct NodeEvent {
    pub node: String,
    pub reason: &'static str,
    pub message: String,
    pub is_warning: bool,
}

impl NodeEvent {
    pub async fn write(
        &self,
        client: &ApiClient,
        credentials: &Arc<Credentials>,
    ) -> Result<(), Problem> {
        let request = ApiRequest {
            json: Some(self.to_json(SystemTime::now()).to_string().into()),
            ..ApiRequest::get(PATH)
        };
        let reply = client.get(credentials, request, TIMEOUT).await;
        match reply.map_err(Problem::bare)?.status {
            // The second is for a request that was sent again.
            201 | 409 => Ok(()),
            status => Err(Problem::new(
                format!("the apiserver answers {status}"),
                "let this identity create events in the default namespace, or set `events: false`",
            )),
        }
    }

    fn to_json(&self, now: SystemTime) -> serde_json::Value {
        let time = humantime::format_rfc3339_seconds(now).to_string();
        let since_epoch = now.duration_since(UNIX_EPOCH).unwrap_or_default();
        let suffix = format!(".{:x}", since_epoch.as_nanos());
        let stem = &self.node[..self.node.floor_char_boundary(LONGEST_NAME - suffix.len())];
        json!({
            "metadata": {"name": format!("{}{suffix}", stem.trim_end_matches(['.', '-']))},
            // The kubelet too gives the name as the UID, and kubectl looks for that.
            "involvedObject": {"kind": "Node", "name": self.node, "uid": self.node},
            "source": {"component": COMPONENT, "host": self.node},
            "type": if self.is_warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": self.message,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        })
    }
}
