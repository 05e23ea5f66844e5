#include "python/direct_entry.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "binding/flags.h"

namespace seqext::python {
namespace {

namespace py = pybind11;
using binding::DirectStatus, binding::Op, binding::OpScalars;
using Objects = std::span<PyObject* const>;

// Set once, at import. It is never destroyed, since that would follow Python's finalization.
struct Environment {
  py::object tensor_type, parameter_type, forward_ad;
  std::vector<py::object> op_guards, module_guards, error_types;
  py::object requires_grad, is_cpu, ndim, current_level;  // interned names
};
const Environment* environment = nullptr;
std::atomic<bool> is_enabled = true;  // for tests

py::object check(PyObject* new_reference) {
  if (!new_reference) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(new_reference);
}

py::object get_attribute(py::handle object, py::handle name) {
  return check(PyObject_GetAttr(object.ptr(), name.ptr()));
}

int64_t to_integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

bool is_any_true(const std::vector<py::object>& guards) {
  for (const py::object& guard : guards)
    if (PyObject_IsTrue(check(PyObject_CallNoArgs(guard.ptr())).ptr())) return true;
  return false;
}

// A subclass may define __torch_function__ or __torch_dispatch__.
bool are_exact_tensors(Objects objects) {
  for (PyObject* object : objects) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type != environment->tensor_type.ptr() && type != environment->parameter_type.ptr())
      return false;
  }
  return true;
}

bool needs_autograd(Objects objects) {
  if (!api.is_grad_enabled()) return false;
  for (size_t i = objects.size(); i--;)  // weights first
    if (get_attribute(objects[i], environment->requires_grad).ptr() == Py_True) return true;
  return false;
}

// Returns the results as a tuple, or no object if the call is declined or has none.
py::object run_direct(Op op, const OpScalars& scalars, Objects tensors, bool batch_first = false) {
  PyObject* results = nullptr;
  const binding::DirectCall call = {
      .op = op,
      .scalars = scalars,
      .objects = reinterpret_cast<void* const*>(tensors.data()),
      .object_count = std::ssize(tensors),
      .batch_first = batch_first,
      .release_gil = []() -> void* { return PyEval_SaveThread(); },
      .acquire_gil = [](void* state) { PyEval_RestoreThread(static_cast<PyThreadState*>(state)); },
      .add_result =
          [](void* context, int64_t index, int64_t count, void* object) {
            PyObject*& tuple = *static_cast<PyObject**>(context);
            if (index == 0) tuple = PyTuple_New(count);
            if (tuple) PyTuple_SET_ITEM(tuple, index, static_cast<PyObject*>(object));
          },
      .context = &results,
  };
  binding::Message message;
  const DirectStatus status = api.run_direct(call, message);
  py::object tuple = py::reinterpret_steal<py::object>(results);
  if (status == DirectStatus::kFailed)
    PyErr_SetString(environment->error_types[api.take_error_code() - 1].ptr(), message);
  if (PyErr_Occurred()) throw py::error_already_set();
  return status == DirectStatus::kDone ? tuple : py::object();
}

Objects get_items(py::handle tuple) {
  return {&PyTuple_GET_ITEM(tuple.ptr(), 0), size_t(PyTuple_GET_SIZE(tuple.ptr()))};
}

py::object try_run_op(Objects args) {
  // A copy, which another thread can't change while this one has released the GIL.
  const py::object tuple = check(PySequence_Tuple(args[1]));
  const Objects tensors = get_items(tuple);
  if (!is_enabled || !api.run_direct || !are_exact_tensors(tensors) ||
      is_any_true(environment->op_guards))
    return py::none();
  const OpScalars scalars = {to_integer(args[2]),
                             py::cast<double>(args[3]),
                             py::cast<double>(args[4]),
                             {to_integer(args[5]), to_integer(args[6])}};
  const py::object results = run_direct(Op(to_integer(args[0])), scalars, tensors);
  return results ? check(PySequence_List(results.ptr())) : py::none();
}

// The fields of _ModuleFamily and ModuleLayout, in seqext/_dispatch/fast_path.py.
enum { kAttributeNames, kGetLayout, kWeightDictName, kWeightListNames, kRunTensors };
enum { kFlags, kWeightNames, kAbsentNames, kBatchFirst, kFrozenHiddenSize, kFrozenOutputSize };

// Returns None for a missing key.
py::object look_up(py::handle dict, PyObject* key) {
#ifdef Py_GIL_DISABLED  // where a borrowed reference could be freed by another thread
  PyObject* value = nullptr;
  if (PyDict_GetItemRef(dict.ptr(), key, &value) < 0) throw py::error_already_set();
#else
  PyObject* value = Py_XNewRef(PyDict_GetItem(dict.ptr(), key));
#endif
  return value ? check(value) : py::none();
}

// Returns None if the module has no fast path. An attribute that can't be hashed is one reason.
py::object get_layout(Objects family, PyObject* module, py::handle attributes) {
  const Objects names = get_items(family[kAttributeNames]);
  const py::object values = check(PyTuple_New(1 + names.size()));
  PyTuple_SET_ITEM(values.ptr(), 0, PyObject_Type(module));
  for (size_t i = 0; i < names.size(); ++i) {
    py::object value = look_up(attributes, names[i]);
    if (Py_TYPE(value.ptr())->tp_hash == PyObject_HashNotImplemented) return py::none();
    PyTuple_SET_ITEM(values.ptr(), 1 + i, value.release().ptr());
  }
  return check(PyObject_Call(family[kGetLayout], values.ptr(), nullptr));
}

// Whether `list` holds exactly these weights, or weak references to them.
bool lists_weights(py::handle list, Objects weights) {
  if (!PyList_CheckExact(list.ptr())) return false;
  const py::object copy = check(PyList_AsTuple(list.ptr()));
  const auto refers_to = [](PyObject* item, PyObject* weight) {
    return item == weight ||
           (PyWeakref_CheckRefExact(item) && check(PyObject_CallNoArgs(item)).ptr() == weight);
  };
  const Objects items = get_items(copy);
  return std::equal(items.begin(), items.end(), weights.begin(), weights.end(), refers_to);
}

// Returns the op's tensors as a tuple, or no object if the weights aren't simply those in the dict.
py::object gather_tensors(Objects family, Objects layout, py::handle attributes, PyObject* input,
                          Objects states) {
  const py::object dict = look_up(attributes, family[kWeightDictName]);
  if (!PyDict_Check(dict.ptr())) return {};
  for (PyObject* name : get_items(layout[kAbsentNames]))
    if (!look_up(dict, name).is(py::none()) || PyDict_Contains(dict.ptr(), name) != 1) return {};
  const Objects names = get_items(layout[kWeightNames]);
  py::object tensors = check(PyTuple_New(1 + states.size() + names.size()));
  Py_ssize_t index = 0;
  PyTuple_SET_ITEM(tensors.ptr(), index++, Py_NewRef(input));
  for (PyObject* state : states) PyTuple_SET_ITEM(tensors.ptr(), index++, Py_NewRef(state));
  for (PyObject* name : names)
    PyTuple_SET_ITEM(tensors.ptr(), index++, look_up(dict, name).release().ptr());
  for (PyObject* name : get_items(family[kWeightListNames]))
    if (!lists_weights(look_up(attributes, name), get_items(tensors).last(names.size()))) return {};
  return tensors;
}

// Takes a family, a module, `input` and `hx`. Returns what the module's forward does, or None if
// the call needs the general path.
py::object try_run_module(Objects args) {
  PyObject *const input = args[2], *const hx = args[3];
  if (!is_enabled || !are_exact_tensors(args.subspan(2, 1)) ||
      is_any_true(environment->module_guards) || is_any_true(environment->op_guards) ||
      to_integer(get_attribute(environment->forward_ad, environment->current_level)) >= 0)
    return py::none();
  const Objects family = get_items(args[0]);
  const py::object attributes = check(PyObject_GenericGetDict(args[1], nullptr));
  const py::object layout_tuple = get_layout(family, args[1], attributes);
  if (layout_tuple.is_none()) return py::none();
  const Objects layout = get_items(layout_tuple);
  const OpScalars scalars = {
      .flags = to_integer(layout[kFlags]) | (hx == Py_None ? 0 : flags::kStates),
      .frozen_sizes = {to_integer(layout[kFrozenHiddenSize]),
                       to_integer(layout[kFrozenOutputSize])}};
  const int state_count = api.get_state_count(scalars.flags);
  const bool is_step = scalars.flags & flags::kStep;

  Objects states = args.subspan(3, hx != Py_None);
  if (hx != Py_None && state_count > 1) {
    if (!PyTuple_CheckExact(hx) || PyTuple_GET_SIZE(hx) != state_count) return py::none();
    states = get_items(hx);
  }
  const py::object tuple = gather_tensors(family, layout, attributes, input, states);
  if (!tuple || !are_exact_tensors(get_items(tuple))) return py::none();
  if (!api.run_direct || needs_autograd(get_items(tuple))) {
    if (get_attribute(input, environment->is_cpu).ptr() != Py_True ||
        to_integer(get_attribute(input, environment->ndim)) != 3 - is_step)
      return py::none();
    return py::handle(family[kRunTensors])(layout_tuple, check(PySequence_List(tuple.ptr())),
                                           hx != Py_None);
  }

  const Op op = scalars.frozen_sizes[0] ? Op::kFrozen : Op::kForward;
  py::object results = run_direct(op, scalars, get_items(tuple), layout[kBatchFirst] == Py_True);
  if (!results) return py::none();
  PyObject* first = PyTuple_GET_ITEM(results.ptr(), 0);
  if (state_count == 1) return is_step ? py::reinterpret_borrow<py::object>(first) : results;
  if (is_step) return results;
  return check(
      PyTuple_Pack(2, first, check(PyTuple_GetSlice(results.ptr(), 1, 1 + state_count)).ptr()));
}

// Python's own calling convention: pybind11's overload resolution would add to every step.
template <py::object (*kFunction)(Objects), Py_ssize_t kArgumentCount>
PyObject* call_fast(PyObject*, PyObject* const* args, Py_ssize_t count) try {
  if (count == kArgumentCount) return kFunction({args, size_t(count)}).release().ptr();
  return PyErr_Format(PyExc_TypeError, "Expected %zd arguments, got %zd", kArgumentCount, count);
} catch (py::error_already_set& error) {
  error.restore();
  return nullptr;
} catch (const py::builtin_exception& error) {
  error.set_error();
  return nullptr;
}

template <py::object (*kFunction)(Objects), Py_ssize_t kArgumentCount>
PyMethodDef define_fast(const char* name) {
  const auto function = reinterpret_cast<void (*)()>(call_fast<kFunction, kArgumentCount>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

}  // namespace

void bind_direct_entry(py::module_& module) {
  static PyMethodDef functions[] = {define_fast<try_run_op, 7>("try_run_op"),
                                    define_fast<try_run_module, 4>("try_run_module"),
                                    {}};
  if (PyModule_AddFunctions(module.ptr(), functions)) throw py::error_already_set();

  module.def("set_direct_entry_enabled", [](bool value) { return is_enabled.exchange(value); });

  using List = std::vector<py::object>;
  const auto configure = [](py::object tensor_type, py::object parameter_type, List op_guards,
                            List module_guards, List error_types, py::object forward_ad) {
    const auto intern = [](const char* name) { return check(PyUnicode_InternFromString(name)); };
    environment = new Environment{tensor_type,
                                  parameter_type,
                                  forward_ad,
                                  op_guards,
                                  module_guards,
                                  error_types,
                                  intern("requires_grad"),
                                  intern("is_cpu"),
                                  intern("ndim"),
                                  intern("_current_level")};
  };
  module.def("configure_direct_entry", configure, py::kw_only(), py::arg("tensor_type"),
             py::arg("parameter_type"), py::arg("op_guards"), py::arg("module_guards"),
             py::arg("error_types"), py::arg("forward_ad"));
}

}  // namespace seqext::python
