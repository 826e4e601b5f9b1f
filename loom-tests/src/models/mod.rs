//! The models. Each is a function that calls `explore`, and is listed here to become a test.

mod device;
mod heap;
mod layers;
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
    device: [
        drop_after_foreign_use_against_reuse, trim_against_use, waiter_against_a_drop,
        end_of_a_graph_against_trim,
    ],
    heap: [
        remote_free_against_refill, two_frees_empty_a_slab, last_free_against_taking_a_listed_slab,
        last_free_against_a_search_for_records, scraps_against_a_reused_record,
        a_scrap_is_found_at_the_limit, remote_free_against_thread_exit,
        a_cache_goes_to_the_next_thread, an_abandoned_cache_has_one_adopter,
        a_forked_threads_cache_is_not_adopted, reclaim_against_a_new_cache,
        reclaim_against_a_waking_owner, reclaim_against_an_owner_that_frees,
        reclaim_against_an_owner_that_reuses_slots, reclaim_against_reuse_of_a_large_block,
        waiter_against_a_free_into_a_cache, waiter_against_a_free_of_a_large_block,
        idle_reclaim_against_a_thread_that_ends_with_large_blocks, blocks_pass_between_owners,
    ],
    layers: [
        pool_hands_over_within_its_cap, pool_flush_against_use, a_race_never_passes_the_limit,
        purge_against_reuse, commit_against_commit, waiter_against_release,
        two_waiters_against_one_release, a_listener_is_always_told,
    ],
    locked: [one_at_a_time, sleepers_are_all_woken, held_for_fork],
    records: [stack_hands_over, stack_has_no_aba, drain_against_push_and_pop, arena_grows, lazy_is_set_once],
}

/// Checks the model of this name.
pub fn run(name: &str) {
    let found = MODELS.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("no model is named {name}")).1();
}
