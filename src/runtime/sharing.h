// Plans and launches a kernel that shares its reductions among threads; see portable/sharing.h.
#pragma once

#include <array>

#include "runtime/launcher.h"
#include "runtime/portable/sharing.h"

namespace millpond {

struct Reductions {
  Long results;               // As many as there would be threads without sharing.
  Long width;                 // The partial results that each of those threads holds.
  std::array<Long, 3> terms;  // The most along each axis. The first is shared first.
  bool teams_interleave;
  Long most_terms = 8192;  // For one thread.
  int most_bits = 30;      // Of the number of shares.
};

inline Sharing unshared(const Reductions& reductions) {
  return {reductions.results, static_cast<int>(reductions.width), {}, 0, 0, reductions.teams_interleave, 0};
}

// A thread gets at most `most_terms`, and fewer while a large GPU would idle. It depends on the shapes alone.
inline Sharing share_out(Reductions reductions) {
  constexpr Long kBusyThreads = 1 << 17;
  Sharing sharing = unshared(reductions);
  std::array<Long, 3>& terms = reductions.terms;
  int bits = 0;
  const auto repays_halving = [&] {
    const double each = static_cast<double>(terms[0]) * static_cast<double>(terms[1]) * static_cast<double>(terms[2]);
    // More shares than a group has threads cost a launch.
    const Long least_halved = reductions.most_terms / (bits == kGroupBits ? 8 : 256);
    return each > static_cast<double>(reductions.results < kBusyThreads >> bits ? least_halved : reductions.most_terms);
  };
  for (int axis = 0; axis < 3; ++axis) {
    for (; terms[axis] > 1 && bits < reductions.most_bits && repays_halving(); ++bits, ++sharing.share_bits[axis]) {
      terms[axis] = ceil_div<Long>(terms[axis], 2);
    }
  }
  sharing.team_bits = lesser<int>(bits, kGroupBits);
  sharing.part_bits = bits - sharing.team_bits;
  return sharing;
}

// `Kernel` is an MP_GROUP_KERNEL whose memory is a Meeting, and whose last buffer holds the parts.
template <class Kernel, class T, class Launcher>
class SharedLaunch {
 public:
  explicit SharedLaunch(const Reductions& reductions)
      : sharing_(Launcher::kHasGroups ? share_out(reductions) : unshared(reductions)) {}

  void carve(Carver& carver) {
    if (sharing_.part_bits > 0) parts_ = carver.take<Partial>(sharing_.results * sharing_.width << sharing_.part_bits);
  }

  template <class Params, class... Buffers>
  void run(Launcher& launcher, const Params& params, Buffers... buffers) const {
    const auto launch = [&](const Sharing& sharing, int part_bits) {
      const Long groups = ceil_div<Long>(sharing.results, kGroupThreads >> sharing.team_bits) << part_bits;
      launcher.template launch_groups<Kernel, T>(groups, WithSharing<Params>{params, sharing}, buffers..., parts_);
    };
    launch(sharing_, sharing_.part_bits);
    if (sharing_.part_bits == 0) return;
    Sharing merging = sharing_;
    merging.merges_parts = 1;
    merging.team_bits = lesser<int>(sharing_.part_bits, kGroupBits);
    launch(merging, 0);
  }

 private:
  using Partial = typename Kernel::template Shared<T>::Partial;

  Sharing sharing_;
  Partial* parts_ = nullptr;
};

}  // namespace millpond
