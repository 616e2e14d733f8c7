// Scatter reductions of a few thousand entries in one launch, where a sort would be most of the time.
// Owner:      a block owns a few slots, and reads the whole index to list their members.
// Repeatable: the list is in entry order. A warp reduces a short group alone; for a long one each warp takes a
//             stretch, and they combine in order.
// Cost:       every block reads the index, from the cache.
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"

namespace millpond::scatter {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * cuda::kWarp;
constexpr int kMostEntries = 1 << 13;
constexpr int kKeysInFlight = 8;
constexpr int kRowsInFlight = 4;
constexpr int kMostSlotBits = 4, kMostSlots = 1 << kMostSlotBits;  // Of a block.
constexpr int kLongestShortGroup = 32;

struct Listed {
  unsigned short entry, slot;  // The slot is counted within the block.
};

// Lists this block's members in entry order, and counts those of each slot. Returns their number. Of each batch of
// entries, warp w looks at the w-th stretch.
__device__ int list_members(const QuickKeys& keys, int entries, int slot_bits, Listed* list, int* counts) {
  __shared__ int found[kWarps];
  const int warp = threadIdx.x / cuda::kWarp;
  if (threadIdx.x < kMostSlots) counts[threadIdx.x] = 0;
  int total = 0;
  for (int first = 0; first < entries; first += kKeysInFlight * kThreads) {
    const int turns = min(ceil_div(entries - first, kThreads), kKeysInFlight);
    const auto entry_at = [&](int turn) { return first + (warp * turns + turn) * cuda::kWarp + cuda::lane_number(); };
    unsigned numbers[kKeysInFlight], slots[kKeysInFlight];
#pragma unroll
    for (int turn = 0; turn < kKeysInFlight; ++turn) numbers[turn] = min(entry_at(turn), entries - 1);
    keys.read(numbers, slots);
    int count = 0;
#pragma unroll
    for (int turn = 0; turn < kKeysInFlight; ++turn) {
      const bool has_slot = turn < turns && entry_at(turn) < entries && slots[turn] < keys.slots;
      slots[turn] = has_slot ? slots[turn] - (blockIdx.x << slot_bits) : ~0u;
      count += slots[turn] >> slot_bits == 0;
    }
    count = cuda::sum_over_warp(count);
    if (cuda::lane_number() == 0) found[warp] = count;
    __syncthreads();
    int at = total;
    for (int other = 0; other < kWarps; ++other) {
      at += other < warp ? found[other] : 0;
      total += found[other];
    }
#pragma unroll
    for (int turn = 0; turn < kKeysInFlight; ++turn) {
      if (turn >= turns) break;
      const bool is_ours = slots[turn] >> slot_bits == 0;
      const unsigned ours = __ballot_sync(cuda::kAllLanes, is_ours);
      if (is_ours) {
        list[at + __popc(ours & cuda::lanes_below())] = {static_cast<unsigned short>(numbers[turn]),
                                                         static_cast<unsigned short>(slots[turn])};
        atomicAdd(counts + slots[turn], 1);
      }
      at += __popc(ours);
    }
    __syncthreads();
  }
  return total;
}

// Combines the members of `slot` in a stretch of the list into `total`.
template <int kReduce, class T, int V>
__device__ void add_listed(const Params& p, const T* column, const Listed* list, Range<int> stretch, int slot,
                           Partial<Wide<T>> (&total)[V]) {
  for (int first = stretch.begin; first < stretch.end; first += cuda::kWarp) {
    const int at = first + cuda::lane_number();
    unsigned hits = __ballot_sync(cuda::kAllLanes, at < stretch.end && list[at].slot == slot);
    while (hits != 0) {
      int entries[kRowsInFlight];
      Pack<T, V> rows[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r, hits &= hits - 1) {
        entries[r] = hits != 0 ? list[first + trailing_zeros(hits)].entry : -1;
        rows[r] = cuda::load_pack<V>(column + max(entries[r], 0) * p.src.row);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (entries[r] < 0) continue;
        const auto members = cuda::widen_pack(rows[r]);
#pragma unroll
        for (int v = 0; v < V; ++v) add_member<kReduce>(p, total[v], members[v], entries[r]);
      }
    }
  }
}

template <class T, int V, int kReduce>
__global__ void __launch_bounds__(kThreads)
    search_index(const __grid_constant__ Params p, const T* src, const __grid_constant__ QuickKeys keys, int slot_bits,
                 const Targets<T> targets) {
  cuda::await_turn();
  using W = Wide<T>;
  __shared__ Listed list[kMostEntries];
  __shared__ int counts[kMostSlots];
  __shared__ Partial<W> relay[V][cuda::kWarp];
  const int reduce = reduction_of<kReduce>(p);
  const int listed = list_members(keys, p.entries, slot_bits, list, counts);
  const int warp = threadIdx.x / cuda::kWarp, lane = cuda::lane_number();
  const int share = ceil_div(listed, kWarps);
  const int vectors = p.inner / V;
  const int vector = blockIdx.y * cuda::kWarp + lane;

  // The low half has a bit for each long group, which come first, and the high half for each of this warp's own.
  const int own_slot = lane % kMostSlots;
  const bool exists = own_slot < min(1L << slot_bits, p.slots - (blockIdx.x << slot_bits));
  const bool is_long = slot_bits == 0 || counts[own_slot] > kLongestShortGroup;
  unsigned left =
      __ballot_sync(cuda::kAllLanes, exists && (lane < kMostSlots ? is_long : !is_long && lane % kWarps == warp));
  for (; left != 0; left &= left - 1) {
    const int slot = trailing_zeros(left) % kMostSlots;
    const bool together = trailing_zeros(left) < kMostSlots;
    const Range<int> stretch =
        together ? Range<int>{warp * share, min((warp + 1) * share, listed)} : Range<int>{0, listed};
    const Three at = {0, (blockIdx.x << slot_bits) + slot, min(vector, vectors - 1) * V};
    const Pack<T, V> old = targets.template load_self<V>(p, at, counts[slot] > 0);
    Partial<W> total[V];
#pragma unroll
    for (int v = 0; v < V; ++v) total[v] = no_members<W>(reduce);
    add_listed<kReduce>(p, src + at.inner * p.src.inner, list, stretch, slot, total);
    // Each warp hands the running result on to the next.
#pragma unroll 1
    for (int turn = 0; together && turn < kWarps; ++turn) {
      if (turn == warp) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
          if (turn > 0) total[v] = combine(reduce, relay[v][lane], total[v]);
          relay[v][lane] = total[v];
        }
      }
      __syncthreads();
    }
    if (vector < vectors && (!together || warp == kWarps - 1))
      targets.template store<true>(reduce, p, at, old, total, counts[slot]);
  }
}

// Where most groups are long, each gets a block.
int slot_bits_per_block(const Params& p) { return p.entries > 12 * p.slots ? 0 : kMostSlotBits; }

// Only a sum has little enough arithmetic to repeat for each lane of a vector.
int lanes_of(const Problem& problem) {
  const bool takes_vectors = is_additive(problem.params.options.reduce) && rows_are_vectors(problem);
  return takes_vectors ? static_cast<int>(cuda::kVectorBytes / size_of(problem.dtype)) : 1;
}

cuda::Grid grid_of(const Problem& problem) {
  const Params& p = problem.params;
  return {ceil_div<Long>(p.slots, 1 << slot_bits_per_block(p)), kThreads, 0,
          static_cast<int>(ceil_div<Long>(p.inner, lanes_of(problem) * cuda::kWarp))};
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  constexpr int V = cuda::kVectorLength<T>;
  const Params& p = problem.params;
  const int lanes = lanes_of(problem);
  const auto kernel = lanes > 1                       ? search_index<T, V, kSum>
                      : is_additive(p.options.reduce) ? search_index<T, 1, kSum>
                                                      : search_index<T, 1, kAnyReduction>;
  cuda::launch(context, kernel, grid_of(problem), p, problem.input<T>(kSrc), QuickKeys(context, problem),
               slot_bits_per_block(p), Targets<T>(problem, lanes));
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_float(problem.dtype) && has_countable_members(problem) && p.outer == 1 && p.entries <= kMostEntries &&
         p.inner <= 1 << 20;
}

void run(const Context& context, const Problem& given) {
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, [&](const Problem& problem) {
    with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
  });
}

}  // namespace

Long index_reads_of_a_search(const Problem& problem) {
  constexpr Long kReadsToStartABlock = 2048;
  const cuda::Grid grid = grid_of(problem);
  return grid.blocks * grid.layers * (problem.params.entries + kReadsToStartABlock);
}

const Kernel<Problem> kSearchIndex = {"search_index", applies, run};

}  // namespace millpond::scatter
