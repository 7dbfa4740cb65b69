//! What probes ask an apiserver, and what its answers mean.

use lifeline_policy::{Check, Outcome, ProbeFailure};

use crate::connection::ApiRequest;
use crate::error::RequestError;
use crate::request::Reply;
use lifeline_problem::plain;

/// Large both ways, so that a path which loses large packets cannot pass it.
pub const READYZ: ApiRequest = ApiRequest {
    path: "/readyz?verbose",
    padded: true,
    json: None,
};
/// With no `resourceVersion`, it goes to etcd every time. A node's identity may get it.
pub const UNCACHED_READ: ApiRequest =
    ApiRequest::get("/api/v1/namespaces/default/services/kubernetes");
/// For a new connection. It waits for neither etcd nor Priority and Fairness, as `/version` would.
pub const HANDSHAKE: ApiRequest = ApiRequest {
    path: "/readyz?exclude=etcd&exclude=etcd-readiness",
    padded: true,
    json: None,
};
/// Unlike `/readyz`, it is closed to anonymous callers.
pub const SIGN_IN: ApiRequest = ApiRequest::get("/api");

pub fn judge(result: Result<Reply, RequestError>) -> Outcome {
    match result {
        Ok(reply) => judge_reply(&reply),
        Err(error) => error.into(),
    }
}

impl From<RequestError> for Outcome {
    fn from(error: RequestError) -> Outcome {
        match error {
            RequestError::Refused => Outcome::Refused,
            RequestError::NoRoute | RequestError::TimedOut => Outcome::Unanswered,
            RequestError::Local(_) => Outcome::NotSent,
            RequestError::Certificate(fault) => Outcome::Foreign(fault),
            RequestError::Broken(failure) => Outcome::Failed(failure),
        }
    }
}

fn judge_reply(reply: &Reply) -> Outcome {
    match reply.status {
        200 => Outcome::Ready,
        500.. => match &failing_checks(&reply.body)[..] {
            [] => Outcome::Failed(ProbeFailure::Status(reply.status)),
            [Check::Shutdown] => Outcome::ShuttingDown,
            checks => Outcome::Failed(ProbeFailure::Checks(checks.to_vec())),
        },
        status => Outcome::Denied(status),
    }
}

/// Each has a line such as `[-]etcd failed: reason withheld`.
fn failing_checks(body: &[u8]) -> Vec<Check> {
    let body = String::from_utf8_lossy(body);
    let names = body
        .lines()
        .filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
    names.map(|name| Check::named(&plain(name))).collect()
}
