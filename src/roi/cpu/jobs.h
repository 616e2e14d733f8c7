// The tuned ROI kernels for the CPU, as jobs (see runtime/cpu/workers.h). Each job serves one level of a pyramid.
#pragma once

#include "roi/problem.h"
#include "runtime/cpu/isa.h"

namespace millpond::roi::tuned {

// Where a kernel's lanes, which are channels, find their pixels.
enum class Lanes {
  kAdjacent,  // Vectors, in the map itself.
  kStaged,    // Vectors, in a tile. A backward pass always sums in one.
  kStrided,   // Scalars, a stride apart.
};

// A task is one part of one slab of channels of one image. For a position-sensitive operator each bin has a map of its
// own, on which the box is that bin alone; a task has `maps` of them, from that of `own_bin` on.
struct Task {
  Long image, own_bin, maps, first_channel, channels, part;
};

struct Tasks {
  const Problem* problem;
  const void* boxes;
  const unsigned* order;
  const unsigned* starts;
  int level;
  Lanes lanes;
  Long slab;       // Channels.
  Long parts;      // Of an image's boxes going forward, and of its rows going backward.
  Long most_taps;  // Of a box along one axis.
  Long maps = 1;   // Of bins. More share a tile going forward, if they lie in the same cache lines.

  [[nodiscard]] MP_FN const Map& map() const { return problem->params.maps[level]; }
  [[nodiscard]] MP_FN Long maps_per_image() const {
    return is_position_sensitive(problem->params.method) ? bins_per_box(&problem->params) : 1;
  }
  [[nodiscard]] MP_FN Long slabs() const {
    // Adjacent lanes are never padded, so the last slab takes those that would not fill one of their own.
    return lanes == Lanes::kAdjacent ? problem->params.channels / slab : ceil_div(problem->params.channels, slab);
  }
  [[nodiscard]] MP_FN Long map_groups() const { return ceil_div(maps_per_image(), maps); }
  [[nodiscard]] MP_FN Long count() const { return problem->params.images * slabs() * map_groups() * parts; }
  [[nodiscard]] MP_FN Long band_rows() const { return ceil_div<Long>(map().height, parts); }

  [[nodiscard]] MP_FN Task at(Long number) const {
    const Long rest = number / parts / map_groups();
    const Long own_bin = number / parts % map_groups() * maps;
    const Long first_channel = rest % slabs() * slab;
    const Long channels = rest % slabs() == slabs() - 1 ? problem->params.channels - first_channel : slab;
    return {rest / slabs(), own_bin, lesser(maps, maps_per_image() - own_bin), first_channel, channels, number % parts};
  }

  // Positions in `order`.
  [[nodiscard]] MP_FN Range<Long> boxes_of(Long image) const {
    const Long key = image_key(&problem->params, level, image);
    return {starts[key], starts[key + 1]};
  }
};

struct GatherChannelsJob : Tasks {
  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct PushBandsJob : Tasks {
  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// plan.cpp
extern const Kernel<Problem> kGatherChannels, kGatherChannelsStaged, kGatherChannelsStrided;
extern const Kernel<Problem> kPushBandsStaged, kPushBandsStrided;
bool level_repays_staging(const Problem& problem, int level);

extern const Kernel<Problem> kPortable;

}  // namespace millpond::roi::tuned
