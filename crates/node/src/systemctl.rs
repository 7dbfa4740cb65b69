//! Runs `systemctl`, and systemd's other programs.

use std::process::{Command, Stdio};

use lifeline_problem::{OrProblem, Problem};

pub(crate) const KUBELET: &str = "kubelet.service";

pub(crate) fn systemctl(args: &[&str]) -> Result<(), Problem> {
    run("systemctl", args).map(drop)
}

pub(crate) fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", "--quiet", unit]).is_ok()
}

pub(crate) fn property(unit: &str, name: &str) -> Option<String> {
    run("systemctl", &["show", "--value", "--property", name, unit]).ok()
}

pub(crate) fn run(program: &str, args: &[&str]) -> Result<String, Problem> {
    let what = format!("`{program} {}` failed", args.join(" "));
    let output = Command::new(program)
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
        [_verb, .., unit] if unit.ends_with(".service") || unit.ends_with(".socket") => {
            format!("see `journalctl -u {unit}`")
        }
        _ => "see `journalctl`".into(),
    };
    Err(Problem::new(stderr.lines().next().unwrap_or_default(), help).about(what))
}
