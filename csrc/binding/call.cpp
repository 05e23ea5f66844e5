#include "binding/call.h"

#include <numeric>
#include <optional>

#include "binding/cells.h"

namespace seqext::binding {
namespace {

namespace boxing = torch::stable::detail;

// Keeps every product of two sizes, and so every offset, far inside 64 bits.
constexpr int64_t kMaxSize = int64_t{1} << 28;
constexpr int64_t kPanel = 16;  // rows of a frozen matrix: see seqext/_freeze/panels.py
constexpr const char* kInitialNames[kMaxStates] = {"h0", "c0", "state 2", "state 3"};

std::string format_dtype(int32_t dtype) {
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_float32(), "float32"},    {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_float16(), "float16"},    {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_int64(), "int64"},        {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int16(), "int16"},        {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_int8(), "int8"},          {aoti_torch_dtype_bool(), "bool"},
      {aoti_torch_dtype_complex64(), "complex64"}};
  for (const auto& [code, name] : names)
    if (code == dtype) return std::string("torch.") + name;
  return "the dtype with code " + std::to_string(dtype);
}

Dtype storage_type(int32_t dtype) {
  if (dtype == aoti_torch_dtype_float32()) return Dtype::kFloat32;
  if (dtype == aoti_torch_dtype_float64()) return Dtype::kFloat64;
  if (dtype == aoti_torch_dtype_bfloat16()) return Dtype::kBFloat16;
  if (dtype == aoti_torch_dtype_float16()) return Dtype::kFloat16;
  fail("input must be float32, float64, bfloat16 or float16, got ", format_dtype(dtype));
}

bool is_transposed(const Tensor& matrix, const Sizes& sizes) {
  const int64_t* strides = matrix.strides();
  return strides[0] == 1 && strides[1] == sizes.value[0] && sizes.value[0] > 1 &&
         sizes.value[1] > 1;
}

std::vector<Tensor> take_list(StableIValue value) {
  const auto list = boxing::to<StableListHandle>(value);
  size_t size = 0;
  torch_list_size(list, &size);
  std::vector<Tensor> tensors(size);
  for (size_t i = 0; i < size; ++i) {
    StableIValue item;
    torch_list_get_item(list, i, &item);
    tensors[i] = Tensor(boxing::to<AtenTensorHandle>(item));
  }
  torch_delete_list(list);
  return tensors;
}

// A request this large makes malloc merge its small blocks, which slows a step's other allocations.
template <class A>
std::vector<Stage<A>>& get_cached_stages() {
  thread_local std::vector<Stage<A>> stages;
  return stages;
}

}  // namespace

OpArguments unbox_arguments(Op op, StableIValue* stack) {
  OpScalars scalars{boxing::to<int64_t>(stack[1]), boxing::to<double>(stack[2])};
  if (op == Op::kBackward) scalars.state_grad_clip = boxing::to<double>(stack[3]);
  for (int i = 0; op == Op::kFrozen && i < 2; ++i)
    scalars.frozen_sizes[i] = boxing::to<int64_t>(stack[3 + i]);
  return {take_list(stack[0]), scalars};
}

StableIValue box_results(std::vector<Tensor> results) {
  StableListHandle list;
  if (torch_new_list_reserve_size(results.size(), &list)) throw std::bad_alloc();
  for (Tensor& tensor : results) torch_list_push_back(list, boxing::from(tensor.release()));
  return boxing::from(list);
}

template <class A>
Call<A>::Call(std::vector<Tensor> tensors, const OpScalars& scalars)
    : tensors_(std::move(tensors)),
      flags_(scalars.flags),
      zoneout_(scalars.zoneout),
      stages_(std::move(get_cached_stages<A>())) {}

template <class A>
Call<A>::~Call() {
  get_cached_stages<A>() = std::move(stages_);
}

template <class A>
Tensor& Call<A>::next(const char* name) {
  if (taken_ >= tensors_.size()) fail("too few tensors: ", name, " is missing");
  return tensors_[taken_++];
}

template <class A>
Tensor& Call<A>::next(const char* name, const Sizes& sizes, int32_t dtype) {
  Tensor& tensor = next(name);
  check(tensor, name, sizes, dtype);
  return tensor;
}

template <class A>
void Call<A>::check(const Tensor& tensor, const char* name, const Sizes& sizes,
                    int32_t dtype) const {
  if (!tensor.has_sizes(sizes)) fail(name, " must have shape ", sizes, ", got ", tensor.sizes());
  if (tensor.dtype() != dtype)
    fail("Expected ", name, ".dtype to be ", format_dtype(dtype), ", got ",
         format_dtype(tensor.dtype()));
  if (!tensor.is_on(device))
    fail("Expected ", name, ".device to be ", device, ", got ", tensor.device());
}

template <class A>
void Call<A>::check_all_tensors_parsed() const {
  if (taken_ != tensors_.size()) fail("expected ", taken_, " tensors, got ", tensors_.size());
}

template <class A>
void Call<A>::parse(const int64_t* frozen_sizes) {
  Layer layer = parse_input();
  if (flags_ & flags::kStates) taken_ += layer.shape.states;
  parse_sizes(layer.shape, frozen_sizes);
  stages_.assign(1 + flags::later_layer_count(flags_), {layer, {}});
  for (size_t i = 1; i < stages_.size(); ++i) {
    stages_[i].layer.shape.input = layer.shape.directions * layer.shape.output;
    stages_[i].layer.input = {};
  }
  parse_weights();
  if (flags_ & flags::kBatchSizes) parse_packing(layer.batch);
  if (flags_ & flags::kLengths) parse_lengths(layer.batch);
  if (flags_ & flags::kReset)
    layer.reset = next("reset", tokens_, aoti_torch_dtype_bool()).view(false);
  for (Stage<A>& stage : stages_) stage.layer.batch = layer.batch, stage.layer.reset = layer.reset;
  parse_masks();
  for (int s = 0; flags_ & flags::kStates && s < shape().states; ++s)
    check(tensors_[1 + s], kInitialNames[s], state_sizes(s), dtype_);
  results_.reserve(tensors_.size() + 2 * kMaxStates * stages_.size());  // references stay valid
}

template <class A>
Layer Call<A>::parse_input() {
  const size_t later_layer_count = flags::later_layer_count(flags_);
  Layer layer;
  LayerConfig& shape = layer.shape;
  if (flags_ < 0 || later_layer_count > tensors_.size() || !set_cell(shape, flags_))
    fail("unknown mode ", flags_);
  shape.directions = flags_ & flags::kBidirectional ? 2 : 1;
  shape.projected = flags_ & flags::kProjection;
  shape.layer_norm = flags_ & flags::kLayerNorm;
  shape.has_precomputed_input = flags_ & flags::kPrecomputedInput;
  if (shape.has_precomputed_input &&
      (later_layer_count || !shape.generated() || !(flags_ & flags::kBias)))
    fail("a ready-made input product needs one layer of a generated cell, with biases");
  if (shape.projected && !shape.has_output_gate) fail("this cell can't have a projection");
  const bool step = flags_ & flags::kStep, packed = flags_ & flags::kBatchSizes;
  constexpr int64_t kOfSequences = flags::kBidirectional | flags::kAllStates | flags::kLengths;
  if (step && (packed || later_layer_count || flags_ & kOfSequences))
    fail("a single step has one layer, one direction and no sequence");
  if (packed && flags_ & flags::kLengths) fail("lengths can't be combined with batch_sizes");
  if (!(zoneout_ >= 0 && zoneout_ <= 1)) fail("zoneout must lie between 0 and 1, got ", zoneout_);
  if (flags_ & flags::kZoneoutMask && zoneout_ > 0) fail("zoneout takes masks or a rate, not both");
  layer.zoneout = zoneout_;

  const Tensor& input = next("input");
  device = input.device();
  dtype_ = input.dtype();
  shape.dtype = storage_type(dtype_);
  if (shape.loaded && shape.loaded->acc_size != shape.acc_size())
    fail("this cell was compiled for another dtype");
  const Sizes sizes = input.sizes();
  const int dims = step || packed ? 2 : 3;
  if (sizes.count != dims) fail("input must have ", dims, " dimensions, got ", sizes);
  tokens_ = Sizes(sizes.value, dims - 1);
  shape.input = sizes.value[dims - 1];
  layer.input = input.view();
  layer.batch.seq_len = dims == 3 ? sizes.value[0] : 1;
  layer.batch.size = sizes.value[dims - 2];
  if (layer.batch.seq_len < 1) fail("input must have at least one step, got shape ", sizes);
  if (shape.input < 1 || shape.input > kMaxSize)
    fail("input must have between 1 and ", kMaxSize, " features, got ", shape.input);
  layer.saved_tokens = layer.batch.seq_len * layer.batch.size;
  return layer;
}

template <class A>
void Call<A>::parse_sizes(LayerConfig& shape, const int64_t* frozen_sizes) {
  const bool sized_by_hh = !shape.generated();  // the others may lack either matrix
  if (tensors_.size() <= taken_ + sized_by_hh)
    fail("expected at least ", 1 + sized_by_hh, " weights, got ",
         int64_t(tensors_.size()) - int64_t(taken_));
  if (frozen_sizes) {
    if (shape.dtype != Dtype::kFloat32 || !device.is_cpu() ||
        flags_ & (flags::kSave | flags::kPrecomputedInput))
      fail("a frozen layer takes float32 on the CPU, for inference");
    shape.frozen = true, shape.hidden = frozen_sizes[0], shape.output = frozen_sizes[1];
  } else {
    const Sizes weight = tensors_[taken_ + sized_by_hh].sizes();
    shape.hidden = weight.value[0] / shape.gates;
    shape.output = shape.projected ? weight.value[1] : shape.hidden;
  }
  if (shape.output < 1 || shape.output > shape.hidden || shape.hidden > kMaxSize ||
      (shape.output != shape.hidden && !shape.projected))
    fail("weight_hh can't have ", shape.hidden, " units and ", shape.output, " columns");
  if (shape.has_precomputed_input && shape.input != shape.directions * shape.width())
    fail("the input's product must have ", shape.directions * shape.width(), " features, got ",
         shape.input);
}

// A frozen matrix comes in panels, and if they are integers its scales follow it, then any
// residuals.
template <class A>
void Call<A>::parse_weights() {
  const auto take = [&](const char* name, const Sizes& sizes, int32_t dtype) {
    return next(name, sizes, dtype).contiguous_data();
  };
  std::optional<bool> has_column_scales;
  each_weight([&](Stage<A>& stage, int d, void* Parameters::* field, const char* name,
                  const Sizes& sizes) {
    Parameters& p = stage.layer.parameters[d];
    if (!shape().frozen || sizes.count == 1) {
      Tensor& weight = next(name);
      if (field == &Parameters::weight_hh && shape().generated() && weight.dim() == 2) {
        const int64_t size = weight.sizes().value[1], hidden = shape().hidden;
        const bool has_heads = size > 0 && size < hidden && hidden % size == 0;
        int64_t& head_size = stage.layer.shape.head_size;
        if (!d && has_heads && device.is_cpu() && size % LayerConfig::kHeadAlignment == 0)
          head_size = size;
        head_sizes_.push_back(has_heads ? size : 0);
        if (head_size || has_heads)
          check(weight, name, {sizes.value[0], head_size ? head_size : size}, dtype_);
        if (head_size) return void(p.weight_hh = weight.contiguous_data());
        if (has_heads) weight = weight.expand_heads(hidden);
      }
      check(weight, name, sizes, dtype_);
      bool* transposed = field == &Parameters::weight_ih   ? &p.transposed_ih
                         : field == &Parameters::weight_hh ? &p.transposed_hh
                                                           : nullptr;
      // Copying a view for each of a few tokens would take longer than the products.
      if (transposed && device.is_cpu() && stage.layer.saved_tokens <= 512)
        *transposed = is_transposed(weight, sizes);
      return void(p.*field = transposed && *transposed ? weight.data() : weight.contiguous_data());
    }
    const int64_t panels = divide_up(sizes.value[0], kPanel), depth = sizes.value[1];
    const int32_t int16 = aoti_torch_dtype_int16(), int8 = aoti_torch_dtype_int8();
    const int32_t stored = taken_ < tensors_.size() ? tensors_[taken_].dtype() : dtype_;
    if (stored != int16 && stored != int8)
      return void(p.*field = take(name, {panels, depth, kPanel}, dtype_));
    Quantization& quantization = field == &Parameters::weight_ih   ? p.quantized_ih
                                 : field == &Parameters::weight_hh ? p.quantized_hh
                                                                   : p.quantized_hr;
    const bool is_int8 = quantization.is_int8 = stored == int8;
    const int64_t words =
        is_int8 ? divide_up(depth, kInt8Group) * (kInt8Group / 4 + 1) : divide_up(depth, 2);
    p.*field = take(name, {panels, words, kPanel, is_int8 ? 4 : 2}, stored);
    // Exported programs may hold an earlier format version, which the scales' count shows.
    const int64_t rows = panels * kPanel,
                  scale_count = taken_ < tensors_.size() ? tensors_[taken_].numel() : 0;
    if (!has_column_scales) has_column_scales = is_int8 || scale_count != rows;
    if (is_int8 && !*has_column_scales)
      fail(name, " is int8, but earlier weights have format version 1");
    stage.layer.shape.has_column_scales = *has_column_scales;
    quantization.has_band_scales = is_int8 || (*has_column_scales && scale_count != rows + depth);
    const int64_t bands = quantization.has_band_scales ? divide_up(depth, kMaxBand) : 1;
    quantization.scales =
        take("a scale", {bands * rows + (*has_column_scales ? depth : 0) + is_int8}, dtype_);
    const int32_t float16 = aoti_torch_dtype_float16();
    if (taken_ < tensors_.size() && tensors_[taken_].dtype() == float16)
      quantization.residuals = take("a residual", {panels, depth, kPanel}, float16);
  });
}

template <class A>
const int64_t* Call<A>::host_integers(Tensor& tensor, const char* name) const {
  if (!tensor.device().is_cpu() || tensor.dtype() != aoti_torch_dtype_int64() || tensor.dim() != 1)
    fail(name, " must be a 1-D int64 tensor on the CPU, got ", format_dtype(tensor.dtype()),
         " of shape ", tensor.sizes(), " on ", tensor.device());
  return static_cast<const int64_t*>(tensor.contiguous_data());
}

template <class A>
void Call<A>::parse_packing(Batch& batch) {
  Tensor& tensor = next("batch_sizes");
  const int64_t* sizes = host_integers(tensor, "batch_sizes");
  const int64_t steps = tensor.numel(), tokens = batch.size;
  if (steps < 1) fail("batch_sizes must have at least one step");
  offsets_.assign(steps + 1, 0);
  for (int64_t t = 0; t < steps; ++t) {
    if (sizes[t] < 0 || (t && sizes[t] > sizes[t - 1]))
      fail("batch_sizes must not rise or be negative, got ", sizes[t], " at step ", t);
    if (sizes[t] > tokens - offsets_[t]) fail("batch_sizes add up to over ", tokens, " tokens");
    offsets_[t + 1] = offsets_[t] + sizes[t];
  }
  if (offsets_[steps] != tokens) fail("batch_sizes add up to fewer than ", tokens, " tokens");
  batch = {steps, sizes[0], true, offsets_.data(), nullptr};
}

template <class A>
void Call<A>::parse_lengths(Batch& batch) {
  Tensor& tensor = next("lengths");
  const int64_t* lengths = host_integers(tensor, "lengths");
  if (tensor.numel() != batch.size)
    fail("lengths must have one entry for each of ", batch.size, " rows, got ", tensor.numel());
  for (int64_t row = 0; row < batch.size; ++row)
    if (lengths[row] < 0 || lengths[row] > batch.seq_len)
      fail("lengths must lie between 0 and ", batch.seq_len, ", got ", lengths[row], " in row ",
           row);
  if (std::count(lengths, lengths + batch.size, batch.seq_len) == batch.size) return;
  order_.resize(batch.size);
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [=](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
  offsets_.assign(batch.seq_len + 1, 0);
  for (int64_t t = 0, active_size = batch.size; t < batch.seq_len; ++t) {
    while (active_size && lengths[order_[active_size - 1]] <= t) --active_size;
    offsets_[t + 1] = offsets_[t] + active_size;
  }
  batch.offsets = offsets_.data();
  if (!std::is_sorted(order_.begin(), order_.end())) batch.order = order_.data();
}

template <class A>
void Call<A>::parse_masks() {
  for (size_t i = 1; flags_ & flags::kDropout && i < stages_.size(); ++i) {
    Tensor& mask = next("dropout", sequence_sizes(0), dtype_);
    mask.contiguous_data();  // so that products with it are contiguous too
    dropouts_.push_back(&mask);
  }
  if (flags_ & flags::kRecurrentMask)
    for (auto& [layer, arguments] : stages_) {
      const Sizes sizes{layer.shape.directions, layer.batch.size, layer.shape.output};
      layer.recurrent_mask = next("recurrent_mask", sizes, dtype_).view();
    }
  if (flags_ & flags::kZoneoutMask)
    for (Stage<A>& stage : stages_)
      for (int s = 0; s < shape().states; ++s)
        stage.layer.zoneout_masks[s] =
            next("keep", sequence_sizes(s), aoti_torch_dtype_bool()).view();
}

template <class A>
void Call<A>::split_states_by_layer(const Tensor& states, int state, View (A::*views)[kMaxStates]) {
  View view = states.view();
  const int64_t bytes = view.data ? shape().directions * view.outer * size_of(shape().dtype) : 0;
  for (Stage<A>& stage : stages_) {
    (stage.arguments.*views)[state] = view;
    view.data = static_cast<char*>(view.data) + bytes;
  }
}

template <class A>
Sizes Call<A>::sequence_sizes(int state) const {
  return tokens_.with(shape().directions * shape().state_size(state));
}

template <class A>
Sizes Call<A>::state_sizes(int state) const {
  const int64_t rows = stages_[0].layer.batch.size, size = shape().state_size(state);
  if (flags_ & flags::kStep) return {rows, size};
  return {int64_t(stages_.size()) * shape().directions, rows, size};
}

template <class A>
Sizes Call<A>::saved_sizes() const {
  return {shape().directions, stages_[0].layer.saved_tokens, shape().saved_size()};
}

template <class A>
int32_t Call<A>::saved_dtype() const {
#ifdef USE_CUDA  // see saved_type in cuda/launch.h
  if (!shape().saves_acc_dtype()) return dtype_;
#endif
  return shape().dtype == Dtype::kFloat64 ? dtype_ : aoti_torch_dtype_float32();
}

template class Call<ForwardParams>;
template class Call<BackwardParams>;

}  // namespace seqext::binding
