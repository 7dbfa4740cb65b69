//! Protects a node from its kubelet's first request, under the usual `kubeadm join`.
//!
//! kubeadm writes a bootstrap kubeconfig and then starts the kubelet. In between, the kubelet's
//! unit runs [`before_kubelet`].

use std::net::SocketAddr;
use std::path::Path;

use lifeline_client::Kubeconfig;
use lifeline_client::names::Upstream;
use lifeline_files::Host;
use lifeline_problem::Problem;

use super::disk::{read_exactly, write};
use super::record::Record;
use super::repoint::Repoint;
use super::sign_in::sign_in;
use crate::kubelet::Kubelet;

/// TLS bootstrap leaves `tls-server-name` out of the kubeconfig that it writes. So the server must
/// be a name that is in the certificate, and the hosts file leads that to the proxy.
const NAME: &str = "kubernetes";
const HOSTS: &str = "/etc/hosts";
const REMARK: &str = "# kube-lifeline, until the kubelet's next start";
const BOOTSTRAP: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

/// What a joining kubelet dials.
pub fn join_server(listen: SocketAddr) -> Result<Upstream, Problem> {
    Ok(format!("{NAME}:{}", listen.port()).parse()?)
}

/// If it fails, the kubelet starts as it would have.
pub async fn before_kubelet() -> Result<(), Problem> {
    let Some(mut record) = Record::load()? else {
        return Ok(());
    };
    let server = join_server(record.listen)?;
    let load = |path: &str| Kubeconfig::load(Some(path.as_ref()), &Host::default());
    if Path::new(KUBECONFIG).exists() {
        if load(KUBECONFIG)?.server == server {
            dial_by_address(&mut record)?;
        }
    } else if Path::new(BOOTSTRAP).exists() {
        send_to_proxy(&mut record, &load(BOOTSTRAP)?, &server).await?;
    }
    Ok(())
}

async fn send_to_proxy(
    record: &mut Record,
    bootstrap: &Kubeconfig,
    server: &Upstream,
) -> Result<(), Problem> {
    if bootstrap.server != *server {
        Kubelet::about_to_start().check_dials(server, Some(bootstrap))?;
        sign_in(record.listen, bootstrap, NAME).await?;
    }
    let hosts = hosts_without_name()? + &format!("{} {NAME} {REMARK}\n", record.listen.ip());
    write(HOSTS.as_ref(), hosts.as_bytes(), 0o644)?;
    if bootstrap.server == *server {
        return Ok(());
    }
    Repoint::prepare(record, &bootstrap.path, &format!("https://{server}"), None)?
        .carry_out(record, KUBECONFIG.as_ref())
}

/// Ends the need for the hosts file, which cloud-init may write anew at any boot.
fn dial_by_address(record: &mut Record) -> Result<(), Problem> {
    let (path, server) = (Path::new(KUBECONFIG), format!("https://{}", record.listen));
    Repoint::prepare(record, path, &server, Some(NAME))?.carry_out(record, path)?;
    remove_name()
}

pub(super) fn remove_name() -> Result<(), Problem> {
    if read_exactly(HOSTS.as_ref()).is_ok_and(|hosts| hosts.contains(REMARK)) {
        write(HOSTS.as_ref(), hosts_without_name()?.as_bytes(), 0o644)?;
    }
    Ok(())
}

fn hosts_without_name() -> Result<String, Problem> {
    let hosts = read_exactly(HOSTS.as_ref())?;
    let others = hosts
        .split_terminator('\n')
        .filter(|line| !line.contains(REMARK));
    Ok(others.map(|line| format!("{line}\n")).collect())
}
