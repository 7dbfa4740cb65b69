//! The sockets that clients connect to: systemd's, and those of the config.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};

use lifeline_proxy::{Handle, Task, inherit_listener};

use crate::config::{Choices, LISTEN};
use crate::error::{Error, OrError};
use crate::port;

#[derive(Default)]
pub(super) struct Listeners {
    inherited: Vec<SocketAddr>,
    waiting: BTreeMap<SocketAddr, TcpListener>,
    serving: BTreeMap<SocketAddr, Task>,
}

impl Listeners {
    pub(super) fn inherit() -> Result<Listeners, Error> {
        let adopt = || {
            let listeners = sd_notify::listen_fds()?.map(inherit_listener);
            listeners
                .map(|listener| listener.and_then(|it| Ok((it.local_addr()?, it))))
                .collect::<std::io::Result<BTreeMap<_, _>>>()
        };
        let waiting = adopt().or_error("cannot use systemd's socket", "give ListenStream= an IP address and a port")?;
        Ok(Listeners { inherited: waiting.keys().copied().collect(), waiting, ..Listeners::default() })
    }

    /// Binds what is new and closes what is no longer wanted, or fails and does neither. Gives all the addresses.
    pub(super) fn bind(&mut self, choices: &Choices) -> Result<Vec<SocketAddr>, Error> {
        let mut wanted = [choices.listen(), self.inherited.clone()].concat();
        wanted.extend(wanted.is_empty().then_some(LISTEN));
        wanted.sort();
        wanted.dedup();
        let mut bound = BTreeMap::new();
        for &address in wanted.iter().filter(|it| !self.inherited.contains(it) && !self.serving.contains_key(it)) {
            port::check_unclaimed(address, choices.host_root())?;
            bound.insert(address, port::listen(address).map_err(|error| port::explain(address, &error))?);
        }
        self.waiting.append(&mut bound);
        self.serving.retain(|address, _| wanted.contains(address));
        Ok(wanted)
    }

    pub(super) fn serve(&mut self, handle: &Handle) -> Result<(), Error> {
        for (address, listener) in std::mem::take(&mut self.waiting) {
            let task = handle
                .serve(listener)
                .or_error(format!("cannot accept on {address}"), "check the limit on open files")?;
            self.serving.insert(address, task);
        }
        Ok(())
    }

    /// Covers only what the proxy bound itself, since its exit would not free a socket that systemd holds.
    pub(super) fn check_unclaimed(&self, choices: &Choices) -> Result<(), Error> {
        let mut own = self.serving.keys().filter(|address| !self.inherited.contains(address));
        own.try_for_each(|&address| port::check_unclaimed(address, choices.host_root()))
    }
}
