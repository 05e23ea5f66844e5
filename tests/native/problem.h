// A seeded random layer and its data, as dense float64 arrays whatever the kernels will be given.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "layer.h"

namespace seqext::native {

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}
  // Both ends included. Not the standard distributions, which differ between libraries.
  int64_t between(int64_t low, int64_t high) { return low + engine_() % (high - low + 1); }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937_64 engine_;
};

// (step or direction, row, feature)
template <class T>
struct Grid {
  int64_t outer = 0, rows = 0, columns = 0;
  std::vector<T> values = std::vector<T>(outer * rows * columns);

  T* row(int64_t i, int64_t r) { return values.data() + (i * rows + r) * columns; }
  const T* row(int64_t i, int64_t r) const { return values.data() + (i * rows + r) * columns; }
  std::vector<T> slice(int64_t i, int64_t r) const { return {row(i, r), row(i, r) + columns}; }
};
using Array = Grid<double>;
using Arrays = std::map<std::string, Array>;

enum class Feed { kDense, kPacked, kLengths, kStep };

struct ParameterField {
  const char* name;
  void* Parameters::* data;
  Quantization Parameters::* quantization;
  bool Parameters::* transposed = nullptr;
};
constexpr ParameterField kParameters[] = {
    {"weight_ih", &Parameters::weight_ih, &Parameters::quantized_ih, &Parameters::transposed_ih},
    {"weight_hh", &Parameters::weight_hh, &Parameters::quantized_hh, &Parameters::transposed_hh},
    {"weight_hr", &Parameters::weight_hr, &Parameters::quantized_hr},
    {"bias_ih", &Parameters::bias_ih, nullptr},
    {"bias_hh", &Parameters::bias_hh, nullptr},
    {"gain_ih", &Parameters::gain_ih, nullptr},
    {"gain_hh", &Parameters::gain_hh, nullptr},
    {"gain_c", &Parameters::gain_c, nullptr},
    {"bias_c", &Parameters::bias_c, nullptr}};

// What one unit of int16 is worth in a row of an integer product.
inline double int16_step(const double* row, int64_t count) {
  double peak = 1e-30, squares = 0;
  for (int64_t k = 0; k < count; ++k)
    peak = std::max(peak, std::abs(row[k])), squares += row[k] * row[k];
  return float(std::max(peak / 32767, std::sqrt(squares) / 45900));
}

// The same for int8. Twice the peak bounds the sum of a pair.
inline double int8_step(const double* row, int64_t count) {
  std::vector<double> squares(count / 16 + 2);
  double step = 1e-30;
  for (int64_t k = 0; k < count; ++k) {
    const double sum = squares[k / 32 * 2 + k % 4 / 2] += row[k] * row[k];
    step = std::max({step, 2 * std::abs(row[k]) / 126, std::sqrt(sum) / 178});
  }
  return float(step);
}

class Problem {
 public:
  LayerConfig shape;
  Feed feed;
  int64_t steps, rows;
  std::vector<int64_t> lengths;
  bool int16 = false, int8 = false;  // the second narrows the first
  double zoneout = 0, clip = INFINITY;
  Arrays arrays;  // by their names in layer.h; parameters have a direction as their first index

  explicit Problem(Random& random) : random_(random) {
    draw_shape();
    draw_parameters();
    draw_data();
  }

  const Array* find(const std::string& name) const {
    const auto found = arrays.find(name);
    return found == arrays.end() ? nullptr : &found->second;
  }

 private:
  // Often a whole number of vectors or one off it, and now and then past a block of the product.
  int64_t size() {
    if (random_.one_in(40)) return random_.between(71, 560);
    if (random_.one_in(3)) return 16 * random_.between(1, 4) + random_.between(-1, 1);
    return random_.between(1, random_.one_in(2) ? 9 : 70);
  }

  void draw_shape() {
    shape.set_cell(random_.one_in(4) ? 0 : random_.between(0, Cells::kCount - 1));
    shape.frozen = random_.one_in(5);
    int16 = shape.frozen && random_.one_in(2);
    shape.dtype =
        shape.frozen || random_.one_in(4) ? Dtype::kFloat32 : Dtype(random_.between(0, 3));
    const bool can_round = shape.dtype == Dtype::kFloat32 || shape.dtype == Dtype::kBFloat16;
    if (!shape.frozen && can_round) int16 = random_.one_in(3);
    shape.has_column_scales = shape.frozen && int16 && !random_.one_in(3);
    int8 = shape.has_column_scales && random_.one_in(2);
    feed = Feed(random_.one_in(3) ? 0 : random_.between(0, 3));
    shape.directions = feed == Feed::kStep ? 1 : random_.between(1, 2);
    shape.layer_norm = random_.one_in(4);
    shape.projected = shape.has_output_gate && random_.one_in(3);
    shape.input = size(), shape.hidden = size();
    shape.output = shape.projected ? std::min(size(), shape.hidden) : shape.hidden;
    steps = feed == Feed::kStep ? 1 : random_.between(1, random_.one_in(8) ? 40 : 7);
    rows = random_.one_in(50) ? 0 : random_.between(1, random_.one_in(3) ? 70 : 8);
    const int64_t weights = shape.directions * shape.width() * (shape.input + shape.output);
    while (weights * steps * rows > 1'000'000 && steps * rows > 2)  // bounds the oracle's tape
      (rows > steps ? rows : steps) -= 1;
    lengths.assign(rows, steps);
    if (feed == Feed::kPacked || feed == Feed::kLengths)
      for (int64_t& length : lengths) length = random_.between(feed == Feed::kPacked, steps);
    if (feed == Feed::kPacked) std::sort(lengths.rbegin(), lengths.rend());
  }

  // Values that the dtype, and float32, hold exactly.
  Array& add(const std::string& name, Array array, double bound = 1) {
    const int64_t levels = size_of(shape.dtype) == 2 ? 1 << 7 : 1 << 23;
    for (double& value : array.values) value = bound * random_.between(-levels, levels) / levels;
    return arrays[name] = std::move(array);
  }

  void add_mask(const std::string& name, Array array, int one_in, double on = 1) {
    for (double& value : array.values) value = random_.one_in(one_in) ? on : 0;
    arrays[name] = std::move(array);
  }

  void add_sequence(const std::string& name, int64_t features) {
    Array& array = add(name, {steps, rows, features});
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t t = lengths[r]; t < steps; ++t) std::fill_n(array.row(t, r), features, NAN);
  }

  void draw_parameters() {
    const int64_t directions = shape.directions, width = shape.width();
    const auto add_matrix = [&](const char* name, int64_t count, int64_t depth) {
      add(name, {directions, count, depth}, std::ldexp(1, -(std::ilogb(depth) + 1) / 2));
    };
    const auto add_vectors = [&](const char* first, const char* second, int64_t count) {
      for (const char* name : {first, second}) add(name, {directions, 1, count});
    };
    add_matrix("weight_ih", width, shape.input);
    add_matrix("weight_hh", width, shape.output);
    if (shape.projected) add_matrix("weight_hr", shape.output, shape.hidden);
    if (!random_.one_in(4)) add_vectors("bias_ih", "bias_hh", width);
    if (shape.layer_norm) add_vectors("gain_ih", "gain_hh", width);
    if (shape.layer_norm && shape.has_output_gate) add_vectors("gain_c", "bias_c", shape.hidden);
  }

  void draw_data() {
    const int64_t directions = shape.directions;
    add_sequence("input", shape.input);
    const bool zones = random_.one_in(3), masks = zones && !shape.frozen && !random_.one_in(3);
    if (zones && !masks) zoneout = 0.25;
    const auto add_state = [&](const std::string& state, const char* history, int64_t units) {
      if (!random_.one_in(3)) add(state + "0", {directions, rows, units});
      if (!random_.one_in(3)) add("d_" + state + "_n", {directions, rows, units});
      if (feed != Feed::kStep && !random_.one_in(4)) add_sequence(history, directions * units);
      if (masks) add_mask("zoneout_masks_" + state, {steps, rows, directions * units}, 3);
    };
    add_state("h", "d_output", shape.output);
    if (shape.states > 1) add_state("c", "d_cells", shape.hidden);
    if (random_.one_in(3)) add_mask("reset", {steps, rows, 1}, 4);
    if (!shape.frozen && random_.one_in(4))
      add_mask("recurrent_mask", {directions, rows, shape.output}, 2, 1.5);
    if (random_.one_in(4)) clip = 0.5;
  }

  Random& random_;
};

}  // namespace seqext::native
