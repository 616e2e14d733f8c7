// Deals the members into buckets of a few thousand targets, and collects them again. A block puts a chunk of src in
// the order of the buckets, so a bucket has a run in each chunk. The order within a run is left to chance.
//
// The targets are cut into regions, and the buckets of a region take turns at its lines. So an index that favours a
// part of the output still spreads over many blocks, and one that keeps a chunk to a region gives long runs.
#pragma once

#include "scatter/cuda/table.cuh"

namespace millpond::scatter {

inline constexpr int kLine = 32;  // Of targets.
// Chunks and buckets both come in rounds of this many, which fill a large GPU.
inline constexpr int kRound = cuda::kBusyThreads / cuda::kPhasedThreads;

// A block's count for each bucket, in shared memory. A key has the bucket in its high half, and a cell in the low one.
struct Tallies {
  static constexpr int kPerThread = 16;
  Pack<unsigned, kPerThread> by_thread[cuda::kPhasedThreads];
  cuda::BlockScan<cuda::kPhasedThreads> scan;

  __device__ unsigned* of(unsigned key) { return reinterpret_cast<unsigned*>(by_thread) + (key >> 16); }

  __device__ void clear(int buckets) {
    if (threadIdx.x * kPerThread < buckets) by_thread[threadIdx.x] = {};
  }

  // Turns each bucket's count into the start of its run, and notes the end.
  __device__ void place_runs(int buckets, unsigned short* ends) {
    const bool exists = threadIdx.x * kPerThread < buckets;
    unsigned next = 0;
    if (exists) {
#pragma unroll
      for (const unsigned count : cuda::load_pack<kPerThread>(by_thread[threadIdx.x].lane).lane) next += count;
    }
    next = scan.sum_over_threads_below(next);
    if (!exists) return;
    constexpr int V = cuda::kVectorLength<unsigned short>;
#pragma unroll 1
    for (int first = threadIdx.x * kPerThread; first < (threadIdx.x + 1) * kPerThread; first += V) {
      auto starts = cuda::load_pack<V>(of(first << 16));
      Pack<unsigned short, V> own_ends;
#pragma unroll
      for (int v = 0; v < V; ++v) own_ends[v] = next + starts[v], starts[v] = next, next = own_ends[v];
      cuda::store_pack(of(first << 16), starts);
      cuda::store_pack(ends + first, own_ends);
    }
  }

  // The next place in the key's run. Neighbours with one bucket, as the members of a row have, share an atomic.
  __device__ unsigned take_place(unsigned key) {
    const int lane = cuda::lane_number(), above = cuda::kWarp - 1 - lane;
    const unsigned heads = __ballot_sync(cuda::kAllLanes, (key ^ __shfl_up_sync(cuda::kAllLanes, key, 1)) >> 16) | 1;
    const int rank = __clz(heads << above);
    const unsigned first = rank == 0 ? atomicAdd(of(key), __ffs(heads >> lane >> 1 | 1u << above)) : 0;
    return __shfl_sync(cuda::kAllLanes, first, lane - rank) + rank;
  }
};

// One of `count` parts of a bucket's members.
struct Part {
  int number = 0, count = 1;
};

template <class T>
class Buckets {
 public:
  // One more takes the members that have no target.
  static constexpr int kMostCount = Tallies::kPerThread * cuda::kPhasedThreads - kRound;
  static constexpr int kMostCells = 1 << 16;

  struct alignas(2 * sizeof(T)) Dealt {
    T value;
    unsigned short cell;
  };

  int count, cells;  // Buckets, and the targets of each.
  int chunks;
  Dealt* dealt;

  // A bucket has more than `wanted_cells` only if there would be too many.
  Buckets(Long members, Long targets, Long wanted_cells) {
    const Long lines = ceil_div<Long>(targets, kLine);
    count = static_cast<int>(lesser<Long>(in_rounds(lines, wanted_cells / kLine), kMostCount));
    lines_ = cuda::Divider(ceil_div<Long>(lines, count));
    cells = lines_.divisor * kLine;
    const Long turns = ceil_div(members, in_rounds(members, kMostTurns * kThreads) * kThreads);
    chunk_length_ = static_cast<int>(greater<Long>(turns, N) * kThreads);
    chunks = static_cast<int>(ceil_div<Long>(members, chunk_length_));
  }

  void carve(Carver& carver) {
    dealt = carver.take<Dealt>(Long{chunks} * chunk_length_);
    ends_ = carver.take<unsigned short>(Long{chunks} * pitch());
  }

  __device__ int target_of(unsigned bucket, unsigned cell) const {
    return ((bucket / kRound * lines_.divisor + cell / kLine) * kRound + bucket % kRound) * kLine + cell % kLine;
  }

  // For a whole block. Counts each bucket's among kMembersPerBlock members that are `step` apart.
  __device__ Tallies& sample(const Members<T>& members, int step) const {
    Tallies& tallies = *cuda::dynamic_shared<Tallies>();
    tallies.clear(pitch());
    T values[N];
    unsigned targets[N], entries[N];
    members.read(threadIdx.x * step, kThreads * step, members.count, values, targets, entries);
    __syncthreads();
#pragma unroll
    for (const unsigned target : targets) atomicAdd(tallies.of(key_of(target)), 1);
    __syncthreads();
    return tallies;
  }

  // For a whole block. Calls `visit(value)` for each of the chunk's members, and perhaps for the last of all again.
  template <class Visit>
  __device__ void deal(const Members<T>& members, int chunk, Visit visit) const {
    const int begin = chunk * chunk_length_;
    const int end = min(begin + chunk_length_, members.count);
    T values[kMostTurns / N][N];
    unsigned keys[kMostTurns / N][N];
    const auto for_each_batch = [&](auto step) {
#pragma unroll
      for (int batch = 0; batch < kMostTurns / N; ++batch) {
        if (begin + batch * N * kThreads >= end) break;
        step(begin + batch * N * kThreads + threadIdx.x, values[batch], keys[batch]);
      }
      __syncthreads();
    };

    Tallies& tallies = *cuda::dynamic_shared<Tallies>();
    tallies.clear(pitch());
    __syncthreads();
    for_each_batch([&](int first, T(&own)[N], unsigned(&own_keys)[N]) {
      unsigned entries[N];
      members.read(first, kThreads, end, own, own_keys, entries);
#pragma unroll
      for (int n = 0; n < N; ++n) visit(own[n]), atomicAdd(tallies.of(own_keys[n] = key_of(own_keys[n])), 1);
    });
    tallies.place_runs(pitch(), ends_ + Long{chunk} * pitch());
    __syncthreads();
    for_each_batch([&](int /*first*/, T(&/*own*/)[N], unsigned(&own_keys)[N]) {
#pragma unroll
      for (unsigned& key : own_keys) key = tallies.take_place(key) << 16 | key % kMostCells;
    });

    Dealt* staged = cuda::dynamic_shared<Dealt>();
    for_each_batch([&](int /*first*/, T(&own)[N], unsigned(&own_keys)[N]) {
#pragma unroll
      for (int n = 0; n < N; ++n)
        cuda::store_pack(staged + (own_keys[n] >> 16),
                         Pack<Dealt, 1>{{{own[n], static_cast<unsigned short>(own_keys[n])}}});
    });
    constexpr int V = cuda::kVectorLength<Dealt>;
    for (int at = threadIdx.x * V; at < end - begin; at += kThreads * V)
      cuda::store_pack(dealt + begin + at, cuda::load_pack<V>(staged + at));
    __syncthreads();
  }

  // For a whole block. A warp's lanes call `visit(value, cell)` together, with kNoTarget for the cell in those that are
  // idle, until all of the part's members have arrived. A warp takes 32 runs, and reads them as one.
  template <class Visit>
  __device__ void collect(int bucket, Part part, Visit visit) const {
    constexpr int kWarps = kThreads / cuda::kWarp;
    const int lane = cuda::lane_number();
    int chunk = threadIdx.x / cuda::kWarp + lane * kWarps;
    for (Range<int> run = run_of(chunk, bucket); chunk - lane * kWarps < chunks;) {
      const int before = cuda::sum_over_lanes_below(run.end - run.begin);
      const int total = __shfl_sync(cuda::kAllLanes, before + run.end - run.begin, cuda::kWarp - 1);
      const int shift = chunk * chunk_length_ + run.begin - before;
      run = run_of(chunk += kThreads, bucket);
      for (int first = part.number * N * cuda::kWarp; first < total; first += part.count * N * cuda::kWarp) {
        Dealt own[N];
#pragma unroll
        for (int n = 0; n < N; ++n) {
          if (first + n * cuda::kWarp >= total) break;
          const int number = min(first + n * cuda::kWarp + lane, total - 1);
          const int place = number + __shfl_sync(cuda::kAllLanes, shift, cuda::last_lane_within(before, number));
          own[n] = cuda::load_pack<1>(cuda::advanced(dealt, place))[0];
        }
#pragma unroll
        for (int n = 0; n < N; ++n) {
          if (first + n * cuda::kWarp >= total) break;
          visit(own[n].value, first + n * cuda::kWarp + lane < total ? own[n].cell : kNoTarget);
        }
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int N = kMembersPerThread, kThreads = cuda::kPhasedThreads;
  static constexpr int kMostTurns = sizeof(T) == 8 ? 8 : 16;  // The members of a chunk that a thread holds.

  static Long in_rounds(Long work, Long most_of_each) { return ceil_div(work, most_of_each * kRound) * kRound; }
  [[nodiscard]] MP_FN int pitch() const { return count + Tallies::kPerThread; }

  __device__ unsigned key_of(unsigned target) const {
    int region = target / (kLine * kRound);
    const unsigned cell = lines_.peel(region) * kLine + target % kLine;
    return target == kNoTarget ? count << 16 : (region * kRound + target / kLine % kRound) << 16 | cell;
  }

  __device__ Range<int> run_of(int chunk, int bucket) const {
    if (chunk >= chunks) return {0, 0};
    const unsigned short* end = ends_ + Long{chunk} * pitch() + bucket;
    return {bucket > 0 ? end[-1] : 0, *end};
  }

  cuda::Divider lines_;  // Of a bucket.
  int chunk_length_;
  unsigned short* ends_;  // [chunk][bucket]: where the bucket's run ends within the chunk.
};

}  // namespace millpond::scatter
