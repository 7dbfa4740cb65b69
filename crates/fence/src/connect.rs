//! The detour for pods whose Service netfilter does not translate: a program on their cgroup.
//!
//! The kernel runs a cgroup's programs before those of its parents. So this one chooses a master
//! before a network plugin's does, on the root, and that then finds no Service to translate.

mod bpf;
mod program;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use self::bpf::{Cell, ConnectHook};
use crate::message::{Detour, DetourFault, LEASE, code, since_boot};
use crate::privileges::may_load_programs;

/// Dropping it detaches it.
pub(crate) struct ConnectProgram {
    detour: Detour,
    cgroup: PathBuf,
    lease_ends: Cell,
    count: Cell,
    counted: u64,
    _links: Vec<OwnedFd>,
}

impl ConnectProgram {
    /// It changes nothing until it has been renewed.
    pub(crate) fn attach(detour: Detour, cgroup: &Path) -> Result<ConnectProgram, DetourFault> {
        if !may_load_programs() {
            return Err(DetourFault::NoCapability);
        }
        let forbidden = |error| DetourFault::Forbidden(code(error));
        let lease_ends = Cell::new().map_err(forbidden)?;
        let count = Cell::new().map_err(forbidden)?;
        let folder = File::open(cgroup).map_err(|_| DetourFault::NoCgroup)?;
        let mut hooks = vec![ConnectHook::Connect6];
        hooks.extend(detour.from.is_ipv4().then_some(ConnectHook::Connect4));
        let attach = |hook| {
            let code = program::assemble(detour, hook, &lease_ends, &count);
            bpf::attach(&code, hook, folder.as_fd())
        };
        let links = hooks.into_iter().map(attach).collect::<io::Result<_>>();
        Ok(ConnectProgram {
            _links: links.map_err(|error| DetourFault::Refused(code(error)))?,
            detour,
            cgroup: cgroup.into(),
            lease_ends,
            count,
            counted: 0,
        })
    }

    pub(crate) fn is_for(&self, detour: Detour, cgroup: &Path) -> bool {
        self.detour == detour && self.cgroup == cgroup
    }

    pub(crate) fn renew(&self) -> Result<(), DetourFault> {
        let ends = (since_boot() + LEASE).as_nanos() as u64;
        let renewed = self.lease_ends.set(ends);
        renewed.map_err(|error| DetourFault::Forbidden(code(error)))
    }

    /// Since the last call.
    pub(crate) fn detoured(&mut self) -> u64 {
        let total = self.count.get().unwrap_or(self.counted);
        total - std::mem::replace(&mut self.counted, total)
    }
}
