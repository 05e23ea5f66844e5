// Runs seeded random layers through the CPU kernels with no torch, and checks them against an
// oracle. `driver COUNT [FIRST]` takes COUNT seeds from FIRST on; the Makefile has the builds.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "buffers.h"
#include "cpu/platform.h"
#include "cpu/run.h"
#include "cpu/threads.h"
#include "oracle.h"

namespace seqext::native {
namespace {

cpu::Plan draw_plan(Random& random, bool rows_in_lanes, bool int16) {
  cpu::Plan plan;
  plan.direction_groups = random.between(1, 2);
  plan.row_groups = random.one_in(2) ? 1 : random.between(2, 3);
  plan.threads_per_group = random.one_in(2) ? 1 : random.between(2, 3);
  plan.block_rows = random.between(1, random.one_in(2) ? 8 : 80);
  plan.chunk_steps = random.between(1, 8);
  for (cpu::Strategy* strategy : {&plan.input, &plan.recurrent})
    *strategy = rows_in_lanes                ? cpu::Strategy::kBatchVectorized
                : int16 && !random.one_in(5) ? cpu::Strategy::kInt16
                                             : cpu::Strategy(random.between(0, 4));
  return plan;
}

// One call of the kernels, forward and perhaps backward, asking for a random set of results.
class Trial {
 public:
  Trial(const Problem& problem, const Arrays& exact, Random& random)
      : problem_(problem), shape_(problem.shape), exact_(exact), random_(random) {
    layer_.shape = shape_;
    layer_.shape.tf32 = problem.int16 && !shape_.frozen && shape_.dtype == Dtype::kFloat32;
    layer_.batch = buffers.batch();
    for (int d = 0; d < shape_.directions; ++d) layer_.parameters[d] = buffers.parameters(d);
    layer_.input = buffers.argument("input", Axis::kSteps);
    layer_.reset = buffers.argument("reset", Axis::kSteps, true);
    layer_.recurrent_mask = buffers.argument("recurrent_mask", Axis::kDirections);
    layer_.zoneout_masks[0] = buffers.argument("keep_h", Axis::kSteps, true);
    layer_.zoneout_masks[1] = buffers.argument("keep_c", Axis::kSteps, true);
    layer_.zoneout = problem.zoneout;
    layer_.saved_tokens =
        layer_.batch.packed ? layer_.batch.tokens() : problem.steps * problem.rows;
    const bool train = !shape_.frozen && !random.one_in(4);
    if (train)
      layer_.saved = buffers.allocate(shape_.directions * layer_.saved_tokens *
                                      shape_.saved_size() * std::max(4, size_of(shape_.dtype)));
    forward();
    if (train) backward();
  }

 private:
  View result(const std::string& name, Axis axis, bool enabled = true) {
    return enabled ? buffers.result(name, exact_.at(name), axis) : View{};
  }

  // Backward may have another plan than forward, if it lays the records out alike.
  int plan_and_threads() {
    cpu::force_plan(forced_ ? std::optional(draw_plan(random_, rows_in_lanes_, problem_.int16))
                            : std::nullopt);
    cpu::force_execution_mode(random_.one_in(3) ? cpu::ExecutionMode::kSerial
                                                : cpu::ExecutionMode::kParallel);
    const int threads[] = {1, 2, 3, 8};
    return threads[random_.between(0, 3)];
  }

  void forward() {
    const bool sequence = problem_.feed != Feed::kStep, memory = shape_.states > 1;
    ForwardParams io;
    io.initial[0] = buffers.argument("h0", Axis::kDirections);
    io.initial[1] = buffers.argument("c0", Axis::kDirections);
    io.history[0] = result("output", Axis::kSteps, sequence);
    io.history[1] = result("cells", Axis::kSteps, sequence && memory && random_.one_in(2));
    io.final[0] = result("h_n", Axis::kDirections);
    io.final[1] = result("c_n", Axis::kDirections, memory);
    cpu::forward(layer_, io, plan_and_threads());
  }

  void backward() {
    const bool states = !random_.one_in(4), weights = !random_.one_in(4);
    BackwardParams io;
    io.d_history[0] = buffers.argument("d_output", Axis::kSteps);
    io.d_history[1] = buffers.argument("d_cells", Axis::kSteps);
    io.d_final[0] = buffers.argument("d_h_n", Axis::kDirections);
    io.d_final[1] = buffers.argument("d_c_n", Axis::kDirections);
    io.clip = problem_.clip;
    io.d_input = result("d_input", Axis::kSteps, !random_.one_in(4));
    io.d_initial[0] = result("d_h0", Axis::kDirections, states);
    io.d_initial[1] = result("d_c0", Axis::kDirections, states && shape_.states > 1);
    for (const ParameterField& field : kParameters)
      if (const Array* array = problem_.find(field.name); array && weights)
        for (int d = 0; d < shape_.directions; ++d)
          io.d_parameters[d].*field.data =
              buffers.parameter_result(std::string("d_") + field.name, *array, d);
    cpu::backward(layer_, io, plan_and_threads());
  }

  const Problem& problem_;
  const LayerConfig& shape_;
  const Arrays& exact_;
  Random& random_;
  const bool forced_ = !random_.one_in(3), rows_in_lanes_ = random_.one_in(problem_.int16 ? 8 : 2);
  Layer layer_;

 public:
  Buffers buffers{problem_, random_};
};

// A multiple of the rough oracle's error, plus rounding at the size of the largest value.
double tolerance(const Problem& problem, const Array& exact, const Array& rough) {
  double error = 0, largest = 1;
  for (size_t i = 0; i < exact.values.size(); ++i) {
    error = std::max(error, std::abs(rough.values[i] - exact.values[i]));
    largest = std::max(largest, std::abs(exact.values[i]));
  }
  // The oracle doesn't round backward's operands, which unfrozen weights do: that is TF32's last
  // bit.
  const double rounding = !problem.int16 ? 0x1p-18 : problem.shape.frozen ? 0x1p-13 : 0x1p-11;
  const double arithmetic = 16 * error + largest * rounding;
  switch (problem.shape.dtype) {
    case Dtype::kFloat64:  // 2^-29 of float32's, and room for the oracle's own error
      return arithmetic * 0x1p-26;
    case Dtype::kBFloat16:
      return arithmetic + largest * 0x1p-7;
    case Dtype::kFloat16:
      return arithmetic + largest * 0x1p-10;
    default:
      return arithmetic;
  }
}

std::string describe(const Problem& problem) {
  const LayerConfig& s = problem.shape;
  std::ostringstream text;
  text << "cell " << s.cell << ", dtype " << int(s.dtype) << ", frozen " << s.frozen << ", int16 "
       << problem.int16 << ", int8 " << problem.int8 << ", feed " << int(problem.feed) << ", input "
       << s.input << ", hidden " << s.hidden << ", output " << s.output << ", directions "
       << s.directions << ", steps " << problem.steps << ", rows " << problem.rows << ", arrays";
  for (const auto& [name, array] : problem.arrays) text << ' ' << name;
  return text.str();
}

bool check(uint64_t seed, Tape& tape) {
  Random random(seed);
  const Problem problem(random);
  const Arrays exact = Oracle(problem, tape, false).run(),
               rough = Oracle(problem, tape, true).run();
  std::map<std::string, double> bounds;
  for (const auto& [name, array] : exact) bounds[name] = tolerance(problem, array, rough.at(name));
  bool passed = true;
  std::vector<std::string> sets = cpu::instruction_sets();
#if defined(SEQEXT_PORTABLE_BYTES)
  sets.resize(1);  // the others would be the same code, without the instructions that they promise
#endif
  for (const std::string& set : sets) {
    cpu::set_instruction_set(set);
    Random layout(seed << 8 | set.size());  // so that a seed fails alike on every CPU
    Trial(problem, exact, layout).buffers.each_result([&](auto& name, int64_t i, double value) {
      const double truth = exact.at(name).values[i], bound = bounds[name];
      if (!passed || std::abs(value - truth) <= bound) return;  // false for NaN
      passed = false;
      std::printf("seed %llu on %s: %s[%lld] is %.12g, not %.12g ± %.2g\n  %s\n",
                  (unsigned long long)seed, set.c_str(), name.c_str(), (long long)i, value, truth,
                  bound, describe(problem).c_str());
    });
  }
  return passed;
}

}  // namespace
}  // namespace seqext::native

// LLVM's OpenMP runtime doesn't free what it keeps for its threads.
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so"; }

int main(int count, char** arguments) {
  const int seeds = count > 1 ? std::atoi(arguments[1]) : 1000;
  const int first = count > 2 ? std::atoi(arguments[2]) : 0;
  std::atomic<int> threads{0};
  seqext::platform::parallel(2, [](void* n) { ++*static_cast<std::atomic<int>*>(n); }, &threads);
  if (threads != 2) return std::puts("found no OpenMP runtime"), 1;
  seqext::native::Tape tape;
  int failed = 0;
  for (int seed = first; seed < first + seeds; ++seed) failed += !seqext::native::check(seed, tape);
  std::printf("%d passed, %d failed\n", seeds - failed, failed);
  return failed || seeds < 1;
}
