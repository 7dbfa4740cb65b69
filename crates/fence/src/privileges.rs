//! Which user and which capabilities each of the two processes keeps.

use std::io;

use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, capabilities, remove_capability_from_bounding_set, set_capabilities,
    set_keep_capabilities, set_no_new_privs, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};

const FOR_THE_FENCE: CapabilitySet = CapabilitySet::NET_ADMIN.union(CapabilitySet::NET_RAW);
/// With the one that only the `connect` program needs.
const FOR_THE_HELPER: CapabilitySet = FOR_THE_FENCE.union(CapabilitySet::BPF);
const TO_CHANGE_USER: CapabilitySet = CapabilitySet::SETUID.union(CapabilitySet::SETGID);
/// Its user and its group. systemd gives out none from 65520 to 65533, and `nobody` is shared.
const HELPER_ID: u32 = 65521;

#[derive(Clone, Copy)]
pub enum Privileges {
    Helper,
    /// Enough to read the kubelet's key, and to listen on a low port.
    BesideHelper,
    /// Whatever the process has, but for what was meant for the helper.
    WithoutFence,
}

impl Privileges {
    /// Gives up all others for good. It changes only this thread and those that it starts later, so
    /// call it while there is no other.
    pub fn keep_only(self) -> io::Result<()> {
        let kept = match self {
            Privileges::Helper => FOR_THE_HELPER,
            Privileges::BesideHelper => {
                CapabilitySet::DAC_READ_SEARCH | CapabilitySet::NET_BIND_SERVICE
            }
            Privileges::WithoutFence => !(FOR_THE_HELPER | TO_CHANGE_USER),
        };
        let mut sets = capabilities(None)?;
        // A sandbox that has granted nothing more may forbid the calls below.
        if kept.contains(sets.permitted) {
            return Ok(());
        }
        // Root would get them all back with its next `exec`.
        set_no_new_privs(true)?;
        if sets.effective.contains(CapabilitySet::SETPCAP) {
            for capability in (CapabilitySet::all() - kept).iter() {
                // It fails for a capability that this kernel does not know.
                _ = remove_capability_from_bounding_set(capability);
            }
        }
        sets.effective &= kept;
        sets.permitted &= kept;
        sets.inheritable &= kept;
        Ok(set_capabilities(None, sets)?)
    }
}

/// As its own user, the helper can read none of the proxy's files, and the proxy cannot kill it.
pub(crate) fn become_helper() -> io::Result<()> {
    let group = Gid::from_raw(HELPER_ID);
    let change = || {
        set_thread_groups(&[])?;
        set_thread_res_gid(group, group, group)?;
        become_user(HELPER_ID)
    };
    // It fails in a user namespace that lacks the number, and without the two capabilities. A fence
    // as the proxy's user is better than none.
    _ = change();
    Privileges::Helper.keep_only()
}

/// It keeps the capabilities, for [`Privileges::keep_only`] to take. Call it as early as that.
pub fn become_user(id: u32) -> io::Result<()> {
    let (user, sets) = (Uid::from_raw(id), capabilities(None)?);
    set_keep_capabilities(true)?;
    set_thread_res_uid(user, user, user)?;
    set_capabilities(None, sets)?;
    // The change has given this process's own files in /proc to root.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

pub(crate) fn may_fence() -> bool {
    holds(FOR_THE_FENCE)
}

pub(crate) fn may_load_programs() -> bool {
    holds(CapabilitySet::BPF)
}

fn holds(wanted: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted))
}
