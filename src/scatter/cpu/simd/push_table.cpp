// Sums, products and extremes of narrow rows, without a sort.
// Owner:      a task owns some of the cells of one copy of a table of the targets; then a task owns each target.
// Repeatable: members arrive in entry order, and the copies, whose number depends on the shape alone, join in order.
// Cost:       src and the index are read once. One cell may take millions of terms in turn, so sums are in 64 bits
//             unless the targets are about as many as the members.
#include "runtime/cpu/workers.h"
#include "scatter/cpu/simd/keys.h"
#include "scatter/cpu/simd/partials.h"

namespace millpond::scatter::tuned {
namespace {

using namespace simd;

template <class W, class Total = std::conditional_t<Scalar<W>::kIsFloat, double, Long>>
struct SumCell {
  using Term = Total;
  static constexpr int kReduce = kSum;
  Total sum = -Total{0};

  MP_FN void add(Term term, Rank<W> /*mirror*/) { sum = plus(sum, term); }
  MP_FN void join(SumCell later) { sum = plus(sum, later.sum); }
  // Self is included, so a target comes out the same whether or not anything arrived.
  [[nodiscard]] MP_FN Long count() const { return 1; }
  [[nodiscard]] MP_FN Partial<W> members(Rank<W> /*mirror*/) const { return {static_cast<W>(sum), 0, 0}; }
};

template <class W>
struct CountedSumCell : SumCell<W> {
  Long terms = 0;

  MP_FN void add(typename SumCell<W>::Term term, Rank<W> mirror) { SumCell<W>::add(term, mirror), ++terms; }
  MP_FN void join(CountedSumCell later) { SumCell<W>::join(later), terms += later.terms; }
  [[nodiscard]] MP_FN Long count() const { return terms; }
};

template <class W>
struct ExtremeCell {
  using Term = W;
  using One = Partials<kMax, W, 1>;
  static constexpr int kReduce = kMax;
  W value = lowest<W>();
  Rank<W> ties = 0;

  MP_FN void add(W member, Rank<W> mirror) { join({mirrored<1, W>(member, mirror), 1}); }
  MP_FN void join(ExtremeCell later) {
    One all = {value, 0, ties};
    all.add({later.value, 0, later.ties});
    *this = {all.value, all.tally};
  }
  [[nodiscard]] MP_FN Long count() const { return ties; }
  [[nodiscard]] MP_FN Partial<W> members(Rank<W> mirror) const {
    return {mirrored<1, W>(value, mirror), 0, static_cast<unsigned>(ties)};
  }
};

template <class W>
struct ProductCell {
  using Term = W;
  static constexpr int kReduce = kProd;
  W value = 1, factor = 1;
  unsigned zeros = 0, has_terms = 0;

  MP_FN void add(W member, Rank<W> /*mirror*/) { take(partial_of(kProd, member, 0), 1); }
  MP_FN void join(ProductCell later) { take(later.members(0), later.has_terms); }
  [[nodiscard]] MP_FN Long count() const { return has_terms; }
  [[nodiscard]] MP_FN Partial<W> members(Rank<W> /*mirror*/) const { return {value, factor, zeros}; }

  MP_FN void take(Partial<W> later, unsigned later_has_terms) {
    const Partial<W> all = combine(kProd, members(0), later);
    *this = {all.value, all.factor, all.tally, has_terms | later_has_terms};
  }
};

// A block of entries: their keys, their members, and the cells that those are for.
template <class T, class Cell>
struct Block {
  const unsigned* keys;
  Long count, lanes;
  const T* members;
  Cell* cells;
  Three src, table;  // Strides.
};

// Of equal keys: a cell that stays in a register then repays a mispredicted end.
template <class Key>
MP_FN bool has_long_runs(const Key* keys, Long count) {
  constexpr int kLongRun = 12, kSampled = 64;
  const Long sampled = lesser<Long>(count - 1, kSampled);
  int changes = 0;
  for (Long at = 0; at < sampled; ++at) changes += int{keys[at + 1] != keys[at]};
  return changes * kLongRun < sampled;
}

// `add(cell, member)` takes a pointer to the member.
template <class T, class Cell, class Add>
MP_FN void add_runs(const Block<T, Cell>& block, Add add) {
  const unsigned* end = block.keys + block.count;
  for (Long lane = 0; lane < block.lanes; ++lane) {
    const T* member = block.members + lane * block.src.inner;
    for (const unsigned* key = block.keys; key < end;) {
      const unsigned slot = *key;
      Cell& home = block.cells[slot * block.table.row + lane * block.table.inner];
      Cell cell = home;
      for (; key < end && *key == slot; ++key, member += block.src.row) add(cell, member);
      home = cell;
    }
  }
}

template <class T, class Cell, class Add>
MP_FN void add_rows(const Block<T, Cell>& block, Long first, Long count, Add add) {
  const unsigned* key = block.keys + first;
  const T* member = block.members + first * block.src.row;
  const auto locate = [&]() MP_INLINED { return block.cells + *key++ * block.table.row; };
  if (block.lanes == 1)
    return update_in_batches(count, locate,
                             [&](Cell* cell) MP_INLINED { add(*cell, member), member += block.src.row; });
  for (; count > 0; --count, member += block.src.row) {
    Cell* row = locate();
    for (Long lane = 0; lane < block.lanes; ++lane) {
      add(row[lane * block.table.inner], member + lane * block.src.inner);
      asm("");  // Rows are too short for vectors, which would only slow the build.
    }
  }
}

// Out of line, as add_column is, so that its loops have all the registers.
template <class T, class Cell, class Add>
__attribute__((noinline)) void add_block(const Problem& problem, Long first_entry, const Block<T, Cell> block,
                                         bool is_large, Add add) {
  if (has_long_runs(block.keys, block.count)) return add_runs(block, add);
  while_fetching_keys(problem, first_entry, block.count, [&](Long done, Long piece) MP_INLINED {
    prefetch_after<kKeyPiece>(block.members + done * block.src.row);
    for (Long at = done + piece; is_large && at < lesser(done + piece + kKeyPiece, block.count); ++at)
      __builtin_prefetch(block.cells + block.keys[at] * block.table.row);
    add_rows(block, done, piece, add);
  });
}

inline constexpr Long kDenseBlock = 2048, kLeastDenseRow = 64;

// A dense column needs no keys: its index counts its cells. Returns how many entries it took, which is fewer than
// `count` before a value that is out of range.
template <bool kIsLarge, class T, class Cell, class Add>
__attribute__((noinline)) Long add_column(const Long* index, const T* members, Long count, Cell* cells,
                                          unsigned long limit, Add add) {
  constexpr int kBatch = 8, kEntriesAhead = 48;
  Long done = 0;
  for (; done + kBatch <= count; done += kBatch) {
    prefetch_after<kBatch>(index + done), prefetch_after<1>(members + done);
    unsigned long slots[kBatch];  // All are found first, as in update_in_batches.
#pragma GCC unroll 8
    for (int n = 0; n < kBatch; ++n) {
      if ((slots[n] = index[done + n]) >= limit) return done;
      if (kIsLarge)
        __builtin_prefetch(cells +
                           lesser<unsigned long>(index[lesser(done + kEntriesAhead, count - kBatch) + n], limit));
    }
#pragma GCC unroll 8
    for (int n = 0; n < kBatch; ++n) add(cells[slots[n]], members + done + n);
  }
  for (; done < count && static_cast<unsigned long>(index[done]) < limit; ++done)
    add(cells[index[done]], members + done);
  return done;
}

// Takes as many as it can of the entries that share a row of the index with the first, and returns their number.
template <class T, class Cell, class Add>
MP_FN Long add_dense_entries(const Problem& problem, Range<Long> entries, const T* members, Cell* cells, bool is_large,
                             Add add) {
  const Keying& keying = problem.params.keying;
  const Long width = keying.walk.shape[keying.walk.rank - 1];
  const Offsets at = offsets_at(&keying.walk, entries.begin);
  const Long* index = problem.index64() + at.from;
  const Long count = lesser(lesser(entries.end - entries.begin, width - entries.begin % width), kDenseBlock);
  if (count >= kKeyBlock && has_long_runs(index, count)) return 0;
  const auto add_all = [&](const auto* column) MP_INLINED {
    return is_large ? add_column<true>(index, column, count, cells + at.to, keying.limit, add)
                    : add_column<false>(index, column, count, cells + at.to, keying.limit, add);
  };
  if constexpr (Scalar<T>::kIsFloat && sizeof(T) == 2) {
    constexpr int N = kLanes<float>;
    if (count < N) return 0;
    float wide[kDenseBlock];
    for (Long next = 0; next < count; next += N) {
      const Long first = lesser(next, count - N);
      store<N>(wide + first, load<N>(members + first));
    }
    return add_all(wide);
  } else {
    return add_all(members);
  }
}

// Whether an int64 index has long dense rows, each of which counts adjacent slots.
bool counts_slots(const Keying& keying) {
  const Walk& walk = keying.walk;
  const Long last = walk.rank - 1;
  return keying.is_int32 == 0 && keying.slot_step == 1 && last >= 0 && walk.from[last] == 1 && walk.to[last] == 0 &&
         walk.shape[last] >= kLeastDenseRow;
}

// Calls `add_term(cell, term)` for each member of the task, times `scale`.
template <class T, class Term, class Cell, class AddTerm>
MP_FN void add_members(const PushTableJob& job, Long task, Cell* cells, Three strides, Long copy_stride, Wide<T> scale,
                       AddTerm add_term) {
  const Params& p = job.problem->params;
  const auto peel = [&](const Cut& cut) {
    const Long number = task % cut.parts;
    task /= cut.parts;
    return number;
  };
  const Range<Long> after = job.after.part(peel(job.after));
  const Long copy = peel(job.along);
  const Range<Long> along = job.along.part(copy);
  const Range<Long> before = job.before.part(peel(job.before));
  cells += copy * copy_stride + task * strides.outer;
  const Three src = p.src;
  const Long inner = p.inner;
  const bool is_large = p.keying.limit * p.keying.slot_step * inner * Long{sizeof(Cell)} > 4 * cpu::kTileBytes;
  const bool is_dense_column = inner == 1 && src.row == 1 && strides.row == 1 && counts_slots(p.keying);

  const auto add = [=](Cell& cell, const auto* member)
                       MP_INLINED { add_term(cell, static_cast<Term>(times(load<1>(member), scale))); };
  const auto add_run = [&](Range<Long> entries) MP_INLINED {
    unsigned keys[kKeyBlock];
    for (Long first = entries.begin, count = 0; first < entries.end; first += count) {
      const T* members = job.problem->input<T>(kSrc) + offset_of({task, first, 0}, src);
      if constexpr (Scalar<T>::kIsFloat || sizeof(T) == 8) {  // Narrow integers are rare.
        count =
            is_dense_column ? add_dense_entries(*job.problem, {first, entries.end}, members, cells, is_large, add) : 0;
        if (count > 0) continue;
      }
      count = lesser(kKeyBlock, entries.end - first);
      if (!read_keys(*job.problem, job.faults, {first, first + count}, keys)) continue;
      add_block(*job.problem, first, Block<T, Cell>{keys, count, inner, members, cells, src, strides}, is_large, add);
    }
  };
  // Where a task has whole axes, its entries are one run.
  const Long row = job.after.length;
  const Long slice = job.along.length * row;
  const Long rows_at_once = job.after.parts > 1 ? 1 : along.end - along.begin;
  const Long slices_at_once =
      job.after.parts * job.along.parts > 1 || job.own_cells > 0 ? 1 : before.end - before.begin;
  for (Long i = before.begin; i < before.end; i += slices_at_once) {
    // Just in time, so that they are in the cache.
    for (Long at = i * job.own_cells; at < (i + slices_at_once) * job.own_cells; ++at) cells[at] = Cell{};
    for (Long j = along.begin; j < along.end; j += rows_at_once) {
      add_run({i * slice + j * row + after.begin,
               (i + slices_at_once - 1) * slice + (j + rows_at_once - 1) * row + after.end});
    }
  }
}

// `conclude` for plain sums of floats into dense tensors, in vectors. Returns where it stopped.
template <class T, class Total>
MP_FN Long conclude_sums(const Params& p, const SumCell<Wide<T>, Total>* cells, const T* self, T* out,
                         Range<Long> numbers) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  const auto is_dense = [&](Three strides) MP_INLINED {
    return (p.inner == 1 || strides.inner == 1) && strides.row == p.inner &&
           (p.outer == 1 || strides.outer == p.slots * p.inner);
  };
  if (!is_dense(p.self) || !is_dense(p.out)) return numbers.begin;
  Long at = numbers.begin;
  for (; at + N <= numbers.end; at += N) {
    const auto sums = convert<W, N>(load_bits<Vec<Total, N>>(cells + at));
    store<N>(out + at, load<N>(self + at) + sums);
  }
  return at;
}

template <class T, class Cell>
void conclude_targets(const PushTableJob& job, Range<Long> numbers) {
  using W = Wide<T>;
  const Problem& problem = *job.problem;
  const Params p = problem.params;
  const int reduce = Cell::kReduce != kMax ? Cell::kReduce : seeks_least(p.options.reduce) ? kMin : kMax;
  const Long targets = target_count(&p);
  const T* self = problem.input<T>(kSelf);
  T* out = problem.written<T>();
  auto* cells = static_cast<Cell*>(job.tables);
  for (Long first = numbers.begin; first < numbers.end; first += kKeyBlock) {
    const Long end = lesser(first + kKeyBlock, numbers.end);
    for (Long copy = 1; copy < job.along.parts; ++copy) {
      for (Long number = first; number < end; ++number) cells[number].join(cells[copy * targets + number]);
    }
    Long number = first;
    if constexpr (Scalar<T>::kIsFloat && std::is_same_v<Cell, SumCell<W, typename Cell::Term>>)
      number = conclude_sums(p, cells, self, out, {first, end});
    for (Three at = element_at(&p, p.slots, number); number < end; ++number) {
      const T* old = self + offset_of(at, p.self);
      Outcome<W> outcome = {0, 0, 0, 0};
      if (cells[number].count() > 0) {
        outcome = conclude(reduce, p.options, cells[number].members(mirror_for<W>(reduce)), cells[number].count(),
                           load<1>(old));
        store<1>(out + offset_of(at, p.out), outcome.value);
      } else {
        out[offset_of(at, p.out)] = *old;
      }
      write_record(reduce, problem.tallies, static_cast<W*>(problem.factors), &p, at, outcome);
      if (++at.inner < p.inner) continue;
      at = at.row + 1 < p.slots ? Three{at.outer, at.row + 1, 0} : Three{at.outer + 1, 0, 0};
    }
  }
}

template <class T, class Cell>
void run_phase(const PushTableJob& job, Range<Long> tasks) {
  using W = Wide<T>;
  const Params& p = job.problem->params;
  const Long targets = target_count(&p);
  auto* cells = static_cast<Cell*>(job.tables);
  if (job.phase == PushTableJob::Phase::kClear) {
    const Long end = lesser(tasks.end * kKeyBlock, job.along.parts * targets);
    for (Long at = tasks.begin * kKeyBlock; at < end; ++at) cells[at] = Cell{};
  } else if (job.phase == PushTableJob::Phase::kAdd) {
    const Rank<W> mirror = mirror_for<W>(p.options.reduce);
    const W scale = Cell::kReduce == kSum ? term_scale<W>(p.options) : 1;
    for (Long task = tasks.begin; task < tasks.end; ++task) {
      add_members<T, typename Cell::Term>(job, task, cells, {p.slots * p.inner, p.inner, 1}, targets, scale,
                                          [=](Cell& cell, auto term) MP_INLINED { cell.add(term, mirror); });
    }
  } else {
    conclude_targets<T, Cell>(job, {tasks.begin * kKeyBlock, lesser(tasks.end * kKeyBlock, targets)});
  }
}

template <class T>
void run_phase(const PushTableJob& job, Range<Long> tasks) {
  using W = Wide<T>;
  if (job.cell == Cell::kSum) return run_phase<T, SumCell<W>>(job, tasks);
  if (job.cell == Cell::kCountedSum) return run_phase<T, CountedSumCell<W>>(job, tasks);
  if (job.cell == Cell::kExtreme) return run_phase<T, ExtremeCell<W>>(job, tasks);
  if (job.cell == Cell::kProduct) return run_phase<T, ProductCell<W>>(job, tasks);
  if constexpr (std::is_same_v<T, W>) {
    const Params& p = job.problem->params;
    for (Long task = tasks.begin; task < tasks.end; ++task) {
      add_members<T, W>(job, task, job.problem->written<T>(), p.out, 0, as_wide(p.options.alpha, W{}),
                        [](T& sum, W term) MP_INLINED { sum = plus(sum, term); });
    }
  } else if constexpr (Scalar<T>::kIsFloat) {
    run_phase<T, SumCell<W, W>>(job, tasks);
  }
}

}  // namespace

template <cpu::Isa>
void PushTableJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_any(problem->dtype, [&](auto element) { run_phase<decltype(element)>(*this, tasks); });
}
template void PushTableJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::scatter::tuned
