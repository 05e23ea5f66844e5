// An owning tensor handle over torch's C shims. torch::stable::Tensor would add a shared_ptr and a
// second handle per tensor, which a step of a few microseconds notices.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "errors.h"
#include "layer.h"

namespace seqext::binding {

template <class Error = std::invalid_argument, class... Part>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Part&... parts) {
  std::ostringstream message;
  message << "seqext: ";
  (message << ... << parts);
  throw Error(message.str());
}

struct Sizes {
  static constexpr int kMax = 4;
  int64_t value[kMax] = {};
  int count = 0;

  Sizes(std::initializer_list<int64_t> sizes) : Sizes(sizes.begin(), sizes.size()) {}
  Sizes(const int64_t* sizes, int64_t n) : count(int(n)) { std::copy_n(sizes, n, value); }

  Sizes with(int64_t last) const {
    Sizes longer = *this;
    longer.value[longer.count++] = last;
    return longer;
  }
  // Returns the number of elements, counting a size of 0 as 1, in a type that can't overflow.
  double dense_strides(int64_t* strides) const {
    double elements = 1;
    uint64_t stride = 1;
    for (int i = count; i--;) {
      const int64_t size = std::max<int64_t>(value[i], 1);
      strides[i] = int64_t(stride), stride *= size, elements *= size;
    }
    return elements;
  }
  friend std::ostream& operator<<(std::ostream& out, const Sizes& sizes) {
    out << '(';
    for (int i = 0; i < sizes.count; ++i) out << (i ? ", " : "") << sizes.value[i];
    return out << ')';
  }
};

struct Device {
  int32_t type = 0, index = -1;
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  friend std::ostream& operator<<(std::ostream& out, Device device) {
    if (device.type == aoti_torch_device_type_cuda()) return out << "cuda:" << device.index;
    return device.is_cpu() ? out << "cpu" : out << "the device type with code " << device.type;
  }
};

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(AtenTensorHandle handle) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept : handle_(other.release()) {}
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }

  static Tensor empty(const Sizes& sizes, int32_t dtype, Device device) {
    int64_t strides[Sizes::kMax];
    const bool overflow = sizes.dense_strides(strides) > 0x1p60;
    AtenTensorHandle handle = nullptr;
    if (overflow || aoti_torch_empty_strided(sizes.count, sizes.value, strides, dtype, device.type,
                                             device.index, &handle))
      throw_out_of_memory(sizes, device);
    return Tensor(handle);
  }

  explicit operator bool() const { return handle_; }
  AtenTensorHandle get() const { return handle_; }
  AtenTensorHandle release() { return std::exchange(handle_, nullptr); }

  int64_t dim() const { return call_shim(aoti_torch_get_dim); }
  int64_t numel() const { return call_shim(aoti_torch_get_numel); }
  int32_t dtype() const { return call_shim(aoti_torch_get_dtype); }
  const int64_t* strides() const { return call_shim(aoti_torch_get_strides); }
  Device device() const {
    return {call_shim(aoti_torch_get_device_type), call_shim(aoti_torch_get_device_index)};
  }
  bool is_on(Device device) const {
    return call_shim(aoti_torch_get_device_type) == device.type &&
           (device.index < 0 || call_shim(aoti_torch_get_device_index) == device.index);
  }
  bool has_sizes(const Sizes& expected) const {
    if (dim() != expected.count) return false;
    const int64_t* actual = call_shim(aoti_torch_get_sizes);
    bool equal = true;
    for (int i = 0; i < expected.count; ++i) equal &= actual[i] == expected.value[i];
    return equal;
  }
  Sizes sizes() const {
    const int64_t count = dim();
    if (count > Sizes::kMax) fail("got a tensor of ", count, " dimensions");
    return {call_shim(aoti_torch_get_sizes), count};
  }

  // Asking for a const pointer leaves copy-on-write storage shared.
  void* data() const {
    const void* pointer = call_shim(torch_get_const_data_ptr);
    // A view into freed storage has a pointer that is not null, but its offset from null.
    if ((!pointer || !call_shim(aoti_torch_get_storage_size)) && numel())
      fail("got a tensor whose storage has been freed");
    return const_cast<void*>(pointer);
  }

  // Becomes a contiguous copy of itself if it has to.
  void* contiguous_data() {
    if (call_shim(aoti_torch_is_contiguous)) return data();
    data();  // torch's copy would read freed storage
    Tensor copy = empty(sizes(), dtype(), device());
    if (aoti_torch_copy_(copy.handle_, handle_, 0))
      fail<std::runtime_error>("can't copy a strided tensor of shape ", sizes());
    *this = std::move(copy);
    return data();
  }

  // The little arithmetic between layers is torch's, on any device. The shapes are already checked.
  Tensor mul(const Tensor& other) const {
    StableIValue stack[] = {shared(), other.shared()};
    const bool failed = torch_call_dispatcher("aten::mul", "Tensor", stack, TORCH_ABI_VERSION);
    return computed(failed ? nullptr : torch::stable::detail::to<AtenTensorHandle>(stack[0]));
  }
  Tensor add(const Tensor& other) const {
    AtenTensorHandle sum = nullptr;
    other.data();
    aoti_torch_aten_subtract_Tensor(handle_, other.handle_, -1, &sum);
    return computed(sum);
  }

  // A block-diagonal weight_hh is passed as its blocks alone, (gates * hidden, hidden / heads), so
  // that autograd saves no more than that. The kernels take (gates * hidden, hidden).
  Tensor expand_heads(int64_t hidden) const {
    const Sizes compact = sizes();
    data();  // torch's copy would read freed storage
    Tensor dense = empty({compact.value[0], hidden}, dtype(), device());
    if (aoti_torch_zero_(dense.handle_)) fail<std::runtime_error>("can't zero a tensor");
    dense.copy_heads(*this);
    return dense;
  }
  // Copies the blocks from one of those two forms to the other.
  void copy_heads(const Tensor& source) const {
    const auto [size, hidden] = std::minmax({sizes().value[1], source.sizes().value[1]});
    const Tensor to = view_heads(hidden, size), from = source.view_heads(hidden, size);
    if (!to || !from || aoti_torch_copy_(to.handle_, from.handle_, 0))
      fail<std::runtime_error>("can't copy the heads of a weight_hh of shape ", source.sizes());
  }

  // An alias of a 3-D tensor, with its first two dimensions swapped.
  Tensor swap_leading_dims() const {
    const int64_t *size = call_shim(aoti_torch_get_sizes), *stride = strides();
    const int64_t new_sizes[] = {size[1], size[0], size[2]};
    const int64_t new_strides[] = {stride[1], stride[0], stride[2]};
    AtenTensorHandle handle = nullptr;
    data();  // torch would build the alias on freed storage
    aoti_torch__reinterpret_tensor(handle_, 3, new_sizes, new_strides, 0, &handle);
    return computed(handle);
  }

  // Takes the dimensions from the last: features (unless there are none), rows, outer.
  View view(bool has_features = true) const {
    if (!handle_) return {};
    const int64_t* stride = strides();
    int64_t i = dim();
    View view{data()};
    if (has_features) view.column = stride[--i];
    if (i) view.row = stride[--i];
    if (i) view.outer = stride[--i];
    return view;
  }

 private:
  // The blocks, as (gates, heads, size, size).
  Tensor view_heads(int64_t hidden, int64_t size) const {
    const Sizes actual = sizes();
    const int64_t row = strides()[0], column = strides()[1];
    const int64_t head = size * (actual.value[1] == hidden ? row + column : row);
    const int64_t shape[] = {actual.value[0] / hidden, hidden / size, size, size};
    const int64_t steps[] = {hidden * row, head, row, column};
    AtenTensorHandle handle = nullptr;
    aoti_torch__reinterpret_tensor(handle_, 4, shape, steps, 0, &handle);
    return Tensor(handle);
  }
  StableIValue shared() const {
    return torch::stable::detail::from(call_shim(aoti_torch_new_tensor_handle));
  }
  Tensor computed(AtenTensorHandle handle) const {
    if (!handle) throw_out_of_memory(sizes(), device());
    return Tensor(handle);
  }
  // Tools that search for a batch size look for torch's words, "CUDA out of memory."
  [[noreturn]] static void throw_out_of_memory(const Sizes& sizes, Device device) {
    fail<OutOfMemory>(device.is_cpu() ? "" : "CUDA ",
                      "out of memory. Can't allocate a tensor of shape ", sizes);
  }

  template <class Value>
  Value call_shim(AOTITorchError (*shim)(AtenTensorHandle, Value*)) const {
    Value value{};
    if (shim(handle_, &value)) fail("got a tensor that is undefined, sparse or without storage");
    return value;
  }

  AtenTensorHandle handle_ = nullptr;
};

}  // namespace seqext::binding
