//! One test for each model.

loom_tests::test_every_model!();
