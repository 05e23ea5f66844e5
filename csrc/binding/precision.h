// Reads oneDNN's precision switch, which the stable ABI doesn't show, through ops that
// seqext/_ops/library.py binds to torch's own getters. It is read as an op runs, so a compiled
// graph holds no stale value.
#pragma once

#include <string>

#include "binding/tensor.h"

namespace seqext::binding {

template <class Result, class... Argument>
Result call_getter(const char* op, const Argument&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)..., 0};
  if (torch_call_dispatcher(op, "", stack, TORCH_ABI_VERSION))
    fail<std::runtime_error>("can't read torch's precision settings through ", op);
  return torch::stable::detail::to<Result>(stack[0]);
}

// It takes a few microseconds. The switch reads as torch.backends.fp32_precision unless it is set
// itself, and libraries set that one for the GPU, so an equal value doesn't count.
inline bool is_int16_requested() {
  const auto get_precision = [](const std::string& backend, const std::string& op) {
    return call_getter<std::string>("seqext::get_fp32_precision", backend, op);
  };
  const std::string precision = get_precision("mkldnn", "rnn");
  return (precision == "tf32" || precision == "bf16") &&
         precision != get_precision("generic", "all") &&
         call_getter<bool>("seqext::is_onednn_enabled");
}

}  // namespace seqext::binding
