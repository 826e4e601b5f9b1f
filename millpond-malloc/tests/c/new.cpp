// C++'s new and delete reach the heap, under its limit of less than 300 MiB.
#include <cassert>
#include <cstdint>
#include <new>

struct alignas(8192) Aligned {
  char byte;
};

static int handler_calls;

int main() {
  Aligned *aligned = new Aligned[3];
  assert(reinterpret_cast<std::uintptr_t>(aligned) % alignof(Aligned) == 0);
  delete[] aligned;
  assert(new (std::nothrow) char[300 << 20] == nullptr);
  std::set_new_handler([] {
    if (++handler_calls == 2) std::set_new_handler(nullptr);
  });
  try {
    delete[] new char[300 << 20];
  } catch (const std::bad_alloc &) {
    return handler_calls == 2 ? 0 : 1;
  }
  return 1;
}
