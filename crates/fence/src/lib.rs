//! Resets the flows that lead to some addresses, and sends new ones for one address to another.
//!
//! It works through nftables where packets meet that, and else through a packet socket and a
//! program on the pods' cgroup. It knows nothing of probes or Kubernetes. The work needs
//! capabilities, so it runs in a process of its own: [`Helper`] starts one, in which [`serve`]
//! takes each [`Order`] and answers with a [`HelperReply`].

mod attribute;
mod batch;
mod census;
mod cgroup;
mod client;
mod connect;
mod cost;
mod counters;
mod elements;
mod expression;
mod flows;
mod forger;
mod helper;
mod hold;
mod link;
mod message;
mod nudge;
mod privileges;
mod raw;
mod rules;
mod segment;
mod server;
mod sockopt;
mod survey;
mod surveyor;
mod table;
mod tap;
mod worker;

pub use cgroup::cgroups;
pub use helper::{Helper, has_outdated_helper};
pub use hold::Hold;
pub use message::{
    Counts, Detour, DetourFault, Fault, Freed, HelperReply, HelperReport, LEASE, Order, PodCover,
    PodPath, Signature, Targets,
};
pub use privileges::{Privileges, become_user};
pub use server::{check, check_pods, serve};
pub use survey::{Conventions, namespace_of, processes_by_namespace};
