// Sums and extremes over the edges of each node, a vector at a time. The scheme is that of portable/products.h.
// Owner:      a thread owns one vector of one node, or of one chunk that lies within a single node's edges.
// Repeatable: the sort is stable, and each owner combines its edges in sorted order.
// Cost:       a row is read for each edge, in no order. So the columns go in slices, each of which the L2 cache holds
//             for all nodes; the sorted edges are read again for every slice.
#include "graph/cuda/rows.cuh"
#include "runtime/cuda/slices.cuh"

namespace millpond::graph {
namespace {

constexpr int kChunkBits = 6;
// Small, as a block lives until its longest group is done.
constexpr int kThreads = 64;

enum class Terms {
  kPlain,     // The neighbour's row.
  kScaled,    // That times one number.
  kWeighted,  // That times a number for each column.
  kExtremes,  // The same, compared and not summed.
  kTied,      // The same, where the edge's message was an extreme.
};

template <class T>
struct Totals {
  WideVector<T> values;
  Pack<unsigned, cuda::kVectorLength<T>> ties;
};

template <class T>
struct Job {
  VectorInputs<T> in;
  T* result;
  unsigned* ties;
  WideVector<T>* chunk_values;
  decltype(Totals<T>::ties)* chunk_ties;
  cuda::Divider per_slice, owners, per_head;
  int threads;
};

template <Terms kTerms, class T>
__device__ void join(const Params& p, Totals<T>& totals, int v, Wide<T> value, unsigned ties) {
  const auto joined = scatter::combine<Wide<T>>(kTerms == Terms::kExtremes ? p.reduce : scatter::kSum,
                                       {totals.values[v], 0, totals.ties[v]}, {value, 0, ties});
  totals.values[v] = joined.value;
  totals.ties[v] = joined.tally;
}

template <Terms kTerms, class T>
__device__ void add_edges(const Params& p, const VectorInputs<T>& in, const Lanes<T>& lanes, unsigned begin, unsigned end,
                          Totals<T>& totals) {
  constexpr int V = cuda::kVectorLength<T>;
  constexpr bool kByColumn = kTerms == Terms::kWeighted || kTerms == Terms::kExtremes;
  constexpr int kRowsInFlight = kByColumn ? 4 : 8;
  const unsigned* neighbours = in.sorted + neighbours_begin(&p);
  const unsigned* numbers = in.sorted + numbers_begin(&p);
  for (unsigned at = begin; at < end; at += kRowsInFlight) {
    unsigned nodes[kRowsInFlight];
    unsigned edges[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      nodes[r] = neighbours[min(at + r, end - 1)];
      edges[r] = kTerms != Terms::kPlain && p.has_weight != 0 ? numbers[min(at + r, end - 1)] : 0;
    }
    Vector<T> rows[kRowsInFlight];
    Vector<T> weights[kRowsInFlight];
    Wide<T> scales[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      rows[r] = lanes.load_row(in.at_neighbours, nodes[r]);
      if constexpr (kByColumn) weights[r] = lanes.load_weights(p, p.has_weight, in.at_edges, p.at_edges, edges[r]);
      scales[r] = kTerms == Terms::kScaled && p.has_weight != 0
                      ? widen(in.at_edges[edges[r] * p.at_edges.edge + lanes.column.head * p.at_edges.weight])
                      : 1;
    }
    if (kTerms != Terms::kPlain && divides_each_term(&p)) {
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) scales[r] /= edges_into(in.target_starts, nodes[r]);
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (r > 0 && at + r >= end) continue;
      const auto values = cuda::widen_pack(rows[r]);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if constexpr (kTerms == Terms::kExtremes) {
          join<kTerms>(p, totals, v, message_of<T>(values[v], widen(weights[r][v])), 1);
        } else {
          totals.values[v] = fma(values[v], kByColumn ? scales[r] * widen(weights[r][v]) : scales[r], totals.values[v]);
        }
      }
    }
  }
}

template <class T>
__device__ void add_tied_edges(const Params& p, const VectorInputs<T>& in, const Lanes<T>& lanes, unsigned begin,
                               unsigned end, Totals<T>& totals) {
#pragma unroll 2
  for (unsigned at = begin; at < end; ++at) {
    const unsigned neighbour = in.sorted[neighbours_begin(&p) + at];
    const Edge edge = edge_between(&p, in.sorted[numbers_begin(&p) + at], in.sorted[begin], neighbour);
    cuda::add_to(totals.values, lanes.shares_if_tied(p, in, edge, [&] {
      return wide_product(lanes.load_row(in.at_neighbours, neighbour), lanes.load_weights(p, p.has_weight, in.at_edges, p.at_edges, edge.number));
    }));
  }
}

template <class T, Terms kTerms>
__global__ void __launch_bounds__(kThreads)
    node_vectors(const __grid_constant__ Params p, const __grid_constant__ Job<T> job) {
  constexpr int V = cuda::kVectorLength<T>;
  constexpr bool kCompares = kTerms == Terms::kExtremes;
  int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= job.threads) return;
  const int within_slice = job.per_slice.peel(number);
  const int owner = job.owners.peel(number);
  int head = number * job.per_slice.divisor + within_slice;
  const int within_head = job.per_head.peel(head);
  if (head >= p.heads) return;
  const Lanes<T> lanes(p, head, within_head, job.per_head.divisor);
  const Range<Long> members = members_of(job.in.sorted, &p, owner);
  const auto end = static_cast<unsigned>(members.end);
  const auto count = static_cast<unsigned>(end - members.begin);
  if (p.level > 0 && count == 0) return;
  const auto chunk_at = [&](int level, unsigned chunk) {
    return (scatter::first_chunk_at(&p, level) + chunk) * lanes.vectors + lanes.vector;
  };

  Totals<T> totals{};
#pragma unroll
  for (int v = 0; v < V; ++v) totals.values[v] = scatter::no_members<Wide<T>>(kCompares ? p.reduce : scatter::kSum).value;
  for (unsigned at = end - count; at < end;) {
    const scatter::Stretch stretch = scatter::next_stretch(at, end, p.level == 0 ? p.levels : p.level - 1, kChunkBits);
    if (stretch.level > 0) {
      Long chunk = chunk_at(stretch.level, stretch.first);
#pragma unroll 4
      for (unsigned left = stretch.count; left > 0; --left, chunk += lanes.vectors) {
        const Totals<T> later = {job.chunk_values[chunk], kCompares ? job.chunk_ties[chunk] : totals.ties};
#pragma unroll
        for (int v = 0; v < V; ++v) join<kTerms>(p, totals, v, later.values[v], later.ties[v]);
      }
    } else if constexpr (kTerms == Terms::kTied) {
      add_tied_edges(p, job.in, lanes, at, at + stretch.count, totals);
    } else {
      add_edges<kTerms>(p, job.in, lanes, at, at + stretch.count, totals);
    }
    at += stretch.count << (stretch.level * kChunkBits);
  }

  if (p.level > 0) {
    job.chunk_values[chunk_at(p.level, owner)] = totals.values;
    if (kCompares) job.chunk_ties[chunk_at(p.level, owner)] = totals.ties;
    return;
  }
#pragma unroll
  for (int v = 0; v < V; ++v) totals.values[v] = conclude(&p, totals.values[v], count);
  const Long at = node_offset(&p, owner, lanes.column);
  lanes.store(job.result + at, cuda::narrow_pack<T>(totals.values));
  if (kCompares && p.has_ties != 0) lanes.store(job.ties + at, totals.ties);
}

template <class T>
auto kernel_for(const Problem& problem) {
  const Params& p = problem.params;
  if (p.finds_extremes != 0) return node_vectors<T, Terms::kExtremes>;
  if (problem.shares_by_ties()) return node_vectors<T, Terms::kTied>;
  if (p.has_weight != 0 && p.weighs_columns != 0) return node_vectors<T, Terms::kWeighted>;
  return p.has_weight != 0 || divides_each_term(&p) ? node_vectors<T, Terms::kScaled> : node_vectors<T, Terms::kPlain>;
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  Params p = problem.params;
  const Long vectors = p.heads * vectors_per_head(problem);
  const Long partials = scatter::plan_chunks(&p, kChunkBits) * vectors;
  // Weights as long as the rows are most of what is read, and come fastest whole.
  const Long per_slice = p.weighs_columns != 0 ? vectors : cuda::vectors_per_slice(context, problem.neighbours, vectors, p.entries);
  Job<T> job{};
  const auto carve = [&](Carver& carver) {
    job.chunk_values = carver.take<WideVector<T>>(partials);
    job.chunk_ties = carver.take<decltype(Totals<T>::ties)>(p.finds_extremes != 0 ? partials : 0);
  };
  run_with_padded_rows<T>(context, problem, carve, [&](const VectorInputs<T>& in, T* result) {
    job.in = in;
    job.result = result;
    job.ties = problem.ties;
    job.per_slice = cuda::Divider(per_slice);
    job.per_head = cuda::Divider(vectors_per_head(problem));
    for_each_level(p, [&](Long owners) {
      job.owners = cuda::Divider(owners);
      job.threads = static_cast<int>(owners * per_slice * ceil_div(vectors, per_slice));
      cuda::launch(context, kernel_for<T>(problem), cuda::grid_for(job.threads, kThreads), p, job);
    });
  });
}

}  // namespace

bool node_vectors_applies(const Problem& problem) {
  const Params& p = problem.params;
  const Long owners = greater<Long>(greater(p.slots, p.entries >> kChunkBits), cuda::kVectorBytes);
  return problem.to != kEdges && p.heads * vectors_per_head(problem) < kMaxInt / 2 / owners;
}

void run_node_vectors(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace millpond::graph
