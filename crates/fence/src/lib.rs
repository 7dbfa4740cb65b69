//! Resets the flows that lead to some addresses, and sends new ones for one address to another.
//!
//! It speaks netlink, and knows nothing of probes or Kubernetes. That work needs `CAP_NET_ADMIN`
//! and `CAP_NET_RAW`, so it runs in a process of its own: [`Helper`] starts one, in which
//! [`serve`] takes each [`Order`] and answers with a [`HelperReply`].

mod attribute;
mod counters;
mod expression;
mod flows;
mod helper;
mod message;
mod nudge;
mod privileges;
mod rules;
mod server;
mod table;

pub use helper::Helper;
pub use message::{Counts, Detour, Fault, HelperReply, LIFETIME, Order};
pub use privileges::Privileges;
pub use server::{check, serve};
