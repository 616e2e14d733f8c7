// millpond._core: tensors in and out, and nothing else.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "call.h"
#include "runtime/cpu/isa.h"

namespace nb = nanobind;
using millpond::DeviceType;
using millpond::binding::Outline;
using millpond::binding::Runtime;

static DeviceType device_named(std::string_view name) {
  return name == "cuda" ? DeviceType::kCuda : name == "mps" ? DeviceType::kMetal : DeviceType::kCpu;
}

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
      .def("dry", [](const Runtime& self, std::string_view device, nb::object report) {
        return Runtime{self.empty, nb::none(), nullptr, std::move(report), device_named(device)};
      });
  nb::class_<Outline>(module, "Outline")
      .def("__init__", [](Outline* self, std::vector<std::int64_t> shape, std::vector<std::int64_t> strides,
                          std::string dtype, std::string_view device) {
        if (shape.size() != strides.size()) throw nb::value_error("Outline: it needs one stride per axis");
        new (self) Outline{std::move(shape), std::move(strides), std::move(dtype), device_named(device)};
      });
  static const millpond::operators::Table table;
  module.attr("TABLE_ADDRESS") = reinterpret_cast<std::uintptr_t>(&table);
  module.attr("MAX_RANK") = millpond::kMaxRank;
  module.attr("MAX_SAMPLING_RATIO") = millpond::kMaxSamplingRatio;
  module.attr("MAX_PYRAMID_LEVELS") = millpond::kMaxPyramidLevels;
  module.def("cuda_obstacle", [](int device) {
    const Runtime none;
    millpond::binding::Call call(none, "");
    call.context.device_index = device;
    const char* obstacle = millpond::operators::cuda_obstacle(call);
    return obstacle != nullptr ? obstacle : "";
  });
  module.def("check_errors", [] {
    millpond::Status status;
    {
      const nb::gil_scoped_release unlocked;
      status = millpond::check_errors();
    }
    if (!status.ok()) millpond::binding::raise_status(status.code(), status.message().c_str());
  });
  module.def("built_with_cuda", millpond::built_with_cuda);
  module.def("instruction_set", [] { return millpond::cpu::name_of(millpond::cpu::best_isa()); });
  module.def("limit_instruction_set", millpond::cpu::limit_isa);
  millpond::binding::bind_catalogue(module);
  millpond::binding::bind_graph(module);
  millpond::binding::bind_pool(module);
  millpond::binding::bind_roi(module);
  millpond::binding::bind_scatter(module);
  millpond::binding::bind_shapes(module);
}
