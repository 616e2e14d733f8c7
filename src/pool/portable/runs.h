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

// Most layers have short, undilated sliding windows. With that as constants, the compiler drops half of a thread's
// work.
template <class Given>
MP_FN bool is_plain(Given given) {
  const auto p = &given->params;
  return p->indexing == kIntRuns && given->sharing.team_bits == 0 && p->placement == kSliding &&
         (p->z.dilation | p->y.dilation | p->x.dilation) == 1;
}

MP_FN ParamsOf<int> as_plain(ParamsOf<int> p) {
  p.placement = kSliding;
  p.z.dilation = p.y.dilation = p.x.dilation = 1;
  return p;
}

#define MP_AS_MEMBER(function, kChannels, Int, sharing, p, ...)                                                    \
  {                                                                                                                \
    const Member me = member_of(sharing, id);                                                                      \
    return function < T, Scalar<T>::kIsFloat ? int(kChannels) : 1 > (__VA_ARGS__, sharing, me, p, Int(me.result)); \
  }

// Calls `function<T, kChannels>(buffers..., sharing, member, p, result)` with the problem's Indexing.
#define MP_WITH_INDEXING(function, ...)                                                                              \
  const ParamsOf<int> small = narrowed(&given->params), plain = as_plain(small);                                     \
  const Sharing alone = {given->sharing.results, 0, {0, 0, 0}, 0, 0, 0, 0};                                          \
  const int indexing = Scalar<T>::kIsFloat ? given->params.indexing : int(kLong);                                    \
  if (Scalar<T>::kIsFloat && is_plain(given)) MP_AS_MEMBER(function, kRunChannels, int, &alone, &plain, __VA_ARGS__) \
  if (indexing == kIntRuns) MP_AS_MEMBER(function, kRunChannels, int, &given->sharing, &small, __VA_ARGS__)          \
  if (indexing == kInt) MP_AS_MEMBER(function, 1, int, &given->sharing, &small, __VA_ARGS__)                         \
  MP_AS_MEMBER(function, 1, Long, &given->sharing, &given->params, __VA_ARGS__)

}  // namespace pool
}  // namespace millpond

#endif
