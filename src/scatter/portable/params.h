// Every scatter problem is src[outer, entries, inner] into out[outer, slots, inner]. The index varies only over the
// middle axis, and gives each entry a key: its slot. The other two axes together are the lanes.
#ifndef MILLPOND_SCATTER_PORTABLE_PARAMS_H
#define MILLPOND_SCATTER_PORTABLE_PARAMS_H

#include "runtime/portable/strided.h"
#include "scatter/portable/reduction.h"

namespace millpond {
namespace scatter {

// Coordinates or strides.
struct Three {
  Long outer, row, inner;
};

MP_FN Long offset_of(Three at, Three strides) {
  return at.outer * strides.outer + at.row * strides.row + at.inner * strides.inner;
}

// From an entry to its key: `walk` gives the offset in the index, and the slot but for its coordinate along `dim`.
struct Keying {
  Walk walk;
  Long limit, slot_step;  // Of `dim` in the output.
  Long slots;
  int is_int32;
  int wraps;  // A negative value counts from the end.
};

struct Params {
  Long outer, entries, slots, inner;
  Three src, self, out, grad_out, result;  // Strides. `result` is the gradient being written.
  Options options;
  int has_plan, has_record;
  int in_place;    // Targets that receive nothing need no write.
  int by_entries;  // Groups are found from the sorted keys, not from every slot.
  int levels, level;
  int chunk_bits, unused;
  Keying keying;
  // For an update in place whose lanes do not reduce to two axes: the offsets of `outer` in self and in src. Only the
  // kernels that sort read it.
  Walk outer_walk;
};

template <class P>
MP_FN Offsets walked_offsets(P p, Long outer) {
  if (p->outer_walk.rank > 0) return offsets_at(&p->outer_walk, outer);
  return {0, 0};
}

MP_FN Three coordinates_at(Long rows, Long inner, Long id) {
  const Division<Long> row = divide(id, inner);
  const Division<Long> outer = divide(row.quotient, rows);
  return {outer.quotient, outer.remainder, row.remainder};
}

template <class P>
MP_FN Three element_at(P p, Long rows, Long id) {
  return coordinates_at(rows, p->inner, id);
}

// A bad value gets the key `slots`, which nothing owns.
template <class Faults, class K>
MP_FN unsigned checked_key(Faults faults, K keying, Long entry, Long first_slot, Long value) {
  const Long place = value < 0 && keying->wraps != 0 ? value + keying->limit : value;
  if (static_cast<unsigned long>(place) < static_cast<unsigned long>(keying->limit)) {
    return static_cast<unsigned>(first_slot) + static_cast<unsigned>(place) * static_cast<unsigned>(keying->slot_step);
  }
  report_fault(faults, Fault{value, keying->limit, entry, false});
  return static_cast<unsigned>(keying->slots);
}

// The index is passed under both of its types.
template <class Narrow, class Broad, class Faults, class K>
MP_FN unsigned key_of(Narrow index32, Broad index64, Faults faults, K keying, Long entry) {
  const Offsets at = offsets_at(&keying->walk, static_cast<unsigned>(entry));
  return checked_key(faults, keying, entry, at.to,
                     keying->is_int32 != 0 ? Long(index32[at.from]) : Long(index64[at.from]));
}

// The record is the tallies, then the factors, then the peaks, as far as the reduction has them.
template <class P>
MP_FN Long record_position(int reduce, P p, Three at) {
  return is_additive(reduce) ? at.row : (at.outer * p->slots + at.row) * p->inner + at.inner;
}

template <class P>
MP_FN Long target_count(P p) {
  return p->outer * p->slots * p->inner;
}

template <class W, class Tallies, class Factors, class P>
MP_FN void write_record(int reduce, Tallies tallies, Factors factors, P p, Three at, Outcome<W> outcome) {
  if (p->has_record == 0 || (is_additive(reduce) && at.outer + at.inner > 0)) return;
  const Long position = record_position(reduce, p, at);
  tallies[position] = outcome.tally;
  if (has_factor(reduce)) factors[position] = outcome.factor;
  if (reduce == kLogSumExp) factors[target_count(p) + position] = outcome.peak;
}

template <class T, class In, class Tallies, class Factors, class P>
MP_FN Outcome<Wide<T>> read_record(int reduce, In out, Tallies tallies, Factors factors, P p, Three at) {
  const Long position = record_position(reduce, p, at);
  Outcome<Wide<T>> outcome = {0, p->has_record != 0 ? unsigned(tallies[position]) : 0u, 0, 0};
  if (has_factor(reduce)) outcome.factor = factors[position];
  if (reduce == kLogSumExp) outcome.peak = factors[target_count(p) + position];
  if (shares_ties(reduce)) outcome.value = widen(T(out[offset_of(at, p->out)]));
  return outcome;
}

}  // namespace scatter
}  // namespace millpond

#endif
