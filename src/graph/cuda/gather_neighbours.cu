// Sums and extremes over the edges of each node, a vector at a time. Work is shared out by edges, so degrees do not
// matter: a block takes a tile of the sorted edges, and each team of its threads an equal stretch of that.
//
//     owners      3 3 3 4 | 4 4 4 4 | 4 4 6 7 || 7 7 7 8 | ...      | ends a stretch, and || a tile
//
// Node 4 belongs to the first team, which adds the leads of the next two. Node 7 is left in pieces, one for each tile,
// and a second launch joins those. That also clears node 5.
// Owner:      a thread owns one vector of each node that begins in its stretch.
// Repeatable: the sort is stable, and the pieces of a node depend on the shape alone and are joined in order.
// Cost:       a row is read for each edge, in no order. So the columns go in slices, each of which the L2 cache holds
//             for all nodes; the sorted edges are read again for every slice.
#include "graph/cuda/terms.cuh"
#include "runtime/cuda/peers.cuh"
#include "runtime/cuda/slices.cuh"

namespace millpond::graph {
namespace {

constexpr int kThreads = 128;
constexpr int kMostInTile = 1024;
constexpr int kLeastStretchBits = 3, kMostStretchBits = 6;
// Between the stretches in shared memory, so that the teams of a warp read from different banks.
constexpr int kGap = 4;
constexpr int kNodesPerThread = 8;

struct Tiling {
  cuda::Divider per_slice;  // A team has a thread for each vector of a slice.
  cuda::Divider per_head, vectors;
  cuda::Divider tile, tiles;
  int teams, stretch_bits;
};

template <class T, bool kCompares>
struct Results {
  T* values;
  unsigned* ties;
  // For each tile and vector: the piece of a node that began earlier, and that of one that begins here and goes on.
  Totals<T, kCompares>*leads, *tails;
  bool are_vectors;  // Every row of them is whole and aligned ones.

  __device__ void store(const Params& p, const Lanes<T>& lanes, unsigned node,
                        const Totals<T, kCompares>& totals) const {
    const Long at = node_offset(&p, 0, lanes.column) + Long{node} * static_cast<unsigned>(p.heads * p.depth);
    const auto put = [&](auto* first, const auto& pack) {
      are_vectors ? cuda::store_pack(first, pack) : lanes.store_each(first, pack);
    };
    put(values + at, cuda::narrow_pack<T>(totals.values));
    if constexpr (kCompares) {
      if (p.has_ties != 0) put(ties + at, totals.tallies);
    }
  }

  __device__ void write(const Params& p, const Lanes<T>& lanes, unsigned node, Totals<T, kCompares> totals) const {
    if (kCompares || divides_the_total(&p)) {
#pragma unroll
      for (Wide<T>& value : totals.values.lane)
        value = kCompares ? value * sign_of_extremes<T>(p) : scatter::mean_of(value, totals.tallies[0]);
    }
    store(p, lanes, node, totals);
  }
};

template <class T>
__device__ Lanes<T> lanes_of(const Params& p, const Tiling& tiling, int vector) {
  const int within_head = tiling.per_head.peel(vector);
  return {p, vector, within_head, tiling.per_head.divisor};
}

// A tile's edges in shared memory. Those past the last are as bad ones: their owner is `slots`.
template <class T, Terms kTerms>
struct Tile {
  using Own = Term<T, kTerms>;
  static constexpr int kPlaces = kMostInTile + kGap * kThreads;
  alignas(16) unsigned owners[kPlaces], neighbours[kPlaces];
  alignas(16) unsigned numbers[Own::kNeedsNumber ? kPlaces : 4];
  alignas(16) Wide<T> scales[Own::kHasScale ? kPlaces : 4];
  Totals<T, Own::kCompares> leads[kThreads];

  __device__ void load(const Params& p, const VectorInputs<T>& in, const Tiling& tiling, int first) {
    constexpr int N = 4;
    for (int begin = threadIdx.x; begin < tiling.tile.divisor; begin += N * kThreads) {
      unsigned owner[N], neighbour[N], number[N];
      Wide<T> scale[N];
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const int position = first + min(begin + n * kThreads, tiling.tile.divisor - 1);
        const int at = min(position, static_cast<int>(p.entries) - 1);
        owner[n] = position == at ? in.sorted[at] : p.slots;
        neighbour[n] = in.sorted[neighbours_begin(&p) + at];
        number[n] = in.sorted[numbers_begin(&p) + at];
      }
#pragma unroll
      for (int n = 0; n < N; ++n) scale[n] = Own::scale_of(p, in, number[n], neighbour[n]);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const int edge = begin + n * kThreads;
        if (edge >= tiling.tile.divisor) break;
        const int place = edge + (edge >> tiling.stretch_bits) * kGap;
        owners[place] = owner[n];
        neighbours[place] = neighbour[n];
        if constexpr (Own::kNeedsNumber) numbers[place] = number[n];
        if constexpr (Own::kHasScale) scales[place] = scale[n];
      }
    }
    __syncthreads();
  }
};

template <class T, Terms kTerms>
__global__ void __launch_bounds__(kThreads)
    gather_neighbours(const __grid_constant__ Params p, const __grid_constant__ VectorInputs<T> in,
                      const __grid_constant__ Tiling tiling, const Results<T, kTerms == Terms::kExtremes> results) {
  cuda::await_turn();
  using Own = Term<T, kTerms>;
  using Sum = Totals<T, Own::kCompares>;
  constexpr int N = Own::kInFlight;
  constexpr unsigned kNobody = ~0u;
  __shared__ Tile<T, kTerms> tile;

  int slice = blockIdx.x;
  const int tile_number = tiling.tiles.peel(slice);
  const int first = tile_number * tiling.tile.divisor;
  const unsigned owner_before = first > 0 ? in.sorted[first - 1] : kNobody;
  const unsigned owner_after =
      first + tiling.tile.divisor < p.entries ? in.sorted[first + tiling.tile.divisor] : kNobody;
  tile.load(p, in, tiling, first);

  int team = threadIdx.x;
  const int vector = slice * tiling.per_slice.divisor + tiling.per_slice.peel(team);
  const bool is_at_work = team < tiling.teams && vector < tiling.vectors.divisor;
  const Lanes<T> lanes = lanes_of<T>(p, tiling, vector);
  const int pitch = (1 << tiling.stretch_bits) + kGap;
  const int begin = is_at_work ? team * pitch : 0;
  const int end = is_at_work ? begin + pitch - kGap : 0;
  const unsigned led_node = begin > 0 ? tile.owners[begin - kGap - 1] : kNobody;
  const Long piece = Long{tile_number} * tiling.vectors.divisor + vector;

  unsigned node = tile.owners[begin];
  Sum totals = Sum::none();
  const auto finish_node = [&] {
    if (node == led_node) return void(tile.leads[threadIdx.x] = totals);
    if (node == owner_before) return void(results.leads[piece] = totals);
    if (node < p.slots) results.write(p, lanes, node, totals);
  };
  for (int at = begin; at < end; at += N) {
    const auto owners = cuda::load_pack<N>(tile.owners + at);
    const auto neighbours = cuda::load_pack<N>(tile.neighbours + at);
    const auto numbers = Own::kNeedsNumber ? cuda::load_pack<N>(tile.numbers + at) : Pack<unsigned, N>{};
    Own terms[N];
#pragma unroll
    for (int n = 0; n < N; ++n) terms[n].fetch(p, in, lanes, numbers[n], owners[n], neighbours[n]);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (owners[n] != node) {
        finish_node();
        node = owners[n];
        totals = Sum::none();
      }
      terms[n].add_to(totals, p, Own::kHasScale ? tile.scales[at + n] : 1);
    }
  }

  if (node == led_node) tile.leads[threadIdx.x] = totals;
  __syncthreads();
  if (!is_at_work || node == led_node || node >= p.slots) return;
  for (int later = team + 1; later < tiling.teams && tile.owners[later * pitch] == node; ++later)
    totals.join(tile.leads[threadIdx.x + (later - team) * tiling.per_slice.divisor]);
  if (node == owner_after && node != owner_before) return void(results.tails[piece] = totals);
  finish_node();
}

template <class T, bool kCompares>
__global__ void __launch_bounds__(kThreads)
    join_pieces(const __grid_constant__ Params p, const unsigned* starts, const __grid_constant__ Tiling tiling,
                const Results<T, kCompares> results) {
  cuda::await_turn();
  int group = cuda::global_thread();
  const int vector = tiling.vectors.peel(group);
  const Long first = Long{group} * kNodesPerThread;
  const Lanes<T> lanes = lanes_of<T>(p, tiling, vector);
  const auto piece = [&](int tile) { return Long{tile} * tiling.vectors.divisor + vector; };
  for (Long node = first; node < lesser(first + kNodesPerThread, p.slots); ++node) {
    const unsigned begin = starts[node], end = starts[node + 1];
    if (begin == end) {
      results.store(p, lanes, node, {});
      continue;
    }
    const int first_tile = tiling.tile.quotient(begin), last_tile = tiling.tile.quotient(end - 1);
    if (first_tile == last_tile) continue;
    Totals<T, kCompares> totals = results.tails[piece(first_tile)];
#pragma unroll 8
    for (int tile = first_tile + 1; tile <= last_tile; ++tile) totals.join(results.leads[piece(tile)]);
    results.write(p, lanes, node, totals);
  }
}

Tiling tiling_for(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Long vectors = p.heads * vectors_per_head(problem);
  // Weights as long as the rows are most of what is read, and come fastest whole.
  const Long fitting =
      p.weighs_columns != 0 ? vectors : cuda::vectors_per_slice(context, problem.neighbours, vectors, p.entries);
  const Long per_slice = fitting <= cuda::kWarp ? fitting : evenly<Long>(vectors, cuda::kWarp);
  const int teams = kThreads / static_cast<int>(per_slice);
  // Shorter stretches give a small graph more threads.
  int bits = kMostStretchBits;
  while (bits > kLeastStretchBits &&
         (teams << bits > kMostInTile || p.entries * vectors >> bits < 2 * cuda::kBusyThreads))
    --bits;
  using cuda::Divider;
  return {Divider(per_slice),
          Divider(vectors_per_head(problem)),
          Divider(vectors),
          Divider(teams << bits),
          Divider(ceil_div<Long>(p.entries, teams << bits)),
          teams,
          bits};
}

template <class T, bool kCompares>
void launch(const Context& context, const Problem& problem,
            void (*gather)(Params, VectorInputs<T>, Tiling, Results<T, kCompares>)) {
  const Params& p = problem.params;
  const Tiling tiling = tiling_for(context, problem);
  const Long tiles = ceil_div<Long>(p.entries, tiling.tile.divisor);
  const Long vectors = tiling.vectors.divisor;
  Results<T, kCompares> results{nullptr, problem.ties};
  const auto carve = [&](Carver& carver) {
    results.leads = carver.take<Totals<T, kCompares>>(tiles * vectors);
    results.tails = carver.take<Totals<T, kCompares>>(tiles * vectors);
  };
  run_with_padded_rows<T>(context, problem, carve, [&](const VectorInputs<T>& in, T* result) {
    results.values = result;
    results.are_vectors = p.depth % cuda::kVectorLength<T> == 0 && cuda::is_aligned(result, cuda::kVectorBytes) &&
                          cuda::is_aligned(problem.ties, cuda::kVectorBytes);
    const Long slices = ceil_div<Long>(vectors, tiling.per_slice.divisor);
    cuda::launch(context, gather, {tiles * slices, kThreads}, p, in, tiling, results);
    cuda::launch(context, join_pieces<T, kCompares>,
                 cuda::grid_for(ceil_div<Long>(p.slots, kNodesPerThread) * vectors, kThreads), p,
                 in.sorted + starts_begin(&p), tiling, results);
  });
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return problem.to != kEdges && problem.neighbours > 0 && problem.columns() < 1 << 26 &&
         (p.slots / kNodesPerThread + 1) * p.heads * vectors_per_head(problem) < kMaxInt - kThreads;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    switch (terms_of(problem)) {
      case Terms::kPlain: return launch(context, problem, gather_neighbours<T, Terms::kPlain>);
      case Terms::kScaled: return launch(context, problem, gather_neighbours<T, Terms::kScaled>);
      case Terms::kByHead: return launch(context, problem, gather_neighbours<T, Terms::kByHead>);
      case Terms::kByColumn: return launch(context, problem, gather_neighbours<T, Terms::kByColumn>);
      case Terms::kExtremes: return launch(context, problem, gather_neighbours<T, Terms::kExtremes>);
      case Terms::kTied: return launch(context, problem, gather_neighbours<T, Terms::kTied>);
    }
  });
}

}  // namespace

const Kernel<Problem> kGatherNeighbours = {"gather_neighbours", applies, run};

}  // namespace millpond::graph
