// Turns the indices of a subscript such as x[i, j] into one, two of them in each launch.
#ifndef MILLPOND_SCATTER_PORTABLE_SUBSCRIPTS_H
#define MILLPOND_SCATTER_PORTABLE_SUBSCRIPTS_H

#include "runtime/portable/strided.h"

namespace millpond {
namespace scatter {

struct Subscript {
  Long length;  // Of its axis; negative if there is no such index.
  Long is_int32;
};

struct SubscriptParams {
  Walk walk;  // Over both indices.
  Subscript first, second;
  int continues;  // An earlier launch has begun the places.
  int reports;
};

// A bad value gives the place -1, for good.
template <class Narrow, class Broad, class Faults, class P>
MP_FN Long place_within(Long place, Narrow index32, Broad index64, Long offset, Subscript axis, Faults faults, P p,
                        Long id) {
  if (axis.length < 0) return place;
  const Long value = axis.is_int32 != 0 ? Long(index32[offset]) : Long(index64[offset]);
  if (value >= -axis.length && value < axis.length)
    return place < 0 ? -1 : place * axis.length + (value < 0 ? value + axis.length : value);
  if (p->reports != 0) report_fault(faults, Fault{value, axis.length, id, false});
  return -1;
}

template <class T, class Narrow, class Broad, class Places, class Faults, class P>
MP_FN void scatter_subscripts(Narrow first32, Broad first64, Narrow second32, Broad second64, Places places,
                              Faults faults, P p, Long id) {
  const Offsets at = offsets_at(&p->walk, static_cast<unsigned>(id));
  const Long place =
      place_within(p->continues != 0 ? Long(places[id]) : 0, first32, first64, at.from, p->first, faults, p, id);
  places[id] = place_within(place, second32, second64, at.to, p->second, faults, p, id);
}

}  // namespace scatter
}  // namespace millpond

#endif
