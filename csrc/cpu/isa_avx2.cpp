#include "cpu/kernels.h"

const seqext::cpu::Kernels seqext::cpu::kAvx2 = kKernels;
