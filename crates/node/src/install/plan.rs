//! What `install` must change to bring the node to the wanted state, worked out before anything is
//! touched, and then carried out.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use lifeline_client::Kubeconfig;
use lifeline_fence::has_outdated_helper;
use lifeline_files::Host;
use lifeline_problem::{OrProblem, Problem};

use super::disk::{FileBackups, is_same_file, remove, write};
use super::old_proxy::OldProxy;
use super::record::{BACKUP, Change, INSTALLED, Record, kept};
use super::repoint::Repoint;
use super::sign_in::sign_in;
use super::systemd::{self, SERVICE, SOCKET, THIS_PROGRAM};
use super::takeover::Displaced;
use crate::kubelet::Kubelet;
use crate::port::{self, Holder, Program};
use crate::systemctl::{KUBELET, is_active, systemctl};

/// Long enough for a kubelet that rejects its kubeconfig to exit.
const KUBELET_SETTLES: Duration = Duration::from_secs(3);

/// Checks that the proxy can have all of `listeners`, and gives the one for the kubelet to dial.
pub fn check_listeners(
    listeners: &[SocketAddr],
    old: Option<&OldProxy>,
    host: &Host,
) -> Result<SocketAddr, Problem> {
    let proxy_is_active = systemd::proxy_is_active();
    for &address in listeners {
        port::check_unclaimed(address, host)?;
        let Some(holder) = Holder::of(address) else {
            continue;
        };
        let is_ours =
            proxy_is_active && matches!(holder.program(), Program::Proxy | Program::Systemd);
        let will_be_free = old.is_some_and(|old| old.listeners.contains(&address));
        if !is_ours && !will_be_free {
            return Err(holder.complaint(address));
        }
    }
    let specific = listeners
        .iter()
        .copied()
        .find(|address| !address.ip().is_unspecified());
    specific.ok_or_else(|| {
        Problem::new(
            "the kubelet needs one address to dial",
            "add --listen 127.0.0.1:PORT",
        )
    })
}

pub struct WantedInstall {
    /// The one of `listeners` that the kubelet is to dial.
    pub listen: SocketAddr,
    pub listeners: Vec<SocketAddr>,
    pub fence: bool,
    /// Its path and its text.
    pub config: (PathBuf, String),
    /// Whether a setting has changed that a reload does not apply.
    pub needs_restart: bool,
    /// Whether a later `kubeadm join` is to go through the proxy.
    pub at_join: bool,
    pub displaces: Option<OldProxy>,
    /// `None` on a node that has yet to join.
    pub route: Option<KubeletRoute>,
}

/// The kubelet's way through the proxy.
pub struct KubeletRoute {
    pub kubeconfig: Kubeconfig,
    /// The name that the kubelet will look for in the apiserver's certificate.
    pub name: String,
    /// Whether the kubeconfig says so already.
    pub is_taken: bool,
    /// The addresses that it must no longer dial.
    pub masters: Vec<SocketAddr>,
}

/// The least that makes the proxy follow the files.
#[derive(Clone, Copy, PartialEq)]
enum ProxyStep {
    Nothing,
    Reload,
    Upgrade,
    Restart,
    StartBothUnits,
}

pub struct Plan {
    record: Record,
    listen: SocketAddr,
    files: Vec<Change>,
    /// Unit files of an earlier install that are no longer wanted.
    stale: Vec<PathBuf>,
    displaced: Option<Displaced>,
    proxy: ProxyStep,
    route: Option<KubeletRoute>,
    repoint: Option<Repoint>,
    restarts_kubelet: bool,
}

impl Plan {
    pub fn new(wanted: WantedInstall, kubelet: &Kubelet) -> Result<Plan, Problem> {
        let record = Record::load()?;
        let was_cut_short = record.as_ref().is_some_and(|record| !record.finished);
        let record = record.unwrap_or_else(Record::of_nothing);
        let (files, stale) = file_changes(&wanted, &record);
        let mut repoint = None;
        let mut restarts_kubelet = false;
        if let Some(route) = &wanted.route {
            let path = &route.kubeconfig.path;
            check_no_other_is_moved(&record, path)?;
            if !route.is_taken {
                let server = format!("https://{}", wanted.listen);
                repoint = Some(Repoint::prepare(&record, path, &server, Some(&route.name))?);
            }
            // It reads its kubeconfig only when it starts, so it may not know of an earlier change.
            let missed_change = kubelet.goes_direct(wanted.listen, &route.masters);
            let move_is_unproven = was_cut_short
                && record.kubeconfig.is_some()
                && !kubelet.is_connected_to(&[wanted.listen]);
            restarts_kubelet = !route.is_taken || missed_change || move_is_unproven;
        }
        let proxy = if was_cut_short {
            // That run may have written any of the files, and left the units as they were.
            ProxyStep::StartBothUnits
        } else {
            proxy_step(&wanted, &files, &stale)
        };
        Ok(Plan {
            displaced: wanted.displaces.as_ref().map(Displaced::read).transpose()?,
            proxy,
            record,
            listen: wanted.listen,
            files,
            stale,
            route: wanted.route,
            repoint,
            restarts_kubelet,
        })
    }

    /// Empty if the node is as it should be.
    pub fn steps(&self) -> Vec<String> {
        let listen = self.listen;
        let writes = self.files.iter().map(|change| ("write", &change.path));
        let removals = self.stale.iter().map(|path| ("remove", path));
        let mut steps: Vec<_> = (writes.chain(removals))
            .map(|(verb, path)| format!("{verb} {}", path.display()))
            .collect();
        steps.extend(self.displaced.iter().map(|old| {
            format!(
                "back up and remove {}, which stops that proxy",
                old.manifest.display()
            )
        }));
        steps.extend(match self.proxy {
            ProxyStep::Nothing => None,
            ProxyStep::Reload => Some(format!("reload {SERVICE}")),
            ProxyStep::Upgrade => Some(format!("upgrade {SERVICE}, with every connection kept")),
            ProxyStep::Restart => Some(format!("restart {SERVICE}, whose clients then reconnect")),
            ProxyStep::StartBothUnits => Some(format!("enable and start {SOCKET} and {SERVICE}")),
        });
        if let Some((repoint, KubeletRoute { name, .. })) =
            self.repoint.as_ref().zip(self.route.as_ref())
        {
            steps.extend([
                format!("make a verified, authenticated request through {listen}"),
                format!("back up {}", repoint.path.display()),
                format!("set its server to https://{listen}, and its tls-server-name to {name}"),
            ]);
        }
        steps.extend(self.restarts_kubelet.then(|| "restart the kubelet".into()));
        steps
    }

    /// If a step fails, the node is put back as this run found it.
    pub async fn carry_out(&self) -> Result<(), Problem> {
        let kubeconfig = FileBackups::of(self.repoint.iter().map(|each| each.path.clone()));
        let written = self.files.iter().map(|change| change.path.clone());
        let records = [Record::path(), kept(BACKUP), kept(INSTALLED)];
        let others = FileBackups::of(written.chain(self.stale.clone()).chain(records));
        let was_running = systemd::proxy_is_active();
        let Err(problem) = self.take_steps().await else {
            return Ok(());
        };

        let put_back = async || {
            let was_moved = kubeconfig.restore()?;
            if !was_running {
                if let Some(old) = self.displaced.as_ref().filter(|old| !old.manifest.exists()) {
                    old.bring_back().await?;
                }
                systemd::retire_proxy()?;
            }
            others.restore()?;
            systemctl(&["daemon-reload"])?;
            if was_running {
                self.update_proxy()?;
            }
            if was_moved {
                // A kubelet that does not start with its own kubeconfig is not waiting for us.
                _ = systemctl(&["restart", KUBELET]);
            }
            Ok::<_, Problem>(())
        };
        Err(match put_back().await {
            Ok(()) => problem.and("all has been put back"),
            Err(second) => problem.and(format!(
                "putting it back failed too ({}), so run `kube-lifeline uninstall`",
                second.what()
            )),
        })
    }

    async fn take_steps(&self) -> Result<(), Problem> {
        let mut record = self.record.clone();
        // A run with no steps leaves nothing to finish, even if it is killed.
        record.finished = self.steps().is_empty();
        record.listen = self.listen;
        self.files.iter().for_each(|change| record.add(change));
        record.displaced = self.displaced.clone().or(record.displaced);
        record.save()?;
        self.files.iter().try_for_each(write_new)?;
        self.stale.iter().try_for_each(|path| remove(path))?;
        record.files.retain(|each| !self.stale.contains(&each.path));
        if !self.files.is_empty() || !self.stale.is_empty() || !self.record.finished {
            systemctl(&["daemon-reload"])?;
        }
        match &self.displaced {
            Some(old) if !systemd::socket_is_active() => {
                enable_units()?;
                old.give_way().await?;
            }
            // Kubespray has put its manifest back, and that pod cannot have the port.
            old => {
                old.iter().try_for_each(|old| remove(&old.manifest))?;
                self.update_proxy()?;
            }
        }

        if let Some(route) = &self.route {
            // The kubelet is not touched until the new way has been seen to work.
            sign_in(self.listen, &route.kubeconfig, &route.name).await?;
            if let Some(repoint) = &self.repoint {
                repoint.carry_out(&mut record, &repoint.path)?;
            }
            if self.restarts_kubelet {
                restart_kubelet(self.listen, route).await?;
            }
        }
        record.finished = true;
        record.save()
    }

    fn update_proxy(&self) -> Result<(), Problem> {
        match self.proxy {
            // Someone may have edited the config, and not reloaded it.
            ProxyStep::Nothing | ProxyStep::Reload => systemctl(&["reload", SERVICE]),
            ProxyStep::Upgrade => systemd::upgrade_service(),
            ProxyStep::Restart => systemd::restart_service(),
            ProxyStep::StartBothUnits => {
                enable_units()?;
                systemd::restart_proxy()
            }
        }
    }
}

/// By force, since the links may lead to units that a package has replaced.
fn enable_units() -> Result<(), Problem> {
    systemctl(&["enable", "--force", SOCKET, SERVICE])
}

/// The files to write, and those to remove.
fn file_changes(wanted: &WantedInstall, record: &Record) -> (Vec<Change>, Vec<PathBuf>) {
    let mut texts = vec![wanted.config.clone()];
    texts.extend(systemd::unit_files(&wanted.listeners));
    texts.extend(wanted.fence.then(systemd::fence_drop_in));
    texts.extend(wanted.at_join.then(systemd::join_drop_in));
    let is_stale = |change: &&Change| {
        systemd::is_unit_file(&change.path)
            && change.path.exists()
            && !change.is_edited_since()
            && texts.iter().all(|(path, _)| *path != change.path)
    };
    let stale = record.files.iter().filter(is_stale);
    let stale = stale.map(|change| change.path.clone()).collect();

    let mut files = Change::for_each(texts);
    files.extend(systemd::program_to_write().map(|path| Change {
        path,
        before: None,
        after: None,
    }));
    (files, stale)
}

fn proxy_step(wanted: &WantedInstall, files: &[Change], stale: &[PathBuf]) -> ProxyStep {
    let paths: Vec<_> = files.iter().map(|each| &each.path).chain(stale).collect();
    let replaces_program = files.iter().any(|change| change.after.is_none());
    let is_outdated = |pid| systemd::has_outdated_unit(pid) || has_outdated_helper(pid);
    if !systemd::proxy_is_in_place() || paths.iter().any(|path| systemd::is_socket_file(path)) {
        ProxyStep::StartBothUnits
    } else if wanted.needs_restart
        || paths.iter().any(|path| systemd::is_unit_file(path))
        || systemd::service_pid().is_some_and(is_outdated)
    {
        ProxyStep::Restart
    } else if replaces_program {
        ProxyStep::Upgrade
    } else if paths.contains(&&wanted.config.0) {
        ProxyStep::Reload
    } else {
        ProxyStep::Nothing
    }
}

/// The record has room for one kubeconfig, and `uninstall` would strand the user of another.
fn check_no_other_is_moved(record: &Record, path: &Path) -> Result<(), Problem> {
    if let Some(other) = &record.kubeconfig
        && !is_same_file(other, path)
        && Kubeconfig::load(Some(other), &Host::default())
            .is_ok_and(|found| record.points_at_proxy(&found))
    {
        let what = format!("an earlier install has moved {}", other.display());
        return Err(Problem::new(what, "run `kube-lifeline uninstall` first"));
    }
    Ok(())
}

async fn restart_kubelet(listen: SocketAddr, route: &KubeletRoute) -> Result<(), Problem> {
    systemctl(&["restart", KUBELET])?;
    tokio::time::sleep(KUBELET_SETTLES).await;
    if !is_active(KUBELET) {
        return Err(Problem::new(
            "the kubelet did not stay up after its restart",
            "see `journalctl -u kubelet`",
        ));
    }
    if Kubelet::inspect().goes_direct(listen, &route.masters) {
        let path = route.kubeconfig.path.display();
        return Err(Problem::new(
            format!("the kubelet still dials a master, so it does not go by {path}"),
            "name its kubeconfig with --kubeconfig, and see that nothing writes that at its start",
        ));
    }
    Ok(())
}

fn write_new(change: &Change) -> Result<(), Problem> {
    if let Some(text) = &change.after {
        return write(&change.path, text.as_bytes(), 0o644);
    }
    let program = fs::read(THIS_PROGRAM)
        .or_problem("cannot read this program", "install the package instead")?;
    write(&change.path, &program, 0o755)
}
