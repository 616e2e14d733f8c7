// The products of the rows at both ends of each edge, a vector at a time.
// Owner:      a few lanes of a warp own one head of a few edges, or a thread owns one vector if nothing is summed.
// Repeatable: each lane sums its vectors in order, and the lanes are added as a tree.
// Cost:       edges go in the order of their targets, so only the sources' rows are sought.
#include "graph/cuda/rows.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::graph {
namespace {

constexpr int kThreads = 128;
constexpr int kEdgesPerThread = 4;

template <class T>
struct Job {
  VectorInputs<T> in;
  T* result;
  int per_head, team_bits;  // A team is the lanes that share a sum.
  cuda::Divider teams;      // For one edge.
  int turns;                // Each of kEdgesPerThread edges.
};

template <class T, bool kIsTied>
__global__ void __launch_bounds__(kThreads)
    gather_edge_ends(const __grid_constant__ Params p, const __grid_constant__ Job<T> job) {
  cuda::await_turn();
  constexpr int V = cuda::kVectorLength<T>;
  constexpr int N = kEdgesPerThread;
  const VectorInputs<T>& in = job.in;
  const int team_size = 1 << job.team_bits;
  const int lane = threadIdx.x & (team_size - 1);
  int turn = cuda::global_thread() >> job.team_bits;
  const int team = job.teams.peel(turn);

  Edge edges[N];
  bool exists[N];
  unsigned counts[N];  // 0 for a bad edge.
#pragma unroll
  for (int n = 0; n < N; ++n) {
    exists[n] = turn < job.turns && turn * N + n < p.entries;
    const int at = exists[n] ? turn * N + n : 0;
    const bool is_good = in.sorted[at] < p.slots;
    edges[n] = {in.sorted[numbers_begin(&p) + at], in.sorted[neighbours_begin(&p) + at], is_good ? in.sorted[at] : 0};
    counts[n] = is_good && p.reduce == scatter::kMean ? edges_into(in.target_starts, edges[n].target) : is_good;
  }
  const auto multiply = [&](const Lanes<T>& lanes, WideVector<T>(&products)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      products[n] = wide_product(lanes.load_row(in.at_neighbours, edges[n].source),
                                 lanes.load_row(in.at_owners, edges[n].target));
      if constexpr (kIsTied) {
        TiedEdge<T> tied;
        tied.fetch(p, in, lanes, edges[n]);
        products[n] = tied.shares_of(p, products[n]);
      }
    }
  };
  WideVector<T> products[N];

  if (p.weighs_columns != 0) {
    const Lanes<T> lanes(p, 0, team, job.per_head);
    multiply(lanes, products);
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int v = 0; v < V; ++v) products[n][v] = conclude(&p, products[n][v], counts[n]);
      if (exists[n]) {
        lanes.store(job.result + weight_offset(&p, p.at_edges, edges[n].number, lanes.column),
                    cuda::narrow_pack<T>(products[n]), p.at_edges.weight);
      }
    }
    return;
  }

  Wide<T> sums[N] = {};
  for (int within = lane; within < job.per_head; within += team_size) {
    multiply(Lanes<T>(p, team, within, job.per_head), products);
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int v = 0; v < V; ++v) sums[n] += products[n][v];
    }
  }
  for (int distance = 1; distance < team_size; distance *= 2) {
#pragma unroll
    for (int n = 0; n < N; ++n) sums[n] += __shfl_xor_sync(cuda::kAllLanes, sums[n], distance);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (lane == 0 && exists[n])
      job.result[weight_offset(&p, p.at_edges, edges[n].number, {team, 0})] =
          narrow<T>(conclude(&p, sums[n], counts[n]));
  }
}

// Eight lanes read a whole cache line, and more would spend longer on adding up.
int team_bits_for(const Problem& problem) {
  return problem.params.weighs_columns != 0 ? 0 : lesser(cuda::bits_for(vectors_per_head(problem)), 3);
}

Long teams_for(const Problem& problem) {
  return problem.params.weighs_columns != 0 ? vectors_per_head(problem) : problem.params.heads;
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Long turns = ceil_div<Long>(problem.params.entries, kEdgesPerThread);
  run_with_padded_rows<T>(
      context, problem, [](Carver& /*carver*/) {},
      [&](const VectorInputs<T>& in, T* result) {
        const Job<T> job{in,
                         result,
                         static_cast<int>(vectors_per_head(problem)),
                         team_bits_for(problem),
                         cuda::Divider(teams_for(problem)),
                         static_cast<int>(turns)};
        cuda::launch(context, problem.shares_by_ties() ? gather_edge_ends<T, true> : gather_edge_ends<T, false>,
                     cuda::grid_for(turns * teams_for(problem) << job.team_bits, kThreads), problem.params, job);
      });
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return problem.to == kEdges && p.slots > 0 && problem.neighbours > 0 && p.depth > 0 && problem.columns() < 1 << 26 &&
         teams_for(problem) * (p.entries / kEdgesPerThread + 1) < kMaxInt - kThreads;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kGatherEdgeEnds = {"gather_edge_ends", applies, run};

}  // namespace millpond::graph
