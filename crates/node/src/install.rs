//! The steps of `install` and `uninstall`.
//!
//! Each change is recorded before it is made, so whatever happens can be undone. The binary shows
//! the steps, asks for consent, and brings the text of the config.

mod disk;
mod edit;
mod join;
mod old_proxy;
mod plan;
mod record;
mod refresh;
mod repoint;
mod sign_in;
mod stranding;
mod systemd;
mod takeover;
mod undo;

pub use disk::read_exactly;
pub use join::{before_kubelet, join_server};
pub use old_proxy::OldProxy;
pub use plan::{KubeletRoute, Plan, WantedInstall, check_listeners};
pub use record::Record;
pub use refresh::refresh_fence_drop_in;
pub use sign_in::working_name;
pub use systemd::{
    has_outdated_unit, lock, proxy_is_active, proxy_is_enabled, restart_mirror, restart_service,
    service_pid,
};
pub use undo::Undo;
