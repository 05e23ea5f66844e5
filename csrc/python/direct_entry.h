// The Python half of the direct entry: it decides whether a call may skip the dispatcher.
#pragma once

#include <pybind11/pybind11.h>

#define SEQEXT_IMPORT_API
#include "binding/api.h"

namespace seqext::python {

inline const binding::Api& api = *seqext_get_api();

void bind_direct_entry(pybind11::module_& module);

}  // namespace seqext::python
