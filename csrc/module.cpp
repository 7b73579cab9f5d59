// The extension module. It does not link libtorch, so it outlives a torch upgrade.
#include "tensor/tensors.h"

namespace robustops {
void bind_average(pybind11::module_& module);
void bind_cross_entropy(pybind11::module_& module);
void bind_elements(pybind11::module_& module);
void bind_heads(pybind11::module_& module);
}  // namespace robustops

PYBIND11_MODULE(MODULE_NAME, module) {
  module.doc() = "The CPU kernels of robustops.";
  robustops::dlpack::connect();
  robustops::bind_average(module);
  robustops::bind_cross_entropy(module);
  robustops::bind_elements(module);
  robustops::bind_heads(module);
}
