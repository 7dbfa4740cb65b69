//! The sockets that clients connect to: systemd's, and those of the config.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};

use lifeline_node::port::{self, LISTEN, LISTEN_ELSEWHERE};
use lifeline_node::sockets;
use lifeline_problem::{OrProblem, Problem};
use lifeline_proxy::task::Task;
use lifeline_proxy::{Handle, inherit};
use socket2::SockRef;
use tracing::{info, warn};

use super::handover::{CarriedListener, Origin};
use super::port_state::{ClaimCheck, PortState};
use crate::config::Config;

const FIRST_FROM_SYSTEMD: RawFd = 3;

#[derive(Default)]
pub(super) struct Listeners {
    inherited: Vec<SocketAddr>,
    /// systemd's sockets or the last binary's, until the proxy has started.
    waiting: BTreeMap<SocketAddr, TcpListener>,
    wanted: BTreeMap<SocketAddr, PortState>,
    /// Those that stand in for a claimed one. They stay, since a client may have been sent there.
    spares: BTreeSet<SocketAddr>,
    serving: BTreeMap<SocketAddr, (TcpListener, Task)>,
}

/// The addresses that the proxy wants. Unlike [`Listeners`], it can go to another thread.
pub(super) struct WantedAddresses {
    inherited: Vec<SocketAddr>,
    wanted: Vec<SocketAddr>,
    spares: BTreeSet<SocketAddr>,
}

/// All the addresses that a config wants, with sockets for the new ones.
pub(super) struct Bound {
    pub(super) addresses: Vec<SocketAddr>,
    /// `None` for one that is claimed.
    new: BTreeMap<SocketAddr, Option<TcpListener>>,
}

/// What a new address that this host's apiserver claims leads to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnClaim {
    Fail,
    /// For a start by hand: only a proxy that the kubelet depends on goes on.
    FailUnlessDialled,
    MoveAside,
}

impl Listeners {
    pub(super) fn inherit() -> Result<Listeners, Problem> {
        let help = "give ListenStream= an IP address and a port";
        let waiting = from_systemd().or_problem("cannot use systemd's socket", help)?;
        Ok(Listeners {
            inherited: waiting.keys().copied().collect(),
            waiting,
            ..Listeners::default()
        })
    }

    pub(super) fn carry(&self) -> Vec<CarriedListener> {
        let carry = |address| CarriedListener {
            address,
            socket: self
                .serving
                .get(&address)
                .map(|(socket, _)| socket.as_raw_fd()),
            origin: match address {
                _ if self.inherited.contains(&address) => Origin::Systemd,
                _ if self.wanted.contains_key(&address) => Origin::Config,
                _ => Origin::Spare,
            },
        };
        self.all().into_iter().map(carry).collect()
    }

    pub(super) fn resume(carried: &[CarriedListener]) -> Listeners {
        let mut listeners = Listeners::default();
        for &CarriedListener {
            address,
            socket,
            origin,
        } in carried
        {
            let socket = socket.and_then(|descriptor| inherit(descriptor).ok());
            let state = if socket.is_some() {
                PortState::Ours
            } else {
                PortState::GIVEN_UP
            };
            listeners
                .waiting
                .extend(socket.map(|socket| (address, socket.into())));
            listeners
                .inherited
                .extend((origin == Origin::Systemd).then_some(address));
            match origin {
                Origin::Spare => _ = listeners.spares.insert(address),
                _ => _ = listeners.wanted.insert(address, state),
            }
        }
        listeners
    }

    pub(super) fn held(&self) -> WantedAddresses {
        WantedAddresses {
            inherited: self.inherited.clone(),
            wanted: self.wanted.keys().copied().collect(),
            spares: self.spares.clone(),
        }
    }

    pub(super) fn open(&self) -> Vec<SocketAddr> {
        self.serving.keys().copied().collect()
    }

    /// With those that it has given up for now.
    pub(super) fn all(&self) -> Vec<SocketAddr> {
        Vec::from_iter(&self.wanted.keys().copied().collect() | &self.spares)
    }

    /// Accepts on what is new, and closes what is no longer wanted.
    pub(super) fn serve(&mut self, bound: Bound, handle: &Handle) -> Result<(), Problem> {
        self.wanted.retain(|each, _| bound.addresses.contains(each));
        for &address in &bound.addresses {
            let is_claimed = matches!(bound.new.get(&address), Some(None));
            let state = if is_claimed {
                PortState::GIVEN_UP
            } else {
                PortState::Ours
            };
            self.wanted.entry(address).or_insert(state);
        }
        let new = bound.new.into_iter();
        let new = new.filter_map(|(address, socket)| Some((address, socket?)));
        for (address, socket) in std::mem::take(&mut self.waiting).into_iter().chain(new) {
            self.accept_on(address, socket, handle).or_problem(
                format!("cannot accept on {address}"),
                "check the limit on open files",
            )?;
        }
        self.follow_states(handle);
        Ok(())
    }

    /// Takes in one look at each address. Gives the first that the proxy has lost.
    pub(super) fn review(
        &mut self,
        looks: Vec<(SocketAddr, ClaimCheck)>,
        handle: &Handle,
    ) -> Option<SocketAddr> {
        for (address, look) in looks {
            let entry = self.wanted.entry(address);
            entry.and_modify(|state| *state = state.after(look));
        }
        self.follow_states(handle);
        self.lost().next()
    }

    fn lost(&self) -> impl Iterator<Item = SocketAddr> {
        let lost = self.wanted.iter().filter(|(_, state)| state.is_lost());
        lost.map(|(&address, _)| address)
    }

    fn follow_states(&mut self, handle: &Handle) {
        let spare = |lost: SocketAddr| SocketAddr::new(lost.ip(), LISTEN_ELSEWHERE.port());
        let spares: Vec<_> = self.lost().map(spare).collect();
        self.spares.extend(spares);
        let mut to_serve = self.all();
        to_serve.retain(|each| self.wanted.get(each).is_none_or(|state| state.listens()));

        for (address, (socket, _)) in self
            .serving
            .extract_if(.., |each, _| !to_serve.contains(each))
        {
            // Closing would not free the port, since systemd may hold the socket too.
            _ = SockRef::from(&socket).shutdown(Shutdown::Read);
            warn!(%address, "no longer listening; the clients that are connected stay");
        }
        to_serve.retain(|each| !self.serving.contains_key(each));
        for address in to_serve {
            // If another program has the port, the next review tries again.
            let socket = port::listen(address);
            if socket
                .and_then(|socket| self.accept_on(address, socket, handle))
                .is_ok()
            {
                info!(%address, "listening");
            }
        }
    }

    fn accept_on(
        &mut self,
        address: SocketAddr,
        socket: TcpListener,
        handle: &Handle,
    ) -> io::Result<()> {
        let task = handle.serve(socket.try_clone()?)?;
        self.serving.insert(address, (socket, task));
        Ok(())
    }
}

/// Each of these blocks.
impl WantedAddresses {
    /// Binds all that is new, or nothing.
    pub(super) fn bind(&self, config: &Config, on_claim: OnClaim) -> Result<Bound, Problem> {
        let mut addresses = [config.listen(), self.inherited.clone()].concat();
        if addresses.is_empty() {
            addresses.push(LISTEN);
        }
        addresses.sort();
        addresses.dedup();
        let mut new = BTreeMap::new();
        for &address in &addresses {
            let known = self
                .inherited
                .iter()
                .chain(&self.wanted)
                .chain(&self.spares);
            if known.into_iter().any(|&each| each == address) {
                continue;
            }
            let socket = match (port::check_unclaimed(address, &config.host()), on_claim) {
                (Ok(()), _) => {
                    Some(port::listen(address).map_err(|error| port::explain(address, &error))?)
                }
                (Err(_), OnClaim::MoveAside) => None,
                (Err(_), OnClaim::FailUnlessDialled) if kubelet_dials(config, address) => None,
                (Err(claim), _) => return Err(claim),
            };
            new.insert(address, socket);
        }
        Ok(Bound { addresses, new })
    }

    /// `can_serve` is whether the proxy has a usable backend.
    pub(super) fn look(&self, config: &Config, can_serve: bool) -> Vec<(SocketAddr, ClaimCheck)> {
        let is_reached = |address| {
            sockets::tcp_sockets()
                .iter()
                .any(|each| each.remote == address)
        };
        let look_at = |address| {
            if port::check_unclaimed(address, &config.host()).is_ok() {
                ClaimCheck::Unclaimed
            } else if can_serve && kubelet_dials(config, address) && !is_reached(address) {
                ClaimCheck::Stranding
            } else {
                ClaimCheck::Claimed
            }
        };
        self.wanted
            .iter()
            .map(|&each| (each, look_at(each)))
            .collect()
    }
}

fn kubelet_dials(config: &Config, address: SocketAddr) -> bool {
    let kubeconfig = config.load_kubeconfig();
    kubeconfig.is_ok_and(|found| config.resolver(vec![address]).is_the_proxy(&found.server))
}

fn from_systemd() -> io::Result<BTreeMap<SocketAddr, TcpListener>> {
    let mut listeners = BTreeMap::new();
    // Not `sd_notify::listen_fds`, which marks each descriptor as one that is taken already.
    let number = |name| std::env::var(name).ok()?.parse::<RawFd>().ok();
    if number("LISTEN_PID") != RawFd::try_from(std::process::id()).ok() {
        return Ok(listeners);
    }
    let count = number("LISTEN_FDS").unwrap_or(0);
    for descriptor in FIRST_FROM_SYSTEMD..FIRST_FROM_SYSTEMD.saturating_add(count) {
        let listener = TcpListener::from(inherit(descriptor)?);
        // An earlier run may have given it up.
        if SockRef::from(&listener).is_listener()? {
            listeners.insert(listener.local_addr()?, listener);
        }
    }
    Ok(listeners)
}
