//! Namespaces of our own, in which an ordinary user can make a black hole, and no packet can leave.

use std::env;
use std::io::Write;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::net::{AddressFamily, SendFlags, SocketType};
use socket2::{SockFilter, SockRef};

const INSIDE: &str = "LIFELINE_IN_NAMESPACES";
const UNSHARE: [&str; 4] = ["--user", "--map-root-user", "--net", "--mount"];

/// Makes the kernel drop all that arrives for this socket, before TCP sees it.
pub fn black_hole(socket: &impl AsFd) {
    const RETURN: u16 = 0x06;
    SockRef::from(socket)
        .attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])
        .expect("a black hole needs `isolated`");
}

/// Whether this process has been run again inside. If so, this brings up its loopback interface.
pub(crate) fn is_inside() -> bool {
    if env::var_os(INSIDE).is_none() {
        return false;
    }
    // Over netlink, since `ip` may not be installed: RTM_NEWLINK as a request, to set IFF_UP on
    // interface 1.
    let header = [
        &32u32.to_ne_bytes()[..],
        &16u16.to_ne_bytes(),
        &1u16.to_ne_bytes(),
        &[0; 8],
    ]
    .concat();
    let link = [0u32, 1, 1, 1].map(u32::to_ne_bytes).concat();
    let netlink = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
    rustix::net::send(netlink, &[header, link].concat(), SendFlags::empty()).unwrap();
    true
}

/// The command that runs this program again in new namespaces, if this machine allows them.
pub(crate) fn rerun_in_namespaces() -> Option<Command> {
    let allowed = Command::new("unshare")
        .args(UNSHARE)
        .arg("true")
        .output()
        .is_ok_and(|output| output.status.success());
    let mut command = Command::new("unshare");
    command
        .args(UNSHARE)
        .arg(env::current_exe().unwrap())
        .env(INSIDE, "1");
    allowed.then_some(command)
}

/// Runs the calling test's body in new namespaces. Where there are none, it says so, and in CI it
/// fails.
pub fn isolated(body: impl FnOnce()) {
    let path = std::any::type_name_of_val(&body);
    if is_inside() {
        return body();
    }
    let name = path
        .split_once("::")
        .unwrap()
        .1
        .trim_end_matches("::{{closure}}");
    let Some(mut rerun) = rerun_in_namespaces() else {
        return cannot_run(&format!(
            "{name} needs user namespaces, and `unshare -Urn` fails here"
        ));
    };
    let output = rerun.args(["--exact", name]).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    _ = std::io::stderr().write_all(&output.stderr);
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "{stdout}"
    );
}

/// Says aloud that a test was not run. In CI, it fails the test.
pub fn cannot_run(why: &str) {
    assert!(env::var_os("CI").is_none(), "CI must run every test: {why}");
    // Past the test harness, which hides what a passing test prints.
    _ = writeln!(std::io::stderr(), "NOT RUN: {why}");
}
