// Memory for large `saved` tensors on the CPU. malloc returns such blocks to the system after every
// backward, and getting zeroed pages back took from a tenth to two thirds of a training step.
#pragma once

#include "binding/tensor.h"

namespace seqext::binding {

// An uninitialized contiguous tensor, or none if it is too small to gain or can't be had this way.
Tensor allocate_pooled_tensor(const Sizes& sizes, int32_t dtype, int element_bytes);

}  // namespace seqext::binding
