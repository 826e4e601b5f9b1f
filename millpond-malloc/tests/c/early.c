// A library whose constructor runs before the heap's. It registers so many handlers that glibc
// allocates for them, with its locks held.
#include <pthread.h>
#include <stdlib.h>

pthread_mutex_t early_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&early_lock); }
static void unlock(void) { pthread_mutex_unlock(&early_lock); }
static void allocate(void) { free(malloc(400000)); }

static void register_exit_handlers(void) {
  for (int index = 0; index < 200; index++) atexit(allocate);
}

__attribute__((constructor)) static void register_handlers(void) {
  if (getenv("ATEXIT_FIRST")) register_exit_handlers();
  pthread_atfork(lock, unlock, unlock);
  for (int index = 0; index < 200; index++) pthread_atfork(allocate, allocate, allocate);
  register_exit_handlers();
}
