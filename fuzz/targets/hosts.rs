//! The hosts file, `resolv.conf` and `nsswitch.conf`. Each gets the same bytes.
#![no_main]

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::LazyLock;

use lifeline_client::names::{HOST_FILES, ResolverSettings, Upstream};
use lifeline_files::Host;

const UTF_16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = tempfile::tempdir().expect("a folder").keep();
    fs::create_dir(root.join("etc")).expect("a folder");
    for file in HOST_FILES {
        std::os::unix::fs::symlink("../input", root.join(&file[1..])).expect("a link");
    }
    root
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let listener = SocketAddr::from(([127, 0, 0, 1], 6443));
    let upstream: Upstream = "api.cluster.example".parse().expect("a name");
    let settings = ResolverSettings {
        host: Host {
            root: ROOT.clone(),
            mirror: None,
        },
        nameservers: Vec::new(),
        listeners: vec![listener],
    };
    let with_entry = [bytes, b"\n127.0.0.1 API.cluster.example.\n"].concat();
    fs::write(ROOT.join("input"), with_entry).expect("room for a file");

    // No damage in the lines above may hide a good one.
    let found = settings.read([&upstream]).listener_behind(&upstream);
    let is_utf_16 = UTF_16_MARKS.iter().any(|mark| bytes.starts_with(mark));
    assert!(found == Some(listener) || is_utf_16);
});
