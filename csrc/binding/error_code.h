// How an op fails. Our exceptions stop at its boundary: what torch makes of them differs between
// its releases, and one from another compiler's runtime can end the process. torch raises the
// message as a RuntimeError of its own, and the kind waits here for seqext's Python to read it.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <cstdio>
#include <new>
#include <utility>

#include "binding/api.h"
#include "errors.h"

namespace seqext::binding {

enum class ErrorCode { kNone, kArgument, kMemory, kOther };

inline thread_local ErrorCode last_error_code = ErrorCode::kNone;

// The kind of this thread's last failure, once.
inline ErrorCode take_error_code() { return std::exchange(last_error_code, ErrorCode::kNone); }

template <class Action>
__attribute__((noinline)) bool try_run(Action action, Message& message) noexcept {
  const auto record = [&](ErrorCode code, const char* text) {
    last_error_code = code;
    std::snprintf(message, sizeof message, "%s", text);
    return false;
  };
  try {
    action();
    return true;
  } catch (const std::invalid_argument& error) {
    return record(ErrorCode::kArgument, error.what());
  } catch (const OutOfMemory& error) {
    return record(ErrorCode::kMemory, error.what());
  } catch (const std::bad_alloc&) {
    return record(ErrorCode::kMemory, "seqext: out of memory");
  } catch (const std::exception& error) {
    return record(ErrorCode::kOther, error.what());
  }
}

// An op as the dispatcher calls it. torch's exception unwinds this frame, so it owns nothing.
template <void (*kOp)(StableIValue*)>
void run_guarded(StableIValue* stack, uint64_t, uint64_t) {
  Message message;
  last_error_code = ErrorCode::kNone;
  if (!try_run([stack] { kOp(stack); }, message))
    aoti_torch_check(false, "seqext", __FILE__, __LINE__, message);
}

}  // namespace seqext::binding
