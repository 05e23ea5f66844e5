// The CPU backend's entry points. They include no torch header.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/plan.h"
#include "pipeline.h"

namespace seqext::cpu {

void forward(const Layer& layer, const ForwardParams& arguments, int threads);
void backward(const Layer& layer, const BackwardParams& arguments, int threads);
void run_chunked(const std::vector<Stage<ForwardParams>>& stages, int threads);
StackPlan stack_plan(const Layer& top, int layers, int threads);

// For `freeze`: seqext/_freeze/panels.py gives the layouts. Returns false if memory runs out.
bool quantize_int16(void* panels, float* scales, const float* weights, int64_t rows, int64_t depth);

// The instruction sets that this build has and this CPU runs, lowest first. The last is the
// default.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void set_instruction_set(const std::string& name);

// For tests and tuning, on the calling thread: replaces the planner, and tells what last ran.
void force_plan(const std::optional<Plan>& plan, const std::optional<StackPlan>& stack = {});
void force_cores(int cores);  // that the planner counts on; 0 is this machine's
Plan get_last_plan();
StackPlan get_last_stack_plan();

}  // namespace seqext::cpu
