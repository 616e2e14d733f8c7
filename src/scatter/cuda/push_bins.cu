// Scatter reductions into a few targets, as in a histogram or a batch of them, without a sort.
// Owner:      a warp owns a stretch of src and a copy of its targets in shared memory; then a few threads own each
//             target.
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
constexpr int kBusyBlocks = 256, kMostBlocks = 1536;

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

// Each batch has `blocks` blocks.
struct Batches {
  int members, targets, target_bits;
  int stretch;  // A warp's members.
  cuda::Divider blocks;
};

template <class T, int kReduce>
__global__ void __launch_bounds__(kThreads)
    push_bins(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, const Batches batches,
              Bin<Wide<T>, kReduce>* results) {
  cuda::await_turn();
  using B = Bin<Wide<T>, kReduce>;
  constexpr int N = kMembersPerThread;
  const int reduce = reduction_of<kReduce>(p);
  const int warp = threadIdx.x / cuda::kWarp;
  const int targets = batches.targets;
  int batch = blockIdx.x;
  const int block = batches.blocks.peel(batch);
  B* all = cuda::pinned(cuda::dynamic_shared<B>());
  B* bins = all + warp * targets;
  for (int bin = cuda::lane_number(); bin < targets; bin += cuda::kWarp) bins[bin] = B(no_members<Wide<T>>(reduce));
  __syncwarp();

  const int begin = batch * batches.members + (block * kWarps + warp) * batches.stretch;
  const int end = min(begin + batches.stretch, (batch + 1) * batches.members);
  for (int first = begin; first < end; first += N * cuda::kWarp) {
    T values[N];
    unsigned bin[N];
    unsigned entries[N];
    members.read(first + cuda::lane_number(), cuda::kWarp, end, values, bin, entries);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const bool active = bin[n] != kNoTarget;
      const unsigned peers = cuda::peers_of(bin[n] -= batch * targets, batches.target_bits, active);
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
    results[(batch * targets + bin) * batches.blocks.divisor + block] = total;
  }
}

// 2^team_bits threads join the blocks' results for one target.
template <class T, int kReduce>
__global__ void __launch_bounds__(kThreads)
    join_bins(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, int blocks, int team_bits,
              const Bin<Wide<T>, kReduce>* results, const Targets<T> targets) {
  cuda::await_turn();
  using B = Bin<Wide<T>, kReduce>;
  const int reduce = reduction_of<kReduce>(p);
  const Long target = cuda::global_thread() >> team_bits;
  const int member = threadIdx.x & ((1 << team_bits) - 1);
  const int share = target < target_count(&p) ? ((blocks - 1) >> team_bits) + 1 : 0;
  B total(no_members<Wide<T>>(reduce));
#pragma unroll 8
  for (int block = member * share; block < min((member + 1) * share, blocks); ++block)
    total = joined(reduce, total, results[target * blocks + block]);
  const unsigned team = cuda::kAllLanes >> (cuda::kWarp - (1 << team_bits)) << (cuda::lane_number() - member);
  if (cuda::combine_peers(team, total, [&](const B& a, const B& b) { return joined(reduce, a, b); }) && share > 0)
    conclude_target(reduce, p, members, targets, target, total.members(), total.count);
}

template <class T, int kReduce>
void launch(const Context& context, const Problem& given) {
  using B = Bin<Wide<T>, kReduce>;
  const Params& p = given.params;
  const Long count = independent_batches(p);
  const Long targets = target_count(&p) / count;
  const Long members = p.entries * given.lanes() / count;
  // A warp's stretch must repay the clearing and joining of its bins, unless most of the GPU would be idle.
  constexpr Long kStep = kMembersPerThread * cuda::kWarp;
  const Long busy_blocks = lesser(members / (kWarps * 2 * kStep), kBusyBlocks / count);
  const Long blocks = clamped<Long>(greater(members / (kWarps * greater(targets, kStep)), busy_blocks), 1,
                                    greater<Long>(kMostBlocks / count, 1));
  const Batches batches{static_cast<int>(members), static_cast<int>(targets), cuda::bits_for(targets),
                        static_cast<int>(ceil_div(members, blocks * kWarps * cuda::kWarp) * cuda::kWarp),
                        cuda::Divider(blocks)};
  const int team_bits = lesser(cuda::bits_for(ceil_div<Long>(blocks, 4)), 5);
  B* results = nullptr;
  cuda::Launcher launcher(context);
  run_with_stand_ins(
      launcher, given, [&](Carver& carver) { results = carver.take<B>(target_count(&p) * blocks); },
      [&](const Problem& problem) {
        const Members<T> all(context, problem);
        cuda::launch(context, push_bins<T, kReduce>, {count * blocks, kThreads, kWarps * targets * sizeof(B)}, p, all,
                     batches, results);
        cuda::launch(context, join_bins<T, kReduce>, cuda::grid_for(target_count(&p) << team_bits, kThreads), p, all,
                     static_cast<int>(blocks), team_bits, results, Targets<T>(problem, 1));
      });
}

template <class Visit>
void with_bin_type(const Problem& problem, Visit&& visit) {
  with_type(problem.dtype, [&](auto element) {
    if (is_additive(problem.params.options.reduce)) return visit(element, std::integral_constant<int, kSum>{});
    visit(element, std::integral_constant<int, kAnyReduction>{});
  });
}

bool applies(const Problem& problem) {
  Long bytes = 0;
  with_bin_type(problem, [&](auto element, auto reduce) { bytes = sizeof(Bin<Wide<decltype(element)>, reduce()>); });
  return has_countable_members(problem) &&
         kWarps * target_count(&problem.params) / independent_batches(problem.params) * bytes <= cuda::kSharedBytes;
}

void run(const Context& context, const Problem& problem) {
  with_bin_type(problem, [&](auto element, auto reduce) { launch<decltype(element), reduce()>(context, problem); });
}

}  // namespace

const Kernel<Problem> kPushBins = {"push_bins", applies, run};

}  // namespace millpond::scatter
