//! The models. Each is a function that calls `explore`, and is listed here to become a test.

mod locked;
mod records;

macro_rules! models {
    ($($module:ident: [$($name:ident),* $(,)?],)*) => {
        /// Every model, by its name.
        pub const MODELS: &[(&str, fn())] =
            &[$($((concat!(stringify!($module), "::", stringify!($name)), $module::$name),)*)*];

        /// Declares a test for each model.
        #[macro_export]
        macro_rules! test_every_model {
            () => {$(
                mod $module {$(
                    #[test]
                    fn $name() {
                        loom_tests::run(concat!(stringify!($module), "::", stringify!($name)));
                    }
                )*}
            )*};
        }
    };
}

models! {
    locked: [one_at_a_time, sleepers_are_all_woken, held_for_fork],
    records: [stack_hands_over, stack_has_no_aba, drain_against_push_and_pop, arena_grows, lazy_is_set_once],
}

/// Checks the model of this name.
pub fn run(name: &str) {
    let found = MODELS.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("no model is named {name}")).1();
}
