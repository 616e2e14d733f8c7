// The gradient of src, and so also the gather, a vector at a time.
// Owner:      a thread owns the same vector of a few entries.
// Repeatable: nothing is summed.
// Cost:       with a plan, entries go in sorted order, so the rows of a group are read from memory once.
#include "runtime/cuda/launcher.cuh"
#include "scatter/cuda/targets.cuh"

namespace millpond::scatter {
namespace {

constexpr int kThreads = 128;
constexpr int kEntriesPerThread = 4;

template <class T>
struct Spread {
  const T* grad_out;
  const T* src;
  const T* out;
  T* grad_src;
  const void* index;
  const unsigned* plan;
  const unsigned* tallies;
  cuda::FaultFlag faults;
  cuda::Divider vectors, turns;
  int threads, step;
};

template <class T, int V>
__device__ Pack<T, V> additive_share(const Params& p, const Spread<T>& s, Three target) {
  using W = Wide<T>;
  const auto gradient = cuda::load_pack<V>(s.grad_out + offset_of(target, p.grad_out));
  if (p.options.reduce == kSum && as_wide(p.options.alpha, W{}) == 1) return gradient;
  const Outcome<W> group = {0, p.has_record != 0 ? s.tallies[target.row] : 0};
  const W scale = member_share<W>(kSum, p.options, 1, group, 0, 0);
  auto shares = cuda::widen_pack(gradient);
#pragma unroll
  for (int v = 0; v < V; ++v) shares[v] *= scale;
  return cuda::narrow_pack<T>(shares);
}

// Most members are not the extreme, and need neither the gradient nor the count of ties.
template <class T, int V>
__device__ Pack<T, V> extreme_share(const Params& p, const Spread<T>& s, Three target, Pack<T, V> own,
                                    Pack<T, V> best) {
  const auto members = cuda::widen_pack(own);
  const auto extremes = cuda::widen_pack(best);
  bool all_lose = true;
#pragma unroll
  for (int v = 0; v < V; ++v) all_lose &= members[v] < extremes[v] || members[v] > extremes[v];
  if (all_lose) return {};
  auto shares = cuda::widen_pack(cuda::load_pack<V>(s.grad_out + offset_of(target, p.grad_out)));
  const auto tallies = cuda::load_pack<V>(s.tallies + record_position(kMax, &p, target));
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const bool is_tie = members[v] == extremes[v];
    shares[v] = is_tie && tallies[v] < 4 ? shares[v] : tie_share(shares[v], {extremes[v], tallies[v]}, is_tie);
  }
  return cuda::narrow_pack<T>(shares);
}

template <class T, int V, bool kIsAdditive>
__global__ void __launch_bounds__(kThreads)
    select_rows(const __grid_constant__ Params p, const __grid_constant__ Spread<T> s) {
  cuda::await_turn();
  constexpr int N = kEntriesPerThread;
  int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= s.threads) return;
  const int inner = s.vectors.peel(number) * V;
  const int turn = s.turns.peel(number);
  // A thread's entries are `step` apart, so that each load of a warp is of neighbouring entries.
  const unsigned first = (turn & -s.step) * N + (turn & (s.step - 1));
  const auto position = [&](int n) { return first + n * s.step; };
  const auto exists = [&](int n) { return position(n) < p.entries; };

  unsigned keys[N];
  unsigned entries[N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    entries[n] = min(position(n), static_cast<unsigned>(p.entries) - 1);
    if (p.has_plan == 0) continue;
    keys[n] = s.plan[entries[n]];
    entries[n] = s.plan[p.entries + entries[n]];
  }
  if (p.has_plan == 0) read_keys(s.index, s.faults, p.keying, position, exists, keys);
  const auto target = [&](int n) { return Three{number, min(keys[n], static_cast<unsigned>(p.slots) - 1), inner}; };

  Pack<T, V> shares[N];
  if constexpr (kIsAdditive) {
#pragma unroll
    for (int n = 0; n < N; ++n) shares[n] = additive_share<T, V>(p, s, target(n));
  } else {
    Pack<T, V> best[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      shares[n] = cuda::load_pack<V>(s.src + offset_of({number, entries[n], inner}, p.src));
      best[n] = cuda::load_pack<V>(s.out + offset_of(target(n), p.out));
    }
#pragma unroll
    for (int n = 0; n < N; ++n) shares[n] = extreme_share(p, s, target(n), shares[n], best[n]);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (!exists(n)) continue;
    cuda::store_pack(s.grad_src + offset_of({number, entries[n], inner}, p.result),
                     keys[n] < p.slots ? shares[n] : Pack<T, V>{});
  }
}

template <class T, int V>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Long vectors = p.inner / V;
  int step = 1;
  while (step * vectors < cuda::kWarp) step *= 2;
  const Long turns = ceil_div<Long>(p.entries, kEntriesPerThread * step) * step;
  const Spread<T> s{problem.input<T>(kGradOut),
                    problem.input<T>(kSrc),
                    problem.input<T>(kOut),
                    problem.written<T>(),
                    problem.index,
                    problem.plan,
                    problem.tallies,
                    cuda::fault_flag(context),
                    cuda::Divider(vectors),
                    cuda::Divider(turns),
                    static_cast<int>(p.outer * turns * vectors),
                    step};
  cuda::launch(context, is_additive(p.options.reduce) ? select_rows<T, V, true> : select_rows<T, V, false>,
               cuda::grid_for(s.threads, kThreads), p, s);
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  const Long threads = problem.lanes() * (p.entries / kEntriesPerThread + cuda::kWarp + 1);
  return is_float(problem.dtype) && (is_additive(p.options.reduce) || shares_ties(p.options.reduce)) && p.slots > 0 &&
         threads / (rows_are_vectors(problem) ? 2 : 1) < kMaxInt - kThreads;
}

void run(const Context& context, const Problem& given) {
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, [&](const Problem& problem) {
    with_float_rows(problem, [&](auto element, auto lanes) { launch<decltype(element), lanes()>(context, problem); });
  });
}

}  // namespace

const Kernel<Problem> kSelectRows = {"select_rows", applies, run};

}  // namespace millpond::scatter
