//! What is on this host, and how it is changed: ports, clients, the kubelet, the apiserver's
//! manifest, systemd, and the steps of `install` and `uninstall`. Nearly all of it blocks.

mod apiserver;
mod clients;
pub mod conntrack;
mod fact;
pub mod fence;
pub mod install;
mod kubelet;
pub mod mirror;
mod owner;
pub mod pods;
pub mod port;
mod proc;
mod sock_diag;
pub mod sockets;
pub mod state;
mod systemctl;

pub use apiserver::{LocalApiserver, find_local};
pub use clients::{ClientFinder, FoundClient, KUBELET};
pub use kubelet::Kubelet;
pub use owner::Owner;
pub use sock_diag::{SocketOwner, owner_of, until_next_try};
