//! The settings and the environment that the kubelet really has.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use lifeline_client::Kubeconfig;
use lifeline_client::forward_proxy::{self, Environment};
use lifeline_client::names::Upstream;
use lifeline_files::file;
use lifeline_problem::Problem;

use crate::proc;
use crate::sockets::{self, Process};
use crate::systemctl::{self, KUBELET};

#[derive(Default)]
pub struct Kubelet {
    /// `None` while it is not running.
    process: Option<Process>,
    /// From its command line.
    pub kubeconfig: Option<PathBuf>,
    environment: Environment,
}

impl Kubelet {
    /// As it runs now, with what its unit will give it at the next start laid over that.
    pub fn inspect() -> Kubelet {
        let mut kubelet = Kubelet::running().unwrap_or_default();
        kubelet.environment.extend(unit_environment());
        kubelet
    }

    /// For a command that the kubelet's unit runs, and so has its environment.
    pub fn about_to_start() -> Kubelet {
        let variables = std::env::vars_os().map(|(name, value)| {
            let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
            (text(name), text(value))
        });
        Kubelet {
            environment: variables.collect(),
            ..Kubelet::default()
        }
    }

    fn running() -> Option<Kubelet> {
        let pid = systemctl::property(KUBELET, "MainPID")?
            .trim()
            .parse()
            .ok()?;
        let process = procfs::process::Process::new(pid).ok()?;
        let arguments = process.cmdline().ok()?;
        let kubeconfig = proc::flag_value(&arguments, "--kubeconfig");
        let folder = process.cwd().unwrap_or("/".into());
        let variables = process.environ().unwrap_or_default().into_iter();
        let text = |word: std::ffi::OsString| word.into_string().ok();
        Some(Kubelet {
            kubeconfig: kubeconfig.map(|path| folder.join(path)),
            environment: variables
                .filter_map(|(name, value)| text(name).zip(text(value)))
                .collect(),
            process: Some(Process {
                pid,
                name: "kubelet".into(),
            }),
        })
    }

    /// Whether it is connected to one of `masters` just now, and not to the proxy. On a master it
    /// is connected to both, whenever it probes the apiserver's pod.
    pub(crate) fn goes_direct(&self, proxy: SocketAddr, masters: &[SocketAddr]) -> bool {
        self.is_connected_to(masters) && !self.is_connected_to(&[proxy])
    }

    pub(crate) fn is_connected_to(&self, servers: &[SocketAddr]) -> bool {
        let mut sockets = sockets::tcp_sockets();
        sockets.retain(|socket| servers.contains(&socket.remote));
        let mut processes = self.process.iter();
        processes.any(|process| process.first_held(&sockets).is_some())
    }

    pub fn uses_forward_proxy_for(&self, server: &Upstream) -> bool {
        forward_proxy::applies(&self.environment, server)
    }

    /// Fails if it would not dial `listener` itself. It names no proxy's URL, which can hold a
    /// password.
    pub fn check_dials(
        &self,
        listener: &Upstream,
        kubeconfig: Option<&Kubeconfig>,
    ) -> Result<(), Problem> {
        if let Some(kubeconfig) = kubeconfig.filter(|each| each.has_proxy_url) {
            let path = kubeconfig.path.display();
            return Err(Problem::new(
                format!("{path} has a proxy-url, to which the kubelet would send even {listener}"),
                "remove that if this node can reach its masters directly, as kube-lifeline must",
            ));
        }
        if self.uses_forward_proxy_for(listener) {
            return Err(Problem::new(
                format!("the kubelet has HTTPS_PROXY set, and would send {listener} there"),
                format!(
                    "add {} to NO_PROXY in its unit, and restart it",
                    listener.host()
                ),
            ));
        }
        Ok(())
    }
}

/// The files win over the unit's own lines, as in systemd.
fn unit_environment() -> Environment {
    let property = |name| systemctl::property(KUBELET, name).unwrap_or_default();
    let mut assignments = shlex::split(&property("Environment")).unwrap_or_default();
    for line in property("EnvironmentFiles").lines() {
        // Each ends in " (ignore_errors=yes)" or the like.
        let path = line.rsplit_once(" (").map_or(line, |(path, _)| path);
        let text = file::read_text(Path::new(path), file::LARGEST).unwrap_or_default();
        let lines = text.lines().filter_map(shlex::split);
        assignments.extend(lines.map(|words| words.join(" ")));
    }
    let pairs = assignments.iter().filter_map(|each| each.split_once('='));
    pairs
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .collect()
}
