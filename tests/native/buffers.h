// Lays a problem out as the kernels take it. Each buffer is an allocation of its own, of the exact
// size, and holds NaN wherever it holds no value.
#pragma once

#include <cstring>
#include <list>
#include <numeric>

#include "problem.h"

namespace seqext::native {

// Only for NaN, zero and the normal values that the dtype holds exactly.
inline void encode(void* to, Dtype dtype, double value) {
  const float single = value;
  uint32_t bits;
  std::memcpy(&bits, &single, 4);
  uint16_t half = bits >> 16;
  if (dtype == Dtype::kFloat16 && value != 0 && !std::isnan(value))
    half = (half & 0x8000) | (std::ilogb(value) + 15) << 10 | (bits >> 13 & 0x3ff);
  if (dtype == Dtype::kFloat64) std::memcpy(to, &value, 8);
  if (dtype == Dtype::kFloat32) std::memcpy(to, &single, 4);
  if (size_of(dtype) == 2) std::memcpy(to, &half, 2);
}

inline double decode(const void* from, Dtype dtype) {
  if (dtype == Dtype::kFloat64) return *static_cast<const double*>(from);
  if (dtype == Dtype::kFloat32) return *static_cast<const float*>(from);
  const int bits = *static_cast<const uint16_t*>(from), width = dtype == Dtype::kFloat16 ? 10 : 7;
  const int top = 0x7fff >> width, exponent = bits >> width & top, one = 1 << width;
  if (exponent == top) return NAN;
  const double size =
      std::ldexp(bits % one + (exponent ? one : 0), std::max(exponent, 1) - top / 2 - width);
  return bits & 0x8000 ? -size : size;
}

enum class Axis { kSteps, kDirections };  // what an array's first index is

class Buffers {
 public:
  Buffers(const Problem& problem, Random& random) : problem_(problem), random_(random) {
    const std::vector<int64_t>& lengths = problem.lengths;
    order_.resize(problem.rows);
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
    offsets_.resize(problem.steps + 1);
    for (int64_t t = 0; t < problem.steps; ++t)
      offsets_[t + 1] = offsets_[t] + std::count_if(lengths.begin(), lengths.end(),
                                                    [=](int64_t length) { return length > t; });
  }

  Batch batch() const {
    const bool packed = problem_.feed == Feed::kPacked;
    return {problem_.steps, problem_.rows, packed,
            packed || problem_.feed == Feed::kLengths ? offsets_.data() : nullptr,
            std::is_sorted(order_.begin(), order_.end()) ? nullptr : order_.data()};
  }

  char* allocate(int64_t bytes) {
    return bytes ? memory_.emplace_back(bytes, char(0xff)).data() : nullptr;
  }

  // An argument with random strides, or an absent view if the problem has no such array.
  View argument(const std::string& name, Axis axis, bool mask = false) {
    const Array* array = problem_.find(name);
    if (!array) return {};
    const int size = mask ? 1 : size_of(problem_.shape.dtype);
    const View view = lay_out(*array, axis, size, random_.one_in(2));
    each(*array, axis, view, size, [&](char* place, int64_t i) {
      mask ? void(*place = array->values[i])
           : encode(place, problem_.shape.dtype, array->values[i]);
    });
    return view;
  }

  // Room for a result shaped as `like`, which `results` reads back.
  View result(const std::string& name, const Array& like, Axis axis) {
    const View view = lay_out(like, axis, size_of(problem_.shape.dtype), false);
    results_.push_back({name, like, axis, view});
    return view;
  }

  // Each direction of a parameter's gradient.
  void* parameter_result(const std::string& name, const Array& like, int direction) {
    void* data = result(name, {1, like.rows, like.columns}, Axis::kDirections).data;
    results_.back().first = direction * like.rows * like.columns;
    return data;
  }

  Parameters parameters(int direction) {
    Parameters parameters;
    for (const ParameterField& field : kParameters)
      if (const Array* array = problem_.find(field.name)) {
        if (problem_.shape.frozen && field.quantization) {
          if (problem_.int8) {
            freeze_int8(*array, direction, parameters.*field.data, parameters.*field.quantization);
          } else {
            freeze(*array, direction, parameters.*field.data,
                   (parameters.*field.quantization).scales);
          }
          continue;
        }
        const int64_t count = array->rows * array->columns, size = size_of(problem_.shape.dtype);
        char* const data = allocate(count * size);
        const bool transposed =
            field.transposed && (parameters.*field.transposed = random_.one_in(12));
        for (int64_t i = 0; i < count; ++i) {
          const int64_t place =
              transposed ? i % array->columns * array->rows + i / array->columns : i;
          encode(data + place * size, problem_.shape.dtype, array->row(direction, 0)[i]);
        }
        parameters.*field.data = data;
      }
    return parameters;
  }

  // Calls visit(name, index among the array's values, value) for all that results hold.
  template <class Visit>
  void each_result(Visit visit) const {
    const Dtype dtype = problem_.shape.dtype;
    for (const Result& result : results_)
      each(result.like, result.axis, result.view, size_of(dtype), [&](char* place, int64_t i) {
        visit(result.name, result.first + i, decode(place, dtype));
      });
  }

 private:
  struct Result {
    std::string name;
    Array like;
    Axis axis;
    View view;
    int64_t first = 0;
  };

  bool packs(Axis axis) const { return axis == Axis::kSteps && problem_.feed == Feed::kPacked; }

  View lay_out(const Array& array, Axis axis, int size, bool scattered) {
    const int64_t counts[] = {packs(axis) ? 1 : array.outer,
                              packs(axis) ? offsets_.back() : array.rows, array.columns};
    int inner_first[] = {2, 1, 0};
    if (scattered) std::swap(inner_first[random_.between(0, 2)], inner_first[1]);
    int64_t strides[3], stride = scattered && random_.one_in(3) ? 2 : 1, last = 0;
    for (const int dim : inner_first) {
      strides[dim] = stride;
      last += (counts[dim] - 1) * stride;
      stride = stride * counts[dim] + (scattered ? random_.between(0, 3) : 0);
    }
    return {allocate(counts[1] ? (last + 1) * size : 0), strides[0], strides[1], strides[2]};
  }

  template <class Visit>
  void each(const Array& array, Axis axis, const View& view, int size, Visit visit) const {
    for (int64_t i = 0; i < array.outer; ++i)
      for (int64_t r = 0; r < array.rows; ++r) {
        if (packs(axis) && i >= problem_.lengths[r]) continue;
        const int64_t start =
            (packs(axis) ? offsets_[i] * view.row : i * view.outer) + r * view.row;
        for (int64_t j = 0; j < array.columns; ++j)
          visit(static_cast<char*>(view.data) + (start + j * view.column) * size,
                (i * array.rows + r) * array.columns + j);
      }
  }

  // Panels of 16 rows, transposed. In int16, each word of a panel is two neighbours in depth.
  void freeze(const Array& matrix, int direction, void*& data, void*& scales) {
    const int64_t padded = (matrix.rows + 15) / 16 * 16;
    const int64_t words = problem_.int16 ? (matrix.columns + 1) / 2 : matrix.columns;
    data = std::memset(allocate(padded * words * 4), 0, padded * words * 4);
    const bool has_column_scales = problem_.shape.has_column_scales;
    const auto factor = [&](int64_t k) { return has_column_scales ? 1 + k % 3 / 4.0 : 1; };
    if (problem_.int16) scales = allocate((padded + has_column_scales * matrix.columns) * 4);
    if (scales) std::memset(scales, 0, padded * 4);
    for (int64_t k = 0; has_column_scales && k < matrix.columns; ++k)
      static_cast<float*>(scales)[padded + k] = factor(k);
    for (int64_t i = 0; i < matrix.rows; ++i) {
      const double *row = matrix.row(direction, i), unit = int16_step(row, matrix.columns);
      const auto word = [&](int64_t k) { return (i / 16 * words + k) * 16 + i % 16; };
      if (scales) static_cast<float*>(scales)[i] = unit;
      for (int64_t k = 0; k < matrix.columns; ++k)
        if (scales)
          static_cast<int16_t*>(data)[2 * word(k / 2) + k % 2] =
              std::lround(row[k] / factor(k) / unit);
        else
          static_cast<float*>(data)[word(k)] = row[k];
    }
  }

  // Each word is four neighbors in depth, and a word of sums comes before each eight.
  void freeze_int8(const Array& matrix, int direction, void*& data, Quantization& quantization) {
    const int64_t padded = (matrix.rows + 15) / 16 * 16, depth = matrix.columns;
    const int64_t words = (depth + 31) / 32 * 9, scale_count = padded * divide_up(depth, kMaxBand);
    data = std::memset(allocate(padded * words * 4), 0, padded * words * 4);
    float* const scales = reinterpret_cast<float*>(allocate((scale_count + depth + 1) * 4));
    quantization = {scales, nullptr, true, true};
    std::fill_n(scales, scale_count + depth, 1.f);
    scales[scale_count + depth] = 0.5f;
    for (int64_t i = 0; i < matrix.rows; ++i) {
      const double *row = matrix.row(direction, i), unit = int8_step(row, depth);
      const auto word = [&](int64_t k) { return (i / 16 * words + k) * 16 + i % 16; };
      for (int64_t j = i; j < scale_count; j += padded) scales[j] = unit;
      for (int64_t k = 0; k < depth; ++k) {
        const int value = std::lround(row[k] / unit);
        static_cast<int8_t*>(data)[4 * word(k / 4 + k / 32 + 1) + k % 4] = value;
        static_cast<int16_t*>(data)[2 * word(k / 32 * 9) + k % 4 / 2] -= value;
      }
    }
  }

  const Problem& problem_;
  Random& random_;
  std::vector<int64_t> offsets_, order_;
  std::list<std::vector<char>> memory_;
  std::vector<Result> results_;
};

}  // namespace seqext::native
