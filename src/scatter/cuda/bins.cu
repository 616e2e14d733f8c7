// Scatter reductions into a few targets, as in a histogram, without a sort.
// Owner:      a warp owns a stretch of src and a copy of all targets in shared memory; then a warp owns each target.
// Repeatable: lanes that hit one bin combine in lane order; warps, and then blocks, combine in order. The stretches
//             depend on the shape alone.
// Cost:       src and the index are read once.
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"

namespace millpond::scatter {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * cuda::kWarp;
constexpr int kMembersPerThread = 4;
constexpr int kMostBlocks = 1536;

// A sum needs only a value and a count, and then more warps fit on a multiprocessor.
template <class W, int kReduce>
struct Bin {
  Partial<W> partial;
  unsigned count;

  __device__ Bin(Partial<W> partial = {}, unsigned count = 0) : partial(partial), count(count) {}
  __device__ Partial<W> members() const { return partial; }
};
template <class W>
struct Bin<W, kSum> {
  W value;
  unsigned count;

  __device__ Bin(Partial<W> partial = {}, unsigned count = 0) : value(partial.value), count(count) {}
  __device__ Partial<W> members() const { return {value, 0, 0}; }
};

template <class B>
__device__ B joined(int reduce, const B& a, const B& b) {
  return {combine(reduce, a.members(), b.members()), a.count + b.count};
}

template <class T, int kReduce>
__global__ void __launch_bounds__(kThreads)
    fill_bins(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, int targets,
              int target_bits, int stretch, Bin<Wide<T>, kReduce>* results) {
  using B = Bin<Wide<T>, kReduce>;
  constexpr int N = kMembersPerThread;
  const int reduce = reduction_of<kReduce>(p);
  const int warp = threadIdx.x / cuda::kWarp;
  B* all = cuda::dynamic_shared<B>();
  B* bins = all + warp * targets;
  for (int bin = cuda::lane_number(); bin < targets; bin += cuda::kWarp) bins[bin] = B(no_members<Wide<T>>(reduce));
  __syncwarp();

  const int begin = (blockIdx.x * kWarps + warp) * stretch;
  const int end = min(begin + stretch, members.count);
  for (int first = begin; first < end; first += N * cuda::kWarp) {
    T values[N];
    unsigned bin[N];
    unsigned entries[N];
    members.read(p, first + cuda::lane_number(), cuda::kWarp, end, values, bin, entries);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const bool active = bin[n] != kNoTarget;
      const unsigned peers = cuda::peers_of(bin[n], target_bits, active);
      const Wide<T> scale = kReduce == kSum ? term_scale<Wide<T>>(p.options) : 1;
      B mine(partial_of(reduce, times(widen(values[n]), scale), entries[n]));
      const bool leads = cuda::combine_peers(
          peers, mine, [&](const B& a, const B& b) { return B(combine(reduce, a.members(), b.members())); });
      if (leads && active) bins[bin[n]] = joined(reduce, bins[bin[n]], B(mine.members(), __popc(peers)));
      __syncwarp();
    }
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < targets; bin += kThreads) {
    B total = all[bin];
    for (int other = 1; other < kWarps; ++other) total = joined(reduce, total, all[other * targets + bin]);
    results[bin * gridDim.x + blockIdx.x] = total;
  }
}

template <class T, int kReduce>
__global__ void __launch_bounds__(cuda::kWarp)
    join_bins(const __grid_constant__ Params p, const Members<T> members, int blocks,
              const Bin<Wide<T>, kReduce>* results, const Targets<T> targets) {
  using B = Bin<Wide<T>, kReduce>;
  const int reduce = reduction_of<kReduce>(p);
  const int share = ceil_div(blocks, cuda::kWarp);
  B total(no_members<Wide<T>>(reduce));
#pragma unroll 8
  for (int block = threadIdx.x * share; block < min((threadIdx.x + 1) * share, blocks); ++block) {
    total = joined(reduce, total, results[blockIdx.x * blocks + block]);
  }
  if (!cuda::combine_peers(cuda::kAllLanes, total, [&](const B& a, const B& b) { return joined(reduce, a, b); }))
    return;
  const Three at = members.target_at(blockIdx.x);
  const Partial<Wide<T>> all[1] = {total.members()};
  targets.template store<true>(reduce, p, at, targets.template load_self<1>(p, at, total.count > 0), all, total.count);
}

template <class T, int kReduce>
void launch(const Context& context, const Problem& given) {
  using B = Bin<Wide<T>, kReduce>;
  const Params& p = given.params;
  const auto targets = static_cast<int>(target_count(&p));
  const Long count = p.entries * given.lanes();
  // A warp's stretch must repay the clearing and joining of its bins.
  constexpr Long kStep = kMembersPerThread * cuda::kWarp;
  const Long stretch = ceil_div(greater<Long>(ceil_div<Long>(count, kMostBlocks * kWarps), targets), kStep) * kStep;
  const auto blocks = static_cast<int>(ceil_div(count, stretch * kWarps));
  B* results = nullptr;
  cuda::Launcher launcher(context);
  run_staged(
      launcher, given, [&](Carver& carver) { results = carver.take<B>(Long{targets} * blocks); },
      [&](const Problem& problem) {
        const Members<T> members(context, problem);
        cuda::launch(context, fill_bins<T, kReduce>, {blocks, kThreads, kWarps * targets * sizeof(B)}, p, members,
                     targets, cuda::bits_for(targets), static_cast<int>(stretch), results);
        cuda::launch(context, join_bins<T, kReduce>, {targets, cuda::kWarp}, p, members, blocks, results,
                     Targets<T>(problem, 1));
      });
}

template <class Visit>
void with_bin_type(const Problem& problem, Visit&& visit) {
  with_type(problem.dtype, [&](auto element) {
    if (is_additive(problem.params.options.reduce)) return visit(element, std::integral_constant<int, kSum>{});
    visit(element, std::integral_constant<int, kAnyReduction>{});
  });
}

}  // namespace

bool bins_applies(const Problem& problem) {
  Long bytes = 0;
  with_bin_type(problem, [&](auto element, auto reduce) { bytes = sizeof(Bin<Wide<decltype(element)>, reduce()>); });
  return has_countable_members(problem) && kWarps * target_count(&problem.params) * bytes <= cuda::kSharedBytes;
}

void run_bins(const Context& context, const Problem& problem) {
  with_bin_type(problem, [&](auto element, auto reduce) { launch<decltype(element), reduce()>(context, problem); });
}

}  // namespace millpond::scatter
