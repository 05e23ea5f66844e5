// The small kernels around the time loops: uploads, copies of tokens, and sums over tokens.
#include <algorithm>

#include "cuda/row.h"

namespace seqext::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kMaxBlocks = 1 << 16;

// As much as fits in the 4 KiB that a kernel's arguments may have.
struct InlineUploadParams {
  static constexpr int kCapacity = 500;
  int64_t* destination;
  int count;
  int64_t values[kCapacity];
};

__global__ void upload_from_params_kernel(
    const __grid_constant__ InlineUploadParams upload_params) {
  for (int i = threadIdx.x; i < upload_params.count; i += blockDim.x)
    upload_params.destination[i] = upload_params.values[i];
}

struct MoveArguments {
  Problem problem;
  Move move;
  View from, to;
  int64_t columns;
};

// A warp takes a token at a time.
template <class T>
__global__ void move_kernel(const __grid_constant__ MoveArguments a) {
  const int64_t rows = a.problem.batch.size, position_count = a.problem.batch.seq_len * rows;
  for (int64_t i = blockIdx.x * kWarps + threadIdx.x / kWarp; i < position_count;
       i += gridDim.x * kWarps) {
    const Row<T> row(a.problem, blockIdx.y, i % rows);
    const int step = int(i / rows);
    if (!row.is_active(step)) continue;
    const Token token = row.token(step);
    for (int64_t k = threadIdx.x % kWarp; k < a.columns; k += kWarp) {
      if (a.move == Move::kGather) {
        row.template line<T>(a.to, token)[k] = row.in_sequence(a.from, token, k);
      } else if (a.move == Move::kScatter) {
        row.in_sequence(a.to, token, k) = row.template line<T>(a.from, token)[k];
      } else {
        row.template line<T>(a.to, token)[k] = T(row.recall(a.from, token, k) * row.mask(k));
      }
    }
  }
}

struct WidenArguments {
  const __nv_bfloat16* from;
  Matrix to;
  int64_t rows, columns;
};

__global__ void widen_kernel(const __grid_constant__ WidenArguments a) {
  for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x)
    for (int64_t k = threadIdx.x; k < a.columns; k += kThreads)
      static_cast<float*>(a.to.data)[row * a.to.pitch + k] = float(a.from[row * a.columns + k]);
}

struct SumArguments {
  static constexpr int kCapacity = 12;  // six parameters in two directions
  ColumnSum sums[kCapacity];
  int64_t rows;
  View partial;  // Real (sum, slice, column), which takes the results if there are several slices
};

// A block takes kWarp columns of one slice of one sum's rows.
template <class T>
__global__ void sum_kernel(const __grid_constant__ SumArguments a) {
  using V = Real<T>;
  const ColumnSum& job = a.sums[blockIdx.z];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t k = int64_t{blockIdx.x} * kWarp + lane;
  const int64_t end = k < job.columns ? a.rows * (blockIdx.y + 1) / gridDim.y : 0;
  V sum = 0;
#pragma unroll 8
  for (int64_t i = a.rows * blockIdx.y / gridDim.y + warp; i < end; i += kWarps) {
    const int64_t at = i * job.terms.pitch + k;
    V term = job.acc_terms ? static_cast<const V*>(job.terms.data)[at]
                           : V(static_cast<const T*>(job.terms.data)[at]);
    if (job.factors.data)
      term *= static_cast<const V*>(job.factors.data)[i * job.factors.pitch + k];
    sum += term;
  }
  V* sums = reinterpret_cast<V*>(shared_memory());
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp || k >= job.columns) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarp + lane];
  if (gridDim.y > 1) {
    static_cast<V*>(a.partial.data)[blockIdx.z * a.partial.outer + blockIdx.y * a.partial.row + k] =
        sum;
    return;
  }
  for (void* result : job.results)
    if (result) static_cast<T*>(result)[k] = T(sum);
}

}  // namespace

int code_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, upload_from_params_kernel));
  return attributes.ptxVersion;
}

// The values travel as kernel arguments, since a copy from pageable memory may wait for the stream.
const int64_t* upload(const Context& context, const std::vector<int64_t>& values) {
  const int64_t size = values.size();
  auto* destination = static_cast<int64_t*>(context.allocate(size * sizeof(int64_t)));
  for (int64_t first = 0; first < size; first += InlineUploadParams::kCapacity) {
    InlineUploadParams upload_params{
        destination + first,
        int(std::min(size - first, int64_t{InlineUploadParams::kCapacity})),
        {}};
    std::copy_n(values.data() + first, upload_params.count, upload_params.values);
    launch(context, upload_from_params_kernel, dim3(1), kWarp * 4, 0, upload_params);
  }
  return destination;
}

void widen(const Context& context, const void* from, Matrix to, int64_t rows, int64_t columns) {
  launch(context, widen_kernel, dim3(std::min<int64_t>(rows, kMaxBlocks)), kThreads, 0,
         WidenArguments{static_cast<const __nv_bfloat16*>(from), to, rows, columns});
}

void move_tokens(const Context& context, const Problem& problem, Move move, View from, View to,
                 int64_t columns) {
  const int64_t blocks = divide_up(problem.batch.seq_len * problem.batch.size, kWarps);
  if (blocks == 0) return;
  const dim3 grid(std::min<int64_t>(blocks, kMaxBlocks),
                  move == Move::kMask ? problem.shape.directions : 1);
  visit_type(problem.shape.dtype, [&](auto type) {
    launch(context, move_kernel<decltype(type)>, grid, kThreads, 0,
           MoveArguments{problem, move, from, to, columns});
  });
}

void sum_columns(const Context& context, Dtype dtype, int64_t rows,
                 const std::vector<ColumnSum>& sums) {
  constexpr int kSliceRows = 128, kMaxSlices = 256;
  if (sums.empty()) return;
  SumArguments arguments{{}, rows, {}};
  const int count = int(sums.size());
  int64_t columns = 0;
  for (int i = 0; i < count; ++i) {
    arguments.sums[i] = sums[i];
    columns = std::max(columns, sums[i].columns);
  }
  const auto run = [&](int64_t slices) {
    visit_type(dtype, [&](auto type) {
      launch(context, sum_kernel<decltype(type)>, dim3(divide_up(columns, kWarp), slices, count),
             kThreads, kThreads * sizeof(double), arguments);
    });
  };
  if (const int64_t slices = std::min<int64_t>(rows / kSliceRows, kMaxSlices); slices > 1) {
    arguments.partial = allocate_buffer(context, count, slices, columns, acc_dtype_of(dtype));
    run(slices);
    arguments.rows = slices;
    for (int i = 0; i < count; ++i) {
      arguments.sums[i].terms = matrix(arguments.partial, i, acc_dtype_of(dtype));
      arguments.sums[i].factors = {};
      arguments.sums[i].acc_terms = true;
    }
  }
  run(1);
}

}  // namespace seqext::cuda
