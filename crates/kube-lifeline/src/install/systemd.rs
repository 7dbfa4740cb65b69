//! The unit files, and `systemctl`.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::config::LISTEN;
use crate::error::{Error, OrError};

pub(super) const SERVICE: &str = "kube-lifeline.service";
pub(super) const SOCKET: &str = "kube-lifeline.socket";
pub(super) const KUBELET: &str = "kubelet.service";

const UNITS: [(&str, &str); 2] = [
    (SERVICE, include_str!("../../../../systemd/kube-lifeline.service")),
    (SOCKET, include_str!("../../../../systemd/kube-lifeline.socket")),
];
const PACKAGED_PROGRAM: &str = "/usr/bin/kube-lifeline";
/// The unit cannot see into home folders, where `cargo install` puts the program.
const LOCAL_PROGRAM: &str = "/usr/local/bin/kube-lifeline";
const PACKAGED_UNITS: [&str; 2] = ["/usr/lib/systemd/system", "/lib/systemd/system"];
const LOCAL_UNITS: &str = "/etc/systemd/system";
/// The link that systemd makes, and the folder behind it. `systemctl clean` leaves a dynamic user's folder in place.
const STATE_FOLDER: [&str; 2] = ["/var/lib/kube-lifeline", "/var/lib/private/kube-lifeline"];

fn is_packaged() -> bool {
    PACKAGED_UNITS.iter().any(|folder| Path::new(folder).join(SERVICE).exists())
}

fn program() -> &'static str {
    if Path::new(PACKAGED_PROGRAM).exists() { PACKAGED_PROGRAM } else { LOCAL_PROGRAM }
}

pub(super) fn binary_to_copy() -> Option<PathBuf> {
    Some(PathBuf::from(program())).filter(|path| !path.exists())
}

/// The units unless a package has brought them, and a drop-in if the socket is not the usual one.
pub(super) fn unit_files(listen: &[SocketAddr]) -> Vec<(PathBuf, String)> {
    let unit =
        |(name, text): (&str, &str)| (Path::new(LOCAL_UNITS).join(name), text.replace(PACKAGED_PROGRAM, program()));
    let mut files: Vec<_> = UNITS.into_iter().filter(|_| !is_packaged()).map(unit).collect();
    if listen != [LISTEN] {
        let lines = |address| format!("ExecStartPre={} check-port {address}\nListenStream={address}\n", program());
        let text = format!("[Socket]\nExecStartPre=\nListenStream=\n{}", listen.iter().map(lines).collect::<String>());
        // A scope in an IPv6 address would read as a specifier.
        files.push((Path::new(LOCAL_UNITS).join(format!("{SOCKET}.d/listen.conf")), text.replace('%', "%%")));
    }
    files
}

pub(super) fn systemctl(args: &[&str]) -> Result<(), Error> {
    let what = format!("`systemctl {}` failed", args.join(" "));
    let output = Command::new("systemctl").args(args).stdin(Stdio::null()).output();
    let output = output.or_error(&what, "install needs systemd; elsewhere, see `kube-lifeline manifest`")?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let unit = args.last().filter(|_| args.len() > 1).map(|unit| format!(" -u {unit}")).unwrap_or_default();
    Err(Error::new(format!("{what}: {}", said.lines().next().unwrap_or_default()), format!("see `journalctl{unit}`")))
}

pub(super) fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", "--quiet", unit]).is_ok()
}

/// The socket too, since its address may have changed.
pub(super) fn restart_proxy() -> Result<(), Error> {
    systemctl(&["stop", SOCKET, SERVICE])?;
    systemctl(&["start", SOCKET])?;
    systemctl(&["start", SERVICE])
}

/// Stops and disables whichever of the units exist, and removes the saved addresses.
pub(super) fn retire_proxy() -> Result<(), Error> {
    for unit in [SOCKET, SERVICE] {
        let exists = is_packaged() || Path::new(LOCAL_UNITS).join(unit).exists();
        if exists {
            systemctl(&["disable", "--now", unit])?;
            _ = systemctl(&["reset-failed", unit]);
        }
    }
    STATE_FOLDER.iter().for_each(|path| _ = std::fs::remove_dir_all(path));
    Ok(())
}

/// Held while the node is being changed. The kernel lets go of it if the process is killed.
pub(super) fn lock() -> Result<File, Error> {
    let folder = File::open("/run/systemd/system");
    let folder = folder.or_error("systemd is not running here", "elsewhere, see `kube-lifeline manifest`")?;
    folder.try_lock().or_error("another install or uninstall is running", "wait for it to end")?;
    Ok(folder)
}
