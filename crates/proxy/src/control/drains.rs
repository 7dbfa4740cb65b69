//! Keeps the watch for drains open, and what `status` says of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use lifeline_client::drains::{DrainNews, DrainWatch, WatchError};
use lifeline_client::{ApiClient, CredentialsStatus, Identity, RequestError};
use lifeline_policy::DrainList;
use lifeline_problem::Problem;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::message::{Message, Outbox};
use crate::status::{DrainSight, DrainsStatus};
use crate::task::{self, Task};

const OPENS_WITHIN: Duration = Duration::from_secs(10);
/// Looking for the probes' connection costs no master anything.
const CONNECTION_POLL: Duration = Duration::from_millis(250);
/// The pause doubles between these two, so a refusal that lasts adds little to the audit log.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Any other failure may pass soon, and a drain may be waiting.
const LONGEST_PAUSE_IN_TROUBLE: Duration = Duration::from_secs(8);

pub(super) struct DrainWatcher {
    status: DrainsStatus,
    /// The probes' client for the backend that the policy has chosen.
    client: Option<Rc<ApiClient>>,
    watch: Option<Task>,
    outbox: Outbox,
}

impl DrainWatcher {
    pub(super) fn new(outbox: Outbox) -> DrainWatcher {
        DrainWatcher {
            status: DrainsStatus::default(),
            client: None,
            watch: None,
            outbox,
        }
    }

    pub(super) fn status(&self) -> &DrainsStatus {
        &self.status
    }

    pub(super) fn list(&self) -> DrainList {
        DrainList(self.status.since.keys().copied().collect())
    }

    /// With the drains that the binary before this one knew.
    pub(super) fn resume(&mut self, since: BTreeMap<IpAddr, SystemTime>) {
        self.status.since = since;
    }

    pub(super) fn move_to(&mut self, client: Option<Rc<ApiClient>>, with: &CredentialsStatus) {
        self.client = client;
        self.restart(with);
    }

    pub(super) fn restart(&mut self, credentials: &CredentialsStatus) {
        self.watch = None;
        // With no CA, anyone on the way could move this node's clients.
        if !credentials.verified || credentials.identity == Identity::Anonymous {
            self.status.sight = DrainSight::NoIdentity;
        } else if let Some(client) = self.client.clone() {
            self.watch = Some(task::spawn(keep_watching(client, self.outbox.clone())));
        }
    }

    pub(super) fn hear(&mut self, news: Result<DrainNews, (SocketAddr, WatchError)>) {
        let news = match news {
            Ok(news) => news,
            Err((via, error)) => return self.lose_sight(via, &error),
        };
        self.status.sight = DrainSight::Watching;
        match news.list {
            Ok(list) => self.take(list, news.written),
            Err(error) => {
                let what = format!(
                    "the annotation {} is ignored: {error}",
                    DrainList::ANNOTATION
                );
                let help = "list the masters' IP addresses in it, with commas between them, \
                            or run `kubectl lifeline undrain --all`";
                let problem = Some(Problem::new(what, help));
                if self.status.unreadable != problem {
                    warn!(
                        problem = problem.as_ref().map(Problem::what),
                        "drains stay as they were"
                    );
                    self.status.unreadable = problem;
                }
            }
        }
    }

    fn take(&mut self, list: DrainList, written: Option<SystemTime>) {
        if list != self.list() {
            info!(masters = %list, "the list of drained masters has changed");
        }
        let now = SystemTime::now();
        let since = &mut self.status.since;
        since.retain(|master, _| list.0.contains(master));
        for master in list.0 {
            since
                .entry(master)
                .or_insert(written.map_or(now, |at| at.min(now)));
        }
        self.status.unreadable = None;
    }

    fn lose_sight(&mut self, via: SocketAddr, error: &WatchError) {
        let help = match error {
            WatchError::Status(401 | 403) => "let its identity watch services/kubernetes",
            _ => "it tries again by itself",
        };
        let problem = Problem::new(error, help).about("this node cannot watch for drains");
        // The backend's verdict says why it has no connection.
        let is_news = !matches!(error, WatchError::NoConnection);
        if is_news && self.status.sight != DrainSight::Lost(problem.clone()) {
            info!(backend = %via, problem = problem.to_string(), "drains go unseen");
        }
        self.status.sight = DrainSight::Lost(problem);
    }
}

async fn keep_watching(client: Rc<ApiClient>, outbox: Outbox) {
    let mut pause = Duration::ZERO;
    loop {
        let began = Instant::now();
        let (has_worked, error) = watch_once(&client, &outbox).await;
        let longest = match error {
            Some(WatchError::NoConnection) => CONNECTION_POLL,
            Some(WatchError::Status(401 | 403)) => LONGEST_PAUSE,
            _ => LONGEST_PAUSE_IN_TROUBLE,
        };
        // The probes renew their connection every minute or two, and that is no failure.
        if has_worked && began.elapsed() >= FIRST_PAUSE {
            pause = Duration::ZERO;
            continue;
        }
        if let Some(error) = error.filter(|_| !pause.is_zero()) {
            outbox.send(Message::Drains(Err((client.backend(), error))));
        }
        pause = (pause * 2).max(FIRST_PAUSE).min(longest);
        sleep(pause).await;
    }
}

/// Says whether there was any news, and why it ended, unless the apiserver ended it.
async fn watch_once(client: &ApiClient, outbox: &Outbox) -> (bool, Option<WatchError>) {
    let mut watch = match timeout(OPENS_WITHIN, DrainWatch::open(client)).await {
        Ok(Ok(watch)) => watch,
        Ok(Err(error)) => return (false, Some(error)),
        Err(_) => return (false, Some(RequestError::TimedOut.into())),
    };
    let mut has_worked = false;
    loop {
        match watch.next().await {
            Ok(Some(news)) => outbox.send(Message::Drains(Ok(news))),
            ended => return (has_worked, ended.err()),
        }
        has_worked = true;
    }
}
