// A library with thread-locals, which glibc allocates at their first use.
static __thread char bytes[20000];

void touch(void) { bytes[0]++; }
