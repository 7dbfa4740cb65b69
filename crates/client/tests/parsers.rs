//! The parsers take anything without a panic, and read back what they print. Seeded, so a failure
//! repeats.

use lifeline_client::names::Upstream;
use lifeline_client::{Kubeconfig, Reply, probes};
use lifeline_files::file;
use lifeline_policy::Outcome;
use lifeline_problem::{Problem, plain};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const KUBECONFIG: &str = "current-context: a\ncontexts: [{name: a, context: {cluster: c, user: u}}]\nclusters:\n- name: c\n  \
    cluster:\n    server: https://api.example:6443\nusers:\n- name: u\n  user:\n    token: S3CRET\n    client-key-data: S3CRETS3\n";

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(6443), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_upstream_that_parses_reads_back_the_same(text in "(https://)?[\\[]?[a-fA-F0-9:._/ -]{0,12}[\\]]?(:[0-9]{1,5})?") {
        match text.parse::<Upstream>() {
            Ok(upstream) => prop_assert_eq!(upstream.to_string().parse().ok(), Some(upstream)),
            Err(error) => prop_assert!(Problem::from(error).help().contains("HOST:PORT")),
        }
    }

    #[test]
    fn any_address_is_an_upstream(ip: std::net::IpAddr, port in 1u16..) {
        let upstream: Upstream = std::net::SocketAddr::new(ip, port).to_string().parse().unwrap();
        prop_assert_eq!((upstream.ip(), upstream.port()), (Some(ip.to_canonical()), port));
        prop_assert_eq!(ip.to_string().parse::<Upstream>().unwrap().port(), 6443);
    }

    #[test]
    fn a_damaged_kubeconfig_never_has_its_secrets_quoted(at in 0..KUBECONFIG.len(), cut in 0usize..12, junk in "[\\PC\n\t]{0,3}|[-:{}\\[\\]\"'&*!|> \n]{1,3}") {
        let text = [&KUBECONFIG[..at], &junk, &KUBECONFIG[(at + cut).min(KUBECONFIG.len())..]].concat();
        match Kubeconfig::parse("k".as_ref(), &text) {
            Ok(parsed) => prop_assert!(text.get(parsed.server_span).is_some()),
            Err(error) => {
                let message = Problem::from(error).to_string();
                prop_assert!(!message.to_uppercase().contains("3CRET"), "{message}");
            }
        }
    }

    #[test]
    fn text_reads_the_same_in_each_encoding(text in "[a-z]\\PC{0,40}") {
        let marked = format!("\u{feff}{text}");
        let wide = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        for bytes in [text.clone().into_bytes(), marked.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
            let saved = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&saved, bytes).unwrap();
            prop_assert_eq!(&file::read_text(saved.path(), file::LARGEST).unwrap(), &text);
        }
    }

    #[test]
    fn outside_text_becomes_one_short_line(characters in prop::collection::vec(any::<char>(), 0..900)) {
        let safe = plain(&characters.into_iter().collect::<String>());
        prop_assert!(!safe.contains(char::is_control) && safe.len() < 4000);
    }

    #[test]
    fn only_a_lone_shutdown_check_means_shutting_down(checks in prop::collection::vec("shutdown|etcd|[a-z\u{1b}]{1,7}", 0..4), passing in "[a-z]{1,9}") {
        let body: String = checks.iter().map(|check| format!("[+]{passing} ok\n[-]{check} failed: reason withheld\n")).collect();
        match probes::judge(Ok(Reply { status: 500, body: body.into() })) {
            Outcome::Failed(why) => prop_assert!(checks != ["shutdown"] && !why.to_string().contains(char::is_control)),
            other => prop_assert!(other == Outcome::ShuttingDown && checks == ["shutdown"]),
        }
    }
}
