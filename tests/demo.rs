//! `cargo demo`.

fn main() -> std::process::ExitCode {
    lifeline_testkit::demo(env!("CARGO_BIN_EXE_kube-lifeline"))
}
