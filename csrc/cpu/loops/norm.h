// Layer norm over whole rows, and its derivative.
#pragma once

#include "cpu/loops/parallel_launch.h"

namespace seqext::cpu {
namespace {

template <class T>
class Norm {
  using V = Vec<T>;

 public:
  // A size of zero takes no memory.
  Norm(Arena& arena, int64_t size)
      : size_(size), gain_(arena.take<T>(size)), bias_(arena.take<T>(size)) {}

  void prepare(Dtype dtype, void* gain, void* bias) {
    read_rows(Matrix<T>{gain_}, Rows(gain, dtype, 0, 0), 1, size_);
    read_rows(Matrix<T>{bias_}, Rows(bias, dtype, 0, 0), 1, size_);
  }

  // `out` is scratch, and may be `in`. `normal` and `scale` receive what backward needs, if
  // present.
  void forward(Matrix<T> out, Matrix<T> in, int64_t rows, Matrix<T> normal, Matrix<T> scale) const {
    const int64_t size = size_;
    const T *gain = gain_, *bias = bias_;
    each_group(rows, [&](int64_t first, int count) SEQEXT_LAMBDA {
      const Group mean = means(first, count, [&](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
        return load(in[r] + j, lanes);
      });
      const Group variance =
          means(first, count, [&](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
            const V centered = load(in[r] + j) - mean[r - first];
            return only(centered * centered, lanes);
          });
      for (int i = 0; i < count; ++i) {
        const int64_t r = first + i;
        const T center = mean[i], reciprocal = 1 / root(variance[i] + T(kLayerNormEpsilon));
        if (scale)
          for (int j = 0; j < LayerConfig::kScalePadding; ++j) scale[r][j] = reciprocal;
        each_vector<T>(size, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
          const V value = (load(in[r] + j) - center) * reciprocal;
          if (normal) store(normal[r] + j, value, lanes);
          store(out[r] + j, value * load(gain + j) + load(bias + j));
        });
      }
    });
  }

  // Turns the gradient of the result, in scratch, into that of the argument.
  void backward(Matrix<T> grad, int64_t rows, Matrix<T> normal, Matrix<T> scale, T* d_gain,
                T* d_bias) const {
    const int64_t size = size_;
    const T* gain = gain_;
    const auto gained = [=](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
      return load(grad[r] + j, lanes) * load(gain + j, lanes);
    };
    each_group(rows, [&](int64_t first, int count) SEQEXT_LAMBDA {
      const Group mean = means(first, count, gained);
      const Group slope = means(first, count, [&](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
        return gained(r, j, lanes) * load(normal[r] + j, lanes);
      });
      if (d_gain) add_column_sums(d_gain, grad.from(first), count, size, normal.from(first));
      if (d_bias) add_column_sums(d_bias, grad.from(first), count, size);
      for (int i = 0; i < count; ++i) {
        const int64_t r = first + i;
        const T center = mean[i], tilt = slope[i], reciprocal = *scale[r];
        each_vector<T>(size, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
          store(grad[r] + j,
                (gained(r, j, lanes) - center - load(normal[r] + j, lanes) * tilt) * reciprocal);
        });
      }
    });
  }

 private:
  // Rows go a few at a time: their sums are independent chains, and share the sum across lanes.
  static constexpr int kGroup = min_of(4, kLanes<T>);
  using Group = V;  // a value for each row, in the first lanes

  template <class Body>
  static SEQEXT_INLINE void each_group(int64_t rows, Body body) {
    for (int64_t r = 0; r < rows; r += kGroup) body(r, int(min_of(rows - r, kGroup)));
  }

  template <class Term>
  SEQEXT_INLINE Group means(int64_t first, int count, Term term) const {
    V sums[kGroup] = {};
    each_vector<T>(size_, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
      SEQEXT_UNROLL
      for (int i = 0; i < kGroup; ++i)
        if (i < count) sums[i] += term(first + i, j, lanes);
    });
    return lane_sums<kGroup>(sums) / T(size_);
  }

  static SEQEXT_INLINE float root(float x) { return __builtin_sqrtf(x); }
  static SEQEXT_INLINE double root(double x) { return __builtin_sqrt(x); }

  static SEQEXT_INLINE V only(V value, FullMask) { return value; }
  static SEQEXT_INLINE V only(V value, TailMask part) {
    V lane;
    for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
    return lane < T(part.count) ? value : V{};
  }

  const int64_t size_;
  T *const gain_, *const bias_;
};

}  // namespace
}  // namespace seqext::cpu
