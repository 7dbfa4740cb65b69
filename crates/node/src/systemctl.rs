//! Runs `systemctl`.

use std::process::{Command, Stdio};

use lifeline_problem::{OrProblem, Problem};

pub(crate) const KUBELET: &str = "kubelet.service";

pub(crate) fn systemctl(args: &[&str]) -> Result<(), Problem> {
    output(args).map(drop)
}

pub(crate) fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", "--quiet", unit]).is_ok()
}

pub(crate) fn property(unit: &str, name: &str) -> Option<String> {
    output(&["show", "--value", "--property", name, unit]).ok()
}

fn output(args: &[&str]) -> Result<String, Problem> {
    let what = format!("`systemctl {}` failed", args.join(" "));
    let output = Command::new("systemctl")
        .args(args)
        .stdin(Stdio::null())
        .output();
    let output = output.or_problem(
        &what,
        "install needs systemd. Elsewhere, see `kube-lifeline manifest`",
    )?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let help = match args {
        [_verb, .., unit] => format!("see `journalctl -u {unit}`"),
        _ => "see `journalctl`".into(),
    };
    Err(Problem::new(stderr.lines().next().unwrap_or_default(), help).about(what))
}
