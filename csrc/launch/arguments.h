// A launch's Python arguments, flattened to the words that a kernel takes.
//
// kernels/common/arguments.py describes what may be given.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <vector>

#include "core/view.h"

namespace recurra::launch {

// Names torch.Tensor, and the Pointer of _core/launcher.py.
void set_types(pybind11::handle tensor, pybind11::handle pointer);

// The steps of a loop, as a Python range has them.
struct Steps {
  Index first = 0, stride = 1, count = 1;

  Index operator[](Index i) const { return first + i * stride; }
  bool index_into(Index size) const;
};

Steps read_range(pybind11::handle range);

class Words {
 public:
  // `slots` has the tensors for which the arguments hold only a place.
  Words(const Steps& steps, const pybind11::tuple& slots) : steps_(steps), slots_(slots) {}

  // Appends a word for each leaf, None included.
  void add(pybind11::handle argument);
  // Sets the words that change from step to step. It needs no GIL.
  void go_to(Index step);

  std::vector<std::int64_t> values;
  // Equal for any arguments to which Triton would give one binary: it has their nesting, each
  // one's type, and whether it is 1 or a multiple of 16.
  std::string key;

 private:
  struct Varying {
    std::size_t word;
    Index first, stride;
    std::vector<Index> table;  // if it is empty, the value is first + step * stride
  };

  void add_integer(Index value);
  void add_tensor(pybind11::handle tensor, bool stepped, bool may_align);
  void add_varying(Varying varying, Index least, Index most);

  Steps steps_;
  pybind11::tuple slots_;
  std::vector<Varying> varying_;
  int device_type_ = 0, device_ = 0;  // of the tensors so far; DLPack has no type 0
};

}  // namespace recurra::launch
