// The list of kernels and their choice, for the tests and the scripts.
#include "core/catalogue.h"

#include "call.h"

namespace millpond::binding {
namespace {

template <auto kField>
nb::list list_of(const DryRun& dry_run) {
  nb::list texts;
  for (const DryRun::Choice& choice : dry_run.kernels) texts.append(choice.*kField);
  return texts;
}

}  // namespace

void bind_catalogue(nb::module_& module) {
  nb::class_<Listed>(module, "Listed")
      .def_ro("family", &Listed::family)
      .def_ro("device", &Listed::device)
      .def_ro("operation", &Listed::operation)
      .def_ro("kernel", &Listed::kernel)
      .def_ro("reason", &Listed::reason)
      .def_prop_ro("forced_runs", [](const Listed& self) { return self.forced_runs.load(); });
  nb::class_<DryRun>(module, "DryRun")
      .def_prop_ro("kernels", list_of<&DryRun::Choice::kernel>)
      .def_prop_ro("reasons", list_of<&DryRun::Choice::reason>)
      .def_ro("workspace_bytes", &DryRun::workspace_bytes)
      .def_ro("launches", &DryRun::launches);
  module.def("catalogue", [] {
    nb::list entries;
    for (const Listed& entry : catalogue()) entries.append(nb::cast(&entry, nb::rv_policy::reference));
    return entries;
  });
  module.def("force_kernel", force_kernel);
  module.def("set_threshold", set_threshold);
}

}  // namespace millpond::binding
