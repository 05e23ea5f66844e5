// The CPU's ops, without their boxing.
#pragma once

#include "binding/call.h"

namespace seqext::binding {

std::vector<Tensor> run_on_cpu(Op op, OpArguments arguments, bool is_direct);
int64_t get_call_count(Op op, bool is_direct);
// Says that Python, which implements the getters of precision.h, has loaded this library. A process
// without it has no precision flag, and computes in float32.
void enable_precision_getters();

}  // namespace seqext::binding
