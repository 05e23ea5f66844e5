#include "cpu/kernels.h"

const seqext::cpu::Kernels seqext::cpu::kBaseline = kKernels;
