// A cell's time loop as Python calls it. Every argument is checked before a pointer is used.
#pragma once

#include <pybind11/pybind11.h>

#include "cell/problem.h"

namespace recurra {

// From the fields of `Bytecode` in recurra/_cell/bytecode.py.
CellCode read_cell_code(const pybind11::tuple& fields);

// A stream is (steps or 1, batch or 1, width), a state (1, batch, width), an output (steps, batch,
// width) and a weight (groups, columns, depth). Returns whether the arguments could be taken.
bool scan(const CellCode& code, Index steps, Index batch, bool reverse,
          const pybind11::tuple& buffers, const pybind11::tuple& weights, pybind11::handle lengths);

// y = x weight' + addend. Each of x, y and the addend has a row for each token, as a matrix or as a
// contiguous (steps, batch, width) tensor. The addend may also be one row, y itself or None.
bool project(pybind11::handle x, pybind11::handle weight, pybind11::handle addend,
             pybind11::handle y);

// total = grad' x, or with `adds`, total += grad' x.
bool weight_gradient(pybind11::handle grad, pybind11::handle x, pybind11::handle total, bool adds);

}  // namespace recurra
