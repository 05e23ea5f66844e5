#include "cpu/run.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/job.h"
#include "cpu/platform.h"
#include "cpu/threads.h"

namespace seqext::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool vnni = false, bfloat16 = false;
};

std::vector<InstructionSet> detect_instruction_sets() {
#if defined(__x86_64__)
  const platform::Features has = platform::cpu_features();
  std::vector<InstructionSet> sets = {{"sse2", &kBaseline}};
  if (has.avx2) sets.push_back({"avx2", &kAvx2});
  if (has.avx512) sets.push_back({"avx512", &kAvx512});
  if (has.vnni) sets.push_back({"avx512_vnni", &kAvx512, true});
  if (has.bfloat16) sets.push_back({"avx512_bf16", &kAvx512, true, true});
  return sets;
#elif defined(__aarch64__)
  return {{"neon", &kBaseline}};
#else
  return {{"portable", &kBaseline}};
#endif
}

Hardware detect_hardware() {
  Hardware hardware;
  hardware.cores = platform::processors();
  const int64_t cache_bytes = platform::cache_bytes();
  hardware.cache_bytes = cache_bytes ? cache_bytes : 512 << 10;
  return hardware;
}

const std::vector<InstructionSet> kSets = detect_instruction_sets();
const Hardware kHardware = detect_hardware();
std::atomic<const InstructionSet*> chosen{&kSets.back()};

struct ThreadState {
  std::optional<Plan> forced;
  std::optional<StackPlan> forced_stack;
  Plan last;
  StackPlan last_stack;
  int cores = kHardware.cores;
  bool reverse_read_order = false;
};
thread_local ThreadState thread_state;

Hardware with(const InstructionSet& set, int threads) {
  return {threads,  thread_state.cores, kHardware.cache_bytes, set.kernels->vector_bytes,
          set.vnni, set.bfloat16};
}

template <class Arguments>
void run(const Layer& layer, const Arguments& arguments, Pass pass, int threads,
         void (*Kernels::*entry)(const Job&, const Arguments&)) {
  const InstructionSet& set = *chosen.load(std::memory_order_relaxed);
  ThreadState& state = thread_state;
  Job job{layer, {}, with(set, threads), state.reverse_read_order = !state.reverse_read_order};
  job.plan = state.forced ? make_feasible(*state.forced, layer, pass, job.hardware)
                          : make_plan(layer, pass, job.hardware);
  (set.kernels->*entry)(job, arguments);
  state.last = job.plan;
}

void prefer_large_pages(const Layer& layer, const View& result) {
  platform::prefer_large_pages(result.data,
                               layer.saved_tokens * result.row * size_of(layer.shape.dtype));
}

}  // namespace

void forward(const Layer& layer, const ForwardParams& arguments, int threads) {
  const LayerConfig& shape = layer.shape;
  platform::prefer_large_pages(
      layer.saved, shape.directions * layer.saved_tokens * shape.saved_size() * shape.acc_size());
  prefer_large_pages(layer, arguments.history[0]);
  run(layer, arguments, Pass::kForward, threads, &Kernels::forward);
}

void backward(const Layer& layer, const BackwardParams& arguments, int threads) {
  prefer_large_pages(layer, arguments.d_input);
  run(layer, arguments, Pass::kBackward, threads, &Kernels::backward);
}

StackPlan stack_plan(const Layer& top, int layers, int threads) {
  ThreadState& state = thread_state;
  if (state.forced_stack) return state.last_stack = *state.forced_stack;
  return state.last_stack = make_stack_plan(top, layers, with(*chosen, threads));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kSets) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void set_instruction_set(const std::string& name) {
  std::string known;
  for (const InstructionSet& set : kSets) {
    if (name == set.name) return chosen.store(&set);
    known += (known.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::invalid_argument("'" + name + "' is not among this CPU's instruction sets: " + known);
}

void force_plan(const std::optional<Plan>& plan, const std::optional<StackPlan>& stack) {
  if (plan && (std::min({plan->direction_groups, plan->row_groups, plan->threads_per_group}) < 1 ||
               std::min(plan->block_rows, plan->chunk_steps) < 1))
    throw std::invalid_argument("every count in a plan must be at least 1");
  if (stack && std::min<int64_t>(stack->chunk_steps, stack->pipeline_threads) < 1)
    throw std::invalid_argument("every count in a plan must be at least 1");
  thread_state.forced = plan, thread_state.forced_stack = stack;
  force_execution_mode(plan || stack ? ExecutionMode::kParallel
                                     : ExecutionMode::kAutomatic);  // however busy the machine
}

void force_cores(int cores) { thread_state.cores = cores > 0 ? cores : kHardware.cores; }

Plan get_last_plan() { return thread_state.last; }
StackPlan get_last_stack_plan() { return thread_state.last_stack; }

}  // namespace seqext::cpu
