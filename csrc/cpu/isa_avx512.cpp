#include "cpu/kernels.h"

const seqext::cpu::Kernels seqext::cpu::kAvx512 = kKernels;
