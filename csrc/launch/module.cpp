// recurra._core._driver: launches Triton's binaries, for a whole time loop in one call.
//
// Arguments are read once. After that a step costs a few stores and the driver's own time.
#include <cstring>

#include "launch/arguments.h"
#include "launch/driver.h"
#include "launch/signature.h"

namespace py = pybind11;

namespace recurra::launch {
namespace {

// The fields of `Binary` in kernels/common/binaries.py.
enum Field { kFunction, kContext, kDevice, kThreads, kSharedBytes, kCooperative, kRoles };
// Room for most kernels' arguments.
constexpr std::size_t kUsualWords = 96;

PyObject *binaries_name = nullptr, *load_name = nullptr;
// Triton ends a kernel's parameters with two pointers to scratch memory, which none of ours has.
void* no_scratch = nullptr;

// One launch of each step.
class Prepared {
 public:
  Prepared(const py::tuple& launch, const Steps& steps, const py::tuple& slots)
      : grid_(steps, slots), words_(steps, slots) {
    const py::object kernel = launch[0], arguments = launch[2];
    grid_.add(launch[1]);
    if (grid_.values.size() > 3) throw py::value_error("a grid has at most three axes");
    grid_.values.resize(3, 1);
    words_.values.reserve(kUsualWords);
    words_.add(arguments);

    const py::bytes key(words_.key);
    const py::dict known = kernel.attr(py::handle(binaries_name));
    loaded_ = py::reinterpret_borrow<py::object>(PyDict_GetItem(known.ptr(), key.ptr()));
    if (!loaded_) known[key] = loaded_ = kernel.attr(py::handle(load_name))(arguments, slots);
    if (is_direct()) bind(loaded_);
  }

  bool is_direct() const { return !loaded_.is_none(); }
  const Binary& binary() const { return binary_; }

  void take(Index step, void* stream) {
    grid_.go_to(step);
    Grid grid;
    for (std::size_t axis = 0; axis < grid.size(); ++axis) {
      const Index size = grid_.values[axis];
      if (size == 0) return;
      if (size < 0 || size > INT32_MAX) throw std::runtime_error("a kernel's grid is too large");
      grid[axis] = static_cast<unsigned>(size);
    }
    words_.go_to(step);
    launch(binary_, grid, parameters_.data(), stream);
  }

 private:
  void bind(const py::tuple& fields) {
    binary_ = {PyLong_AsVoidPtr(fields[kFunction].ptr()),
               PyLong_AsVoidPtr(fields[kContext].ptr()),
               fields[kDevice].cast<int>(),
               fields[kThreads].cast<unsigned>(),
               fields[kSharedBytes].cast<unsigned>(),
               fields[kCooperative].cast<bool>()};
    const auto roles = fields[kRoles].cast<std::string_view>();
    if (roles.size() != words_.values.size()) throw py::value_error("a role for each argument");
    parameters_.reserve(roles.size() + 2);
    for (std::size_t i = 0; i < roles.size(); ++i) {
      std::int64_t* word = &words_.values[i];
      if (roles[i] == 'f') {
        double wide;
        std::memcpy(&wide, word, sizeof wide);
        const float narrow = static_cast<float>(wide);
        std::memcpy(word, &narrow, sizeof narrow);
      }
      // A narrow integer is the first bytes of its word.
      if (roles[i] != '-') parameters_.push_back(word);
    }
    parameters_.insert(parameters_.end(), 2, &no_scratch);
  }

  Words grid_, words_;
  py::object loaded_;  // keeps the binary in its context
  Binary binary_{};
  std::vector<void*> parameters_;
};

// Takes each (kernel, grid, arguments) in turn, for each step of a range, or once if that is None.
// Gives false, having launched nothing, if one of the binaries needs Triton's own launcher.
bool run(const py::sequence& launches, py::handle range, const py::tuple& slots,
         std::uintptr_t stream) {
  const Steps steps = range.is_none() ? Steps{} : read_range(range);
  std::vector<Prepared> prepared;
  prepared.reserve(launches.size());
  if (steps.count == 0 || launches.size() == 0) return true;
  for (const py::object each : launches) {
    if (!prepared.emplace_back(each, steps, slots).is_direct()) return false;
  }
  const py::gil_scoped_release release;  // a launch waits if the queue is full
  const CurrentContext context(prepared[0].binary());
  for (Index i = 0; i < steps.count; ++i) {
    for (Prepared& each : prepared) each.take(steps[i], reinterpret_cast<void*>(stream));
  }
  return true;
}

}  // namespace
}  // namespace recurra::launch

PYBIND11_MODULE(_driver, module) {
  using namespace recurra::launch;
  binaries_name = PyUnicode_InternFromString("binaries");
  load_name = PyUnicode_InternFromString("load");
  module.def("connect", [](py::handle tensor, py::handle parameter, py::handle pointer) {
    set_types(tensor, pointer);
    set_signed_types(tensor, parameter);
  });
  module.def("signature", signature);
  module.def("run", run);
  module.def("primary_context",
             [](int device) { return reinterpret_cast<std::uintptr_t>(primary_context(device)); });
}
