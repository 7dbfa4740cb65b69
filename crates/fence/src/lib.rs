//! Resets the flows that lead to some addresses, and sends new ones for one address to another.
//!
//! It speaks netlink, and knows nothing of probes or Kubernetes. That work needs `CAP_NET_ADMIN`
//! and `CAP_NET_RAW`, so it runs in a process of its own: [`Helper`] starts one, in which
//! [`serve`] takes each [`Order`] and answers with a [`HelperReply`].

mod attribute;
mod batch;
mod census;
mod counters;
mod elements;
mod expression;
mod flows;
mod helper;
mod link;
mod message;
mod nudge;
mod privileges;
mod raw;
mod rules;
mod server;
mod table;
mod worker;

pub use helper::Helper;
pub use message::{
    Counts, Detour, Fault, Freed, HelperReply, HelperReport, LEASE, Order, Signature, Targets,
};
pub use privileges::Privileges;
pub use server::{check, serve};
