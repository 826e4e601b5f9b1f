//! Loom's atomics, with two additions: any one ordering can be weakened, and every earlier load
//! races with a write.

use crate::check::threads::{self, MOST_THREADS};
use crate::check::weakening::{on_failure, weakened};
use core::cell::{Cell, OnceCell};
use core::sync::atomic::Ordering::{self, Relaxed};
use loom::sync::{Notify, atomic};

/// Loom looks for a race only with an atomic's last access. After `A loads, B loads, B writes` it
/// would never try the write ahead of A's load. So each load leaves a mark, which is only a point
/// at which loom can switch threads, and a write touches the marks that loom would overlook.
#[derive(Default)]
struct Loads(OnceCell<Box<Marks>>);

#[derive(Default)]
struct Marks {
    by_reader: [Cell<Option<Notify>>; MOST_THREADS],
    last_reader: Cell<usize>,
}

// SAFETY: loom runs all the threads of a model on one OS thread.
unsafe impl Sync for Loads {}

impl Loads {
    fn before_load() -> Option<Notify> {
        (!threads::is_alone()).then(Notify::new).inspect(Notify::notify)
    }

    fn after_load(&self, mark: Option<Notify>) {
        if mark.is_some() {
            let (marks, reader) = (self.0.get_or_init(Box::default), threads::current());
            marks.by_reader[reader].set(mark);
            marks.last_reader.set(reader);
        }
    }

    fn before_write(&self) {
        let Some(marks) = self.0.get() else { return };
        let known_to_loom = [threads::current(), marks.last_reader.get()];
        for (reader, mark) in marks.by_reader.iter().enumerate() {
            mark.take().filter(|_| !known_to_loom.contains(&reader)).inspect(Notify::notify);
        }
    }
}

macro_rules! atomic {
    ($name:ident $(<$target:ident>)?, $value:ty, [$($update:ident)*]) => {
        pub(crate) struct $name$(<$target>)?(atomic::$name$(<$target>)?, Loads);

        impl$(<$target>)? Default for $name$(<$target>)? {
            #[track_caller]
            fn default() -> Self {
                Self::new(Default::default())
            }
        }

        impl$(<$target>)? $name$(<$target>)? {
            #[track_caller]
            pub(crate) fn new(value: $value) -> Self {
                Self(atomic::$name::new(value), Loads::default())
            }

            #[track_caller]
            pub(crate) fn load(&self, ordering: Ordering) -> $value {
                self.load_as_is(weakened(ordering))
            }

            #[track_caller]
            fn load_as_is(&self, ordering: Ordering) -> $value {
                let mark = Loads::before_load();
                let value = self.0.load(ordering);
                self.1.after_load(mark);
                value
            }

            #[track_caller]
            pub(crate) fn store(&self, value: $value, ordering: Ordering) {
                self.1.before_write();
                self.0.store(value, weakened(ordering));
            }

            $(
                #[track_caller]
                pub(crate) fn $update(&self, value: $value, ordering: Ordering) -> $value {
                    self.1.before_write();
                    self.0.$update(value, weakened(ordering))
                }
            )*

            #[track_caller]
            pub(crate) fn compare_exchange(
                &self,
                expected: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                self.1.before_write();
                self.0.compare_exchange(expected, new, weakened(success), on_failure(failure))
            }

            #[track_caller]
            pub(crate) fn compare_exchange_weak(
                &self,
                expected: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                self.compare_exchange(expected, new, success, failure)
            }

            #[track_caller]
            pub(crate) fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                let mut seen = self.load_as_is(on_failure(failure));
                while let Some(new) = change(seen) {
                    match self.compare_exchange(seen, new, success, failure) {
                        Ok(before) => return Ok(before),
                        Err(now) => seen = now,
                    }
                }
                Err(seen)
            }
        }
    };
}

macro_rules! integers {
    ($($name:ident: $value:ty),*) => {$(
        atomic!($name, $value, [swap fetch_add fetch_sub fetch_and fetch_or fetch_xor fetch_max fetch_min]);
    )*};
}

atomic!(AtomicBool, bool, [swap fetch_and fetch_or]);
atomic!(AtomicPtr<T>, *mut T, [swap]);
integers!(AtomicU8: u8, AtomicU16: u16, AtomicU32: u32, AtomicU64: u64);
integers!(AtomicUsize: usize, AtomicIsize: isize);

impl AtomicU32 {
    /// The latest value, as the kernel reads a futex. It orders nothing.
    pub(super) fn newest(&self) -> u32 {
        self.1.before_write();
        // An exchange that fails writes nothing, and loom gives it no stale value.
        self.0.compare_exchange(u32::MAX, u32::MAX, Relaxed, Relaxed).unwrap_or_else(|now| now)
    }
}
