//! Asks the nodes, many at a time.

pub(crate) mod report;

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use lifeline_problem::{Problem, plain};
use lifeline_terminal::screen::a_few_of;

use self::report::ProxyAnswer;
use crate::cluster::{Cluster, KubeNode, Listener, NoReport};

/// A node takes two connections at most, and macOS lets a process have 256 files open.
const NODES_AT_ONCE: usize = 100;

pub(crate) struct Fleet {
    /// By name.
    pub(crate) nodes: Vec<AskedNode>,
    pub(crate) control_plane: Vec<KubeNode>,
}

pub(crate) struct AskedNode {
    pub(crate) node: KubeNode,
    listeners: Vec<Listener>,
    /// Each of its proxies', of which there may be none. Or why it cannot be asked.
    pub(crate) answers: Result<Vec<ProxyAnswer>, String>,
}

impl Fleet {
    pub(crate) async fn ask(cluster: &Cluster) -> Result<Fleet, Problem> {
        let (nodes, control_plane, mut listeners) = tokio::try_join!(
            cluster.nodes(),
            cluster.control_plane(),
            cluster.listeners()
        )?;
        let unasked = |node: KubeNode| AskedNode {
            listeners: listeners.remove(&node.name).unwrap_or_default(),
            answers: Ok(Vec::new()),
            node,
        };
        let mut nodes = Vec::from_iter(nodes.into_iter().map(unasked));
        nodes.sort_by(|one, other| one.node.name.cmp(&other.node.name));
        ask_each(cluster, nodes.iter_mut()).await;
        Ok(Fleet {
            nodes,
            control_plane,
        })
    }

    pub(crate) fn has_a_proxy(&self) -> bool {
        self.nodes.iter().any(|node| !node.proxies().is_empty())
    }

    pub(crate) fn node_at(&self, address: IpAddr) -> Option<&KubeNode> {
        let mut all = (self.control_plane.iter()).chain(self.nodes.iter().map(|it| &it.node));
        all.find(|node| node.addresses.contains(&address))
    }

    /// With its node's name, if it has one.
    pub(crate) fn name_of(&self, master: IpAddr) -> String {
        match self.node_at(master) {
            Some(node) => format!("{} ({master})", node.name),
            None => master.to_string(),
        }
    }
}

pub(crate) async fn ask_each(cluster: &Cluster, nodes: impl Iterator<Item = &mut AskedNode>) {
    let asking = stream::iter(nodes).for_each_concurrent(NODES_AT_ONCE, async |node| {
        node.answers = ask(cluster, &node.listeners).await;
    });
    asking.await;
}

async fn ask(cluster: &Cluster, listeners: &[Listener]) -> Result<Vec<ProxyAnswer>, String> {
    if listeners.is_empty() {
        return Err("it runs no pod on the host's network to ask through".into());
    }
    let mut answers = Vec::new();
    for read in join_all(listeners.iter().map(|each| cluster.read_status(each))).await {
        match read.map(|body| serde_json::from_slice(&body)) {
            Ok(Ok(answer)) => answers.push(answer),
            Ok(Err(_)) => return Err("what is on its admin port gives no report".into()),
            Err(NoReport::NothingListens) => {}
            Err(NoReport::CannotAsk(why)) => return Err(plain(&why)),
        }
    }
    Ok(answers)
}

impl AskedNode {
    pub(crate) fn proxies(&self) -> &[ProxyAnswer] {
        self.answers.as_deref().unwrap_or_default()
    }
}

/// The nodes of which the same is to be said. One fault is often the whole fleet's.
pub(crate) struct ByReason<Reason>(BTreeMap<Reason, Vec<String>>);

impl<Reason: Ord> ByReason<Reason> {
    pub(crate) fn new() -> Self {
        ByReason(BTreeMap::new())
    }

    pub(crate) fn add(&mut self, reason: Reason, node: &AskedNode) {
        let names = self.0.entry(reason).or_default();
        if names.last() != Some(&node.node.name) {
            names.push(node.node.name.clone());
        }
    }

    /// Each reason, with a few of its nodes.
    pub(crate) fn groups(&self) -> impl Iterator<Item = (&Reason, String)> {
        self.0
            .iter()
            .map(|(reason, names)| (reason, a_few_of(names)))
    }
}

pub(crate) fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
