//! Learns the address of the `kubernetes` Service.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::task::{self, Task};
use lifeline_client::{ApiClient, Credentials, service};
use tokio::time::Instant;

use crate::control::message::{FenceNews, Message, Outbox};
use crate::status::ServiceStatus;

/// The address changes only if the cluster's Service range does.
const REFRESH: Duration = Duration::from_secs(600);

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
            let is_known = known.address.is_some();
            let look = find(via, credentials.clone(), is_known, self.outbox.clone());
            self.look = Some((task::spawn(look), Instant::now()));
        }
    }
}

async fn find(via: SocketAddr, credentials: Arc<Credentials>, is_known: bool, outbox: Outbox) {
    let read = service::address(&ApiClient::new(via), &credentials).await;
    // An address that is known stays so.
    if read.is_ok() || !is_known {
        outbox.send(Message::Fence(FenceNews::Service(ServiceStatus {
            address: read.as_ref().ok().copied(),
            problem: read.err(),
        })));
    }
}
