//! Storage for the allocator's own records, apart from the blocks.

mod address_map;
mod arena;
mod id_stack;
mod lazy;

#[allow(unused_imports, reason = "only some features have a sharded map")]
pub(crate) use address_map::{AddressMap, ShardedMap};
pub(crate) use arena::{Arena, Id};
pub(crate) use id_stack::{IdStack, Linked};
pub(crate) use lazy::{Lazy, LazyRecord};

use crate::source::{AllocError, Source};
use crate::sys::{Table, Zeroable};

/// A table of default values whose pages are charged to `source`.
pub(crate) fn new_table<T: Zeroable>(
    len: usize,
    source: &impl Source,
) -> Result<Table<T>, AllocError> {
    let bytes = Table::<T>::bytes_for(len);
    source.charge_records(bytes)?;
    Table::zeroed(len).ok_or_else(|| {
        source.refund_records(bytes);
        AllocError::Exhausted { requested: bytes }
    })
}

/// Frees a table that [`new_table`] made for the same source.
pub(crate) fn free_table<T>(table: Table<T>, source: &impl Source) {
    let bytes = Table::<T>::bytes_for(table.len());
    drop(table);
    source.refund_records(bytes);
}

/// A table of at least `wanted` default values, with some room to spare.
pub(crate) fn new_roomy_table<T: Zeroable>(
    wanted: usize,
    source: &impl Source,
) -> Result<Table<T>, AllocError> {
    new_table(Table::<T>::bytes_for(wanted + wanted / 4) / size_of::<T>(), source)
}

/// Moves the first `used` elements of `table` to `larger`, and returns the table left over.
pub(crate) fn move_table<T>(table: &mut Table<T>, used: usize, mut larger: Table<T>) -> Table<T> {
    // Another thread may have grown it while `larger` was being mapped.
    if larger.len() <= table.len() {
        return larger;
    }
    larger[..used].swap_with_slice(&mut table[..used]);
    core::mem::replace(table, larger)
}
