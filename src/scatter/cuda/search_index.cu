// Scatter reductions of a few thousand entries in one launch, where a sort would be most of the time.
// Owner:      a block owns a few slots, and reads the whole index to list their members.
// Repeatable: the list is in entry order. A warp reduces a short group alone; for a long one each warp takes a
//             stretch, and they combine in order.
// Cost:       every block reads the index, from the cache.
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/targets.cuh"

namespace millpond::scatter {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * cuda::kWarp;
constexpr int kMostEntries = 1 << 13;
constexpr int kKeysInFlight = 8;
constexpr int kRowsInFlight = 4;

struct Listed {
  unsigned short entry, slot;  // The slot is counted within the block.
};

// Lists this block's members in entry order: warp w finds those in the w-th stretch of the index. Returns their number.
__device__ int list_members(const Params& p, const void* index, cuda::FaultFlag faults, int slot_bits, Listed* list) {
  constexpr int kTurns = kMostEntries / kThreads;
  __shared__ int found[kWarps];
  const int warp = threadIdx.x / cuda::kWarp;
  const int turns = ceil_div(static_cast<int>(p.entries), kThreads);
  const auto entry_at = [&](int turn) { return (warp * turns + turn) * cuda::kWarp + cuda::lane_number(); };
  unsigned slots[kTurns];
  int count = 0;
#pragma unroll
  for (int first = 0; first < kTurns; first += kKeysInFlight) {
    if (first >= turns) break;
    unsigned keys[kKeysInFlight];
    read_keys(
        index, faults, p.keying, [&](int n) { return entry_at(first + n); },
        [&](int n) { return first + n < turns && entry_at(first + n) < p.entries; }, keys);
#pragma unroll
    for (int n = 0; n < kKeysInFlight; ++n) {
      slots[first + n] = keys[n] < p.slots ? keys[n] - (blockIdx.x << slot_bits) : ~0u;
      count += slots[first + n] >> slot_bits == 0;
    }
  }
  count = cuda::sum_over_warp(count);
  if (cuda::lane_number() == 0) found[warp] = count;
  __syncthreads();
  int at = 0;
  int total = 0;
  for (int other = 0; other < kWarps; ++other) {
    at += other < warp ? found[other] : 0;
    total += found[other];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn >= turns) break;
    const bool is_ours = slots[turn] >> slot_bits == 0;
    const unsigned ours = __ballot_sync(cuda::kAllLanes, is_ours);
    if (is_ours)
      list[at + __popc(ours & cuda::lanes_below())] = {static_cast<unsigned short>(entry_at(turn)),
                                                       static_cast<unsigned short>(slots[turn])};
    at += __popc(ours);
  }
  __syncthreads();
  return total;
}

// Combines the members of `slot` in a stretch of the list into `total`, and returns their number.
template <int kReduce, class T, int V>
__device__ int add_listed(const Params& p, const T* column, const Listed* list, Range<int> stretch, int slot,
                          Partial<Wide<T>> (&total)[V]) {
  int count = 0;
  for (int first = stretch.begin; first < stretch.end; first += cuda::kWarp) {
    const int at = first + cuda::lane_number();
    unsigned hits = __ballot_sync(cuda::kAllLanes, at < stretch.end && list[at].slot == slot);
    count += __popc(hits);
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
  return count;
}

template <class T, int V, int kReduce>
__global__ void __launch_bounds__(kThreads)
    search_index(const __grid_constant__ Params p, const T* src, const void* index, cuda::FaultFlag faults,
                 int slot_bits, const Targets<T> targets) {
  cuda::await_turn();
  using W = Wide<T>;
  constexpr int kLongList = 256;
  __shared__ Listed list[kMostEntries];
  __shared__ Partial<W> relay[V][cuda::kWarp];
  __shared__ int relayed_count;
  const int reduce = reduction_of<kReduce>(p);
  const int listed = list_members(p, index, faults, slot_bits, list);
  const int warp = threadIdx.x / cuda::kWarp;
  const bool together = listed > kLongList || slot_bits == 0;
  const int share = ceil_div(listed, kWarps);
  const Range<int> stretch =
      together ? Range<int>{warp * share, min((warp + 1) * share, listed)} : Range<int>{0, listed};
  const int vectors = p.inner / V;
  const int slots = min(1L << slot_bits, p.slots - (blockIdx.x << slot_bits));
  const int vector = blockIdx.y * cuda::kWarp + cuda::lane_number();

  for (int slot = together ? 0 : warp; slot < slots; slot += together ? 1 : kWarps) {
    const Three at = {0, (blockIdx.x << slot_bits) + slot, min(vector, vectors - 1) * V};
    Partial<W> total[V];
#pragma unroll
    for (int v = 0; v < V; ++v) total[v] = no_members<W>(reduce);
    int count = add_listed<kReduce>(p, src + at.inner * p.src.inner, list, stretch, slot, total);
    // Each warp hands the running result on to the next.
    for (int turn = 0; together && turn < kWarps; ++turn) {
      if (turn == warp) {
#pragma unroll
        for (int v = 0; v < V; ++v) {
          if (turn > 0) total[v] = combine(reduce, relay[v][cuda::lane_number()], total[v]);
          relay[v][cuda::lane_number()] = total[v];
        }
        count += turn > 0 ? relayed_count : 0;
        __syncwarp();
        if (cuda::lane_number() == 0) relayed_count = count;
      }
      __syncthreads();
    }
    if (vector >= vectors || (together && warp < kWarps - 1)) continue;
    targets.template store<true>(reduce, p, at, targets.template load_self<V>(p, at, count > 0), total, count);
  }
}

// Long groups get a block each.
int slot_bits_per_block(const Params& p) { return p.entries > 12 * p.slots ? 0 : 4; }

template <class T, int V>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const int slot_bits = slot_bits_per_block(p);
  cuda::Grid grid{ceil_div<Long>(p.slots, 1 << slot_bits), kThreads};
  grid.layers = static_cast<int>(ceil_div<Long>(p.inner / V, cuda::kWarp));
  const auto kernel = is_additive(p.options.reduce) ? search_index<T, V, kSum> : search_index<T, V, kAnyReduction>;
  cuda::launch(context, kernel, grid, p, problem.input<T>(kSrc), problem.index, cuda::fault_flag(context), slot_bits,
               Targets<T>(problem, V));
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_float(problem.dtype) && p.has_plan == 0 && p.outer == 1 && p.entries > 0 && p.entries <= kMostEntries &&
         p.slots > 0 && p.slots < kMaxInt && p.inner <= 1 << 20;
}

void run(const Context& context, const Problem& given) {
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, [&](const Problem& problem) {
    with_float_rows(problem, [&](auto element, auto lanes) { launch<decltype(element), lanes()>(context, problem); });
  });
}

}  // namespace

Long index_reads_of_a_search(const Problem& problem) {
  constexpr Long kReadsToStartABlock = 2048;
  const Params& p = problem.params;
  const Long lanes = rows_are_vectors(problem) ? cuda::kVectorBytes / size_of(problem.dtype) : 1;
  return ceil_div<Long>(p.slots, 1 << slot_bits_per_block(p)) * ceil_div(p.inner, lanes * cuda::kWarp) *
         (p.entries + kReadsToStartABlock);
}

const Kernel<Problem> kSearchIndex = {"search_index", applies, run};

}  // namespace millpond::scatter
