// The direct entry: runs an op on Python's tensors, without the dispatcher or its boxing.
#pragma once

#include "binding/api.h"

namespace seqext::binding {

bool has_direct_entry();
DirectStatus run_direct(const DirectCall& call, Message& message);

}  // namespace seqext::binding
