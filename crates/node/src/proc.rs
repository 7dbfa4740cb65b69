//! Makes sense of what `/proc` and the cgroup files say. Any user can choose a process's name and
//! its command line.

use lifeline_problem::plain;

/// From the bytes of `/proc/PID/comm`.
pub(crate) fn program_name(comm: &[u8]) -> String {
    plain(String::from_utf8_lossy(comm).trim())
}

/// From the text of `cgroup.procs`, if that lists one process and no other.
pub(crate) fn only_member(members: &str) -> Option<i32> {
    let [pid] = members.lines().collect::<Vec<_>>()[..] else {
        return None;
    };
    // A process in another PID namespace is listed as 0.
    pid.parse().ok().filter(|&pid| pid > 0)
}

/// As in `--flag=value` or `--flag value`. The last one counts, as it does in Go.
pub(crate) fn flag_value<'a>(arguments: &'a [String], flag: &str) -> Option<&'a str> {
    let mut words = arguments.iter().map(String::as_str);
    let mut last = None;
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((name, value)) if name == flag => last = Some(value),
            None if word == flag => last = words.next(),
            _ => {}
        }
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flags_value_may_have_an_equals_sign_and_another_flags_value_is_no_flag() {
        let arguments = ["--k=first", "--k", "/a=b", "--label=--k", "x"].map(String::from);
        assert_eq!(flag_value(&arguments, "--k"), Some("/a=b"));
    }
}
