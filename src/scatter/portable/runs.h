// What a thread of the portable scatter kernels owns in a wide row: a run of lanes, which share its look-ups. They lie
// a gap apart along `inner`, so that neighbouring threads touch neighbouring elements.
#ifndef MILLPOND_SCATTER_PORTABLE_RUNS_H
#define MILLPOND_SCATTER_PORTABLE_RUNS_H

#include "scatter/portable/params.h"

namespace millpond {
namespace scatter {

enum { kRunLanes = 4, kLeastLanesForRuns = 32 };

template <class T, class P>
MP_FN bool has_runs(P p) {
  return Scalar<T>::kIsFloat && p->inner >= kLeastLanesForRuns;
}

template <class T, class P>
MP_FN Long lane_gap(P p) {
  return has_runs<T>(p) ? ceil_div<Long>(p->inner, kRunLanes) : Long(p->inner);
}

// A short run reads its first lane again in place of those that it lacks, since loads without branches between them are
// in flight together.
template <class T, class P>
MP_FN Three lane_of_run(P p, Three first, int n) {
  const Long inner = first.inner + n * lane_gap<T>(p);
  return {first.outer, first.row, n == 0 || inner < p->inner ? inner : first.inner};
}

template <class T, class P>
MP_FN Long runs_per_row(P p) {
  return p->outer * lane_gap<T>(p);
}

// The first lane of a run.
template <class T, class P>
MP_FN Three run_at(P p, Long rows, Long id) {
  return coordinates_at(rows, lane_gap<T>(p), id);
}

// Calls `function<T, kLanes, kAdds>(arguments..., p, id)`. A sum of floats has its reduction as a constant.
#define MP_WITH_RUNS(function, ...)                                                                              \
  const bool adds = Scalar<T>::kIsFloat && is_additive(p->options.reduce);                                       \
  if (has_runs<T>(p)) {                                                                                          \
    if (adds)                                                                                                    \
      return function < T, Scalar<T>::kIsFloat ? int(kRunLanes) : 1, Scalar<T>::kIsFloat > (__VA_ARGS__, p, id); \
    return function < T, Scalar<T>::kIsFloat ? int(kRunLanes) : 1, false > (__VA_ARGS__, p, id);                 \
  }                                                                                                              \
  if (adds) return function<T, 1, Scalar<T>::kIsFloat>(__VA_ARGS__, p, id);                                      \
  function<T, 1, false>(__VA_ARGS__, p, id);

}  // namespace scatter
}  // namespace millpond

#endif
