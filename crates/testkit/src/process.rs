//! The real binary, running or finished.

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{http, wait_until};

pub struct Proxy {
    child: Child,
    admin: SocketAddr,
    log: NamedTempFile,
}

impl Proxy {
    pub fn start(command: &mut Command, admin: SocketAddr) -> Proxy {
        let proxy = Proxy::spawn(command, admin, None);
        wait_until("the proxy answers", || http(admin, "GET /livez").is_ok());
        proxy
    }

    /// Waits for nothing. The log goes to `stderr`, if that is given.
    pub fn spawn(command: &mut Command, admin: SocketAddr, stderr: Option<Stdio>) -> Proxy {
        let log = NamedTempFile::new().unwrap();
        let file = || Stdio::from(log.as_file().try_clone().unwrap());
        for from_systemd in ["JOURNAL_STREAM", "STATE_DIRECTORY", "NOTIFY_SOCKET"] {
            command.env_remove(from_systemd);
        }
        let child = command
            .stdin(Stdio::null())
            .stdout(file())
            .stderr(stderr.unwrap_or_else(file))
            .spawn()
            .unwrap();
        Proxy { child, admin, log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, words: &str) {
        wait_until(&format!("the log says {words}"), || {
            self.log().contains(words)
        });
    }

    /// The log's lines about cuts, made or only observed.
    pub fn cuts(&self) -> Vec<String> {
        self.log()
            .lines()
            .filter(|line| line.contains(" cut backend="))
            .map(String::from)
            .collect()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&http(self.admin, "GET /status").unwrap().1).unwrap()
    }

    pub fn metrics(&self) -> String {
        http(self.admin, "GET /metrics").unwrap().1
    }

    /// The value of one series, named without the `kube_lifeline_` prefix.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let value = |line: &str| {
            line.trim_start_matches("kube_lifeline_")
                .strip_prefix(series)?
                .trim()
                .parse()
                .ok()
        };
        self.metrics().lines().find_map(value).expect(series)
    }

    /// The addresses of the backends that pass `test`, in order.
    pub fn backends(&self, test: impl Fn(&Value) -> bool) -> Vec<SocketAddr> {
        let status = self.status();
        let chosen = status["backends"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|backend| test(backend));
        chosen
            .map(|backend| backend["address"].as_str().unwrap().parse().unwrap())
            .collect()
    }

    pub fn home(&self) -> SocketAddr {
        self.backends(|backend| backend["home"] == true)[0]
    }

    #[track_caller]
    pub fn wait_for_usable(&self, count: usize) {
        wait_until(&format!("{count} are usable"), || {
            self.backends(|backend| backend["usable"] == true).len() == count
        });
    }

    #[track_caller]
    pub fn wait_for_verdict(&self, backend: SocketAddr, verdict: &str) {
        wait_until(&format!("{backend} is {verdict}"), || {
            self.backends(|listed| listed["verdict"] == verdict)
                .contains(&backend)
        });
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .unwrap()
            .count()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("the proxy's log:\n{}", self.log());
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    /// Standard output and error.
    pub output: String,
}

impl Finished {
    #[track_caller]
    pub fn of(command: &mut Command) -> Finished {
        let mut running = Proxy::spawn(command, ([0; 4], 0).into(), None);
        Finished {
            code: running.wait_for_exit().code().unwrap(),
            output: running.log(),
        }
    }

    #[track_caller]
    pub fn expect(self, code: i32, words: &[&str]) -> String {
        assert!(
            self.code == code && words.iter().all(|word| self.output.contains(word)),
            "wanted {code}, {words:?}: {self:?}"
        );
        self.output
    }
}
