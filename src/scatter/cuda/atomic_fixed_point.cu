// Float sums of narrow rows, without a sort, in a table with a cell for each target.
// Owner:      none while members arrive. Then one thread owns each target.
// Repeatable: members are added as integers, as in runtime/cuda/fixed_point.cuh, unless ordered.cuh takes them.
// Cost:       src is read twice. On one scale a member takes one atomic, as in a sum of floats. Atomics are slow beyond
//             the L2 cache, so a larger table is for atomic_buckets.cu.
#include "scatter/cuda/fixed_point.cuh"
#include "scatter/cuda/ordered.cuh"
#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

constexpr int N = kMembersPerThread;

using cuda::kNothing;
using cuda::Shift;

template <class T>
struct Table : cuda::FixedSums<Wide<T>> {
  int cells;
  unsigned* counts;  // For each row.
  Carver::Span columns;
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
  for_each_value(members.self, p.options.include_self != 0 ? table.cells : 0,
                 [&](T old) { may_be_negative_zero |= is_negative_zero(widen(old)); });
  if (may_be_negative_zero) sizes.add(Format::kNotFinite);
  return table.common_size(sizes);
}

template <class T>
__device__ void add_on_one_scale(const Params& p, const Members<T>& members, const Table<T>& table, unsigned size) {
  const Shift<Wide<T>> scale(table.format.shift_for(size));
  meet_members(members, Directory{}, [&](const Arrivals<T>& own) {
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
__device__ void add_on_own_scales(const Params& p, const Members<T>& members, const Table<T>& table) {
  meet_members(members, Directory{}, [&](const Arrivals<T>& own) {
    const auto seen = own.look_up(table.extras);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Limb size = table.format.size_of(term_of(p, own.values[n]));
      if (own.cells[n] != kNoTarget && size > seen[n]) cuda::raise_atomically(table.extras + own.cells[n], size);
    }
  });
  meet_members(members, Directory{}, [&](const Arrivals<T>& own) {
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

template <class T>
__device__ void conclude_targets(const Params& p, const Members<T>& members, const Table<T>& table,
                                 const Targets<T>& targets, unsigned common) {
  using Format = FixedPoint<Wide<T>>;
  constexpr int kAtOnce = N / Format::kLimbs;
  const Shift<Wide<T>> unscale(-table.format.shift_for(common));
  const int step = gridDim.x * cuda::kPhasedThreads;
  const int cells = table.cells;
  for (int first = cuda::global_thread(); first < cells; first += kAtOnce * step) {
    T old[kAtOnce];
    typename Table<T>::Cell held[kAtOnce];
    members.self.read(first, step, cells - 1, old);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) held[n] = table.read(first + n * step < cells ? first + n * step : first, common);
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int cell = first + n * step;
      if (cell >= cells) break;
      const unsigned count = table.counts != nullptr ? table.counts[members.src.inner.quotient(cell)]
                                                     : common != kNothing || held[n].extra != kNothing;
      const Partial<Wide<T>> total[1] = {{table.total_of(held[n], common, unscale)}};
      targets.template store<true>(kSum, p, members.target_at(cell), Pack<T, 1>{old[n]}, total, count);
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
  common != kNothing ? add_on_one_scale(p, members, table, common) : add_on_own_scales(p, members, table);
  conclude_targets(p, members, table, targets, common);
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const Long members = p.entries * given.lanes();
  Table<T> table{{FixedPoint<Wide<T>>(p.options.dim_length)}, static_cast<int>(target_count(&p))};
  const auto carve = [&](Carver& carver) {
    table.carve(carver, table.cells);
    table.counts = carver.take<unsigned>(needs_counts(p) ? p.outer * p.slots : 0);
    table.columns = carver.taken();
    table.ordered = OrderedIndex(p, table.sums, carver);
    table.sizes_by_block = carver.take<unsigned>(cuda::kMostPhasedBlocks);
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

const Kernel<Problem> kAtomicFixedPoint = {"atomic_fixed_point", applies, run};

}  // namespace millpond::scatter
