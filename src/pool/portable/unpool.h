// Max unpooling.
// Owner:      a thread owns one unpooled element.
// Repeatable: pooled elements first claim their targets with an atomic maximum of their number, in any order.
// Cost:       four bytes of workspace for each unpooled element, cleared first.
//
// As in the backward pass of max pooling, `input` in Params is the large side.
#ifndef MILLPOND_POOL_PORTABLE_UNPOOL_H
#define MILLPOND_POOL_PORTABLE_UNPOOL_H

#include "pool/portable/params.h"
#include "runtime/portable/group.h"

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

template <class T, class Claims, class P>
MP_FN void unpool_clear(Claims claims, P /*p*/, Long id) {
  claims[id] = 0;
}

// A claim is 1 + the element's number.
template <class T, class Indices, class Claims, class Faults, class P>
MP_FN void unpool_claim(Indices indices, Claims claims, Faults faults, P p, Long id) {
  const Long target = unpool_target(indices, faults, p, id);
  if (target >= 0)
    raise_on_device(claims + divide(id, output_plane(p)).quotient * input_plane(p) + target,
                    static_cast<unsigned>(id + 1));
}

// T only has the element's size.
template <class T, class In, class Claims, class Out, class P>
MP_FN void unpool_write(In pooled, Claims claims, Out unpooled, P p, Long id) {
  const Five at = input_at(p, id);
  const Long claim = claims[(at.n * p->channels + at.c) * input_plane(p) + flat_index(p, at)];
  unpooled[offset_of(at, p->input)] = claim > 0 ? T(pooled[offset_of(pooled_element(p, claim - 1), p->output)]) : T(0);
}

}  // namespace pool
}  // namespace millpond

#endif
