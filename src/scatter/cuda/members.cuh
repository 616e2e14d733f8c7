// Reads src in its own order, an element at a time, for the kernels that do not sort. Each member costs them only a
// few instructions, so all offsets are 32 bits and every division is a multiplication.
#pragma once

#include "scatter/cuda/targets.cuh"

namespace millpond::scatter {

inline constexpr int kMostKeyAxes = 3;

inline bool has_countable_members(const Problem& problem) {
  const Params& p = problem.params;
  const Walk& walk = p.keying.walk;
  Long reach =
      greater(offset_of({p.outer, p.entries, p.inner}, p.src), offset_of({p.outer, p.slots, p.inner}, p.self)) / 2;
  for (int axis = 0; axis < walk.rank; ++axis) reach = greater(reach, walk.shape[axis] * walk.from[axis] * walk.rank);
  return p.has_plan == 0 && p.outer_walk.rank == 0 && p.entries > 0 && p.slots > 0 && walk.rank <= kMostKeyAxes &&
         greater(greater(p.entries, p.slots) * problem.lanes(), reach) < kMaxInt / 2;
}

inline constexpr unsigned kNoTarget = ~0u;

// The entries' keys. The fields are those of Keying, with the fastest axis of its walk first.
struct QuickKeys {
  const void* index;
  cuda::FaultFlag faults;
  cuda::Divider lengths[kMostKeyAxes];
  int from[kMostKeyAxes] = {}, to[kMostKeyAxes] = {};
  int rank, is_int32, wraps;
  unsigned limit, slot_step, slots;

  QuickKeys(const Context& context, const Problem& problem) : index(problem.index), faults(cuda::fault_flag(context)) {
    const Keying& keying = problem.params.keying;
    rank = static_cast<int>(keying.walk.rank), is_int32 = keying.is_int32, wraps = keying.wraps;
    limit = keying.limit, slot_step = keying.slot_step, slots = keying.slots;
    for (int axis = 0; axis < rank; ++axis) {
      lengths[axis] = cuda::Divider(keying.walk.shape[rank - 1 - axis]);
      from[axis] = static_cast<int>(keying.walk.from[rank - 1 - axis]);
      to[axis] = static_cast<int>(keying.walk.to[rank - 1 - axis]);
    }
  }

  // Every load is issued before any value is checked. A bad value gives `slots`.
  template <int N>
  __device__ void read(const unsigned (&entries)[N], unsigned (&keys)[N]) const {
    int offsets[N], first_slots[N];
#pragma unroll
    for (int n = 0; n < N; ++n) offsets[n] = entries[n] * from[0], first_slots[n] = entries[n] * to[0];
    if (rank > 1) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        int z = entries[n];
        const int x = lengths[0].peel(z);
        const int y = lengths[1].peel(z);
        offsets[n] = x * from[0] + y * from[1] + z * from[2];
        first_slots[n] = x * to[0] + y * to[1] + z * to[2];
      }
    }
    Long values[N];
    const auto load = [&](const auto* typed_index) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] = *cuda::advanced(typed_index, offsets[n]);
    };
    is_int32 != 0 ? load(static_cast<const int*>(index)) : load(static_cast<const Long*>(index));
    bool are_plain = true;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      are_plain &= static_cast<unsigned long>(values[n]) < limit;
      keys[n] = first_slots[n] + static_cast<unsigned>(values[n]) * slot_step;
    }
    if (are_plain) return;
#pragma unroll
    for (int n = 0; n < N; ++n) keys[n] = checked_key(faults, this, entries[n], first_slots[n], values[n]);
  }
};

// A tensor of [outer, rows, inner], whose elements are numbered in row-major order.
template <class T>
struct Numbered {
  const T* data;
  cuda::Divider inner, rows;
  int3 strides;
  bool is_dense;

  Numbered(const T* data, const Params& p, Long row_count, Three s)
      : data(data),
        inner(p.inner),
        rows(row_count),
        strides{int(s.inner), int(s.row), int(s.outer)},
        is_dense((p.inner == 1 || s.inner == 1) && s.row == p.inner &&
                 (p.outer == 1 || s.outer == row_count * p.inner)) {}

  __device__ Three place_of(int number) const {
    const int column = inner.peel(number);
    const int row = rows.peel(number);
    return {number, row, column};
  }

  __device__ int offset_at(Three at) const {
    return int(at.inner) * strides.x + int(at.row) * strides.y + int(at.outer) * strides.z;
  }

  __device__ const T* address_of(Three at) const { return cuda::advanced(data, offset_at(at)); }

  // The elements `first`, `first + step`, ..., none later than `last`.
  template <int N>
  __device__ void read(int first, int step, int last, T (&values)[N]) const {
    int offsets[N];
#pragma unroll
    for (int n = 0; n < N; ++n) offsets[n] = min(first + n * step, last);
    if (!is_dense) {
#pragma unroll
      for (int& offset : offsets) offset = offset_at(place_of(offset));
    }
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = *cuda::advanced(data, offsets[n]);
  }
};

// Members are numbered as the elements of src, and targets as those of self.
template <class T>
struct Members {
  Numbered<T> src, self;
  QuickKeys keys;
  int count;
  bool has_outer;

  Members(const Context& context, const Problem& problem)
      : src(problem.input<T>(kSrc), problem.params, problem.params.entries, problem.params.src),
        self(problem.input<T>(kSelf), problem.params, problem.params.slots, problem.params.self),
        keys(context, problem),
        count(static_cast<int>(problem.params.entries * problem.lanes())),
        has_outer(problem.params.outer > 1) {}

  __device__ int row_length() const { return src.inner.divisor; }

  // Members first, first + step, ..., as far as `end`.
  template <int N>
  __device__ void read(int first, int step, int end, T (&values)[N], unsigned (&targets)[N],
                       unsigned (&entries)[N]) const {
    src.read(first, step, count - 1, values);
    unsigned lanes[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      int rest = min(first + n * step, count - 1);
      lanes[n] = src.inner.peel(rest);
      entries[n] = rest;
    }
    if (has_outer) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        int outer = entries[n];
        entries[n] = src.rows.peel(outer);
        lanes[n] += outer * keys.slots * row_length();
      }
    }
    keys.read(entries, targets);
#pragma unroll
    for (int n = 0; n < N; ++n)
      targets[n] = first + n * step < end && targets[n] < keys.slots ? targets[n] * row_length() + lanes[n] : kNoTarget;
  }

  __device__ Three target_at(int number) const { return self.place_of(number); }
};

template <class T>
__device__ void conclude_target(int reduce, const Params& p, const Members<T>& members, const Targets<T>& targets,
                                unsigned target, Partial<Wide<T>> partial, unsigned arrived) {
  const Three at = members.target_at(target);
  const Partial<Wide<T>> all[1] = {partial};
  targets.template store<true>(reduce, p, at, targets.template load_self<1>(p, at, arrived > 0), all, arrived);
}

}  // namespace millpond::scatter
