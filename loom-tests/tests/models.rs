//! Runs each model as a test.

use libtest_mimic::{Arguments, Trial};

fn main() -> std::process::ExitCode {
    let trial = |(name, model): (String, fn())| {
        Trial::test(name, move || {
            model();
            Ok(())
        })
    };
    let trials = loom_tests::all().into_iter().map(trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
