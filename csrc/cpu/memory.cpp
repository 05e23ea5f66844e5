#include <string>

#include "cpu/job.h"
#include "cpu/platform.h"
#include "errors.h"

#if defined(SEQEXT_EXACT_SCRATCH)
#include <sanitizer/asan_interface.h>

#include <cstring>
#endif

namespace seqext::cpu {
namespace {

constexpr int64_t kMaxCached = 96 << 20;

struct Buffer {
  void* data = nullptr;
  int64_t bytes = 0;

  void release() {
    platform::free_aligned(data);
    data = nullptr, bytes = 0;
  }
  ~Buffer() { release(); }
};

thread_local Buffer kept[2];

}  // namespace

Scratch::Scratch(int64_t bytes, Use use) : use_(use) {
  Buffer& buffer = kept[use];
#if defined(SEQEXT_EXACT_SCRATCH)  // lets a sanitizer see the end of the buffer
  buffer.release();
  const int64_t alignment = 64;
#else
  // Large pages also spread packed weights evenly over the sets of the cache.
  const int64_t alignment = bytes > platform::kLargePage / 8 ? platform::kLargePage : 4096;
#endif
  if (bytes > buffer.bytes) {
    buffer.release();
    const int64_t rounded = (bytes + alignment - 1) / alignment * alignment;
    buffer.data = platform::allocate_aligned(alignment, rounded);
    if (!buffer.data)
      throw OutOfMemory("seqext: out of memory: can't allocate a workspace of " +
                        std::to_string(bytes) + " bytes");
    buffer.bytes = rounded;
    platform::prefer_large_pages(buffer.data, rounded);
  }
  data_ = buffer.data;
#if defined(SEQEXT_EXACT_SCRATCH)
  // NaN, so that reading what nothing wrote shows in the results.
  if (bytes) std::memset(data_, 0xff, bytes);
#endif
}

#if defined(SEQEXT_EXACT_SCRATCH)
void asan_poison(void* data, int64_t bytes) { ASAN_POISON_MEMORY_REGION(data, bytes); }
#endif

Scratch::~Scratch() {
  if (Buffer& buffer = kept[use_]; buffer.bytes > kMaxCached) buffer.release();
}

}  // namespace seqext::cpu
