// A shortcut for the kernels that keep a table, if the index turns out to be in order, as that of a batch of graphs or
// of the samples along rays is. A target's members are then a stretch of src, so the index and src are read once each,
// and no atomic is needed. A few lanes share a target, and combine as a tree.
#pragma once

#include "runtime/cuda/cooperative.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"

namespace millpond::scatter {

class OrderedIndex {
 public:
  OrderedIndex() = default;
  // `scratch` has a word for each slot, and may be the table's own memory.
  OrderedIndex(const Params& p, void* scratch, Carver& carver)
      : entries_(static_cast<int>(p.entries)),
        starts_(static_cast<int*>(scratch)),
        votes_(carver.take<unsigned>(cuda::kMostPhasedBlocks)) {
    // Lanes are added to a team while each keeps several members, if they make its loads whole or fill the GPU.
    const Long load = p.entries / p.slots;
    while (team_size() < cuda::kWarp && 2 * kLeastMembersOfALane * team_size() <= load &&
           (p.inner * team_size() < cuda::kWarp || target_count(&p) * team_size() < cuda::kBusyThreads))
      ++team_bits_;
    longest_group_ = static_cast<int>(lesser<Long>(64 * team_size() + 4 * load, kMostMembersOfALane * team_size()));
  }

  // Returns false if the index is not in order, or has a group or a gap that would keep one thread long. Mostly a
  // sample shows that at once. Nothing of the caller's has then been written.
  template <int kReduce, class T>
  __device__ bool reduce(const Params& p, const Members<T>& members, const Targets<T>& targets) const {
    // An index for each element is hardly ever in order, and the sample takes a microsecond or two.
    if (members.keys.rank > 1) return false;
    const auto sampled = static_cast<int>(Long{entries_} * cuda::lane_number() / cuda::kWarp);
    if (!__syncthreads_and(threadIdx.x >= cuda::kWarp || look_at<false>(members.keys, sampled))) return false;
    bool is_orderly = true;
    cuda::for_each_in_grid(ceil_div(entries_, kRun),
                           [&](int run) { is_orderly &= look_at<true>(members.keys, run * kRun); });
    unsigned ends[2];
    members.keys.read({0u, entries_ - 1u}, ends);
    if (!cuda::end_phase_and(is_orderly, votes_)) return false;
    conclude_targets<kReduce>(p, members, targets, {static_cast<int>(ends[0]), static_cast<int>(ends[1]) + 1});
    return true;
  }

 private:
  static constexpr int kRun = 4;  // The entries that a thread looks at together.
  static constexpr int kLongestGap = 256, kLeastMembersOfALane = 8, kMostMembersOfALane = 1024;

  [[nodiscard]] MP_FN int team_size() const { return 1 << team_bits_; }

  // Whether a run of entries is orderly. With kNotes it notes the starts of the groups that begin after its entries.
  template <bool kNotes>
  __device__ bool look_at(const QuickKeys& reader, int first) const {
    unsigned entries[kRun + 2], keys[kRun + 2];
#pragma unroll
    for (int n = 0; n <= kRun; ++n) entries[n] = min(first + n, entries_ - 1);
    entries[kRun + 1] = max(first - longest_group_, 0);
    reader.read(entries, keys);
    bool is_orderly = keys[kRun] < reader.slots && (first < longest_group_ || keys[kRun + 1] < keys[0]);
#pragma unroll
    for (int n = 0; n < kRun; ++n) is_orderly &= keys[n] <= keys[n + 1] && keys[n + 1] - keys[n] <= kLongestGap;
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
#pragma unroll 1
      for (unsigned slot = keys[n] + 1; kNotes && is_orderly && slot <= keys[n + 1]; ++slot)
        starts_[slot] = first + n + 1;
    }
    return is_orderly;
  }

  // `used` has the slots from the first entry's to the last one's.
  __device__ int start_of(int slot, Range<int> used) const {
    return slot <= used.begin ? 0 : slot >= used.end ? entries_ : starts_[slot];
  }

  template <int kReduce, class T>
  __device__ void conclude_targets(const Params& p, const Members<T>& members, const Targets<T>& targets,
                                   Range<int> used) const {
    constexpr int kInFlight = 4;
    const int reduce = reduction_of<kReduce>(p);
    const int count = target_count(&p);
    const int lane = threadIdx.x & (team_size() - 1);
    const int teams = gridDim.x * cuda::kPhasedThreads >> team_bits_;
    // A warp's teams leave together.
    for (int target = cuda::global_thread() >> team_bits_; target - (cuda::lane_number() >> team_bits_) < count;
         target += teams) {
      const Three at = members.target_at(min(target, count - 1));
      const int begin = start_of(at.row, used), end = start_of(at.row + 1, used);
      const Pack<T, 1> old = {*members.self.address_of(at)};
      const T* column = members.src.address_of({at.outer, 0, at.inner});
      Partial<Wide<T>> total[1] = {no_members<Wide<T>>(reduce)};
#pragma unroll 1
      for (int first = begin + lane; first < end; first += kInFlight << team_bits_) {
        T values[kInFlight];
#pragma unroll
        for (int n = 0; n < kInFlight; ++n)
          values[n] = *cuda::advanced(column, min(first + (n << team_bits_), end - 1) * members.src.strides.y);
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          if (first + (n << team_bits_) < end)
            total[0] = combine(reduce, total[0], partial_of_src(reduce, p.options, widen(values[n]), 0));
        }
      }
#pragma unroll 1
      for (int distance = 1; distance < team_size(); distance *= 2)
        total[0] = combine(reduce, total[0], cuda::shuffle(total[0], cuda::lane_number() ^ distance));
      if (lane == 0 && target < count) targets.template store<true>(reduce, p, at, old, total, end - begin);
    }
  }

  int entries_ = 0, team_bits_ = 0, longest_group_ = 0;
  int* starts_ = nullptr;
  unsigned* votes_ = nullptr;  // One for each block.
};

}  // namespace millpond::scatter
