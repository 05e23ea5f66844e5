// The exceptions that seqext's C++ tells apart: std::invalid_argument, this one, and all others.
// None leaves an op; see binding/error_code.h.
#pragma once

#include <stdexcept>

namespace seqext {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace seqext
