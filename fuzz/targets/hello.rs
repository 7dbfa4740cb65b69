//! A client's first bytes, which any user on the node can choose.
#![no_main]

use lifeline_policy::Hello;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // TCP may split the bytes anywhere, and the answer must not depend on where.
    let whole = Hello::of(bytes);
    for length in 0..bytes.len() {
        let start = Hello::of(&bytes[..length]);
        assert!(start == Hello::Partial || whole == Hello::Other);
    }
    // The proxy keeps the bytes for as long as they may be a hello.
    assert!(whole == Hello::Other || bytes.len() <= 5 + (1 << 14));
});
