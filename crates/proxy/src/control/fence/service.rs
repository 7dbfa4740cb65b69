//! Learns the address of the `kubernetes` Service, and whether netfilter sees the way to it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::task::{self, Task};
use lifeline_client::{ApiClient, Credentials, service};
use lifeline_node::fence::{ServicePath, service_path};
use tokio::time::{Instant, sleep};

use crate::control::message::{FenceNews, Message, Outbox};
use crate::status::ServiceStatus;

/// The address changes only if the cluster's Service range does, and the path with its plugin.
const REFRESH: Duration = Duration::from_secs(600);
/// While the Service cannot be reached, as on a node whose kube-proxy has yet to start.
const RETRY: Duration = Duration::from_secs(15);
/// Conntrack runs only once some rule needs it, and the helper's may be the first.
const HELPER_STARTS: Duration = Duration::from_secs(1);

pub(super) struct ServiceFinder {
    outbox: Outbox,
    /// The last look, and when it began.
    look: Option<(Task, Instant)>,
}

impl ServiceFinder {
    pub(super) fn new(outbox: Outbox) -> ServiceFinder {
        ServiceFinder { outbox, look: None }
    }

    /// Asks `via`, unless what is `known` is recent.
    pub(super) fn look(
        &mut self,
        known: &ServiceStatus,
        via: SocketAddr,
        credentials: &Arc<Credentials>,
    ) {
        let is_recent = |(task, began): &(Task, Instant)| {
            began.elapsed() < REFRESH && (known.address.is_some() || !task.is_finished())
        };
        if !self.look.as_ref().is_some_and(is_recent) {
            let look = find(known.clone(), via, credentials.clone(), self.outbox.clone());
            self.look = Some((task::spawn(look), Instant::now()));
        }
    }
}

async fn find(
    mut known: ServiceStatus,
    via: SocketAddr,
    credentials: Arc<Credentials>,
    outbox: Outbox,
) {
    let tell = |known| outbox.send(Message::Fence(FenceNews::Service(known)));
    let read = service::address(&ApiClient::new(via), &credentials).await;
    let address = match (read, known.address) {
        (Ok(address), _) | (Err(_), Some(address)) => address,
        (Err(problem), None) => {
            known.problem = Some(problem);
            return tell(known);
        }
    };
    if known.address.replace(address) != Some(address) {
        known.problem = None;
        tell(known.clone());
    }

    sleep(HELPER_STARTS).await;
    // The next look ends this loop.
    known.problem = loop {
        match service_path(address).await {
            ServicePath::Netfilter => break None,
            ServicePath::Bypass(problem) => break Some(problem),
            ServicePath::Unknown => sleep(RETRY).await,
        }
    };
    tell(known);
}
