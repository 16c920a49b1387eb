// Arrays that are not filled when they are made, on large pages where the system has them.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace pyclever {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

template <class T>
using Allocation = std::unique_ptr<T[], Free>;

template <class T>
Allocation<T> allocate(size_t count) {
  constexpr size_t kLargePage = size_t(1) << 21;
  const size_t bytes = count * sizeof(T), alignment = bytes < 2 * kLargePage ? 64 : kLargePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes + 1) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kLargePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return Allocation<T>(static_cast<T*>(memory));
}

}  // namespace pyclever
