//! C's `malloc` from millpond's host heap.
