//! What the heaps say about themselves, read back from their output.

mod testing;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;
