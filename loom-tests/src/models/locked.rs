//! `Locked`. Its value is a loom cell, so each access has to follow the one before.

use crate::check::explore;
use crate::check::threads::both;
use crate::sys::Locked;

pub(super) fn one_at_a_time() {
    explore(4, || {
        let count = Locked::new(0);
        let add = || *count.lock() += 1;
        let try_add = || count.try_lock().map(|mut count| *count += 1).is_some();
        let ((), tried) = both(add, || {
            add();
            try_add()
        });
        assert_eq!(*count.lock(), 2 + usize::from(tried));
    });
}

pub(super) fn sleepers_are_all_woken() {
    explore(2, || {
        let count = Locked::new(0);
        let add = || *count.lock() += 1;
        both(add, || both(add, add));
        assert_eq!(*count.lock(), 3);
    });
}

/// The forking thread can still lock, and nobody else can.
pub(super) fn locked_for_fork() {
    explore(3, || {
        let count = Locked::new(0);
        let stranger = || {
            count.unlock_after_fork();
            *count.lock() += 1;
        };
        both(stranger, || {
            count.lock_for_fork();
            let before = *count.lock();
            *count.lock() += 10;
            assert_eq!(*count.lock(), before + 10);
            count.unlock_after_fork();
        });
        assert_eq!(*count.lock(), 11);
    });
}

models![one_at_a_time, sleepers_are_all_woken, locked_for_fork,];
