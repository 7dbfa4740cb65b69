//! Finds the kubeconfig as kubectl does, and lays the flags over it.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;

use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use lifeline_problem::{OrProblem, Problem};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::errors;
use crate::cli::KubectlFlags;

pub(super) async fn load(flags: &KubectlFlags) -> Result<Config, Problem> {
    let paths = paths(flags);
    let mut config = match &flags.server {
        _ if !paths.is_empty() => read(&paths, flags).await?,
        Some(server) => Config::new(server.clone()),
        None => Config::incluster().map_err(|_| {
            Problem::new(
                "there is no kubeconfig",
                "set KUBECONFIG, or give --kubeconfig",
            )
        })?,
    };
    lay_over_cluster(&mut config, flags)?;
    lay_over_user(&mut config, flags);
    // It would ask a node that is down again and again.
    config.default_retry = false;
    Ok(config)
}

/// Only one that is named by the flag must exist.
fn paths(flags: &KubectlFlags) -> Vec<PathBuf> {
    if let Some(path) = &flags.kubeconfig {
        return vec![path.clone()];
    }
    let mut paths = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube").join("config"))),
    };
    paths.retain(|path| path.exists());
    paths
}

async fn read(paths: &[PathBuf], flags: &KubectlFlags) -> Result<Config, Problem> {
    let mut merged = Kubeconfig::default();
    for path in paths {
        merged = Kubeconfig::read_from(path)
            .and_then(|next| merged.merge(next))
            .map_err(|error| errors::of_kubeconfig(&error).about(path.display()))?;
    }
    let mut clusters = merged.clusters.iter().filter_map(|it| it.cluster.as_ref());
    let names_a_proxy = clusters.any(|cluster| cluster.proxy_url.is_some());
    let options = KubeConfigOptions {
        context: flags.context.clone(),
        cluster: flags.cluster.clone(),
        user: flags.user.clone(),
    };
    let mut config = Config::from_custom_kubeconfig(merged, &options)
        .await
        .map_err(|error| errors::of_kubeconfig(&error).about("the kubeconfig"))?;
    // Go exempts loopback from HTTPS_PROXY, and `kube` does not.
    if !names_a_proxy && config.cluster_url.host().is_some_and(is_loopback) {
        config.proxy_url = None;
    }
    Ok(config)
}

fn is_loopback(host: &str) -> bool {
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
}

fn lay_over_cluster(config: &mut Config, flags: &KubectlFlags) -> Result<(), Problem> {
    if let Some(server) = &flags.server {
        (config.cluster_url, config.tls_server_name) = (server.clone(), None);
    }
    if config.cluster_url.scheme().is_none() {
        let url = format!("https://{}", config.cluster_url).parse();
        config.cluster_url =
            url.or_problem("the server is no URL", "give it as https://HOST:PORT")?;
    }
    config.tls_server_name = flags
        .tls_server_name
        .clone()
        .or(config.tls_server_name.take());
    if let Some(path) = &flags.certificate_authority {
        let read = CertificateDer::pem_file_iter(path)
            .and_then(|all| all.map(|each| Ok(each?.to_vec())).collect());
        let roots = read.or_problem(format!("cannot read {path}"), "name a CA's PEM file")?;
        (config.root_cert, config.root_cert_file) = (Some(roots), None);
        config.accept_invalid_certs = false;
    }
    if let Some(is_skipped) = flags.insecure_skip_tls_verify {
        config.accept_invalid_certs = is_skipped;
    }
    Ok(())
}

fn lay_over_user(config: &mut Config, flags: &KubectlFlags) {
    let user = &mut config.auth_info;
    if let Some(path) = &flags.client_certificate {
        (user.client_certificate, user.client_certificate_data) = (Some(path.clone()), None);
    }
    if let Some(path) = &flags.client_key {
        (user.client_key, user.client_key_data) = (Some(path.clone()), None);
    }
    if let Some(token) = &flags.token {
        (user.token, user.auth_provider, user.exec) = (Some(token.as_str().into()), None, None);
    }
    user.impersonate = flags.as_user.clone().or(user.impersonate.take());
    user.impersonate_uid = flags.as_uid.clone().or(user.impersonate_uid.take());
    if !flags.as_group.is_empty() {
        user.impersonate_groups = Some(flags.as_group.clone());
    }
}
