//! Where addresses come from: upstreams, hosts files, DNS, this host's apiserver, and an earlier run.

mod dns;
mod local;
mod resolver;
pub(crate) mod saved;
mod upstream;

pub(crate) use local::find_local;
pub use local::{LocalApiserver, is_own};
pub use resolver::{Lookup, Resolver};
pub use upstream::{BadUpstream, Upstream};
