// A sort with the launches on either side of it, so that a back end may make one launch of all three.
#pragma once

#include <tuple>

#include "runtime/launcher.h"

namespace millpond {

// A launch of a portable kernel that has no element type, kept for later.
template <class Kernel, class Params, class... Buffers>
struct Deferred {
  Long count;
  Params params;
  std::tuple<Buffers...> buffers;

  template <class Launcher>
  void launch(Launcher& launcher) const {
    std::apply([&](Buffers... each) { launcher.template launch<Kernel, int>(count, params, each...); }, buffers);
  }

  MP_FN void run(Long id) const { run(id, std::index_sequence_for<Buffers...>{}); }

  template <std::size_t... kAt>
  MP_FN void run(Long id, std::index_sequence<kAt...> /*places*/) const {
    Kernel::template run<int>(std::get<kAt>(buffers)..., &params, id);
  }
};

template <class Kernel, class Params, class... Buffers>
Deferred<Kernel, Params, Buffers...> deferred(Long count, const Params& params, Buffers... buffers) {
  return {count, params, {buffers...}};
}

// `fill(keys, numbers)` gives the launch that writes those. `after` may read the results.
template <class Launcher, class Fill, class After>
void sort_in_turn(Launcher& launcher, const SortJob& job, const Fill& fill, const After& after) {
  fill(job.keys, job.numbers).launch(launcher);
  launcher.raise_faults();
  launcher.sort(job);
  after.launch(launcher);
}

// CUDA overloads this.
template <class Launcher, class Fill, class After>
void sort_between(Launcher& launcher, const SortJob& job, const Fill& fill, const After& after) {
  sort_in_turn(launcher, job, fill, after);
}

}  // namespace millpond
