// What a thread of the portable pooling kernels owns: one position in a run of channels, which share their windows.
// The channels of a run lie `gap` apart, so that neighbouring threads touch neighbouring elements in either layout.
#ifndef MILLPOND_POOL_PORTABLE_RUNS_H
#define MILLPOND_POOL_PORTABLE_RUNS_H

#include "pool/portable/params.h"
#include "runtime/portable/sharing.h"

namespace millpond {
namespace pool {

enum { kRunChannels = 8 };

template <int kChannels, class Int>
struct ChannelRun {
  FiveOf<Int> at;  // In its first channel.
  Int gap;
};

template <int kChannels, class P, class Int>
MP_FN ChannelRun<kChannels, Int> output_run(P p, Int number) {
  const Int gap = ceil_div<Int>(p->channels, kChannels);
  return {element_at({p->batch, gap, p->z.outputs, p->y.outputs, p->x.outputs}, p->channels_last != 0, number), gap};
}

template <int kChannels, class P, class Int>
MP_FN ChannelRun<kChannels, Int> input_run(P p, Int number) {
  const Int gap = ceil_div<Int>(p->channels, kChannels);
  return {element_at({p->batch, gap, p->z.length, p->y.length, p->x.length}, p->channels_last != 0, number), gap};
}

template <class P, int kChannels, class Int>
MP_FN bool has_channel(P p, ChannelRun<kChannels, Int> run, int c) {
  return c == 0 || run.at.c + c * run.gap < p->channels;
}

// How far a channel lies past the run's first. A short run reads its first again in place of those that it lacks, since
// loads without branches between them are in flight together.
template <class P, int kChannels, class Int>
MP_FN Int channel_offset(P p, ChannelRun<kChannels, Int> run, int c, FiveOf<Int> strides) {
  return has_channel(p, run, c) ? c * run.gap * strides.c : 0;
}

template <int kChannels, class Int>
MP_FN FiveOf<Int> in_channel(ChannelRun<kChannels, Int> run, int c) {
  return {run.at.n, run.at.c + c * run.gap, run.at.z, run.at.y, run.at.x};
}

template <class T, class Out, class P, int kChannels, class Int>
MP_FN void write_run(Out result, P p, FiveOf<Int> strides, ChannelRun<kChannels, Int> run,
                     Array<Wide<T>, kChannels> values) {
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (has_channel(p, run, c)) result[offset_of(in_channel(run, c), strides)] = narrow<T>(values.at[c]);
  }
}

// Calls `function<T, kChannels>(buffers..., sharing, member, p, result)` with the problem's Indexing.
#define MP_WITH_INDEXING(function, ...)                                                                \
  const Member me = member_of(&given->sharing, id);                                                    \
  const ParamsOf<int> small = narrowed(&given->params);                                                \
  if (Scalar<T>::kIsFloat && given->params.indexing == kIntRuns) {                                     \
    function<T, Scalar<T>::kIsFloat ? int(kRunChannels) : 1>(__VA_ARGS__, &given->sharing, me, &small, \
                                                             int(me.result));                          \
  } else if (Scalar<T>::kIsFloat && given->params.indexing == kInt) {                                  \
    function<T, 1>(__VA_ARGS__, &given->sharing, me, &small, int(me.result));                          \
  } else {                                                                                             \
    function<T, 1>(__VA_ARGS__, &given->sharing, me, &given->params, me.result);                       \
  }

}  // namespace pool
}  // namespace millpond

#endif
