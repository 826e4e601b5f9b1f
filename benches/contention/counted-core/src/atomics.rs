//! Each type has the layout of `core`'s, and reads as that does.

use core::ops::Deref;
use core::sync::atomic::{self, Ordering};

use crate::writes;

/// Methods that write every time. A failed exchange takes the line as a write does.
macro_rules! writers {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        #[track_caller]
        pub fn $name(&self, $($argument: $kind),*) -> $result {
            writes::count(core::ptr::from_ref(self).addr(), stringify!($name));
            self.0.$name($($argument),*)
        }
    )*};
}

macro_rules! counted {
    ($name:ident$(<$parameter:ident>)?, $value:ty $(, $arithmetic:ident)*) => {
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name$(<$parameter>)?(atomic::$name$(<$parameter>)?);

        impl$(<$parameter>)? Deref for $name$(<$parameter>)? {
            type Target = atomic::$name$(<$parameter>)?;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl$(<$parameter>)? $name$(<$parameter>)? {
            pub const fn new(value: $value) -> Self {
                Self(atomic::$name::new(value))
            }

            pub fn get_mut(&mut self) -> &mut $value {
                self.0.get_mut()
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                let result = self.0.fetch_update(set, fetch, change);
                if result.is_ok() {
                    writes::count(core::ptr::from_ref(self).addr(), "fetch_update");
                }
                result
            }

            writers! {
                store(value: $value, order: Ordering) -> ();
                swap(value: $value, order: Ordering) -> $value;
                compare_exchange(old: $value, new: $value, set: Ordering, fetch: Ordering)
                    -> Result<$value, $value>;
                compare_exchange_weak(old: $value, new: $value, set: Ordering, fetch: Ordering)
                    -> Result<$value, $value>;
                $($arithmetic(value: $value, order: Ordering) -> $value;)*
            }
        }
    };
}

macro_rules! counted_integers {
    ($($name:ident: $value:ty),*) => {$(
        counted!(
            $name, $value, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_xor, fetch_max, fetch_min
        );
    )*};
}

counted!(AtomicBool, bool, fetch_and, fetch_or, fetch_xor);
counted!(AtomicPtr<T>, *mut T);
counted_integers!(AtomicU8: u8, AtomicU16: u16, AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize);
counted_integers!(AtomicI32: i32, AtomicI64: i64, AtomicIsize: isize);
