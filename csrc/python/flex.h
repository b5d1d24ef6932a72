// The flex attention kernels as Python calls them. Every argument is checked before it is used.
#pragma once

#include "flex/problem.h"
#include "python/attention.h"

namespace recurra {

// Each instruction is (name, operands, source or integer, number).
using FlexInstructions = std::vector<std::tuple<std::string, std::vector<Index>, Index, double>>;
using FlexLinks = std::vector<std::pair<Index, Index>>;
// The fields of flex::Function.
using FlexFunction = std::tuple<FlexInstructions, Index, Index, FlexLinks, FlexLinks>;

// Each source has the fields of flex::SourceKind. Raises ValueError for code that is not valid.
flex::Code read_flex_code(const std::vector<std::tuple<int, bool, bool, bool, bool>>& sources,
                          const FlexFunction& mask, const FlexFunction& score);

// `options` and `tensors` are those of attention.h. `blocks` is a block's numbers of queries and
// keys, then the partial and the full blocks' counts and indices in int64, which may be None.
// `results` is (context, log_sums, tops). Gives the number of a fault or -1; or None if an
// argument cannot be taken as it is.
pybind11::object flex_forward(const flex::Code& code, const AttentionOptions& options,
                              const pybind11::tuple& tensors, const pybind11::tuple& blocks,
                              const pybind11::tuple& sources, const pybind11::tuple& results,
                              pybind11::handle reserve);

// `incoming` has the gradients of (context, log_sums). `results` has the tensors to fill with
// those of the query, key and value, and zeros to add each source's to. Any may be None.
bool flex_backward(const flex::Code& code, const AttentionOptions& options,
                   const pybind11::tuple& tensors, const pybind11::tuple& blocks,
                   const pybind11::tuple& sources, pybind11::handle reserve,
                   const pybind11::tuple& incoming, const pybind11::tuple& results);

}  // namespace recurra
