//! What our own processes pass each other: the hand-over, and an order to the fence's helper.
#![no_main]
#![expect(dead_code, reason = "the included files do more than parse")]

#[path = "../../crates/kube-lifeline/src/conditions.rs"]
mod conditions;
#[path = "../../crates/kube-lifeline/src/run/handover.rs"]
mod handover;

use lifeline_fence::Order;

use crate::handover::Handover;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = serde_json::from_slice::<Order>(bytes);

    let Ok(first) = Handover::read(bytes) else {
        return;
    };
    // What one binary has taken over, it can pass on to the next.
    let file = first.write().expect("it can be written");
    let second = Handover::read(file).expect("it can be read again");
    assert_eq!(first.proxy.descriptors(), second.proxy.descriptors());
    assert_eq!(
        serde_json::to_value(first).ok(),
        serde_json::to_value(second).ok()
    );
});
