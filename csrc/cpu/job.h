// The boundary between the code that is built once and the code built per instruction set.
#pragma once

#include "cpu/plan.h"

namespace seqext::cpu {

struct Job {
  Layer layer;
  Plan plan;
  Hardware hardware;
  bool reverse_read_order =
      false;  // alternates between a thread's calls; affects the order of reads only
};

struct Kernels {
  int vector_bytes;
  void (*forward)(const Job&, const ForwardParams&);
  void (*backward)(const Job&, const BackwardParams&);
};

extern const Kernels kBaseline, kAvx2, kAvx512;

// Memory for one call. Each calling thread keeps its buffer, up to a bound, because faulting fresh
// pages in can take longer than the call. Nothing in it is read by a later call.
class Scratch {
 public:
  enum Use { kKernel, kBetweenLayers };  // one of each may live at a time
  explicit Scratch(int64_t bytes, Use use = kKernel);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  SEQEXT_INLINE void* data() const { return data_; }

 private:
  void* data_;
  const Use use_;
};

// Only with SEQEXT_EXACT_SCRATCH: makes AddressSanitizer report any access to a part of scratch.
void asan_poison(void* data, int64_t bytes);

}  // namespace seqext::cpu
