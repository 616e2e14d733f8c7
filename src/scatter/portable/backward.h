// The gradients of scatter reductions. Each element reads its group's record, so nothing is summed.
#ifndef MILLPOND_SCATTER_PORTABLE_BACKWARD_H
#define MILLPOND_SCATTER_PORTABLE_BACKWARD_H

#include "scatter/portable/runs.h"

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

// All that an element's gradient is made from.
template <class W>
struct Sources {
  W gradient, member;
  Outcome<W> group;
};

template <class T, class In, class Tallies, class Factors, class P>
MP_FN Sources<Wide<T>> sources_of(int reduce, In grad_out, In src, In out, Tallies tallies, Factors factors, P p,
                                  Three at, Long slot) {
  const Three target = {at.outer, slot, at.inner};
  return {widen(T(grad_out[offset_of(target, p->grad_out)])),
          share_reads_src(reduce) ? widen(T(src[offset_of(at, p->src)])) : Wide<T>(0),
          read_record<T>(reduce, out, tallies, factors, p, target)};
}

template <class T, class P>
MP_FN T src_gradient(int reduce, P p, Sources<Wide<T>> sources, Long entry) {
  return narrow<T>(member_share(reduce, p->options, sources.gradient, sources.group, sources.member, entry));
}

template <class T, int kLanes, bool kAdds, class In, class Narrow, class Broad, class Keys, class Factors, class Out,
          class Faults, class P>
MP_FN void write_src_gradients(In grad_out, In src, In out, Narrow index32, Broad index64, Keys plan, Keys tallies,
                               Factors factors, Out grad_src, Faults faults, P p, Long id) {
  const int reduce = kAdds || !Scalar<T>::kIsFloat ? int(kSum) : p->options.reduce;
  Three first = run_at<T>(p, p->entries, id);
  const Entry entry = entry_at(index32, index64, plan, faults, p, first.row);
  first.row = entry.number;
  Sources<Wide<T>> sources[kLanes] = {};
  if (entry.slot < p->slots) {
    MP_UNROLL
    for (int n = 0; n < kLanes; ++n)
      sources[n] =
          sources_of<T>(reduce, grad_out, src, out, tallies, factors, p, lane_of_run<T>(p, first, n), entry.slot);
  }
  MP_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    grad_src[offset_of(lane_of_run<T>(p, first, n), p->result)] =
        entry.slot < p->slots ? src_gradient<T>(reduce, p, sources[n], entry.number) : narrow<T>(0);
  }
}

template <class T, class In, class Narrow, class Broad, class Keys, class Factors, class Out, class Faults, class P>
MP_FN void scatter_src_gradient(In grad_out, In src, In out, Narrow index32, Broad index64, Keys plan, Keys tallies,
                                Factors factors, Out grad_src, Faults faults, P p, Long id) {
  MP_WITH_RUNS(write_src_gradients, grad_out, src, out, index32, index64, plan, tallies, factors, grad_src, faults)
}

template <class T, class In, class Tallies, class Factors, class Out, class P>
MP_FN void scatter_self_gradient(In grad_out, In self, In out, Tallies tallies, Factors factors, Out grad_self, P p,
                                 Long id) {
  const Three at = element_at(p, p->slots, id);
  const bool reads_self = p->options.reduce == kProd && p->options.include_self != 0;
  const Wide<T> old = reads_self ? widen(T(self[offset_of(at, p->self)])) : Wide<T>(0);
  const Wide<T> gradient = widen(T(grad_out[offset_of(at, p->grad_out)]));
  grad_self[offset_of(at, p->result)] =
      narrow<T>(self_share(p->options, gradient, read_record<T>(p->options.reduce, out, tallies, factors, p, at), old));
}

}  // namespace scatter
}  // namespace millpond

#endif
