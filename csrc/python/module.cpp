// seqext._C, whose types are in seqext/_C.pyi. It holds no kernel, and calls the CPU library
// through binding/api.h. Loading that library also registers the ops.
#include <pybind11/native_enum.h>
#include <pybind11/operators.h>
#include <pybind11/stl.h>

#include "binding/flags.h"
#include "python/direct_entry.h"

namespace seqext::python {
namespace {

namespace py = pybind11;
using namespace py::literals;
using binding::Op, cpu::Plan, cpu::StackPlan, cpu::Strategy;

constexpr std::pair<const char*, int64_t> kFlags[] = {
    {"cell", flags::kCell},
    {"custom_cell", flags::kCustomCell},
    {"bidirectional", flags::kBidirectional},
    {"bias", flags::kBias},
    {"projection", flags::kProjection},
    {"layer_norm", flags::kLayerNorm},
    {"step", flags::kStep},
    {"precomputed_input", flags::kPrecomputedInput},
    {"depth_shift", flags::kDepthShift},
    {"all_states", flags::kAllStates},
    {"save", flags::kSave},
    {"input_grad", flags::kInputGrad},
    {"state_grad", flags::kStateGrad},
    {"weight_grad", flags::kWeightGrad},
    {"tf32", flags::kTf32},
    {"variant_shift", flags::kVariantShift},
    {"ranked", flags::kRanked},
    {"states", flags::kStates},
    {"batch_sizes", flags::kBatchSizes},
    {"lengths", flags::kLengths},
    {"reset", flags::kReset},
    {"dropout", flags::kDropout},
    {"recurrent_mask", flags::kRecurrentMask},
    {"zoneout_mask", flags::kZoneoutMask},
    {"given_shift", flags::kGivenShift},
};

void raise_if(const char* error) {
  if (error) throw py::value_error(error);
}

void bind_constants(py::module_& module) {
  module.attr("COMPILER") = api.compiler;
  module.attr("BUILT_WITH_TORCH") = api.built_with_torch;
  // Each Python has its own module, and they share the library, so either may be the stale one.
  const bool is_same_source = std::string_view(api.source_digest) == SEQEXT_SOURCE_DIGEST;
  module.attr("SOURCE_DIGEST") = is_same_source ? api.source_digest : "";
  py::dict flags;
  for (const auto& [name, value] : kFlags) flags[name] = value;
  module.attr("FLAGS") = flags;
  py::list cell_names;
  for (int index = 0; index < BuiltinCells::kCount; ++index)
    BuiltinCells::visit(index, [&](auto cell) { cell_names.append(cell.kName); });
  module.attr("CELL_NAMES") = cell_names;
  py::native_enum<Op>(module, "Op", "enum.IntEnum")
      .value("forward", Op::kForward)
      .value("frozen", Op::kFrozen)
      .value("backward", Op::kBackward)
      .finalize();
}

void bind_functions(py::module_& module) {
  module.def("take_error_code", api.take_error_code);
  module.def("get_call_count", api.get_call_count, "op"_a, py::kw_only(), "is_direct"_a = false);
  module.def("get_saved_size", api.get_saved_size);
  module.def("register_cell", [](int64_t flags, uintptr_t address) {
    api.register_cell(flags, reinterpret_cast<const CustomCellEntry*>(address));
  });
  module.def(
      "quantize_int16",
      [](uintptr_t panels, uintptr_t scales, uintptr_t weight, int64_t rows, int64_t columns) {
        return api.quantize_int16(reinterpret_cast<void*>(panels), reinterpret_cast<float*>(scales),
                                  reinterpret_cast<const float*>(weight), rows, columns);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def("prefer_large_pages", [](uintptr_t address, int64_t bytes) {
    api.prefer_large_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("list_instruction_sets",
             [] { return py::str(api.list_instruction_sets()).attr("split")(); });
  module.def("get_instruction_set", api.get_instruction_set);
  module.def("set_instruction_set",
             [](const std::string& name) { raise_if(api.set_instruction_set(name.c_str())); });
}

void bind_plans(py::module_& module) {
  py::native_enum<Strategy>(module, "Strategy", "enum.IntEnum")
      .value("unpacked", Strategy::kUnpacked)
      .value("multi_row_dot", Strategy::kMultiRowDot)
      .value("pack_on_the_fly", Strategy::kPackOnTheFly)
      .value("packed", Strategy::kPacked)
      .value("bf16_packed", Strategy::kBf16Packed)
      .value("batch_vectorized", Strategy::kBatchVectorized)
      .value("frozen", Strategy::kFrozen)
      .value("int16", Strategy::kInt16)
      .value("int8", Strategy::kInt8)
      .finalize();
  py::native_enum<cpu::ExecutionMode>(module, "ExecutionMode", "enum.IntEnum")
      .value("automatic", cpu::ExecutionMode::kAutomatic)
      .value("parallel", cpu::ExecutionMode::kParallel)
      .value("serial", cpu::ExecutionMode::kSerial)
      .finalize();
  py::class_<Plan>(module, "Plan")
      .def(py::init<int, int, int, int64_t, int64_t, Strategy, Strategy>(), "direction_groups"_a,
           "row_groups"_a, "threads_per_group"_a, "block_rows"_a, "chunk_steps"_a, "input"_a,
           "recurrent"_a)
      .def_readonly("direction_groups", &Plan::direction_groups)
      .def_readonly("row_groups", &Plan::row_groups)
      .def_readonly("threads_per_group", &Plan::threads_per_group)
      .def_readonly("block_rows", &Plan::block_rows)
      .def_readonly("chunk_steps", &Plan::chunk_steps)
      .def_readonly("input", &Plan::input)
      .def_readonly("recurrent", &Plan::recurrent)
      .def(py::self == py::self)
      .def("__repr__", [](const Plan& p) {
        return py::str("Plan({}, {}, {}, {}, {}, {.name}, {.name})")
            .format(p.direction_groups, p.row_groups, p.threads_per_group, p.block_rows,
                    p.chunk_steps, p.input, p.recurrent);
      });
  py::class_<StackPlan>(module, "StackPlan")
      .def(py::init<int64_t, int>(), "chunk_steps"_a, "pipeline_threads"_a)
      .def_readonly("chunk_steps", &StackPlan::chunk_steps)
      .def_readonly("pipeline_threads", &StackPlan::pipeline_threads)
      .def(py::self == py::self);
  module.def(
      "force_plan",
      [](const Plan* plan, const StackPlan* stack_plan) {
        raise_if(api.force_plan(plan, stack_plan));
      },
      "plan"_a, "stack_plan"_a = nullptr);
  module.def("get_last_plan", api.get_last_plan);
  module.def("get_last_stack_plan", api.get_last_stack_plan);
  module.def("force_threads", api.force_threads, "mode"_a = cpu::ExecutionMode::kAutomatic,
             "core_count"_a = 0);
  module.def("get_last_execution_mode", api.get_last_execution_mode);
}

}  // namespace

PYBIND11_MODULE(_C, module, pybind11::mod_gil_not_used()) {
  bind_constants(module);
  bind_functions(module);
  bind_plans(module);
  bind_direct_entry(module);
}

}  // namespace seqext::python
