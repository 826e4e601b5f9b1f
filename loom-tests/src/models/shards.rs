//! Shards of the buffer, and the large blocks that come from them.

models![];
