//! What an answer to `/readyz` means.

use lifeline_policy::Outcome;

use super::{Failure, Reply};
use crate::input::plain;

pub fn judge(result: Result<Reply, Failure>) -> Outcome {
    match result {
        Ok(Reply { status: 200, .. }) => Outcome::Ready,
        Ok(Reply { status: status @ 500.., body }) => {
            let body = String::from_utf8_lossy(&body);
            let lines = body.lines().filter(|line| line.starts_with("[-]"));
            match &lines.filter_map(|line| line.split(' ').next()).collect::<Vec<_>>()[..] {
                [] => Outcome::Failed(format!("/readyz answers {status}")),
                ["[-]shutdown"] => Outcome::ShuttingDown,
                [first, second, more @ ..] if !more.is_empty() => {
                    Outcome::Failed(plain(&format!("{first} {second} and {} more", more.len())))
                }
                checks => Outcome::Failed(plain(&checks.join(" "))),
            }
        }
        Ok(Reply { status, .. }) => Outcome::Denied(status),
        Err(Failure::Refused) => Outcome::Refused,
        Err(Failure::NoRoute | Failure::TimedOut) => Outcome::Unanswered,
        Err(Failure::Local(_)) => Outcome::NotSent,
        Err(Failure::Certificate(why)) => Outcome::Foreign(why.into()),
        Err(Failure::Broken(why)) => Outcome::Failed(why),
    }
}
