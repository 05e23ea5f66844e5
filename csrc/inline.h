#pragma once

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 11
#error "seqext needs GCC 11 or later, or Clang. Set CXX to choose a compiler."
#endif

// Marks code that is shared by CUDA threads and by every CPU instruction set. Inlining is forced
// because the linker would keep one out-of-line copy, built for whichever set it met first.
#ifdef __CUDACC__
#define SEQEXT_INLINE __host__ __device__ __forceinline__
#else
#define SEQEXT_INLINE inline __attribute__((always_inline))
#endif
