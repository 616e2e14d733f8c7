// The gradients of scatter reductions. Each element reads its group's record, so nothing is summed.
#ifndef MILLPOND_SCATTER_PORTABLE_BACKWARD_H
#define MILLPOND_SCATTER_PORTABLE_BACKWARD_H

#include "scatter/portable/params.h"

namespace millpond {
namespace scatter {

MP_FN constexpr bool share_reads_src(int reduce) { return !is_additive(reduce) && !takes_first(reduce); }

struct Entry {
  Long number, slot;
};

// With a plan, threads go in sorted order, so that neighbours read the same rows of the output.
template <class Narrow, class Broad, class Keys, class Faults, class P>
MP_FN Entry entry_at(Narrow index32, Broad index64, Keys plan, Faults faults, P p, Long position) {
  if (p->has_plan != 0) return {Long(plan[p->entries + position]), Long(plan[position])};
  return {position, Long(key_of(index32, index64, faults, &p->keying, position))};
}

template <class T, class In, class Tallies, class Factors, class P>
MP_FN T src_gradient(In grad_out, In src, In out, Tallies tallies, Factors factors, P p, Three at, Three target) {
  const int reduce = Scalar<T>::kIsFloat ? p->options.reduce : int(kSum);
  const Wide<T> gradient = widen(T(grad_out[offset_of(target, p->grad_out)]));
  const Wide<T> member = share_reads_src(reduce) ? widen(T(src[offset_of(at, p->src)])) : Wide<T>(0);
  const Outcome<Wide<T>> group = read_record<T>(out, tallies, factors, p, target);
  return narrow<T>(member_share(reduce, p->options, gradient, group, member, at.row));
}

// A thread writes up to 8 lanes of an entry, but leaves at least 16 threads side by side.
template <class P>
MP_FN Long gradient_gap(P p) {
  return greater(ceil_div<Long>(p->inner, 8), lesser<Long>(p->inner, 16));
}

template <class T, class In, class Narrow, class Broad, class Keys, class Factors, class Out, class Faults, class P>
MP_FN void scatter_src_gradient(In grad_out, In src, In out, Narrow index32, Broad index64, Keys plan, Keys tallies,
                                Factors factors, Out grad_src, Faults faults, P p, Long id) {
  Three at = run_at(p->entries, gradient_gap(p), id);
  const Entry entry = entry_at(index32, index64, plan, faults, p, at.row);
  for (at.row = entry.number; at.inner < p->inner; at.inner += gradient_gap(p)) {
    const Three target = {at.outer, entry.slot, at.inner};
    grad_src[offset_of(at, p->result)] =
        entry.slot < p->slots ? src_gradient<T>(grad_out, src, out, tallies, factors, p, at, target) : narrow<T>(0);
  }
}

template <class T, class In, class Tallies, class Factors, class Out, class P>
MP_FN void scatter_self_gradient(In grad_out, In self, In out, Tallies tallies, Factors factors, Out grad_self, P p,
                                 Long id) {
  const Three at = element_at(p, p->slots, id);
  const bool reads_self = p->options.reduce == kProd && p->options.include_self != 0;
  const Wide<T> old = reads_self ? widen(T(self[offset_of(at, p->self)])) : Wide<T>(0);
  const Wide<T> gradient = widen(T(grad_out[offset_of(at, p->grad_out)]));
  grad_self[offset_of(at, p->result)] =
      narrow<T>(self_share(p->options, gradient, read_record<T>(out, tallies, factors, p, at), old));
}

}  // namespace scatter
}  // namespace millpond

#endif
