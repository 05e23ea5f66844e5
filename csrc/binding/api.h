// What the CPU library gives the Python module. Only plain data crosses, since on Windows each has
// its own C++ runtime. Neither torch's headers nor Python's are needed here.
#pragma once

#include <cstdint>

#include "cpu/plan.h"
#include "cpu/platform.h"
#include "cpu/threads.h"

namespace seqext::binding {

enum class Op { kForward, kFrozen, kBackward };
constexpr int kOpCount = 3;

// An op's arguments after its tensors. See ops.cpp.
struct OpScalars {
  int64_t flags = 0;
  double zoneout = 0;
  double state_grad_clip = 0;    // backward only
  int64_t frozen_sizes[2] = {};  // frozen only: the hidden size and the output size
};

using Message = char[512];

// An op's call that skips the dispatcher. Each `void*` object is a Python tensor.
struct DirectCall {
  Op op;
  OpScalars scalars;
  void* const* objects;
  int64_t object_count;
  bool batch_first;  // the input and the output have their first two dimensions swapped
  void* (*release_gil)();
  void (*acquire_gil)(void* thread_state);
  // Takes a new reference to each result in turn.
  void (*add_result)(void* context, int64_t index, int64_t count, void* object);
  void* context;
};

// kDeclined leaves the call to the op, which has the dispatcher's fallbacks and reports bad
// arguments.
enum class DirectStatus { kDone, kDeclined, kFailed };

struct Api {
  const char* compiler;
  const char* built_with_torch;
  const char* source_digest;

  // Null in a torch before 2.16. It is entered and left with the GIL held.
  DirectStatus (*run_direct)(const DirectCall& call, Message& message);
  bool (*is_grad_enabled)();
  int (*take_error_code)();
  // The calls that have succeeded in this process, or with `is_direct` those that skipped the op.
  int64_t (*get_call_count)(Op op, bool is_direct);

  int (*get_state_count)(int64_t flags);  // 0 for an unknown cell
  int64_t (*get_saved_size)(int64_t flags, int64_t hidden_size, int64_t output_size);
  void (*register_cell)(int64_t flags, const CustomCellEntry* cell);
  bool (*quantize_int16)(void* panels, float* scales, const float* weight, int64_t rows,
                         int64_t columns);
  void (*prefer_large_pages)(void* data, int64_t bytes);

  // Strings are valid until the thread's next call. A setter returns null, or its error.
  const char* (*list_instruction_sets)();  // separated by spaces
  const char* (*get_instruction_set)();
  const char* (*set_instruction_set)(const char* name);

  // For tests and tuning, on the calling thread. A null plan lets the planner choose.
  const char* (*force_plan)(const cpu::Plan* plan, const cpu::StackPlan* stack_plan);
  cpu::Plan (*get_last_plan)();
  cpu::StackPlan (*get_last_stack_plan)();
  void (*force_threads)(cpu::ExecutionMode mode, int core_count);
  cpu::ExecutionMode (*get_last_execution_mode)();
};

}  // namespace seqext::binding

#ifdef SEQEXT_IMPORT_API
extern "C" const seqext::binding::Api* seqext_get_api();
#endif
