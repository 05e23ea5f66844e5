// All the kernels, for the instruction set of the file that includes this.
#pragma once

#include "cpu/loops/backward.h"
#include "cpu/loops/forward.h"

namespace seqext::cpu {
namespace {

template <template <class> class Loop, class Arguments>
void launch_for_dtype(const Job& job, const Arguments& arguments) {
  return job.layer.shape.dtype == Dtype::kFloat64 ? launch<Loop<double>>(job, arguments)
                                                  : launch<Loop<float>>(job, arguments);
}

constexpr Kernels kKernels = {kVectorBytes, &launch_for_dtype<ForwardWorker, ForwardParams>,
                              &launch_for_dtype<BackwardWorker, BackwardParams>};

}  // namespace
}  // namespace seqext::cpu
