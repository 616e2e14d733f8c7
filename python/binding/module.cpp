// millpond._core: tensors in and out, and nothing else.
#include <nanobind/stl/string_view.h>

#include <cstdint>

#include "call.h"
#include "core/choice.h"
#include "runtime/cpu/isa.h"

namespace nb = nanobind;
using millpond::binding::Runtime;

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Runtimes live as long as the interpreter.
  nb::class_<Runtime>(module, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, nb::object empty, nb::object metal, std::uintptr_t parallel_for) {
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            const auto threads = reinterpret_cast<millpond::ParallelFor>(parallel_for);
            new (self) Runtime{std::move(empty), std::move(metal), threads};
          },
          nb::arg("empty"), nb::arg("metal").none(), nb::arg("parallel_for"))
      .def("use_own_threads", [](Runtime& self) { self.parallel_for = nullptr; })
      .def("only_choose_for", [](Runtime& self, std::string_view device) {
        millpond::last_stage() = device.empty() ? millpond::Stage::kRun : millpond::Stage::kChoose;
        self.poses_as_cuda = device == "cuda";
      });
  module.def("check_errors", [] {
    millpond::Status status;
    {
      const nb::gil_scoped_release unlocked;
      status = millpond::check_errors();
    }
    millpond::binding::raise_unless_ok(status);
  });
  module.def("built_with_cuda", millpond::built_with_cuda);
  module.def("force_kernel", millpond::force_kernel);
  module.def("instruction_set", [] { return millpond::cpu::name_of(millpond::cpu::best_isa()); });
  module.def("limit_instruction_set", millpond::cpu::limit_isa);
  module.def("last_kernel", millpond::last_kernel);
  millpond::binding::bind_pool(module);
  millpond::binding::bind_roi(module);
  millpond::binding::bind_scatter(module);
}
