//! Writes an Event on this host's Node, when the policy says that it is time.

use std::net::SocketAddr;
use std::rc::Rc;

use lifeline_client::ApiClient;
use lifeline_client::events::NodeEvent;
use lifeline_policy::{Cause, Moved};
use tracing::warn;

use super::Control;

const REASON: &str = "ClientsMoved";

impl Control {
    pub(super) fn announce(&self, via: SocketAddr, moved: &[Moved]) {
        let credentials = self.files.credentials.clone();
        let node = (self.options.node.clone()).or_else(|| credentials.status.node.clone());
        let Some(node) = node.filter(|_| self.options.announces && !self.options.observe_only)
        else {
            return;
        };
        let is_planned = |each: &Moved| matches!(each.cause, Cause::Retired | Cause::ShuttingDown);
        let event = NodeEvent {
            node,
            reason: REASON,
            message: Vec::from_iter(moved.iter().map(describe)).join(" "),
            is_warning: !moved.iter().all(is_planned),
        };
        // A handshake would cost the apiserver more than the Event does.
        let client = self.probes.shared_client(via);
        let client = client.unwrap_or_else(|| Rc::new(ApiClient::new(via)));
        // The task ends by itself, within the request's timeout. A failure is not tried again.
        tokio::task::spawn_local(async move {
            if let Err(problem) = event.write(&client, &credentials).await {
                warn!(%problem, "cannot write an Event on the Node");
            }
        });
    }
}

fn describe(moved: &Moved) -> String {
    let counted = [
        (moved.connections, "relayed connection"),
        (moved.freed, "fenced client"),
    ];
    let counts = counted.iter().filter_map(|(count, noun)| match count {
        0 => None,
        1 => Some(format!("1 {noun}")),
        _ => Some(format!("{count} {noun}s")),
    });
    let counts = Vec::from_iter(counts).join(" and ");
    format!(
        "Moved {counts} off {} ({}).",
        moved.backend,
        moved.cause.name()
    )
}
