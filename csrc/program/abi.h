// What passes between the code that is generated for a step and the code that runs it. A program is
// a forward pass and, for training, a backward pass; seqext/_program writes both.
#pragma once

#include <cstdint>

namespace seqext::program {

// A tensor, with strides in elements. An accumulator's `step_stride` separates the workers' copies,
// and the strides of a matrix are those of its outputs and its inputs.
struct Operand {
  void* data;
  int64_t step_stride, row_stride;
};

// C = A B, or C += A B, in the terms of cpu/matmul/gemm.h.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row, a_depth;
  const T* b;
  int64_t b_depth, b_panel;
  T* c;
  int64_t c_row;
  bool accumulates, backwards;
};

// C = A B, where B is in integers, as seqext/_freeze/panels.py packs it.
struct IntegerProduct {
  Product<float> sizes;  // whose B has only an address
  void *scales, *residuals;
  bool is_int8, has_vnni;
  void* workspace;  // of kWorkspaceBytes
};
constexpr int64_t kWorkspaceBytes = 80 << 10;

// A matrix that a pass multiplies by, which is packed before it runs.
struct MatrixUse {
  int operand;
  int64_t columns, depth;
  bool is_transposed;
};

template <class T>
struct FloatProducts {
  void (*multiply)(const Product<T>&);
  void (*pack)(T* panels, const Operand& matrix, const MatrixUse& use);
};

// Those of one instruction set. They take long to compile, so no program has its own.
struct Products {
  FloatProducts<float> float32;
  FloatProducts<double> float64;
  void (*multiply_integers)(const IntegerProduct&);
};

// As in seqext/_program/kernel.py.
enum Status { kOk, kIndexOutOfRange, kIntegerTooLarge, kOutOfMemory };

// Some rows of the batch, which one worker takes through all the steps.
struct Block {
  const Operand* operands;
  const Products* products;
  void* scratch;
  void* saved;  // of these rows: for each buffer in turn, (step_count + 1, row_count, its stride)
  int64_t first_row, row_count, step_count, chunk_steps, worker;
  bool has_vnni;
  Status status;
};

struct Pass {
  void (*run)(Block&);
  int64_t element_size;
  // The elements of each row in the buffers that hold one step, a chunk of steps, and all steps.
  int64_t step_width, chunk_width, saved_width;
  int64_t matrix_count;
  const MatrixUse* matrices;
  bool has_workspace;  // after the buffers

  // A product may read to the end of a cache line.
  constexpr int64_t get_scratch_bytes(int64_t row_count, int64_t chunk_steps) const {
    const int64_t elements = (step_width + chunk_width * (chunk_steps + 1)) * row_count;
    return (elements * element_size + 127) / 64 * 64 + has_workspace * kWorkspaceBytes;
  }
};

}  // namespace seqext::program
