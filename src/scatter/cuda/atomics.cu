// Minima, maxima and integer sums of narrow rows, without a sort.
// Owner:      none while members arrive: they meet in a table of integers. Then one thread owns each target.
// Repeatable: integer sums and maxima are the same in any order. Floats enter as integers in which -0 is below +0
//             and every NaN is the same highest value.
// Cost:       a member that cannot improve the table, as most cannot, only reads it. Ties take a second pass.
#include "runtime/cuda/launcher.cuh"
#include "scatter/cuda/members.cuh"
#include "scatter/staging.h"

namespace millpond::scatter {
namespace {

constexpr int kThreads = 256;
constexpr int kMembersPerThread = 4;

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
  Cell<T>* cells;
  unsigned* counts;
};

template <class T, bool kCountsTies>
__global__ void __launch_bounds__(kThreads)
    meet_in_table(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, const Table<T> table) {
  constexpr int N = kMembersPerThread;
  const int reduce = p.options.reduce;
  T values[N];
  unsigned targets[N];
  unsigned entries[N];
  members.read(p, blockIdx.x * kThreads * N + threadIdx.x, kThreads, members.count, values, targets, entries);
  if (!Scalar<T>::kIsFloat && is_additive(reduce)) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (targets[n] == members.kNoTarget) continue;
      atomicAdd(&table.cells[targets[n]], static_cast<Cell<T>>(widen(values[n])));
      if (table.counts != nullptr) atomicAdd(&table.counts[targets[n]], 1);
    }
    return;
  }
  Cell<T> seen[N];
#pragma unroll
  for (int n = 0; n < N; ++n) seen[n] = __ldcg(&table.cells[targets[n] == members.kNoTarget ? 0 : targets[n]]);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (targets[n] == members.kNoTarget) continue;
    if constexpr (kCountsTies) {
      if (reaches(reduce, widen(values[n]), from_cell<T>(reduce, seen[n]))) atomicAdd(&table.counts[targets[n]], 1);
    } else {
      const Cell<T> cell = to_cell<T>(reduce, widen(values[n]));
      if (cell > seen[n]) atomicMax(&table.cells[targets[n]], cell);
      if (!Scalar<T>::kIsFloat && cell == 0) atomicMax(&table.counts[targets[n]], 1);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) conclude_table(const __grid_constant__ Params p, const Members<T> members,
                                                           const Table<T> table, const Targets<T> targets) {
  const int reduce = p.options.reduce;
  const int number = blockIdx.x * kThreads + threadIdx.x;
  if (number >= target_count(&p)) return;
  const Cell<T> cell = table.cells[number];
  const unsigned count = table.counts != nullptr ? table.counts[number] : 0;
  const bool adds = !Scalar<T>::kIsFloat && is_additive(reduce);
  const Partial<Wide<T>> all[1] = {{adds ? static_cast<Wide<T>>(cell) : from_cell<T>(reduce, cell), 0, count}};
  const unsigned arrived = adds && table.counts != nullptr ? count : adds || cell != 0 || count != 0;
  const Three at = members.target_at(number);
  const int constant = adds ? kSum : seeks_least(reduce) ? kMin : kMax;
  targets.template store<true>(constant, p, at, targets.template load_self<1>(p, at, arrived > 0), all, arrived);
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const bool adds = is_additive(p.options.reduce);
  const bool counts =
      adds ? p.options.reduce == kMean || p.options.include_self == 0 : p.has_record != 0 || !Scalar<T>::kIsFloat;
  const Long cells = target_count(&p);
  const Long bytes = cells * (sizeof(Cell<T>) + (counts ? sizeof(unsigned) : 0));
  char* memory = nullptr;
  cuda::Launcher launcher(context);
  run_staged(
      launcher, given, [&](Carver& carver) { memory = carver.take<char>(bytes); },
      [&](const Problem& problem) {
        auto* first = reinterpret_cast<Cell<T>*>(memory);
        const Table<T> table{first, counts ? reinterpret_cast<unsigned*>(first + cells) : nullptr};
        const Members<T> members(context, problem);
        const cuda::Grid grid{ceil_div(members.count, kThreads * kMembersPerThread), kThreads};
        cuda::check(cudaMemsetAsync(memory, 0, bytes, cuda::stream_of(context)));
        cuda::launch(context, meet_in_table<T, false>, grid, p, members, table);
        if constexpr (Scalar<T>::kIsFloat) {
          if (counts) cuda::launch(context, meet_in_table<T, true>, grid, p, members, table);
        }
        cuda::launch(context, conclude_table<T>, cuda::grid_for(cells, kThreads), p, members, table,
                     Targets<T>(problem, 1));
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
