// Minima, maxima and integer sums of narrow rows, without a sort.
// Owner:      none while members arrive: they meet in a table of integers. Then one thread owns each target.
// Repeatable: integer sums and maxima are the same in any order. Floats enter as integers in which -0 is below +0
//             and every NaN is the same highest value.
// Cost:       a member that cannot improve the table, as most cannot, only reads it. Ties take a second pass.
#include "scatter/cuda/ordered.cuh"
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
  OrderedIndex ordered;
  Cell<T>* cells;
  unsigned* counts;

  void carve(Carver& carver, const Params& p) {
    const bool has_counts = is_additive(p.options.reduce) ? needs_counts(p) : p.has_record != 0 || !Scalar<T>::kIsFloat;
    cells = carver.take<Cell<T>>(directory.cells);
    counts = carver.take<unsigned>(has_counts ? directory.cells : 0);
    directory.columns = carver.taken();
    ordered = OrderedIndex(p, cells, carver);
  }
};

template <class T>
__device__ void sum_integers(const Params& p, const Members<T>& members, const Table<T>& table,
                             const Targets<T>& targets) {
  const bool counts_rows = table.counts == nullptr || !table.directory.is_sparse();
  meet_members(members, table.directory, [&](const Arrivals<T>& own) {
    const bool is_crowded = crowds_its_cells(own.cells[0], members.row_length());
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) {
      const unsigned cell = own.cells[n];
      unsigned* count = counts_rows ? row_count(table.counts, members, cell) : table.counts + cell;
      add_to_cell(table.cells, count, cell, Pack<Cell<T>, 1>{static_cast<Cell<T>>(widen(own.values[n]))}, is_crowded);
    }
  });
  table.directory.for_each_cell([&](unsigned cell, unsigned target) {
    conclude_target(kSum, p, members, targets, target, {static_cast<Wide<T>>(table.cells[cell]), 0, 0},
                    table.counts != nullptr ? table.counts[counts_rows ? members.src.inner.quotient(cell) : cell] : 1);
  });
}

template <class T>
__device__ void find_extremes(const Params& p, const Members<T>& members, const Table<T>& table,
                              const Targets<T>& targets) {
  const int reduce = seeks_least(p.options.reduce) ? kMin : kMax;
  const auto meet = [&](auto visit) {
    meet_members(members, table.directory, [&](const Arrivals<T>& own) {
      const auto seen = own.look_up(table.cells);
#pragma unroll
      for (int n = 0; n < kMembersPerThread; ++n) {
        if (own.cells[n] != kNoTarget) visit(own.cells[n], widen(own.values[n]), seen[n]);
      }
    });
  };
  meet([&](unsigned cell, Wide<T> value, Cell<T> seen) {
    const Cell<T> offered = to_cell<T>(reduce, value);
    if (offered > seen) cuda::raise_atomically(&table.cells[cell], offered);
    if (!Scalar<T>::kIsFloat && offered == 0) cuda::raise_atomically(&table.counts[cell], 1);
  });
  if (Scalar<T>::kIsFloat && table.counts != nullptr) {
    meet([&](unsigned cell, Wide<T> value, Cell<T> best) {
      if (reaches(reduce, value, from_cell<T>(reduce, best))) cuda::add_atomically(&table.counts[cell], 1);
    });
  }
  table.directory.for_each_cell([&](unsigned cell, unsigned target) {
    const unsigned count = table.counts != nullptr ? table.counts[cell] : 0;
    conclude_target(reduce, p, members, targets, target, {from_cell<T>(reduce, table.cells[cell]), 0, count},
                    table.cells[cell] != 0 || count != 0);
  });
}

template <class T>
__global__ void __launch_bounds__(cuda::kPhasedThreads, 2)
    atomic_integers(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                    const __grid_constant__ Table<T> table, const __grid_constant__ Targets<T> targets) {
  cuda::await_turn();
  if constexpr (Scalar<T>::kIsFloat) {
    if (!table.directory.is_sparse() &&
        (p.options.reduce == kMax ? table.ordered.template reduce<kMax>(p, members, targets)
                                  : table.ordered.template reduce<kMin>(p, members, targets)))
      return;
  }
  clear_table(members, table.directory);
  cuda::end_phase();
  if constexpr (!Scalar<T>::kIsFloat) {
    if (is_additive(p.options.reduce)) return sum_integers(p, members, table, targets);
  }
  find_extremes(p, members, table, targets);
}

bool applies(const Problem& problem) {
  const int reduce = problem.params.options.reduce;
  return has_countable_members(problem) && (shares_ties(reduce) || (is_additive(reduce) && !is_float(problem.dtype)));
}

void run(const Context& context, const Problem& problem) {
  with_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    run_with_table<atomic_integers<T>, T>(context, problem, Table<T>{});
  });
}

}  // namespace

const Kernel<Problem> kAtomicIntegers = {"atomic_integers", applies, run};

}  // namespace millpond::scatter
