//! Works out, from the options and the files, what the proxy needs of the disk. All of it blocks.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use lifeline_client::names::{MACHINE_ID, Resolver, Upstream};
use lifeline_client::{Credentials, Identity, service};
use lifeline_files::Stamps;
use lifeline_policy::ProbeCredentials;

use super::credentials::CredentialsWatch;
use crate::options::Options;
use crate::saved;

/// The files as they were at one moment.
pub(crate) struct Files {
    /// Tells this node from every other, across reboots.
    pub(crate) identity: String,
    /// Another `Arc` whenever they have been read again.
    pub(crate) credentials: Arc<Credentials>,
    kubelet_name: Option<Box<str>>,
    pub(crate) resolver: Arc<Resolver>,
    /// By their names in the policy.
    pub(crate) upstreams: BTreeMap<String, Upstream>,
    /// The Service's address, in a pod whose kubeconfig names the Service.
    pub(crate) service: Option<SocketAddr>,
    /// What an earlier run saved for the first upstreams that this one had.
    pub(crate) saved: Vec<SocketAddr>,
}

impl Files {
    pub(crate) fn probe_credentials(&self) -> ProbeCredentials {
        ProbeCredentials {
            anonymous: self.credentials.status.identity == Identity::Anonymous,
            kubelet_name: self.kubelet_name.clone(),
        }
    }
}

pub(super) struct Reader {
    options: Options,
    identity: String,
    credentials: CredentialsWatch,
    resolver: Arc<Resolver>,
    resolver_stamps: Stamps,
    /// The kubeconfig's last server that was not this proxy, in this run or an earlier one.
    inherited: Vec<Upstream>,
    upstreams: BTreeMap<String, Upstream>,
    saved: Vec<SocketAddr>,
}

impl Reader {
    pub(super) fn new(options: Options) -> Reader {
        let host = &options.resolver.host;
        let machine_id = host
            .read_text(&host.under_root(MACHINE_ID))
            .unwrap_or_default();
        let system = rustix::system::uname();
        let mut reader = Reader {
            identity: format!(
                "{} {}",
                system.nodename().to_string_lossy(),
                machine_id.trim()
            ),
            credentials: CredentialsWatch::new(options.kubeconfig.as_deref(), host),
            resolver: options.resolver.read([]).into(),
            resolver_stamps: Stamps::default(),
            inherited: Vec::new(),
            upstreams: BTreeMap::new(),
            saved: Vec::new(),
            options,
        };
        reader.read_names();
        reader
    }

    pub(super) fn files(&self) -> Files {
        Files {
            identity: self.identity.clone(),
            credentials: self.credentials.current.clone(),
            kubelet_name: self.credentials.verified_name.clone(),
            resolver: self.resolver.clone(),
            upstreams: self.upstreams.clone(),
            service: self.service(),
            saved: self.saved.clone(),
        }
    }

    fn service(&self) -> Option<SocketAddr> {
        service::behind(self.credentials.server.as_ref()?)
    }

    pub(super) fn configure(&mut self, options: Options) {
        self.options = options;
        self.refresh_credentials();
        self.read_names();
    }

    /// Says whether any file had changed.
    pub(super) fn refresh(&mut self) -> bool {
        let changed = self.refresh_credentials() || self.resolver_stamps.changed();
        if changed {
            self.read_names();
        }
        changed
    }

    fn refresh_credentials(&mut self) -> bool {
        let given = self.options.kubeconfig.as_deref();
        self.credentials.refresh(given, &self.options.resolver.host)
    }

    fn read_names(&mut self) {
        self.resolver_stamps = self.options.resolver.stamps();
        let had_none = self.upstreams.is_empty();
        let upstreams = self.choose_upstreams().into_iter();
        self.upstreams = upstreams
            .map(|upstream| (upstream.to_string(), upstream))
            .collect();
        self.resolver = self.options.resolver.read(self.upstreams.values()).into();

        if let Some(folder) = &self.options.state_dir
            && had_none
            && !self.upstreams.is_empty()
        {
            let names: Vec<_> = self.upstreams.keys().cloned().collect();
            self.saved = saved::load(folder, &names);
        }
    }

    /// Those of the options, or else the kubeconfig's server. The Service is none: it is only asked
    /// for the masters.
    fn choose_upstreams(&mut self) -> Vec<Upstream> {
        if self.service().is_some() {
            return self.options.upstreams.clone();
        }
        let server = self.credentials.server.clone();
        if server
            .as_ref()
            .is_some_and(|server| !self.options.resolver.is_the_proxy(server))
        {
            self.inherited = Vec::from_iter(server.clone());
        }
        if !self.options.upstreams.is_empty() {
            return self.options.upstreams.clone();
        }
        if let Some(folder) = self
            .options
            .state_dir
            .as_ref()
            .filter(|_| self.inherited.is_empty())
        {
            self.inherited = saved::upstreams(folder);
        }
        if !self.inherited.is_empty() {
            return self.inherited.clone();
        }
        // A server that is this proxy is still looked up, so that the log and the status say what
        // is wrong.
        Vec::from_iter(server)
    }
}
