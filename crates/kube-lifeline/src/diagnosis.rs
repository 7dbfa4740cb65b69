//! Reads the status as an operator would: is it a master, etcd, DNS, credentials, or this node's
//! own network?

mod drains;
mod masters;
mod node;

use lifeline_problem::Problem;
use lifeline_proxy::status::Status;
use serde::{Deserialize, Serialize};

use self::masters::Masters;
use crate::conditions::Conditions;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Health {
    Healthy,
    Degraded,
    Down,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Diagnosis {
    pub(crate) health: Health,
    pub(crate) summary: String,
    /// Gravest first.
    pub(crate) findings: Vec<Finding>,
    /// Worth knowing, and no fault.
    #[serde(default)]
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Finding {
    cause: Culprit,
    pub(crate) message: String,
    pub(crate) remedy: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Culprit {
    Master,
    LoadBalancer,
    Etcd,
    Network,
    Conntrack,
    Discovery,
    Credentials,
    CertificateName,
    Limit,
    Fence,
    Config,
    Port,
    Kubelet,
    Bypass,
    Upgrade,
    State,
    Mirror,
    Drain,
    Starting,
    /// In the report of a later release.
    #[serde(untagged)]
    Other(String),
}

impl Culprit {
    fn found(self, message: impl Into<String>, remedy: &str) -> Finding {
        Finding {
            cause: self,
            message: message.into(),
            remedy: remedy.into(),
        }
    }

    fn has(self, problem: &Problem) -> Finding {
        self.found(problem.what(), problem.help())
    }
}

/// What has been found so far, gravest first.
#[derive(Default)]
struct Remarks {
    findings: Vec<Finding>,
    notes: Vec<String>,
}

impl Remarks {
    fn add(&mut self, culprit: Culprit, problem: Option<&Problem>) {
        self.findings.extend(problem.map(|why| culprit.has(why)));
    }

    /// What is accepted is only a note.
    fn add_unless(&mut self, is_accepted: bool, culprit: Culprit, problem: Option<Problem>) {
        match problem {
            Some(problem) if is_accepted => self.notes.push(problem.what().into()),
            problem => self.add(culprit, problem.as_ref()),
        }
    }
}

impl Diagnosis {
    pub(crate) fn of(status: &Status, conditions: &Conditions) -> Diagnosis {
        let mut remarks = Remarks::default();
        let masters = Masters::of(status);
        masters.judge(conditions, &mut remarks);
        node::judge(status, conditions, &mut remarks);
        drains::judge(status, &mut remarks);
        let Remarks {
            mut findings,
            notes,
        } = remarks;
        if !masters.are_serving() && findings.is_empty() {
            let message = "waiting for the first lookup and probe";
            findings.push(Culprit::Starting.found(message, "look again in a few seconds"));
        }

        let (health, summary) = match findings.first() {
            None => (Health::Healthy, masters.summary()),
            Some(first) if masters.are_serving() => (Health::Degraded, first.message.clone()),
            Some(first) => (Health::Down, first.message.clone()),
        };
        Diagnosis {
            health,
            summary,
            findings,
            notes,
        }
    }
}
