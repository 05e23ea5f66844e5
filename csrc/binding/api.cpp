// Fills the table of api.h.
#include "binding/api.h"

#include <stdexcept>
#include <utility>

#include "binding/cells.h"
#include "binding/direct.h"
#include "binding/error_code.h"
#include "binding/ops.h"
#include "cpu/run.h"

namespace seqext::binding {
namespace {

const char* retain_string(std::string value) {
  thread_local std::string retained;
  return (retained = std::move(value)).c_str();
}

template <class Action>
const char* catch_invalid_argument(Action action) {
  try {
    return action(), nullptr;
  } catch (const std::invalid_argument& error) {
    return retain_string(error.what());
  }
}

int get_state_count(int64_t flags) {
  LayerConfig shape;
  return set_cell(shape, flags) ? shape.states : 0;
}

int64_t get_saved_size(int64_t flags, int64_t hidden_size, int64_t output_size) {
  LayerConfig shape;
  set_cell(shape, flags);
  shape.hidden = hidden_size, shape.output = output_size;
  shape.layer_norm = flags & flags::kLayerNorm;
  return shape.saved_size();
}

const char* list_instruction_sets() {
  std::string names;
  for (const std::string& name : cpu::instruction_sets()) names += name + " ";
  return retain_string(names);
}

const char* set_instruction_set(const char* name) {
  return catch_invalid_argument([&] { cpu::set_instruction_set(name); });
}

const char* force_plan(const cpu::Plan* plan, const cpu::StackPlan* stack_plan) {
  return catch_invalid_argument([&] {
    cpu::force_plan(plan ? std::optional(*plan) : std::nullopt,
                    stack_plan ? std::optional(*stack_plan) : std::nullopt);
  });
}

void force_threads(cpu::ExecutionMode mode, int core_count) {
  cpu::force_execution_mode(mode);
  cpu::force_cores(core_count);
}

}  // namespace

SEQEXT_EXPORT const Api* seqext_get_api() {
  static const Api api = {
      .compiler = __VERSION__,
      .built_with_torch = SEQEXT_BUILT_WITH_TORCH,
      .source_digest = SEQEXT_SOURCE_DIGEST,
      .run_direct = has_direct_entry() ? run_direct : nullptr,
      .is_grad_enabled = aoti_torch_grad_mode_is_enabled,
      .take_error_code = [] { return int(take_error_code()); },
      .get_call_count = get_call_count,
      .get_state_count = get_state_count,
      .get_saved_size = get_saved_size,
      .register_cell = [](int64_t flags,
                          const CustomCellEntry* cell) { get_custom_cell_slot(flags) = cell; },
      .quantize_int16 = cpu::quantize_int16,
      .prefer_large_pages = platform::prefer_large_pages,
      .list_instruction_sets = list_instruction_sets,
      .get_instruction_set = [] { return retain_string(cpu::instruction_set()); },
      .set_instruction_set = set_instruction_set,
      .force_plan = force_plan,
      .get_last_plan = cpu::get_last_plan,
      .get_last_stack_plan = cpu::get_last_stack_plan,
      .force_threads = force_threads,
      .get_last_execution_mode = cpu::get_last_execution_mode,
  };
  enable_precision_getters();
  return &api;
}

}  // namespace seqext::binding
