// Float sums of narrow rows, without a sort, in a table with a cell for each target.
// Owner:      none while members arrive. Then one thread owns each target.
// Repeatable: members are added as integers, as in runtime/cuda/fixed_point.cuh, unless ordered.cuh takes them.
// Cost:       src is read twice. On one scale a member takes one atomic, as in a sum of floats. Atomics are slow beyond
//             the L2 cache, so a large table is filled a slice at a time, each from the members that may fall in it.
#include "scatter/cuda/fixed_point.cuh"
#include "scatter/cuda/ordered.cuh"
#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

constexpr int N = kMembersPerThread;
constexpr int kChunk = N * cuda::kWarp;  // The members that a warp reads at once.

using cuda::kNothing;
using cuda::Shift;

template <class T>
struct Table : cuda::FixedSums<Wide<T>> {
  unsigned targets, cells;  // A slice has this many cells, in whole rows.
  unsigned* counts;         // For each row.
  Carver::Span columns;
  Range<unsigned>* spans;  // The targets that each chunk reaches, if there are several slices.
  OrderedIndex ordered;
};

// Calls `visit(value)` for each of `count` elements, and for the last again.
template <class T, class Visit>
__device__ void for_each_value(const Numbered<T>& tensor, int count, Visit visit) {
  for (int first = blockIdx.x * kMembersPerBlock; first < count; first += gridDim.x * kMembersPerBlock) {
    T values[N];
    tensor.read(first + threadIdx.x, cuda::kPhasedThreads, count - 1, values);
#pragma unroll
    for (const T value : values) visit(value);
  }
}

// Ends the first phase, and returns the size that suits all targets, or kNothing. A sum on that scale cannot tell -0
// from 0, so it does not suit a problem in which a result may be -0.
template <class T>
__device__ unsigned common_size(const Params& p, const Members<T>& members, const Table<T>& table) {
  using Format = FixedPoint<Wide<T>>;
  cuda::Sizes sizes;
  bool may_be_negative_zero = false;
  const auto is_negative_zero = [](Wide<T> value) { return value == 0 && signbit(value); };
  for_each_value(members.src, members.count, [&](T member) {
    sizes.add(Format::size_of(term_of(p, member)));
    may_be_negative_zero |= p.options.include_self == 0 && is_negative_zero(term_of(p, member));
  });
  for_each_value(members.self, p.options.include_self != 0 ? table.targets : 0,
                 [&](T old) { may_be_negative_zero |= is_negative_zero(widen(old)); });
  if (may_be_negative_zero) sizes.add(Format::kNotFinite);
  return table.common_size(sizes);
}

__device__ Range<unsigned> span_over_warp(const unsigned (&targets)[N]) {
  Range<unsigned> span = {kNoTarget, 0};
#pragma unroll
  for (const unsigned target : targets) span = {min(span.begin, target), max(span.end, target + 1)};
#pragma unroll
  for (int distance = 1; distance < cuda::kWarp; distance *= 2) {
    span = {min(span.begin, __shfl_xor_sync(cuda::kAllLanes, span.begin, distance)),
            max(span.end, __shfl_xor_sync(cuda::kAllLanes, span.end, distance))};
  }
  return span;
}

// A whole phase, as meet_members, for the members of one slice. The first slice reads all chunks and notes their spans.
template <class T, class Visit>
__device__ void meet_slice(const Members<T>& members, const Table<T>& table, Range<unsigned> slice, Visit visit) {
  const int chunks = ceil_div(members.count, kChunk);
  const int warps = gridDim.x * (cuda::kPhasedThreads / cuda::kWarp);
  for (int first = cuda::global_thread() / cuda::kWarp; first < chunks; first += cuda::kWarp * warps) {
    const int offered = first + cuda::lane_number() * warps;
    const Range<unsigned> span = slice.begin > 0 ? table.spans[min(offered, chunks - 1)] : slice;
    unsigned wanted =
        __ballot_sync(cuda::kAllLanes, offered < chunks && span.begin < slice.end && span.end > slice.begin);
    for (; wanted != 0; wanted &= wanted - 1) {
      const int chunk = first + trailing_zeros(wanted) * warps;
      Arrivals<T> own;
      unsigned entries[N];
      members.read(chunk * kChunk + cuda::lane_number(), cuda::kWarp, members.count, own.values, own.cells, entries);
      if (table.spans != nullptr) {
        if (slice.begin == 0) {
          const Range<unsigned> reached = span_over_warp(own.cells);
          if (cuda::lane_number() == 0) table.spans[chunk] = reached;
        }
#pragma unroll
        for (unsigned& cell : own.cells)
          cell = cell - slice.begin < slice.end - slice.begin ? cell - slice.begin : kNoTarget;
      }
      visit(own);
    }
  }
  cuda::end_phase();
}

template <class T>
__device__ void add_on_one_scale(const Params& p, const Members<T>& members, const Table<T>& table,
                                 Range<unsigned> slice, unsigned size) {
  const Shift<Wide<T>> scale(table.format.shift_for(size));
  meet_slice(members, table, slice, [&](const Arrivals<T>& own) {
    const bool is_crowded = crowds_its_cells(own.cells[0], members.row_length());
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const unsigned cell = own.cells[n];
      Limb left_over = 0;
      const auto limbs = table.format.split(scale(term_of(p, own.values[n])), left_over);
      add_to_cell(table.sums, row_count(table.counts, members, cell), cell, limbs, is_crowded);
      if (left_over != 0 && cell != kNoTarget) table.add_left_over(cell, left_over);
    }
  });
}

template <class T>
__device__ void add_on_own_scales(const Params& p, const Members<T>& members, const Table<T>& table,
                                  Range<unsigned> slice) {
  meet_slice(members, table, slice, [&](const Arrivals<T>& own) {
    const auto seen = own.look_up(table.extras);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Limb size = table.format.size_of(term_of(p, own.values[n]));
      if (own.cells[n] != kNoTarget && size > seen[n]) cuda::raise_atomically(table.extras + own.cells[n], size);
    }
  });
  meet_slice(members, table, slice, [&](const Arrivals<T>& own) {
    const auto sizes = own.look_up(table.extras);
    const bool is_crowded = crowds_its_cells(own.cells[0], members.row_length());
#pragma unroll
    for (int n = 0; n < N; ++n) {
      Limb left_over = 0;
      const auto limbs = table.format.encode(term_of(p, own.values[n]), sizes[n], left_over);
      add_to_cell(table.sums, row_count(table.counts, members, own.cells[n]), own.cells[n], limbs, is_crowded);
    }
  });
}

// Leaves the sums clear for the next slice.
template <class T>
__device__ void conclude_slice(const Params& p, const Members<T>& members, const Table<T>& table,
                               const Targets<T>& targets, Range<unsigned> slice, unsigned common) {
  using Format = FixedPoint<Wide<T>>;
  constexpr int kAtOnce = N / Format::kLimbs;
  const Shift<Wide<T>> unscale(-table.format.shift_for(common));
  const int step = gridDim.x * cuda::kPhasedThreads;
  const int cells = slice.end - slice.begin;
  for (int first = cuda::global_thread(); first < cells; first += kAtOnce * step) {
    T old[kAtOnce];
    typename Table<T>::Cell held[kAtOnce];
    members.self.read(slice.begin + first, step, slice.end - 1, old);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) held[n] = table.read(first + n * step < cells ? first + n * step : first, common);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int cell = first + n * step;
      if (cell >= cells) break;
      const unsigned count = table.counts != nullptr ? table.counts[members.src.inner.quotient(cell)]
                                                     : common != kNothing || held[n].extra != kNothing;
      const Partial<Wide<T>> total[1] = {{table.total_of(held[n], common, unscale)}};
      targets.template store<true>(kSum, p, members.target_at(slice.begin + cell), Pack<T, 1>{old[n]}, total, count);
      if (slice.end < table.targets) table.clear(cell, held[n]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(cuda::kPhasedThreads, 2)
    atomic_fixed_point(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                       const __grid_constant__ Table<T> table, const __grid_constant__ Targets<T> targets) {
  cuda::await_turn();
  if (table.ordered.template reduce<kSum>(p, members, targets)) return;
  cuda::clear_in_grid(table.columns);
  const unsigned common = common_size(p, members, table);
  for (Range<unsigned> slice = {0, table.cells};; slice = {slice.end, min(slice.end + table.cells, table.targets)}) {
    common != kNothing ? add_on_one_scale(p, members, table, slice, common)
                       : add_on_own_scales(p, members, table, slice);
    conclude_slice(p, members, table, targets, slice, common);
    if (slice.end == table.targets) return;
    cuda::end_phase();
    if (table.counts == nullptr) continue;
    cuda::for_each_in_grid(members.src.inner.quotient(table.cells), [&](int row) { table.counts[row] = 0; });
    cuda::end_phase();
  }
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const Long members = p.entries * given.lanes();
  const Long rows = ceil_div(p.outer * p.slots, fixed_point_slices(given));
  Table<T> table{{FixedPoint<Wide<T>>(p.options.dim_length)},
                 static_cast<unsigned>(target_count(&p)),
                 static_cast<unsigned>(rows * p.inner)};
  const auto carve = [&](Carver& carver) {
    table.carve(carver, table.cells);
    table.counts = carver.take<unsigned>(needs_counts(p) ? rows : 0);
    table.columns = carver.taken();
    int* starts = p.slots <= 2L * table.cells ? reinterpret_cast<int*>(table.sums) : carver.take<int>(p.slots);
    table.ordered = OrderedIndex(p, starts, carver.take<unsigned>(cuda::kMostPhasedBlocks));
    table.sizes_by_block = carver.take<unsigned>(cuda::kMostPhasedBlocks);
    table.spans = carver.take<Range<unsigned>>(table.cells < table.targets ? ceil_div<Long>(members, kChunk) : 0);
  };
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    const Long blocks =
        greater(ceil_div<Long>(members, kMembersPerBlock), ceil_div<Long>(table.cells, cuda::kPhasedThreads));
    cuda::launch_phases<atomic_fixed_point<T>>(context, blocks, p, Members<T>(context, problem), table,
                                               Targets<T>(problem, 1));
  });
}

bool applies(const Problem& problem) { return sums_in_fixed_point(problem); }

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

Long fixed_point_slices(const Problem& problem) {
  // Small slices are faster, but unless they are of independent batches each reads all members again.
  const Long slice_bytes = independent_batches(problem.params) > 1 ? 12 << 20 : 32 << 20;
  const Long cell_bytes = sizeof(Limb) * (problem.dtype == DType::kFloat64 ? 2 : 1);
  return ceil_div(target_count(&problem.params) * cell_bytes, slice_bytes);
}

const Kernel<Problem> kAtomicFixedPoint = {"atomic_fixed_point", applies, run};

}  // namespace millpond::scatter
