// The layer in scalar float64, one row at a time. It shares no maths with the kernels, and has no
// derivatives of its own: a tape takes them.
#pragma once

#include <string_view>

#include "problem.h"

namespace seqext::native {

class Tape {
 public:
  using Node = int32_t;
  static constexpr Node kZero = 0;

  // Empties it, and keeps its memory. With `single`, every result is rounded to float32.
  void restart(bool single) {
    single_ = single;
    entries_.clear(), edges_.clear();
    finish(0);
  }

  double value(Node a) const { return entries_[a].value; }
  double& grad(Node a) { return entries_[a].grad; }

  // A node is made by naming its arguments, each with its partial derivative, then its value.
  Tape& from(Node a, double slope) { return edges_.push_back({a, slope}), *this; }
  Node finish(double value, double clip = INFINITY) {
    entries_.push_back({round(value), 0, clip, edges_.size()});
    return Node(entries_.size() - 1);
  }

  Node mix(double p, Node a, double q, Node b) {
    return from(a, p).from(b, q).finish(p * value(a) + q * value(b));
  }
  Node add(Node a, Node b) { return mix(1, a, 1, b); }
  Node multiply(Node a, Node b) {
    return from(a, value(b)).from(b, value(a)).finish(value(a) * value(b));
  }
  Node dot(const Node* a, const Node* b, int64_t count) {
    double sum = 0;
    for (int64_t k = 0; k < count; ++k) {
      from(a[k], value(b[k])).from(b[k], value(a[k]));
      sum = round(sum + value(a[k]) * value(b[k]));
    }
    return finish(sum);
  }
  Node sigmoid(Node a) {
    const double y = round(1 / (1 + std::exp(-value(a))));
    return from(a, y * (1 - y)).finish(y);
  }
  Node tanh(Node a) {
    const double y = round(std::tanh(value(a)));
    return from(a, 1 - y * y).finish(y);
  }

  // In float32 each term is off by half an ulp, up or down, so that none cancel exactly by luck.
  void backward() {
    const double error = single_ ? 0x1p-24 : 0;
    Random random(0);
    for (size_t i = entries_.size(); --i;) {
      const double g = std::clamp(entries_[i].grad, -entries_[i].clip, entries_[i].clip);
      for (size_t e = entries_[i - 1].end; e < entries_[i].end; ++e) {
        const double term = g * edges_[e].slope * (random.one_in(2) ? 1 + error : 1 - error);
        grad(edges_[e].node) = round(grad(edges_[e].node) + term);
      }
    }
  }

 private:
  struct Entry {
    double value, grad, clip;
    size_t end;  // of its edges
  };
  struct Edge {
    Node node;
    double slope;
  };

  double round(double x) const { return single_ ? float(x) : x; }

  bool single_ = false;
  std::vector<Entry> entries_;
  std::vector<Edge> edges_;
};

class Oracle {
 public:
  // A `rough` oracle has the kernels' precision, and so shows how much error to expect of them.
  Oracle(const Problem& problem, Tape& tape, bool rough)
      : problem_(problem), shape_(problem.shape), quantize_(rough && problem.int16), tape_(tape) {
    tape.restart(rough);
  }

  // Every result and every gradient, by its name in layer.h.
  Arrays run() {
    const int64_t directions = shape_.directions, steps = problem_.steps, rows = problem_.rows;
    Arrays leaves = problem_.arrays;
    leaves.insert({"h0", {directions, rows, shape_.output}});
    leaves.insert({"c0", {directions, rows, shape_.hidden}});
    for (const auto& [name, array] : leaves) {
      Grid<Node>& nodes = leaves_[name] = {array.outer, array.rows, array.columns};
      for (size_t i = 0; i < nodes.values.size(); ++i)
        nodes.values[i] = tape_.finish(array.values[i]);
    }
    results_ = {{"output", {steps, rows, directions * shape_.output}},
                {"cells", {steps, rows, directions * shape_.hidden}},
                {"h_n", {directions, rows, shape_.output}},
                {"c_n", {directions, rows, shape_.hidden}}};
    for (direction_ = 0; direction_ < directions; ++direction_)
      for (int64_t row = 0; row < rows; ++row) run_row(row);
    tape_.backward();
    for (const auto& [name, nodes] : leaves_) {
      Array& grads = results_["d_" + name] = {nodes.outer, nodes.rows, nodes.columns};
      for (size_t i = 0; i < nodes.values.size(); ++i)
        grads.values[i] = tape_.grad(nodes.values[i]);
    }
    return results_;
  }

 private:
  using Node = Tape::Node;
  using Nodes = std::vector<Node>;

  // Empty if the array is absent.
  Nodes leaf(const std::string& name, int64_t i, int64_t row) const {
    const auto found = leaves_.find(name);
    return found == leaves_.end() ? Nodes() : found->second.slice(i, row);
  }

  void run_row(int64_t row) {
    Nodes h = clipped(leaf("h0", direction_, row)), c = clipped(leaf("c0", direction_, row));
    const Array* reset = problem_.find("reset");
    const int64_t length = problem_.lengths[row];
    for (int64_t i = 0; i < length; ++i) {
      const int64_t t = direction_ ? length - 1 - i : i, mark = t + direction_;
      if (reset && mark < length && *reset->row(mark, row))
        h.assign(h.size(), Tape::kZero), c.assign(c.size(), Tape::kZero);
      const Nodes operand = times(h, leaf("recurrent_mask", direction_, row));
      Nodes new_h = h, new_c = c;
      step(affine("ih", product("ih", leaf("input", t, row))), affine("hh", product("hh", operand)),
           new_h, new_c);
      if (shape_.projected) new_h = product("hr", new_h);
      h = clipped(zone_out(h, new_h, "keep_h", t, row));
      c = clipped(zone_out(c, new_c, "keep_c", t, row));
      report("output", t, row, direction_ * shape_.output, h);
      report("cells", t, row, direction_ * shape_.hidden, c);
    }
    report("h_n", direction_, row, 0, h);
    report("c_n", direction_, row, 0, c);
  }

  void step(const Nodes& from_x, const Nodes& from_h, Nodes& h, Nodes& c) {
    std::string_view cell;
    Cells::visit(shape_.cell, [&](auto kind) { cell = kind.kName; });
    Tape& t = tape_;
    const int64_t size = shape_.hidden;
    const auto gate = [&](int g, int64_t j) {
      return t.add(from_x[g * size + j], from_h[g * size + j]);
    };
    h.resize(size);
    for (int64_t j = 0; j < size; ++j) {
      if (cell == "LSTM") {
        const Node kept = t.multiply(t.sigmoid(gate(1, j)), c[j]);
        c[j] = t.add(kept, t.multiply(t.sigmoid(gate(0, j)), t.tanh(gate(2, j))));
        h[j] = t.sigmoid(gate(3, j));
      } else if (cell == "GRU") {
        const Node gated = t.multiply(t.sigmoid(gate(0, j)), from_h[2 * size + j]);
        const Node n = t.tanh(t.add(from_x[2 * size + j], gated));
        h[j] = t.add(n, t.multiply(t.sigmoid(gate(1, j)), t.mix(1, h[j], -1, n)));
      } else {
        const Node sum = gate(0, j);
        h[j] = cell == "RNN_TANH" ? t.tanh(sum) : t.value(sum) > 0 ? sum : Tape::kZero;
      }
    }
    if (cell != "LSTM") return;
    Nodes normalized_c = affine("c", c);
    for (Node& node : normalized_c) node = t.tanh(node);
    h = times(h, normalized_c);
  }

  Nodes product(const std::string& side, const Nodes& operand) {
    const Grid<Node>& weights = leaves_.at("weight_" + side);
    const Nodes x = quantized(operand);
    Nodes result(weights.rows);
    for (int64_t i = 0; i < weights.rows; ++i)
      result[i] = tape_.dot(quantized(weights.slice(direction_, i)).data(), x.data(), x.size());
    return result;
  }

  Nodes quantized(Nodes row) {
    if (!quantize_) return row;
    std::vector<double> values;
    for (Node node : row) values.push_back(tape_.value(node));
    const double unit = (problem_.int8 ? int8_step : int16_step)(values.data(), values.size());
    for (Node& node : row) node = tape_.finish(std::round(tape_.value(node) / unit) * unit);
    return row;
  }

  // Layer norm and then the bias, each if there is one.
  Nodes affine(const std::string& side, Nodes x) {
    if (shape_.layer_norm) {
      const Nodes share(x.size(), tape_.finish(1.0 / x.size()));
      const Node mean = tape_.dot(x.data(), share.data(), x.size());
      for (Node& node : x) node = tape_.mix(1, node, -1, mean);
      const Node variance = tape_.dot(times(x, x).data(), share.data(), x.size());
      const double y = 1 / std::sqrt(tape_.value(variance) + 1e-5);
      const Nodes scale(x.size(), tape_.from(variance, -y * y * y / 2).finish(y));
      x = times(times(x, scale), leaf("gain_" + side, direction_, 0));
    }
    const Nodes bias = leaf("bias_" + side, direction_, 0);
    for (size_t j = 0; j < bias.size(); ++j) x[j] = tape_.add(x[j], bias[j]);
    return x;
  }

  Nodes times(Nodes x, const Nodes& factors) {
    for (size_t j = 0; j < factors.size(); ++j) x[j] = tape_.multiply(x[j], factors[j]);
    return x;
  }

  Nodes zone_out(const Nodes& prev_state, Nodes next_state, const char* name, int64_t t,
                 int64_t row) {
    const Array* keep = problem_.find(name);
    for (size_t j = 0; j < prev_state.size(); ++j) {
      const double p =
          keep ? keep->row(t, row)[direction_ * prev_state.size() + j] : problem_.zoneout;
      next_state[j] = tape_.mix(p, prev_state[j], 1 - p, next_state[j]);
    }
    return next_state;
  }

  Nodes clipped(Nodes state) {
    for (Node& node : state) node = tape_.from(node, 1).finish(tape_.value(node), problem_.clip);
    return state;
  }

  void report(const std::string& name, int64_t i, int64_t row, int64_t first, const Nodes& state) {
    const Array* grads = problem_.find("d_" + name);
    for (size_t j = 0; j < state.size(); ++j) {
      results_[name].row(i, row)[first + j] = tape_.value(state[j]);
      if (grads) tape_.grad(state[j]) += grads->row(i, row)[first + j];
    }
  }

  const Problem& problem_;
  const LayerConfig& shape_;
  const bool quantize_;
  Tape& tape_;
  std::map<std::string, Grid<Node>> leaves_;
  Arrays results_;
  int64_t direction_ = 0;
};

}  // namespace seqext::native
