//! What models are built from.

pub(crate) mod memory;
pub(crate) mod threads;
pub mod weakening;

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use std::io::{Write, stderr};
use std::sync::{Arc, Once};

/// Runs `model` under every schedule with at most `preemptions`, or `LOOM_MAX_PREEMPTIONS` if
/// that is set, and with every stale value that loom allows a load.
pub(crate) fn explore(preemptions: usize, model: impl Fn() + Copy + Send + Sync + 'static) {
    report_panics_at_once();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    let executions = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&executions);
    builder.check(move || {
        counted.fetch_add(1, Relaxed);
        threads::run_main(model);
    });
    let executions = executions.load(Relaxed);
    println!("{executions} executions");
    assert!(executions > 1, "the model's threads never meet");
}

/// Unwinding out of a failed model often aborts, which would lose the output that a test captures.
fn report_panics_at_once() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            _ = writeln!(stderr(), "{}: {panic}", std::thread::current().name().unwrap_or("model"));
            weakening::exit_if_weakened();
            usual(panic);
        }));
    });
}
