// recurra._core._cpu
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/threads.h"
#include "kernels.h"
#include "python/allocate.h"
#include "python/aten.h"
#include "python/attention.h"
#include "python/cell.h"
#include "python/decoder.h"
#include "python/flex.h"
#include "python/mix.h"
#include "python/modules.h"
#include "python/packed.h"
#include "python/recurrence.h"
#include "python/tensor.h"

namespace recurra {
namespace {

// The addresses are those of torch_parallel_for and torch_get_num_threads.
void connect(pybind11::handle tensor, pybind11::handle parameter, std::uintptr_t parallel_for,
             std::uintptr_t num_threads) {
  set_tensor_types(tensor, parameter);
  set_thread_pool({reinterpret_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                   reinterpret_cast<decltype(ThreadPool::num_threads)>(num_threads)});
}

}  // namespace
}  // namespace recurra

PYBIND11_MODULE(_cpu, module) {
  module.def("connect", recurra::connect);
  module.def("set_allocators", recurra::set_allocators);
  recurra::define_packed_matrix(module);
  module.def("instruction_sets", recurra::instruction_sets);
  module.def("select_instruction_set", recurra::select_instruction_set);
  module.def("selected_instruction_set", recurra::selected_instruction_set);
  module.def("recurrence_forward", recurra::recurrence_forward);
  module.def("recurrence_backward", recurra::recurrence_backward);
  module.def("aten_forward", recurra::aten_forward);
  module.def("set_module_rules", recurra::set_module_rules);
  module.def("module_forward", recurra::module_forward);
  module.def("attention_forward", recurra::attention_forward);
  module.def("self_attention", recurra::self_attention);
  module.def("attention_backward", recurra::attention_backward);
  pybind11::class_<recurra::flex::Code>(module, "FlexCode", pybind11::module_local())
      .def(pybind11::init(&recurra::read_flex_code));
  module.def("flex_forward", recurra::flex_forward);
  module.def("flex_backward", recurra::flex_backward);
  module.def("decoder_forward", recurra::decoder_forward);
  module.def("decoder_backward", recurra::decoder_backward);
  module.def("mix_forward", recurra::mix_forward);
  module.def("mix_backward", recurra::mix_backward);
  pybind11::class_<recurra::CellCode>(module, "CellCode", pybind11::module_local())
      .def(pybind11::init(&recurra::read_cell_code));
  module.def("scan", recurra::scan);
  module.def("project", recurra::project);
  module.def("weight_gradient", recurra::weight_gradient);
}
