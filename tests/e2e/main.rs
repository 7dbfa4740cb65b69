//! The real binary against stand-ins, on loopback, without root.
#![expect(
    clippy::unwrap_used,
    reason = "a helper that fails should fail its test"
)]

mod admin;
mod commands;
mod compatibility;
mod config;
mod credentials;
mod discovery;
mod docs;
mod fence;
mod process;
mod relay;
mod saved;
mod set_ups;
mod shares;
mod structure;
mod upgrade;
mod verdicts;

use lifeline_testkit::Lab;

const PROGRAM: &str = env!("CARGO_BIN_EXE_kube-lifeline");

fn lab(masters: u8) -> Lab {
    Lab::new(PROGRAM, masters)
}

fn repository_file(path: &str) -> String {
    std::fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The same file as different editors and tools save it.
fn as_people_save_it(text: &str) -> Vec<Vec<u8>> {
    let utf16 = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let untidy = format!("---\n# a note\n\n{}", text.replace('\n', "  \n"));
    let plain = [
        text.into(),
        text.replace('\n', "\r\n"),
        format!("\u{feff}{text}"),
        text.trim_end().into(),
        untidy,
    ];
    plain
        .map(String::into_bytes)
        .into_iter()
        .chain([utf16, [b"# caf\xe9\n", text.as_bytes()].concat()])
        .collect()
}
