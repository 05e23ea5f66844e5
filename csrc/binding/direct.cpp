#include "binding/direct.h"

#include "binding/error_code.h"
#include "binding/ops.h"

namespace seqext::binding {
namespace {

// Newer than the oldest torch that this library loads in, so they are looked up by name.
template <class... Argument>
auto find_shim(const char* name) {
  return reinterpret_cast<AOTITorchError (*)(Argument...)>(platform::torch_function(name));
}
const auto from_object = find_shim<void*, AtenTensorHandle*>("torch_tensor_from_pyobject");
const auto to_object = find_shim<AtenTensorHandle, void*, void**>("torch_tensor_to_pyobject");
const auto has_storage = find_shim<AtenTensorHandle, bool*>("torch_has_storage");
const auto is_neg = find_shim<AtenTensorHandle, bool*>("torch_is_neg");

// Whether its memory holds its values. Sparse tensors and functorch's wrappers have no storage.
// Zero and functional tensors have no data pointer, which validation rejects.
bool is_dense_on_cpu(const Tensor& tensor) {
  bool is_stored = false, is_negated = true;
  has_storage(tensor.get(), &is_stored);
  is_neg(tensor.get(), &is_negated);
  return is_stored && !is_negated && tensor.is_on({aoti_torch_device_type_cpu()});
}

// Valid input that Python adapts first. Validation would reject it too, but by a slow exception.
bool needs_adapting(const Tensor& input, const DirectCall& call) {
  return input.dim() != (call.scalars.flags & (flags::kStep | flags::kBatchSizes) ? 2 : 3) ||
         (call.op == Op::kFrozen && input.dtype() != aoti_torch_dtype_float32());
}

class GilRelease {
 public:
  explicit GilRelease(const DirectCall& call) : call_(call), thread_state_(call.release_gil()) {}
  ~GilRelease() { call_.acquire_gil(thread_state_); }

 private:
  const DirectCall& call_;
  void* const thread_state_;
};

DirectStatus run_or_throw(const DirectCall& call) {
  if (call.object_count == 0) return DirectStatus::kDeclined;
  OpArguments arguments{std::vector<Tensor>(call.object_count), call.scalars};
  for (int64_t i = 0; i < call.object_count; ++i) {
    AtenTensorHandle handle = nullptr;
    if (from_object(call.objects[i], &handle)) return DirectStatus::kDeclined;
    const Tensor& tensor = arguments.tensors[i] = Tensor(handle);
    if (!is_dense_on_cpu(tensor) || (i == 0 && needs_adapting(tensor, call)))
      return DirectStatus::kDeclined;
  }
  Tensor& input = arguments.tensors[0];
  const bool swaps_dims = call.batch_first && !input.has_sizes({1, 1, input.sizes().value[2]});
  if (swaps_dims) input = input.swap_leading_dims();
  std::vector<Tensor> results;
  {
    const GilRelease release(call);
    results = run_on_cpu(call.op, std::move(arguments), true);
  }
  if (swaps_dims) results[0] = results[0].swap_leading_dims();
  for (size_t i = 0; i < results.size(); ++i) {
    void* object = nullptr;
    if (to_object(results[i].get(), nullptr, &object)) throw std::bad_alloc();
    call.add_result(call.context, i, results.size(), object);
  }
  return DirectStatus::kDone;
}

}  // namespace

bool has_direct_entry() { return from_object && to_object && has_storage && is_neg; }

DirectStatus run_direct(const DirectCall& call, Message& message) {
  DirectStatus status = DirectStatus::kFailed;
  if (try_run([&] { status = run_or_throw(call); }, message)) return status;
  if (last_error_code != ErrorCode::kArgument) return DirectStatus::kFailed;
  take_error_code();
  return DirectStatus::kDeclined;
}

}  // namespace seqext::binding
