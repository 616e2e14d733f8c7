// Minima, maxima and integer sums of narrow rows, without a sort.
// Owner:      none while members arrive: they meet in a table of integers. Then one thread owns each target.
// Repeatable: integer sums and maxima are the same in any order. Floats enter as integers in which -0 is below +0
//             and every NaN is the same highest value.
// Cost:       a member that cannot improve the table, as most cannot, only reads it. Ties take a second pass.
#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

template <class T>
using Cell = std::conditional_t<sizeof(Wide<T>) == 4, unsigned, unsigned long long>;

// An integer that grows as the value gets more extreme. For floats it is never 0.
template <class T>
__device__ Cell<T> to_cell(int reduce, Wide<T> value) {
  constexpr Cell<T> kSign = Cell<T>{1} << (8 * sizeof(Cell<T>) - 1);
  const auto bits = bit_cast<Cell<T>>(value);
  const Cell<T> rising = Scalar<T>::kIsFloat && (bits & kSign) != 0 ? ~bits : bits ^ kSign;
  return is_nan(value) ? ~Cell<T>{0} : seeks_least(reduce) ? ~rising : rising;
}

template <class T>
__device__ Wide<T> from_cell(int reduce, Cell<T> cell) {
  constexpr Cell<T> kSign = Cell<T>{1} << (8 * sizeof(Cell<T>) - 1);
  const Cell<T> rising = seeks_least(reduce) ? ~cell : cell;
  return bit_cast<Wide<T>>(Scalar<T>::kIsFloat && (rising & kSign) == 0 ? ~rising : rising ^ kSign);
}

// `counts` holds a sum's members or an extreme's ties, if they are needed. An integer extreme of cell 0 sets it too,
// since that cell alone does not show that anything arrived.
template <class T>
struct Table {
  Directory directory;
  Cell<T>* cells;
  unsigned* counts;
};

template <class T, bool kCountsTies>
__global__ void __launch_bounds__(kTableThreads)
    meet_in_table(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, const Table<T> table) {
  const int reduce = p.options.reduce;
  const Arrivals<T> own(p, members, table.directory);
  if (!Scalar<T>::kIsFloat && is_additive(reduce)) {
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) {
      add_to_cell(table.cells, table.counts, own.cells[n], Pack<Cell<T>, 1>{static_cast<Cell<T>>(widen(own.values[n]))},
                  members.inner.divisor);
    }
    return;
  }
  const auto seen = own.look_up(table.cells);
#pragma unroll
  for (int n = 0; n < kMembersPerThread; ++n) {
    const unsigned at = own.cells[n];
    if (at == kNoTarget) continue;
    if constexpr (kCountsTies) {
      if (reaches(reduce, widen(own.values[n]), from_cell<T>(reduce, seen[n]))) atomicAdd(&table.counts[at], 1);
    } else {
      const Cell<T> cell = to_cell<T>(reduce, widen(own.values[n]));
      if (cell > seen[n]) atomicMax(&table.cells[at], cell);
      if (!Scalar<T>::kIsFloat && cell == 0) atomicMax(&table.counts[at], 1);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    conclude_table(const __grid_constant__ Params p, const Members<T> members, const Table<T> table,
                   const Targets<T> targets) {
  const int reduce = p.options.reduce;
  const unsigned target = table.directory.own_target();
  if (target == kNoTarget) return;
  const Cell<T> cell = table.cells[cuda::global_thread()];
  const unsigned count = table.counts != nullptr ? table.counts[cuda::global_thread()] : 0;
  const bool adds = !Scalar<T>::kIsFloat && is_additive(reduce);
  const unsigned arrived = adds && table.counts != nullptr ? count : adds || cell != 0 || count != 0;
  conclude_target(adds                  ? kSum
                  : seeks_least(reduce) ? kMin
                                        : kMax,
                  p, members, targets, target,
                  {adds ? static_cast<Wide<T>>(cell) : from_cell<T>(reduce, cell), 0, count}, arrived);
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const bool adds = is_additive(p.options.reduce);
  const bool counts =
      adds ? p.options.reduce == kMean || p.options.include_self == 0 : p.has_record != 0 || !Scalar<T>::kIsFloat;
  Table<T> table{};
  const auto carve = [&](Carver& carver, Long cells) {
    table.cells = carver.take<Cell<T>>(cells);
    table.counts = carver.take<unsigned>(counts ? cells : 0);
  };
  run_with_table<T>(context, given, carve,
                    [&](const Problem& problem, const Members<T>& members, Directory directory, cuda::Grid over_members,
                        cuda::Grid over_cells) {
                      table.directory = directory;
                      cuda::launch(context, meet_in_table<T, false>, over_members, p, members, table);
                      if constexpr (Scalar<T>::kIsFloat) {
                        if (counts) cuda::launch(context, meet_in_table<T, true>, over_members, p, members, table);
                      }
                      cuda::launch(context, conclude_table<T>, over_cells, p, members, table, Targets<T>(problem, 1));
                    });
}

}  // namespace

bool atomics_applies(const Problem& problem) {
  const int reduce = problem.params.options.reduce;
  return has_countable_members(problem) && (shares_ties(reduce) || (is_additive(reduce) && !is_float(problem.dtype)));
}

void run_atomics(const Context& context, const Problem& problem) {
  with_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace millpond::scatter
