// Shares the terms of a long reduction among threads, so that none works for long: a GPU's watchdog would stop it.
//
// The terms of a result lie in a box of three axes, and a thread takes every 2^k-th along each. Threads of one group
// that share a result are a team, and merge their partial results in a fixed tree. If a result has more shares than a
// group has threads, each team leaves a part in the workspace, and a second launch of the same kernel merges those.
//
// A kernel asks member_of what it is to do, gathers its share, calls meet, and writes what that returns.
#ifndef MILLPOND_RUNTIME_PORTABLE_SHARING_H
#define MILLPOND_RUNTIME_PORTABLE_SHARING_H

#include "core/portable/scalar.h"
#include "runtime/portable/group.h"

namespace millpond {

// Shares, teams and parts come in powers of two, and are given by their exponents.
struct Sharing {
  Long results;
  int width;          // A thread holds up to this many partial results for one, such as a run of channels.
  int share_bits[3];  // Along each axis of the terms.
  int team_bits, part_bits;
  int teams_interleave;  // Neighbouring threads have neighbouring results, and not neighbouring shares of one.
  int merges_parts;      // This is the second launch.
};

template <class Params>
struct WithSharing {
  Params params;
  Sharing sharing;
};

struct Steps {
  int first, step;
};
struct Share {
  Steps along[3];
};
MP_FN Share all_terms() { return {{{0, 1}, {0, 1}, {0, 1}}}; }

// For a kernel whose terms lie in space.
enum { kAlongX, kAlongY, kAlongZ };

#define MP_FOR_SHARE(Int, term, range, steps) \
  for (Int term = (range).begin + (steps).first; term < (range).end; term += (steps).step)

struct Member {
  Long result;  // A thread beyond the last result has that one's, and neither gathers nor writes.
  Share share;
  int part, place, place_in_team, team_step;  // `place` is in the group.
  bool gathers, writes;
};

template <class S>
MP_FN Member member_of(S sharing, Long id) {
  const int place = place_in_group(id);
  if (sharing->team_bits == 0)
    return {
        lesser(id, sharing->results - 1), all_terms(), 0, place, 0, 1, id < sharing->results, id < sharing->results};
  const int teams_bits = kGroupBits - sharing->team_bits;
  const bool interleave = sharing->teams_interleave != 0;
  const int team = interleave ? place & ((1 << teams_bits) - 1) : place >> sharing->team_bits;
  const int place_in_team = interleave ? place >> teams_bits : place & ((1 << sharing->team_bits) - 1);
  const int part_bits = sharing->merges_parts != 0 ? 0 : sharing->part_bits;
  const int part = static_cast<int>(group_number(id) & ((1 << part_bits) - 1));
  const Long result = (group_number(id) >> part_bits << teams_bits) + team;
  const bool has_result = result < sharing->results;

  Share share = all_terms();
  int number = part << sharing->team_bits | place_in_team;
  MP_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    const int step = 1 << sharing->share_bits[axis];
    share.along[axis] = {number & (step - 1), step};
    number >>= sharing->share_bits[axis];
  }
  return {has_result ? result : sharing->results - 1,
          share,
          part,
          place,
          place_in_team,
          interleave ? 1 << teams_bits : 1,
          has_result && sharing->merges_parts == 0,
          has_result && place_in_team == 0 && part_bits == 0};
}

template <class Sum, int kCount>
MP_FN Array<Sum, kCount> plus_each(Array<Sum, kCount> a, Array<Sum, kCount> b) {
  MP_UNROLL
  for (int n = 0; n < kCount; ++n) a.at[n] = plus(a.at[n], b.at[n]);
  return a;
}

// Sums merge so. Any other kind of partial result overloads this.
template <class Sum>
MP_FN Sum merged(Sum a, Sum b) {
  return plus(a, b);
}

// Which of two maxima a single scan would have kept. Each has a value and a position, which is negative if it is empty.
template <class T, class Maximum>
MP_FN Maximum kept_of(Maximum a, Maximum b) {
  const Maximum earlier = a.position < b.position ? a : b;
  const Maximum later = a.position < b.position ? b : a;
  return earlier.position < 0 || takes_over<T>(rank_of(later.value), rank_of(earlier.value)) ? later : earlier;
}

// A group's memory.
template <class P>
struct Meeting {
  using Partial = P;
  Partial at[kGroupThreads];
};

// `parts` are those of this result.
template <class Partial, class Parts, class Shared, class S>
MP_FN Partial meet_once(Partial own, Parts parts, Shared shared, S sharing, Member me) {
  const int team = 1 << sharing->team_bits;
  if (sharing->merges_parts != 0) {
    own = parts[me.place_in_team];
    MP_NO_UNROLL
    for (int part = me.place_in_team + team; part < 1 << sharing->part_bits; part += team) {
      const Partial next = parts[part];
      own = merged(own, next);
    }
  }
  for (int stay = team / 2; stay > 0; stay /= 2) {
    if (me.place_in_team >= stay && me.place_in_team < 2 * stay) shared->at[me.place] = own;
    MP_BARRIER();  // Those who leave have left their results.
    if (me.place_in_team >= stay) continue;
    const Partial other = shared->at[me.place + stay * me.team_step];
    own = merged(own, other);
  }
  MP_BARRIER();  // The next result may use the memory.
  if (me.gathers && me.place_in_team == 0 && !me.writes) parts[me.part] = own;
  return own;
}

// Every thread of a group must call this.
template <class Partial, int kCount, class Parts, class Shared, class S>
MP_FN Array<Partial, kCount> meet(Array<Partial, kCount> own, Parts parts, Shared shared, S sharing, Member me) {
  if (sharing->team_bits == 0) return own;
  MP_UNROLL
  for (int n = 0; n < kCount; ++n) {
    if (n >= sharing->width) break;
    const Long first_part = sharing->part_bits == 0 ? 0 : (me.result * sharing->width + n) << sharing->part_bits;
    own.at[n] = meet_once(own.at[n], parts + first_part, shared, sharing, me);
  }
  return own;
}

}  // namespace millpond

#endif
