//! What every connection is given to work with.

use std::rc::Rc;

use tokio::sync::watch;

use super::clients::Clients;
use super::flow::Notices;
use super::queues::Queues;
use super::resources::Resources;
use super::snapshot::Snapshot;
use crate::clock::Clock;
use crate::metrics::Metrics;

pub(crate) struct DataPath {
    pub(super) clock: Clock,
    pub(super) notices: Notices,
    /// No borrow of it is held across an await.
    pub(super) snapshot: watch::Receiver<Snapshot>,
    pub(crate) resources: Resources,
    pub(crate) queues: Queues,
    pub(crate) clients: Clients,
    pub(crate) metrics: Rc<Metrics>,
}

impl DataPath {
    pub(crate) fn new(
        clock: Clock,
        notices: impl Into<Notices>,
        snapshot: watch::Receiver<Snapshot>,
        metrics: Rc<Metrics>,
    ) -> DataPath {
        DataPath {
            clock,
            notices: notices.into(),
            snapshot,
            resources: Resources::new(),
            queues: Queues::default(),
            clients: Clients::default(),
            metrics,
        }
    }
}
