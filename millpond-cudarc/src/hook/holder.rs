//! The name under which a thread's blocks are listed.

use millpond::device::hook::Name;
use std::cell::RefCell;
use std::sync::Arc;

const UNNAMED: Name = Name::fixed("cudarc");

thread_local! {
    static CURRENT: RefCell<Name> = const { RefCell::new(UNNAMED) };
}

/// Puts the earlier name back when dropped.
pub(crate) struct Scope(Option<Name>);

impl Scope {
    pub(crate) fn enter(name: Arc<str>) -> Self {
        Self(CURRENT.try_with(|current| current.replace(Name::new(name))).ok())
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _ = self.0.take().map(|outer| CURRENT.try_with(|current| current.replace(outer)));
    }
}

/// A thread that is exiting may have lost its name already.
#[inline]
pub(super) fn with_current<R>(work: impl Fn(&Name) -> R) -> R {
    CURRENT.try_with(|current| work(&current.borrow())).unwrap_or_else(|_| work(&UNNAMED))
}
