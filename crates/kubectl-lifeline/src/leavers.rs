//! How far one node has got with moving its clients off a drained master.

use std::net::IpAddr;
use std::time::Duration;

use crate::fleet::report::{ProxyAnswer, SeenBackend};
use crate::fleet::{AskedNode, counted};

/// Beyond a proxy's `timings.drain`: it hears within 2 s, and its count of flows can be 2 s old.
const SLACK_SECONDS: f64 = 5.0;
/// A node's word cannot keep the command waiting for longer.
const LONGEST_DRAIN_SECONDS: f64 = 3600.0;

#[derive(Default)]
pub(crate) struct Departure {
    pub(crate) connections: usize,
    pub(crate) flows: usize,
    /// Whether it is worth asking again.
    pub(crate) is_under_way: bool,
    /// Why clients stay on the master, or may.
    pub(crate) remaining: Vec<String>,
}

impl Departure {
    /// `elapsed` is the time since the drain was set.
    pub(crate) fn of(node: &AskedNode, master: IpAddr, elapsed: Duration) -> Departure {
        let mut departure = Departure::default();
        // The clients on the master itself go down with it, and the fence leaves them alone.
        let is_the_master = node.node.addresses.contains(&master);
        let has_fence = node.proxies().iter().any(ProxyAnswer::has_working_fence);
        let remark = match &node.answers {
            _ if is_the_master => None,
            Err(why) => Some(format!("it cannot be asked: {why}")),
            Ok(proxies) if proxies.is_empty() => Some("no proxy runs there".into()),
            Ok(_) => (!has_fence).then(|| "it has no working fence to move its pods".into()),
        };
        departure.remaining.extend(remark);
        for proxy in node.proxies() {
            let moves_pods = proxy.has_working_fence() && !is_the_master;
            departure.add(proxy, master, moves_pods, elapsed.as_secs_f64());
        }
        departure
    }

    fn add(&mut self, proxy: &ProxyAnswer, master: IpAddr, moves_pods: bool, elapsed: f64) {
        self.remaining.extend(behind_balancer(proxy));
        let is_twin = |it: &SeenBackend| it.drained && it.address.is_ipv4() != master.is_ipv4();
        let on_it = proxy.backends.iter();
        let on_it = Vec::from_iter(on_it.filter(|it| it.address.ip() == master || is_twin(it)));
        if on_it.is_empty() {
            return;
        }
        let connections: usize = on_it.iter().map(|it| it.connections as usize).sum();
        let mut flows = on_it.iter().filter(|_| moves_pods).map(|it| it.flows);
        // Where pods pass netfilter by, their flows cannot be counted, and only time tells.
        let flows = flows.try_fold(0, |sum, flows| Some(sum + flows? as usize));
        self.connections += connections;
        self.flows += flows.unwrap_or(0);

        let has_heard = on_it.iter().all(|backend| backend.drained);
        let span = proxy.drains.span_seconds.min(LONGEST_DRAIN_SECONDS);
        if let Some(why) = proxy.why_deaf() {
            self.remaining.push(why);
        } else if !has_heard && elapsed >= SLACK_SECONDS {
            let why = "its proxy ignores the drain, since it finds no other master good";
            self.remaining.push(why.into());
        } else if !has_heard || elapsed < span + SLACK_SECONDS {
            self.is_under_way |= !has_heard || connections > 0 || flows != Some(0);
        } else if connections > 0 {
            self.remaining.push(format!(
                "it still relays {}",
                counted(connections, "connection")
            ));
        } else if flows > Some(0) {
            let why = "a client there keeps dialling that master, by its address or by a name";
            self.remaining.push(why.into());
        }
    }
}

fn behind_balancer(proxy: &ProxyAnswer) -> Option<String> {
    let mut backends = proxy.backends.iter();
    let relayed = backends.find(|it| it.load_balancer && it.connections > 0);
    let direct = proxy.behind_balancer.first().map(|client| client.address);
    let balancer = relayed.map(|backend| backend.address).or(direct)?;
    Some(format!(
        "it has clients behind the load balancer {balancer}; take the master out of that too"
    ))
}
