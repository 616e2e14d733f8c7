// Max unpooling as a gather: sort the pooled elements by target, and let each target take the last of its own.
// As in the backward pass of max pooling, `input` in Params is the large side.
#ifndef MILLPOND_POOL_PORTABLE_UNPOOL_H
#define MILLPOND_POOL_PORTABLE_UNPOOL_H

#include "pool/portable/params.h"
#include "runtime/portable/search.h"

namespace millpond {
namespace pool {

// Pooled elements are numbered in row-major order, whatever their layout.
template <class P>
MP_FN Five pooled_element(P p, Long number) {
  return element_at({p->batch, p->channels, p->z.outputs, p->y.outputs, p->x.outputs}, false, number);
}

// The index of a pooled element, or -1 after reporting a bad one.
template <class Indices, class Faults, class P>
MP_FN Long unpool_target(Indices indices, Faults faults, P p, Long number) {
  const Long index = indices[offset_of(pooled_element(p, number), p->positions)];
  if (index >= 0 && index < input_plane(p)) return index;
  report_fault(faults, Fault{index, input_plane(p), number, false});
  return -1;
}

// Keys are indices alone. The sort is stable, so equal keys stay ordered by channel.
template <class T, class Indices, class Keys, class Faults, class P>
MP_FN void unpool_keys(Indices indices, Keys keys, Keys numbers, Faults faults, P p, Long id) {
  const Long target = unpool_target(indices, faults, p, id);
  keys[id] = static_cast<unsigned>(target < 0 ? input_plane(p) : target);
  numbers[id] = static_cast<unsigned>(id);
}

// T only has the element's size.
template <class T, class In, class Keys, class Out, class P>
MP_FN void unpool_write(In pooled, Keys keys, Keys order, Out unpooled, P p, Long id) {
  const Five at = input_at(p, id);
  const Long count = p->batch * p->channels * output_plane(p);
  const Long channel_begin = (at.n * p->channels + at.c) * output_plane(p);
  const Long begin = first_at_least(keys, 0, count, flat_index(p, at));
  const Long end = first_at_least(keys, begin, count, flat_index(p, at) + 1);
  const Long last = first_at_least(order, begin, end, channel_begin + output_plane(p)) - 1;
  const bool found = last >= begin && order[last] >= channel_begin;
  unpooled[offset_of(at, p->input)] = found ? T(pooled[offset_of(pooled_element(p, order[last]), p->output)]) : T(0);
}

}  // namespace pool
}  // namespace millpond

#endif
