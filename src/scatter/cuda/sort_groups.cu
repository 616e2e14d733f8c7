// Scatter reductions over sorted entries, a vector at a time. The scheme is that of portable/forward.h.
// Owner:      a thread owns one vector of one target, or of one chunk that lies within a single group.
// Repeatable: the sort is stable, and each owner combines its members in sorted order.
// Cost:       the sort, and then each row of src is read once, with several rows in flight per thread.
#include "runtime/cuda/launcher.cuh"
#include "scatter/cuda/targets.cuh"
#include "scatter/launches.h"

namespace millpond::scatter {

extern template void sort_entries(cuda::Launcher&, const Problem&, const SortJob&, unsigned*);  // portable.cu

namespace {

// Small, as a block lives until its longest group is done.
constexpr int kThreads = 64;

// The fields of Partial, each in an array of its own. Those that a reduction does not use are null.
template <class W>
struct ChunkArrays {
  W* values;
  W* factors;
  unsigned* tallies;
};

template <class T>
struct Sorted {
  const T* src;
  const unsigned* keys;
  const unsigned* order;
  const unsigned* starts;
  ChunkArrays<Wide<T>> chunks;
  cuda::Divider vectors, owners;
  int threads;
};

// Short chunks make up for having few owners, each of which would have many members to wait for.
int chunk_bits_for(const Problem& problem) {
  const Params& p = problem.params;
  const Long vectors = ceil_div<Long>(problem.lanes() * size_of(problem.dtype), cuda::kVectorBytes);
  return p.entries * vectors <= 32 * cuda::kBusyThreads && p.entries >= 24 * p.slots ? 4 : 6;
}

// A copy moves the empty slots faster than their owners would, most of all if the rows are not vectors.
SortedEntries share_out(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_mostly_empty = p.slots > (rows_are_vectors(problem) ? 16 : 3) * p.entries;
  return {problem, chunk_bits_for(problem), skips_empty_slots(p) || is_mostly_empty};
}

constexpr bool uses_factor(int reduce) { return reduce == kProd || reduce == kLogSumExp; }

template <class T, int V, bool kAdjacent, int kReduce>
__device__ void add_members(const Params& p, const Sorted<T>& sorted, Three lane, Columns<V, kAdjacent> columns,
                            Stretch stretch, Partial<Wide<T>> (&total)[V]) {
  constexpr int kRowsInFlight = kReduce == kAnyReduction ? 2 : kAdjacent ? 8 : 4;
  const T* column = sorted.src + offset_of({lane.outer, 0, lane.inner}, p.src);
  const unsigned end = stretch.first + stretch.count;
  for (unsigned at = stretch.first; at < end; at += kRowsInFlight) {
    unsigned entries[kRowsInFlight];
    Pack<T, V> rows[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) entries[r] = sorted.order[min(at + r, end - 1)];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) rows[r] = columns.load(column + entries[r] * p.src.row, p.src.inner);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (r > 0 && at + r >= end) continue;
      const auto members = cuda::widen_pack(rows[r]);
#pragma unroll
      for (int v = 0; v < V; ++v) add_member<kReduce>(p, total[v], members[v], entries[r]);
    }
  }
}

template <class T, int V, bool kAdjacent, int kReduce, bool kRecords>
__device__ void add_chunks(const Params& p, const Sorted<T>& sorted, Three lane, Columns<V, kAdjacent> columns,
                           Stretch stretch, Partial<Wide<T>> (&total)[V]) {
  const int reduce = reduction_of<kReduce>(p);
  Long at = chunk_position(&p, first_chunk_at(&p, stretch.level) + stretch.first, lane);
#pragma unroll(kReduce == kSum ? 4 : 2)
  for (unsigned left = stretch.count; left > 0; --left, at += p.outer * p.inner) {
    const auto values = columns.load(sorted.chunks.values + at);
    const auto factors = uses_factor(reduce) ? columns.load(sorted.chunks.factors + at) : Pack<Wide<T>, V>{};
    const auto tallies =
        kRecords && !is_additive(reduce) ? columns.load(sorted.chunks.tallies + at) : Pack<unsigned, V>{};
#pragma unroll
    for (int v = 0; v < V; ++v) total[v] = combine(reduce, total[v], {values[v], factors[v], tallies[v]});
  }
}

// At level 0 the owners are groups; above it they are chunks.
template <class T, int V, bool kAdjacent, int kReduce, bool kRecords>
__global__ void __launch_bounds__(kThreads)
    sort_groups(const __grid_constant__ Params p, Sorted<T> sorted, Targets<T> targets) {
  cuda::await_turn();
  const int reduce = reduction_of<kReduce>(p);
  int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= sorted.threads) return;
  Three at;
  at.inner = sorted.vectors.peel(number) * (kAdjacent ? V : 1);
  const Columns<V, kAdjacent> columns{sorted.vectors.divisor, sorted.vectors.quotient(p.inner - 1 - at.inner) + 1};
  at.row = sorted.owners.peel(number);
  at.outer = number;
  if (p.outer_walk.rank > 0) {
    const Offsets lane = offsets_at(&p.outer_walk, number);
    targets.self = targets.out += lane.from;
    sorted.src += lane.to;
  }
  const Group group = p.level == 0 ? group_of(sorted.keys, sorted.starts, &p, at.row)
                                   : Group{at.row, chunk_members(sorted.keys, &p, at.row)};
  const auto end = static_cast<unsigned>(group.members.end);
  const auto count = static_cast<unsigned>(end - group.members.begin);
  if (group.slot < 0 || (p.level > 0 && count == 0)) return;
  at.row = group.slot;
  const Pack<T, V> old = p.level == 0 ? targets.template load_self<V>(p, at, count > 0, columns) : Pack<T, V>{};

  Partial<Wide<T>> total[V];
#pragma unroll
  for (int v = 0; v < V; ++v) total[v] = no_members<Wide<T>>(reduce);
  for (unsigned begin = end - count; begin < end;) {
    const Stretch stretch = next_stretch(begin, end, p.level == 0 ? p.levels : p.level - 1, p.chunk_bits);
    if (stretch.level == 0) {
      add_members<T, V, kAdjacent, kReduce>(p, sorted, at, columns, stretch, total);
    } else {
      add_chunks<T, V, kAdjacent, kReduce, kRecords>(p, sorted, at, columns, stretch, total);
    }
    begin += stretch.count << (stretch.level * p.chunk_bits);
  }
  if (p.level == 0) return targets.template store<kRecords>(reduce, p, at, old, total, count, columns);

  const Long position = chunk_position(&p, first_chunk_at(&p, p.level) + at.row, at);
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (!columns.has(v)) break;
    sorted.chunks.values[position + columns.at(v)] = total[v].value;
    if (uses_factor(reduce)) sorted.chunks.factors[position + columns.at(v)] = total[v].factor;
    if (kRecords && !is_additive(reduce)) sorted.chunks.tallies[position + columns.at(v)] = total[v].tally;
  }
}

template <class T>
struct Instantiation {
  void (*kernel)(Params, Sorted<T>, Targets<T>);
  int lanes;
  bool records;
};

template <class T>
Instantiation<T> instantiation_for(const Problem& problem) {
  constexpr int kVector = cuda::kVectorLength<T>, kSpread = 4;
  const Params& p = problem.params;
  // With many rows that are not vectors, a thread takes several columns, to share the work on the index. That is repaid
  // from 8 million targets in rows of 8, and from 2 million in rows of 32.
  const bool spreads =
      p.inner >= 8 && lesser(p.slots, 8 * p.entries) * problem.lanes() * lesser<Long>(p.inner, 32) >= 64 << 20;
  Instantiation<T> chosen{};
  with_reduction(p, [&](auto reduce, auto records) {
    chosen = {sort_groups<T, 1, true, reduce(), records()>, 1, records()};
    if constexpr (reduce() != kAnyReduction) {  // Left out to save build time.
      if (spreads) chosen = {sort_groups<T, kSpread, false, reduce(), records()>, kSpread, records()};
    }
    if (rows_are_vectors(problem)) chosen = {sort_groups<T, kVector, true, reduce(), records()>, kVector, records()};
  });
  return chosen;
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Instantiation<T> chosen = instantiation_for<T>(given);
  const Long vectors = ceil_div<Long>(given.params.inner, chosen.lanes);
  cuda::Launcher launcher(context);
  SortedEntries entries = share_out(given);
  const int reduce = given.params.options.reduce;
  const Long partials = entries.chunk_count() * given.lanes();
  ChunkArrays<Wide<T>> chunks{};
  const auto carve = [&](Carver& carver) {
    entries.carve<cuda::Launcher>(carver);
    chunks = {carver.take<Wide<T>>(partials), carver.take<Wide<T>>(uses_factor(reduce) ? partials : 0),
              carver.take<unsigned>(chosen.records && !is_additive(reduce) ? partials : 0)};
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    entries.fill(launcher, problem);
    Params& p = entries.params;
    if (p.by_entries != 0) clear_record(context, problem);
    const auto launch_level = [&](int level, Long owners) {
      p.level = level;
      const Sorted<T> sorted{problem.input<T>(kSrc),
                             entries.keys,
                             entries.order,
                             entries.starts,
                             chunks,
                             cuda::Divider(vectors),
                             cuda::Divider(owners),
                             static_cast<int>(owners * p.outer * vectors)};
      cuda::launch(context, chosen.kernel, cuda::grid_for(sorted.threads, kThreads), p, sorted,
                   Targets<T>(problem, chosen.lanes));
    };
    for (int level = 1; level <= p.levels; ++level) launch_level(level, chunks_at(&p, level));
    launch_level(0, owner_count(&p));
  });
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  const Long vectors = problem.lanes() / (rows_are_vectors(problem) ? cuda::kVectorBytes / size_of(problem.dtype) : 1);
  const SortedEntries entries = share_out(problem);
  return is_float(problem.dtype) &&
         greater(owner_count(&entries.params), p.entries >> chunk_bits_for(problem)) * vectors < kMaxInt - kThreads;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kSortGroups = {"sort_groups", applies, run};

}  // namespace millpond::scatter
