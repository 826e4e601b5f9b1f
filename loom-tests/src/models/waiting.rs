//! The queue of requests that wait for memory.

models![];
