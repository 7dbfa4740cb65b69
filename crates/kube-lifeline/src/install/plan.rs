//! Works out all that `install` will change, and checks it against the cluster, before anything is touched.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::select_ok;
use lifeline_policy::Prefer;
use lifeline_proxy::api::{Client, Credentials, Failure, Kubeconfig, Reply, SERVICE_NAME};
use lifeline_proxy::discovery::LocalApiserver;
use lifeline_proxy::input::file;
use lifeline_proxy::status::Identity;

use super::record::{Change, Record, read, write};
use super::{edit, say, systemd};
use crate::config::{Address, CONFIG_FILE, Choices, Preference, Target};
use crate::error::{Error, OrError};
use crate::port::{self, Holder};

/// Longer than the proxy holds a client.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Plan {
    pub(super) listen: SocketAddr,
    pub(super) kubeconfig: Kubeconfig,
    /// The name that the kubelet will look for in the apiserver's certificate.
    pub(super) name: String,
    pub(super) original: String,
    pub(super) edited: String,
    files: Vec<Change>,
    proxy_is_running: bool,
}

impl Plan {
    pub(super) async fn make(flags: &Choices) -> Result<Plan, Error> {
        let old_config = match read(CONFIG_FILE.as_ref()) {
            Err(_) if fs::metadata(CONFIG_FILE).is_err_and(|error| error.kind() == ErrorKind::NotFound) => None,
            text => Some(text?),
        };
        let configured = Choices::parse(CONFIG_FILE.as_ref(), old_config.as_deref().unwrap_or_default())?;
        let mut choices = flags.clone().over(configured.clone());
        for path in [&mut choices.kubeconfig, &mut choices.state_dir] {
            *path = path.take().map(|path| std::path::absolute(&path).unwrap_or(path));
        }
        let kubeconfig = Kubeconfig::load(choices.kubeconfig.as_deref()).map_err(Error::from_advice)?;

        let proxy_is_running = systemd::is_active(systemd::SOCKET) || systemd::is_active(systemd::SERVICE);
        let listen = choose_listener(&mut choices, proxy_is_running)?;
        if choices.upstream.is_empty() {
            if choices.resolver(choices.listen()).is_the_proxy(&kubeconfig.server) {
                let what = format!("{} already points at {}", kubeconfig.path.display(), kubeconfig.server);
                return Err(Error::new(what, "name the masters with --upstream"));
            }
            choices.upstream.push(Target(kubeconfig.server.clone()));
        }
        if LocalApiserver::find(choices.host_root()).is_some() {
            choices.prefer.get_or_insert(Preference(Prefer::Local));
        }
        let name = working_name(&choices, &kubeconfig).await?;

        let original = read(&kubeconfig.path)?;
        let edited = edit::point(&kubeconfig.path, &original, &format!("https://{listen}"), Some(&name))?;
        let mut files = vec![(CONFIG_FILE.into(), config_text(old_config.as_deref(), &configured, &choices)?)];
        files.extend(systemd::unit_files(&choices.listen()));
        let change = |(path, after): (PathBuf, String)| Change {
            before: fs::read_to_string(&path).ok(),
            path,
            after: Some(after),
        };
        let mut files: Vec<_> = files.into_iter().map(change).filter(|change| change.before != change.after).collect();
        files.extend(systemd::binary_to_copy().map(|path| Change { path, before: None, after: None }));
        Ok(Plan { listen, kubeconfig, name, original, edited, files, proxy_is_running })
    }

    pub(super) fn steps(&self) -> Vec<String> {
        let Plan { listen, name, .. } = self;
        let mut steps: Vec<_> = self.files.iter().map(|change| format!("write {}", change.path.display())).collect();
        steps.extend([
            format!("enable and start {} and {}", systemd::SOCKET, systemd::SERVICE),
            format!("make a verified, authenticated request through {listen}"),
            format!("back up {}", self.kubeconfig.path.display()),
            format!("set its server to https://{listen}, and its tls-server-name to {name}"),
            "restart the kubelet".into(),
        ]);
        steps
    }

    pub(super) fn record(&self) -> Record {
        Record::new(self.listen, self.files.clone(), self.proxy_is_running)
    }

    pub(super) fn write_files(&self) -> Result<(), Error> {
        self.files.iter().try_for_each(|Change { path, after, .. }| match after {
            Some(text) => write(path, text.as_bytes(), 0o644),
            None => write(
                path,
                &fs::read("/proc/self/exe").or_error("cannot read this program", "install the package instead")?,
                0o755,
            ),
        })
    }
}

fn choose_listener(choices: &mut Choices, proxy_is_running: bool) -> Result<SocketAddr, Error> {
    if choices.listen.is_empty() {
        let (address, why) = port::choose(choices.host_root());
        say(&format!("The proxy will listen on {address}: {why}."));
        choices.listen.push(Address(address));
    }
    for address in choices.listen() {
        port::check_unclaimed(address, choices.host_root())?;
        let ours = |holder: &Holder| proxy_is_running && (holder.is("kube-lifeline") || holder.is("systemd"));
        if let Some(holder) = Holder::of(address).filter(|holder| !ours(holder)) {
            return Err(holder.complaint(address));
        }
    }
    let specific = choices.listen().into_iter().find(|address| !address.ip().is_unspecified());
    specific.ok_or_else(|| Error::new("the kubelet needs one address to dial", "add --listen 127.0.0.1:PORT"))
}

/// The first certificate name under which some master accepts the kubelet.
async fn working_name(choices: &Choices, kubeconfig: &Kubeconfig) -> Result<String, Error> {
    let resolver = choices.resolver(choices.listen());
    let (mut backends, mut error) = (Vec::new(), Error::new("no upstream has an address", "check --upstream"));
    for Target(upstream) in &choices.upstream {
        let lookup = resolver.lookup(upstream).await;
        backends.extend(lookup.answer.into_iter().flat_map(|answer| answer.addresses));
        error = lookup.problem.map_or(error, |problem| Error::from_advice(format!("{upstream}: {problem}")));
    }
    if backends.len() == 1 && choices.discover_endpoints != Some(true) {
        say("There is only one address, so nowhere to fail over to. Consider --upstream or --discover-endpoints.");
    }
    // One master's address is not in the others' certificates.
    let own = kubeconfig.verified_name();
    let names = if own.parse::<std::net::IpAddr>().is_ok() { [SERVICE_NAME, own] } else { [own, SERVICE_NAME] };
    for name in names.into_iter().filter(|_| !backends.is_empty()) {
        match select_ok(backends.iter().map(|&backend| Box::pin(request(backend, kubeconfig, name)))).await {
            Ok(_) => return Ok(name.into()),
            Err(failure) if failure.what.contains("lacks the name") => error = failure,
            Err(failure) => return Err(unchanged(failure)),
        }
    }
    Err(unchanged(error))
}

fn unchanged(error: Error) -> Error {
    Error::new(format!("{}; nothing has changed", error.what), error.help)
}

/// Makes the request that the kubelet would, verified under `name`. `/api` is closed to anonymous callers.
pub(super) async fn request(to: SocketAddr, kubeconfig: &Kubeconfig, name: &str) -> Result<(), Error> {
    let credentials = Credentials::as_client(kubeconfig, name);
    let path = kubeconfig.path.display();
    if credentials.status.identity == Identity::Anonymous {
        let why = credentials.status.problem.as_deref().unwrap_or("it has no client certificate or token");
        let help = "install needs a CA and a valid certificate or token there; else edit the kubeconfig by hand";
        return Err(Error::new(format!("cannot sign in with {path}: {why}"), help));
    }
    let (what, help) = match Client::new(to).get(&credentials, "/api", REQUEST_TIMEOUT).await {
        Ok(Reply { status: 200, .. }) => return Ok(()),
        Ok(Reply { status, .. }) => {
            (format!("the apiserver answers {status}"), format!("check the identity in {path}"))
        }
        Err(Failure::Certificate(why)) => {
            (format!("{why} (as {name})"), format!("check the CA in {path}, and that the upstream is this cluster"))
        }
        Err(failure) => (failure.to_string(), "`kube-lifeline doctor` checks each master".into()),
    };
    Err(Error::new(format!("the request to {to} failed: {what}"), help))
}

/// The operator's config as it is, with the keys that it lacks added.
fn config_text(old: Option<&str>, configured: &Choices, wanted: &Choices) -> Result<String, Error> {
    let mut text = old
        .unwrap_or("# Written by `kube-lifeline install`. After a change: systemctl reload kube-lifeline\n")
        .to_string();
    let (had, wanted) = (configured.entries(), wanted.entries());
    let missing: Vec<_> = wanted.iter().filter(|(key, value)| had.get(*key) != Some(value)).collect();
    for (key, value) in &missing {
        let separator = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        text += &format!("{separator}{key}: {value}\n");
    }
    if Choices::parse(Path::new(CONFIG_FILE), &file::decode(text.as_bytes())).is_ok_and(|it| it.entries() == wanted) {
        return Ok(text);
    }
    let lines = missing.iter().map(|(key, value)| format!("{key}: {value}")).collect::<Vec<_>>().join(", ");
    Err(Error::new(
        format!("{CONFIG_FILE} says otherwise, or cannot simply be added to"),
        format!("set this there by hand: {lines}"),
    ))
}
