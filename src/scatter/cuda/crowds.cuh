// The buckets that a busy slot, such as that of padding, fills with several times their share of the members. A sample
// finds them. Several blocks each collect a part of one, and their sums meet in a table in global memory.
#pragma once

#include "runtime/cuda/fixed_point.cuh"
#include "scatter/cuda/buckets.cuh"

namespace millpond::scatter {

class Crowds {
 public:
  Crowds() = default;
  // Each table has `words` words.
  Crowds(Long members, int buckets, int words, Carver& carver)
      : list_(carver.take<List>(1)),
        tables_(carver.take<cuda::Limb>(Long{kMost} * words)),
        words_(words),
        step_(static_cast<int>(members / kSamples | 1)),
        least_samples_(greater(beyond_chance(kSamples / buckets), kLeastMembers / step_)) {}

  // For one whole block, in the phase before any other call. The most crowded come first.
  template <class T>
  __device__ void find(const Members<T>& members, const Buckets<T>& buckets) const {
    if (threadIdx.x == 0) list_->count = 0;
    Tallies& tallies = buckets.sample(members, step_);
    for (int most = kSamples; most >= least_samples_; most /= 2) {
      for (int bucket = threadIdx.x; bucket < buckets.count; bucket += cuda::kPhasedThreads) {
        const int samples = *tallies.of(bucket << 16);
        if (samples > most || samples <= most / 2 || samples < least_samples_) continue;
        const int place = atomicAdd(&list_->count, 1);
        if (place < kMost) list_->crowds[place] = {bucket, samples};
      }
      __syncthreads();
    }
  }

  __device__ int count() const { return min(list_->count, kMost); }

  // Two whole phases. Calls `visit(bucket, part, table)` for this block's parts. The tables start as zeros.
  template <class Visit>
  __device__ void share_out(Visit visit) const {
    cuda::for_each_in_grid(count() * words_, [&](int at) { tables_[at] = 0; });
    cuda::end_phase();
    int samples = 0;
    for (int place = 0; place < count(); ++place) samples += list_->crowds[place].samples;
    int turn = blockIdx.x;
    for (int place = 0; place < count(); ++place) {
      const Crowd crowd = list_->crowds[place];
      const int parts = max(crowd.samples * static_cast<int>(gridDim.x) / samples, 1);
      for (; turn < parts; turn += gridDim.x) visit(crowd.bucket, Part{turn, parts}, table_at(place));
      turn -= parts;
    }
    cuda::end_phase();
  }

  // Null unless the bucket is crowded.
  __device__ const cuda::Limb* table_of(int bucket) const {
    for (int place = 0; place < count(); ++place) {
      if (list_->crowds[place].bucket == bucket) return table_at(place);
    }
    return nullptr;
  }

 private:
  static constexpr int kMost = 16;  // Any more are left to their owners.
  static constexpr int kSamples = kMembersPerBlock;
  static constexpr int kLeastMembers = 8 << 10;  // One block collects fewer sooner than all pass two barriers.

  struct Crowd {
    int bucket, samples;
  };
  struct List {
    int count;
    Crowd crowds[kMost];
  };

  // If the members are spread evenly, under one sample in 50 has a bucket with so many.
  static int beyond_chance(int usual) { return 2 * usual + 8; }

  __device__ cuda::Limb* table_at(int place) const { return tables_ + place * words_; }

  List* list_ = nullptr;
  cuda::Limb* tables_ = nullptr;
  int words_ = 0, step_ = 0, least_samples_ = 0;
};

}  // namespace millpond::scatter
