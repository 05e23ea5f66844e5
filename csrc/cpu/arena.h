// Cuts a call's scratch into the kernels' buffers.
#pragma once

#include "cpu/job.h"
#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// Hands out scratch. With no memory under it, it only measures.
class Arena {
 public:
  Arena() = default;
  explicit Arena(const void* base) : next_(reinterpret_cast<uintptr_t>(base)), real_(true) {
    static_cast<void>(real_);  // only a sanitized build reads it
  }

  template <class T>
  T* take(int64_t count) {
    T* place = reinterpret_cast<T*>(next_);
    next_ += round_up(count * sizeof(T), 64);
#if defined(SEQEXT_EXACT_SCRATCH)  // a line that AddressSanitizer lets nothing touch
    if (real_) asan_poison(reinterpret_cast<void*>(next_), 64);
    next_ += 64;
#endif
    return place;
  }

  // One spare line lets a vector be loaded from any column. Rows are an odd number of lines apart,
  // so that a column doesn't fall in a few cache sets.
  template <class T>
  Matrix<T> matrix(int64_t rows, int64_t columns) {
    const int64_t scratch_rows = divide_up(columns, kLine<T>);
    const int64_t stride = (scratch_rows < 8 ? scratch_rows : scratch_rows | 1) * kLine<T>;
    return {take<T>(rows * stride + kLine<T>), stride};
  }

  template <class T>
  Matrix<T> matrix_if(bool enabled, int64_t rows, int64_t columns) {
    return enabled ? matrix<T>(rows, columns) : Matrix<T>{};
  }

  int64_t bytes() const { return int64_t(next_ - kNowhere); }

 private:
  static constexpr uintptr_t kNowhere = 64;  // not null, which would mean an absent matrix
  uintptr_t next_ = kNowhere;
  bool real_ = false;
};

}  // namespace
}  // namespace seqext::cpu
