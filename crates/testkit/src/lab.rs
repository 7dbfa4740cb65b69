//! A small cluster on a patch of loopback of its own, with a folder that stands for a node's root.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::ClientConfig;
use tempfile::TempDir;

use crate::{Apiserver, Ca, Client, Dns, Finished, LONGEST_WAIT, Proxy, Zone};

pub const NAME: &str = "api.cluster.example";
/// Under the ephemeral range, and not a port that a real apiserver on this machine would have.
const PORT: u16 = 26443;

pub struct Lab {
    pub ca: Ca,
    pub tls: Arc<ClientConfig>,
    pub dns: Dns,
    pub masters: Vec<Apiserver>,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub program: PathBuf,
    root: TempDir,
}

impl Lab {
    /// The masters are in DNS with a TTL of 1 s, and the node has a kubeconfig that names them.
    pub fn new(program: &str, masters: u8) -> Lab {
        let (ca, patch) = (Ca::default(), [fastrand::u8(2..255), fastrand::u8(..)]);
        let at = |host, port| SocketAddr::from(([127, patch[0], patch[1], host], port));
        let lab = Lab {
            tls: ca.client(),
            dns: Dns::start(at(250, 0), Zone::Silent),
            masters: (1..=masters)
                .map(|host| Apiserver::start(at(host, PORT), &ca))
                .collect(),
            ca,
            listen: at(200, PORT),
            admin: at(200, PORT + 1),
            program: program.into(),
            root: TempDir::new().unwrap(),
        };
        lab.publish(&lab.masters);
        let (certificate, key) = lab.ca.identity(2100);
        lab.write("pki/ca.crt", lab.ca.pem());
        lab.write("pki/client.pem", certificate + &key);
        lab.write(
            "kubelet.conf",
            lab.kubeconfig("client-certificate: pki/client.pem\n    client-key: pki/client.pem"),
        );
        lab.write("config.yaml", "");
        lab
    }

    pub fn kubeconfig(&self, user: &str) -> String {
        format!(
            "current-context: node
contexts:
- name: node
  context: {{cluster: ours, user: kubelet}}
clusters:
- name: ours
  cluster:
    server: https://{NAME}:{PORT}
    certificate-authority: pki/ca.crt
users:
- name: kubelet
  user:
    {user}
"
        )
    }

    /// Where master number `host` is, or would be.
    pub fn address(&self, host: u8) -> SocketAddr {
        let IpAddr::V4(ip) = self.listen.ip() else {
            unreachable!()
        };
        SocketAddr::from(([127, ip.octets()[1], ip.octets()[2], host], PORT))
    }

    pub fn master(&self, address: SocketAddr) -> &Apiserver {
        self.masters
            .iter()
            .find(|master| master.address == address)
            .unwrap()
    }

    pub fn publish<'a>(&self, masters: impl IntoIterator<Item = &'a Apiserver>) {
        self.dns.set(Zone::Addresses(
            masters
                .into_iter()
                .map(|master| master.address.ip())
                .collect(),
            1,
        ));
    }

    /// What every master gives as the cluster's own list.
    pub fn list(&self, listed: &[Apiserver]) {
        let addresses: Vec<_> = listed.iter().map(|master| master.address).collect();
        self.masters.iter().for_each(|each| each.list(&addresses));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Renames a new file over any old one.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let (path, draft) = (self.path(name), self.path("draft"));
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&draft, bytes))
            .unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// The flags that keep `run` or `doctor` inside the lab, less any that `extra` gives or names
    /// with `!`.
    pub fn flags(&self, extra: &[&str]) -> Vec<String> {
        let own = [
            ("--listen", self.listen.to_string()),
            ("--admin", self.admin.to_string()),
            ("--nameserver", self.dns.address.to_string()),
            ("--host-root", self.path("").display().to_string()),
            (
                "--kubeconfig",
                self.path("kubelet.conf").display().to_string(),
            ),
            ("--config", self.path("config.yaml").display().to_string()),
        ];
        let kept = own.into_iter().filter(|(flag, _)| {
            !extra
                .iter()
                .any(|word| word.trim_start_matches('!') == *flag)
        });
        let extra = extra
            .iter()
            .filter(|word| !word.starts_with('!'))
            .map(|word| word.to_string());
        kept.flat_map(|(flag, value)| [flag.into(), value])
            .chain(extra)
            .collect()
    }

    /// Runs a command to its end, with the lab's flags.
    pub fn command(&self, verb: &str, extra: &[&str]) -> Finished {
        Finished::of(
            Command::new(&self.program)
                .arg(verb)
                .args(self.flags(extra)),
        )
    }

    /// Gives the proxy once it answers.
    pub fn launch(&self, extra: &[&str]) -> Proxy {
        Proxy::start(
            Command::new(&self.program)
                .arg("run")
                .args(self.flags(extra)),
            self.admin,
        )
    }

    /// Gives the proxy once it can use every master.
    pub fn run(&self, extra: &[&str]) -> Proxy {
        let proxy = self.launch(extra);
        proxy.wait_for_usable(self.masters.len());
        proxy
    }

    pub fn client(&self) -> Client {
        Client::connect(self.listen, &self.tls, LONGEST_WAIT).unwrap()
    }

    /// Both ends of one relayed connection: the client's, and then the one at `master`.
    pub fn ends(&self, master: &Apiserver) -> (TcpStream, Arc<TcpStream>) {
        use std::io::{Read, Write};
        let mut client = TcpStream::connect(self.listen).unwrap();
        client
            .set_read_timeout(Some(LONGEST_WAIT))
            .and_then(|()| client.write_all(b"!"))
            .unwrap();
        let backend = master
            .take_raw(LONGEST_WAIT)
            .expect("the connection should reach this master");
        (&*backend).read_exact(&mut [0]).unwrap();
        (client, backend)
    }
}
