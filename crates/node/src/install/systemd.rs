//! The unit files, the program that they run, and starting and stopping them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use lifeline_problem::{OrProblem, Problem};
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::port::LISTEN;
use crate::systemctl::{is_active, property, run, systemctl};

pub(super) const SERVICE: &str = "kube-lifeline.service";
pub(super) const SOCKET: &str = "kube-lifeline.socket";
const MIRROR: &str = "kube-lifeline-mirror.service";

const UNITS: [(&str, &str); 3] = [
    (
        SERVICE,
        include_str!("../../../../systemd/kube-lifeline.service"),
    ),
    (
        SOCKET,
        include_str!("../../../../systemd/kube-lifeline.socket"),
    ),
    (
        MIRROR,
        include_str!("../../../../systemd/kube-lifeline-mirror.service"),
    ),
];
/// The unit sets it, to a digest of itself and of the fence's drop-in.
const UNIT_REVISION: &str = "KUBE_LIFELINE_UNIT";
const PACKAGED_PROGRAM: &str = "/usr/bin/kube-lifeline";
/// The unit cannot see into home folders, where `cargo install` puts the program.
const LOCAL_PROGRAM: &str = "/usr/local/bin/kube-lifeline";
/// For a host whose /usr is read-only, such as Flatcar.
const PROGRAM_OUTSIDE_USR: &str = "/opt/bin/kube-lifeline";
pub(super) const THIS_PROGRAM: &str = "/proc/self/exe";
const PACKAGED_UNITS: [&str; 2] = ["/usr/lib/systemd/system", "/lib/systemd/system"];
const LOCAL_UNITS: &str = "/etc/systemd/system";
/// The link that systemd makes, and the folder behind it. `systemctl clean` leaves a dynamic user's
/// folder in place.
const STATE_FOLDER: [&str; 2] = ["/var/lib/kube-lifeline", "/var/lib/private/kube-lifeline"];

fn is_packaged() -> bool {
    PACKAGED_UNITS
        .iter()
        .any(|folder| Path::new(folder).join(SERVICE).exists())
}

fn program() -> &'static str {
    if Path::new(PACKAGED_PROGRAM).exists() {
        return PACKAGED_PROGRAM;
    }
    let mut folders = Path::new(LOCAL_PROGRAM).ancestors();
    let disk = folders.find_map(|folder| statvfs(folder).ok());
    let is_read_only = disk.is_some_and(|disk| disk.f_flag.contains(StatVfsMountFlags::RDONLY));
    if is_read_only || Path::new(PROGRAM_OUTSIDE_USR).exists() {
        PROGRAM_OUTSIDE_USR
    } else {
        LOCAL_PROGRAM
    }
}

/// Where this program must be copied to, unless it is there already or a package has brought one.
pub(super) fn program_to_write() -> Option<PathBuf> {
    let path = program();
    let differs = path != PACKAGED_PROGRAM && fs::read(path).ok() != fs::read(THIS_PROGRAM).ok();
    differs.then(|| path.into())
}

/// The units unless a package has brought them, and a drop-in if the socket is not the usual one.
pub(super) fn unit_files(listen: &[SocketAddr]) -> Vec<(PathBuf, String)> {
    let folder = Path::new(LOCAL_UNITS);
    let program = program();
    let mut files = Vec::new();
    if !is_packaged() {
        for (name, text) in UNITS {
            files.push((folder.join(name), text.replace(PACKAGED_PROGRAM, program)));
        }
    }
    if listen != [LISTEN] {
        // An empty value clears what the unit itself lists.
        let mut text = String::from("[Socket]\nExecStartPre=\nListenStream=\n");
        for address in listen {
            text += &format!("ExecStartPre={program} check-port {address}\n");
            text += &format!("ListenStream={address}\n");
        }
        // A scope in an IPv6 address would read as a specifier.
        let text = text.replace('%', "%%");
        files.push((folder.join(format!("{SOCKET}.d/listen.conf")), text));
    }
    files
}

pub(super) fn fence_drop_in() -> (PathBuf, String) {
    let path = Path::new(LOCAL_UNITS).join(format!("{SERVICE}.d/fence.conf"));
    (path, include_str!("../../../../systemd/fence.conf").into())
}

pub(super) fn join_drop_in() -> (PathBuf, String) {
    let path = Path::new(LOCAL_UNITS).join("kubelet.service.d/kube-lifeline.conf");
    let text = include_str!("../../../../systemd/join.conf");
    (path, text.replace(PACKAGED_PROGRAM, program()))
}

/// Whether it is one of the proxy's units, or a drop-in of one.
pub(super) fn is_unit_file(path: &Path) -> bool {
    starts_with(path, "kube-lifeline")
}

pub(super) fn is_socket_file(path: &Path) -> bool {
    starts_with(path, SOCKET)
}

fn starts_with(path: &Path, name: &str) -> bool {
    let below = path.strip_prefix(LOCAL_UNITS);
    below.is_ok_and(|below| below.to_string_lossy().starts_with(name))
}

pub fn proxy_is_active() -> bool {
    is_active(SOCKET) || is_active(SERVICE)
}

pub(super) fn socket_is_active() -> bool {
    is_active(SOCKET)
}

/// Whether a boot would start it.
pub fn proxy_is_enabled() -> bool {
    is_enabled(SOCKET) || is_enabled(SERVICE)
}

fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", "--quiet", unit]).is_ok()
}

/// Whether both units run, and will after a boot.
pub(super) fn proxy_is_in_place() -> bool {
    [SOCKET, SERVICE]
        .into_iter()
        .all(|unit| is_active(unit) && is_enabled(unit))
}

pub fn service_pid() -> Option<i32> {
    let pid = property(SERVICE, "MainPID")?.trim().parse().ok()?;
    (pid != 0).then_some(pid)
}

/// Whether that process was started by another release's unit, and so has that one's sandbox. If its
/// environment cannot be read, the answer is yes: a restart is safe, and an old sandbox may not be.
pub fn has_outdated_unit(pid: i32) -> bool {
    let environment = procfs::process::Process::new(pid).and_then(|process| process.environ());
    let running = environment
        .ok()
        .and_then(|mut all| all.remove(OsStr::new(UNIT_REVISION)));
    let loaded = property(SERVICE, "Environment").unwrap_or_default();
    let mut loaded = loaded
        .split_whitespace()
        .filter_map(|each| each.split_once('='));
    let loaded = loaded.find(|(name, _)| *name == UNIT_REVISION);
    loaded.is_some_and(|(_, revision)| running != Some(revision.into()))
}

/// The socket holds new clients meanwhile.
pub fn restart_service() -> Result<(), Problem> {
    systemctl(&["restart", SERVICE])
}

/// The proxy keeps its credentials meanwhile.
pub fn restart_mirror() -> Result<(), Problem> {
    if is_active(MIRROR) {
        systemctl(&["restart", MIRROR])?;
    }
    Ok(())
}

/// By the command that a package's script runs.
pub(super) fn upgrade_service() -> Result<(), Problem> {
    let output = Command::new(THIS_PROGRAM)
        .args(["upgrade", "--service"])
        .output();
    let (what, help) = ("cannot upgrade the proxy", "see `kube-lifeline status`");
    let output = output.or_problem(what, help)?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let why = stderr.lines().find_map(|line| line.strip_prefix("error: "));
    if output.status.success() {
        Ok(())
    } else {
        Err(Problem::new(why.unwrap_or(what), help))
    }
}

/// The socket too, since its address may have changed.
pub(super) fn restart_proxy() -> Result<(), Problem> {
    stop_proxy()?;
    start_proxy()
}

pub(super) fn stop_proxy() -> Result<(), Problem> {
    systemctl(&["stop", SOCKET, SERVICE])
}

pub(super) fn start_proxy() -> Result<(), Problem> {
    systemctl(&["start", SOCKET])?;
    systemctl(&["start", SERVICE])
}

/// Has systemd try to start the socket each second, for two minutes or until this is dropped. So a
/// port that is given up is taken even if this process is killed.
pub(super) struct SocketRetry;

impl SocketRetry {
    const UNIT: &str = "kube-lifeline-takeover.service";

    pub(super) fn start() -> Result<SocketRetry, Problem> {
        // That of a run which was killed.
        drop(SocketRetry);
        let script =
            format!("for try in $$(seq 120); do sleep 1; systemctl start {SOCKET} && exit; done");
        let unit = format!("--unit={}", SocketRetry::UNIT);
        run(
            "systemd-run",
            &["--quiet", "--collect", &unit, "sh", "-c", &script],
        )?;
        Ok(SocketRetry)
    }
}

impl Drop for SocketRetry {
    fn drop(&mut self) {
        // It fails if the unit has ended by itself.
        _ = systemctl(&["stop", SocketRetry::UNIT]);
    }
}

/// Stops and disables whichever of the units exist, and removes the saved addresses.
pub(super) fn retire_proxy() -> Result<(), Problem> {
    for unit in [SOCKET, SERVICE] {
        let exists = is_packaged() || Path::new(LOCAL_UNITS).join(unit).exists();
        if exists {
            systemctl(&["disable", "--now", unit])?;
            _ = systemctl(&["reset-failed", unit]);
        }
    }
    for path in STATE_FOLDER {
        _ = fs::remove_dir_all(path);
    }
    Ok(())
}

/// Held while the node is being changed. The kernel lets go of it if the process is killed.
pub fn lock() -> Result<File, Problem> {
    let folder = File::open("/run/systemd/system");
    let folder = folder.or_problem(
        "systemd is not running here",
        "elsewhere, see `kube-lifeline manifest`",
    )?;
    folder.try_lock().or_problem(
        "another install or uninstall is running",
        "wait for it to end",
    )?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_units_revision_changes_with_its_settings() {
        let (unit, drop_in) = (UNITS[0].1, fence_drop_in().1);
        let is_setting = |line: &&str| !line.starts_with('#') && !line.contains(UNIT_REVISION);
        let settings = unit.lines().chain(drop_in.lines()).filter(is_setting);
        let mix = |digest: u32, byte| digest.wrapping_mul(31).wrapping_add(u32::from(byte));
        let digest = settings.flat_map(str::bytes).fold(0, mix);
        let line = format!("Environment={UNIT_REVISION}={digest:08x}\n");
        assert!(unit.contains(&line), "the unit must say {line}");
    }
}
