// Scatter reductions over entries that are sorted by key.
// Owner:      a thread owns one slot in a run of lanes.
// Repeatable: the sort is stable, and a group is combined in an order that depends only on where it lies in it.
// Cost:       a long group would keep its owner busy, so earlier launches reduce every aligned chunk that lies within
//             one group, then chunks of those chunks. The owner is left with the ragged ends of each level.
#ifndef MILLPOND_SCATTER_PORTABLE_FORWARD_H
#define MILLPOND_SCATTER_PORTABLE_FORWARD_H

#include "runtime/portable/search.h"
#include "scatter/portable/runs.h"

namespace millpond {
namespace scatter {

template <class T, class Narrow, class Broad, class Keys, class Faults, class P>
MP_FN void scatter_keys(Narrow index32, Broad index64, Keys keys, Keys numbers, Faults faults, P keying, Long id) {
  keys[id] = key_of(index32, index64, faults, keying, id);
  numbers[id] = static_cast<unsigned>(id);
}

// Where each slot's group starts in the sorted order, and where the last one ends.
template <class T, class Keys, class Out, class P>
MP_FN void scatter_starts(Keys keys, Out starts, P p, Long id) {
  starts[id] = static_cast<unsigned>(first_at_least(keys, 0, p->entries, id));
}

template <class P>
MP_FN Long chunks_at(P p, int level) {
  return p->entries >> (level * p->chunk_bits);
}

// The chunks of all levels are numbered together, from level 1 up.
template <class P>
MP_FN Long first_chunk_at(P p, int level) {
  Long first = 0;
  for (int below = 1; below < level; ++below) first += chunks_at(p, below);
  return first;
}

// Sets the levels, and returns the number of chunks in all. A level is a launch, and is worth one if it can shorten an
// owner's work severalfold.
template <class P>
MP_FN Long plan_chunks(P p, int chunk_bits) {
  const int most_levels = 3;
  const Long least_chunks = 8;
  p->chunk_bits = chunk_bits;
  while (p->levels < most_levels && chunks_at(p, p->levels + 1) >= least_chunks) ++p->levels;
  return first_chunk_at(p, p->levels + 1);
}

template <class P>
MP_FN Long chunk_position(P p, Long chunk, Three lane) {
  return (chunk * p->outer + lane.outer) * p->inner + lane.inner;
}

// The sorted positions of a chunk at the launch's level, or none if it is not within one group.
template <class Keys, class P>
MP_FN Range<Long> chunk_members(Keys keys, P p, Long chunk) {
  const Long begin = chunk << (p->level * p->chunk_bits);
  const Long end = (chunk + 1) << (p->level * p->chunk_bits);
  return {begin, keys[begin] == keys[end - 1] && keys[begin] < p->slots ? end : begin};
}

// The next stretch of [begin, end) that is read at one level, up to `levels`: `count` items from `first`.
struct Stretch {
  int level;
  unsigned first, count;
};

// Positions are under 2^31, so these sums do not wrap.
MP_FN Stretch next_stretch(unsigned begin, unsigned end, int levels, int chunk_bits) {
  int level = 0;
  for (; level < levels; ++level) {
    const unsigned span = 1u << ((level + 1) * chunk_bits);
    const unsigned boundary = (begin + span - 1) & ~(span - 1);
    if (boundary + span > end) break;
    if (boundary > begin) {
      end = boundary;
      break;
    }
  }
  return {level, begin >> (level * chunk_bits), (end - begin) >> (level * chunk_bits)};
}

template <class T, int kLanes, class In, class Order, class Chunks, class P>
MP_FN Array<Partial<Wide<T>>, kLanes> reduce_members(int reduce, In src, Order order, Chunks chunks, P p, Three first,
                                                     Range<Long> members, int levels) {
  // An offset, not a pointer: an empty `src` may be null.
  const Long rows = walked_offsets(p, first.outer).to + first.outer * p->src.outer;
  Array<Partial<Wide<T>>, kLanes> totals;
  MP_UNROLL
  for (int n = 0; n < kLanes; ++n) totals.at[n] = no_members<Wide<T>>(reduce);
  for (Long at = members.begin; at < members.end;) {
    const Stretch stretch = next_stretch(unsigned(at), unsigned(members.end), levels, p->chunk_bits);
    const Long first_chunk = first_chunk_at(p, stretch.level) + stretch.first;
    for (unsigned item = 0; stretch.level == 0 && item < stretch.count; ++item) {
      const unsigned entry = order[stretch.first + item];
      T row[kLanes];
      MP_UNROLL
      for (int n = 0; n < kLanes; ++n)
        row[n] = src[rows + entry * p->src.row + lane_of_run<T>(p, first, n).inner * p->src.inner];
      MP_UNROLL
      for (int n = 0; n < kLanes; ++n)
        totals.at[n] = combine(reduce, totals.at[n], partial_of_src(reduce, p->options, widen(row[n]), entry));
    }
    for (unsigned item = 0; stretch.level > 0 && item < stretch.count; ++item) {
      MP_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const Partial<Wide<T>> chunk = chunks[chunk_position(p, first_chunk + item, lane_of_run<T>(p, first, n))];
        totals.at[n] = combine(reduce, totals.at[n], chunk);
      }
    }
    at += stretch.count << (stretch.level * p->chunk_bits);
  }
  return totals;
}

template <class T, int kLanes, bool kAdds, class In, class Keys, class Chunks, class P>
MP_FN void write_chunks(In src, Keys keys, Keys order, Chunks chunks, P p, Long id) {
  const Three first = run_at<T>(p, chunks_at(p, p->level), id);
  const Range<Long> members = chunk_members(keys, p, first.row);
  if (members.begin == members.end) return;
  const int reduce = kAdds ? int(kSum) : p->options.reduce;
  const auto totals = reduce_members<T, kLanes>(reduce, src, order, chunks, p, first, members, p->level - 1);
  MP_UNROLL
  for (int n = 0; n < kLanes; ++n)
    chunks[chunk_position(p, first_chunk_at(p, p->level) + first.row, lane_of_run<T>(p, first, n))] = totals.at[n];
}

template <class T, class In, class Keys, class Chunks, class P>
MP_FN void scatter_chunks(In src, Keys keys, Keys order, Chunks chunks, P p, Long id) {
  MP_WITH_RUNS(write_chunks, src, keys, order, chunks)
}

struct Group {
  Long slot;  // -1 if this owner has nothing to write.
  Range<Long> members;
};

// The group that starts at a sorted position.
template <class Keys, class P>
MP_FN Range<Long> members_from(Keys keys, P p, Long first) {
  const Long key = keys[first];
  Long reach = 1;
  while (first + reach < p->entries && keys[first + reach] == key) reach *= 2;
  return {first, first_at_least(keys, first + reach / 2 + 1, lesser<Long>(first + reach, p->entries), key + 1)};
}

// Owners are slots, or, when most slots are empty, the sorted positions at which a group starts.
template <class Keys, class P>
MP_FN Group group_of(Keys keys, Keys starts, P p, Long owner) {
  if (p->by_entries == 0) return {owner, {Long(starts[owner]), Long(starts[owner + 1])}};
  const Long key = keys[owner];
  if (key >= p->slots || (owner > 0 && keys[owner - 1] == key)) return {-1, {0, 0}};
  return {key, members_from(keys, p, owner)};
}

template <class P>
MP_FN Long owner_count(P p) {
  return p->by_entries != 0 ? p->entries : p->slots;
}

// `members` is what the `count` members of src came to, if there were any.
template <class T, class In, class Out, class Tallies, class Factors, class P>
MP_FN void write_target(int reduce, In self, Out out, Tallies tallies, Factors factors, P p, Three at,
                        Partial<Wide<T>> members, Long count) {
  const T old = self[offset_of(at, p->self)];
  Outcome<Wide<T>> outcome = {0, 0, 0, 0};
  if (count > 0) outcome = conclude(reduce, p->options, members, count, widen(old));
  if (count > 0 || p->in_place == 0) out[offset_of(at, p->out)] = count > 0 ? narrow<T>(outcome.value) : T(old);
  write_record(reduce, tallies, factors, p, at, outcome);
}

template <class T, int kLanes, bool kAdds, class In, class Keys, class Chunks, class Out, class Tallies, class Factors,
          class P>
MP_FN void write_groups(In self, In src, Keys keys, Keys order, Keys starts, Chunks chunks, Out out, Tallies tallies,
                        Factors factors, P p, Long id) {
  Three first = run_at<T>(p, owner_count(p), id);
  const Group group = group_of(keys, starts, p, first.row);
  if (group.slot < 0) return;
  first.row = group.slot;
  const int reduce = kAdds ? int(kSum) : p->options.reduce;
  const auto totals = reduce_members<T, kLanes>(reduce, src, order, chunks, p, first, group.members, p->levels);
  const Long walked = walked_offsets(p, first.outer).from;
  MP_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    const Three at = lane_of_run<T>(p, first, n);
    if (n > 0 && at.inner == first.inner) break;
    write_target<T>(reduce, self + walked, out + walked, tallies, factors, p, at, totals.at[n],
                    group.members.end - group.members.begin);
  }
}

template <class T, class In, class Keys, class Chunks, class Out, class Tallies, class Factors, class P>
MP_FN void scatter_groups(In self, In src, Keys keys, Keys order, Keys starts, Chunks chunks, Out out, Tallies tallies,
                          Factors factors, P p, Long id) {
  MP_WITH_RUNS(write_groups, self, src, keys, order, starts, chunks, out, tallies, factors)
}

}  // namespace scatter
}  // namespace millpond

#endif
