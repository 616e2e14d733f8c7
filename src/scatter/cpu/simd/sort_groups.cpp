// Scatter reductions over sorted entries, with vectors along the rows. The scheme is that of portable/forward.h.
// Owner:      a task owns a stretch of the slots, or one chunk that lies within a single group.
// Repeatable: the sort is stable, and each owner combines its members in sorted order.
// Cost:       the sort, and then each row of src is read once, some rows after it was asked for.
#include "runtime/cpu/simd/streams.h"
#include "runtime/cpu/simd/tiles.h"
#include "scatter/cpu/jobs.h"
#include "scatter/cpu/simd/partials.h"
#include "scatter/portable/forward.h"

namespace millpond::scatter::tuned {
namespace {

using namespace simd;

// A maximum that keeps no record need not count its ties.
template <class T, int N, int kReduce, bool kHasTallies>
class Reducer {
 public:
  Reducer(const SortGroupsJob& job, Long outer)
      : job_(job),
        outer_(outer),
        mirror_(mirror_for<W>(p_.options.reduce)),
        src_(job.problem->input<T>(kSrc) + walked_offsets(&p_, outer).to + (p_.entries > 0 ? outer * p_.src.outer : 0)),
        self_(job.problem->input<T>(kSelf) + walked_offsets(&p_, outer).from),
        out_(job.problem->written<T>() + walked_offsets(&p_, outer).from) {}

  void reduce_chunk(Long chunk) const {
    const Range<Long> members = chunk_members(job_.keys, &p_, chunk);
    if (members.begin == members.end) return;
    Lanes totals[kSlab];
    for_each_slab([&](Range<Long> slab) MP_INLINED {
      reduce_slab(members, p_.level - 1, slab, totals);
      for (Long next = slab.begin; next < slab.end; next += N) {
        W* cells = chunk_cells(p_.level, chunk, lesser(next, slab.end - N));
        const Lanes& total = totals[(next - slab.begin) / N];
        store_bits(cells, total.value);
        if (kHasTallies) store_bits(cells + p_.inner, total.tally);
        if (has_factor(kReduce)) store_bits(cells + 2 * p_.inner, total.factor);
      }
    });
  }

  void reduce_group(Long slot, Range<Long> members) const {
    const T* self = self_ + offset_of({outer_, slot, 0}, p_.self);
    const auto load_self = [&](Long lane) MP_INLINED {
      return p_.options.include_self != 0 ? load<N>(self + lane * p_.self.inner, p_.self.inner) : V{};
    };
    // The last vector may overlap the one before, which an update in place will have written by then.
    const V last_self = load_self(p_.inner - N);
    constexpr int kEntriesAhead = 4;
    const Three ahead = {outer_, job_.keys[lesser(members.end + kEntriesAhead, p_.entries - 1)], 0};
    const Long count = members.end - members.begin;
    const bool is_one_batch = count <= job_.batch;
    Lanes in_slab[kSlab];
    for_each_slab([&](Range<Long> slab) MP_INLINED {
      if (!is_one_batch) reduce_slab(members, p_.levels, slab, in_slab);
      across(slab, [&](auto vectors, Long lane, Long number) MP_INLINED {
        prefetch<vectors() * N>(self_ + offset_of(ahead, p_.self) + lane);
        prefetch<vectors() * N>(out_ + offset_of(ahead, p_.out) + lane);
        Lanes totals[vectors()];
        if (is_one_batch) {
          for (Lanes& total : totals) total = Lanes::none();
          add_rows(members, lane, totals);
        } else {
          move_totals<vectors()>(in_slab + number, totals);
        }
#pragma GCC unroll 4
        for (const Lanes& total : totals) {
          write({outer_, slot, lane}, total, count, lane == p_.inner - N ? last_self : load_self(lane));
          lane += N;
        }
      });
    });
  }

 private:
  using W = Wide<T>;
  using V = Vec<W, N>;
  using Lanes = Partials<kReduce, W, N>;
  // A slab is a part of a row, in vectors, whose totals stay in the first-level cache.
  static constexpr int kSlab = 4096 / sizeof(V);

  template <class Visit>
  MP_FN void for_each_slab(Visit visit) const {
    for (Long first = 0; first < p_.inner; first += kSlab * N)
      visit(Range<Long>{lesser(first, p_.inner - N), lesser(first + kSlab * N, p_.inner)});
  }

  // Calls `visit(vectors, first lane, number of its vector in the slab)`. Rows without vectors are short or rare, so
  // groups of their lanes would only add code.
  template <class Visit>
  static MP_FN void across(Range<Long> slab, Visit visit) {
    if constexpr (N > 1) {
      for_each_group<N>(slab.end - slab.begin, [&](auto vectors, Long lane) MP_INLINED {
        visit(vectors, slab.begin + lane, ceil_div<Long>(lane, N));
      });
    } else {
      for (Long lane = slab.begin; lane < slab.end; ++lane)
        visit(std::integral_constant<int, 1>{}, lane, lane - slab.begin);
    }
  }

  template <int U>
  static MP_FN void move_totals(const Lanes* from, Lanes* to) {
#pragma GCC unroll 4
    for (int u = 0; u < U; ++u) {
      to[u].value = from[u].value;
      if (kHasTallies) to[u].tally = from[u].tally;
      if (has_factor(kReduce)) to[u].factor = from[u].factor;
    }
  }

  [[nodiscard]] MP_FN W* chunk_cells(int level, Long chunk, Long lane) const {
    return static_cast<W*>(job_.chunks) + 3 * chunk_position(&p_, first_chunk_at(&p_, level) + chunk, {outer_, 0, 0}) +
           lane;
  }

  template <int U>
  MP_FN void add_rows(Range<Long> positions, Long lane, Lanes (&totals)[U]) const {
    constexpr int kRowsAhead = N == 1 ? 32 : 24;
    const Long step = N > 1 ? N : p_.src.inner;
    const T* column = src_ + lane * p_.src.inner;
    const W scale = term_scale<W>(p_.options);
    for (Long at = positions.begin; at < positions.end; ++at) {
      prefetch<U * N>(column + job_.order[lesser(at + kRowsAhead, p_.entries - 1)] * p_.src.row);
      const unsigned entry = job_.order[at];
      for (int u = 0; u < U; ++u) {
        const V member = load<N>(column + entry * p_.src.row + u * step);
        if constexpr (kReduce == kSum && Scalar<W>::kIsFloat) {
          totals[u].value = simd::add_scaled(totals[u].value, scale, member);
        } else {
          totals[u].add(Lanes::of(member, entry, mirror_));
        }
      }
    }
  }

  MP_FN void add_chunk(int level, Long chunk, Range<Long> slab, Lanes* total) const {
    const W* row = chunk_cells(level, chunk, 0);
    for (Long next = slab.begin; next < slab.end; next += N, ++total) {
      const W* cells = row + lesser(next, slab.end - N);
      total->add({load_bits<V>(cells), has_factor(kReduce) ? load_bits<V>(cells + 2 * p_.inner) : V{},
                  kHasTallies ? load_bits<decltype(total->tally)>(cells + p_.inner) : decltype(total->tally){}});
    }
  }

  // A batch of rows is read from end to end before the next, since memory is slow to give many rows a piece at a time.
  __attribute__((noinline)) void reduce_slab(Range<Long> members, int levels, Range<Long> slab, Lanes* in_slab) const {
    for (Long number = 0; number * N < slab.end - slab.begin; ++number) in_slab[number] = Lanes::none();
    for (Long at = members.begin; at < members.end;) {
      const Stretch stretch = next_stretch(unsigned(at), unsigned(members.end), levels, p_.chunk_bits);
      if (stretch.level > 0) {
        add_chunk(stretch.level, stretch.first, slab, in_slab);
        at += Long{1} << (stretch.level * p_.chunk_bits);
        continue;
      }
      const Range<Long> batch = {at, at + lesser<Long>(stretch.count, job_.batch)};
      across(slab, [&](auto vectors, Long lane, Long number) MP_INLINED {
        Lanes totals[vectors()];
        move_totals<vectors()>(in_slab + number, totals);
        add_rows(batch, lane, totals);
        move_totals<vectors()>(totals, in_slab + number);
      });
      at = batch.end;
    }
  }

  // `conclude`, in vectors for the common reductions.
  MP_FN void write(Three at, Lanes total, Long count, V self) const {
    const Problem& problem = *job_.problem;
    T* out = out_ + offset_of(at, p_.out);
    const bool with_self = p_.options.include_self != 0;
    if constexpr (kReduce == kSum) {
      if (!Scalar<T>::kIsFloat && p_.options.reduce == kMean) return write_by_lane(at, total, count, self);
      V sum = Lanes::times(total.value, splat<N>(sum_scale<W>(p_.options)));
      if (with_self) sum = Lanes::plus(self, sum);
      store<N>(out,
               Scalar<T>::kIsFloat && p_.options.reduce == kMean ? sum / static_cast<W>(count + int{with_self}) : sum);
      if (p_.has_record != 0 && at.outer + at.inner == 0) problem.tallies[at.row] = static_cast<unsigned>(count);
    } else if constexpr (kReduce == kMax) {
      Lanes all = with_self ? Lanes::of(self, 0, mirror_) : Lanes::none();
      const V own = all.value;
      all.add(total);
      store<N>(out, mirrored<N, W>(all.value, mirror_));
      if constexpr (kHasTallies) {
        const auto tallies = convert<unsigned, N>(all.tally) * 2;
        store_bits(problem.tallies + record_position(kMax, &p_, at),
                   tallies + convert<unsigned, N>(own == all.value ? all.tally * 0 + int{with_self} : all.tally * 0));
      }
    } else {
      if (kReduce == kFirstMax) total.value = mirrored<N, W>(total.value, mirror_);
      write_by_lane(at, total, count, self);
    }
  }

  __attribute__((noinline)) void write_by_lane(Three at, const Lanes& total, Long count, const V& self) const {
    const Problem& problem = *job_.problem;
    const int reduce = has_factor(kReduce) ? kReduce : p_.options.reduce;
    for (int lane = 0; lane < N; ++lane, ++at.inner) {
      const Partial<W> members = {lane_of<W>(total.value, lane), lane_of<W>(total.factor, lane),
                                  static_cast<unsigned>(lane_of<Rank<W>>(total.tally, lane))};
      const Outcome<W> outcome = conclude(reduce, p_.options, members, count, lane_of<W>(self, lane));
      store<1>(out_ + offset_of(at, p_.out), outcome.value);
      write_record(reduce, problem.tallies, static_cast<W*>(problem.factors), &p_, at, outcome);
    }
  }

  const SortGroupsJob job_;  // A copy, which no store can alias.
  const Params& p_ = job_.params;
  const Long outer_;
  const Rank<W> mirror_;
  const T* const src_;
  const T* const self_;
  T* const out_;
};

// Slots that receive nothing keep self, and record zeros.
template <class T>
void keep_self(const Problem& problem, Long outer, Range<Long> slots) {
  const Params& p = problem.params;
  const int reduce = p.options.reduce;
  if (p.has_record != 0 && (outer == 0 || !is_additive(reduce))) {
    const Long first = record_position(reduce, &p, {outer, slots.begin, 0});
    const Long count = record_position(reduce, &p, {outer, slots.end, 0}) - first;
    __builtin_memset(problem.tallies + first, 0, count * sizeof(unsigned));
    auto* factors = static_cast<Wide<T>*>(problem.factors);
    if (has_factor(reduce)) __builtin_memset(factors + first, 0, count * sizeof *factors);
    if (reduce == kLogSumExp) __builtin_memset(factors + target_count(&p) + first, 0, count * sizeof *factors);
  }
  if (p.in_place != 0) return;
  Extent depth = {1, 0};
  Extent rows = {slots.end - slots.begin, p.out.row};
  Extent row = {p.inner, p.out.inner};
  if (p.self.row == p.inner * p.self.inner && p.out.row == p.inner * p.out.inner) merge_extents(depth, rows, row);
  for (Long at = 0; at < rows.length; ++at) {
    const T* from = problem.input<T>(kSelf) + offset_of({outer, slots.begin + at, 0}, p.self);
    T* to = problem.written<T>() + offset_of({outer, slots.begin + at, 0}, p.out);
    if (p.self.inner == 1 && row.stride == 1) {
      copy(from, to, row.length);
    } else {
      for (Long lane = 0; lane < row.length; ++lane) to[lane * row.stride] = from[lane * p.self.inner];
    }
  }
}

// The first slot of a stretch. Stretches are equal in members plus, unless they cost nothing, slots.
Long first_slot(const SortGroupsJob& job, Long stretch) {
  const Params& p = job.params;
  if (stretch == 0 || stretch == job.stretches) return stretch == 0 ? 0 : p.slots;
  const Long weight = p.in_place != 0 && p.has_record == 0 ? 0 : 1;
  const Long wanted = (p.entries + weight * p.slots) * stretch / job.stretches;
  struct Work {
    const SortGroupsJob& job;
    Long weight;
    Long operator[](Long slot) const { return weight * slot + first_at_least(job.keys, 0, job.params.entries, slot); }
  };
  return first_at_least(Work{job, weight}, 0, p.slots, wanted);
}

template <class T, int N, int kReduce, bool kHasTallies>
void reduce_tasks(const SortGroupsJob& job, Range<Long> tasks) {
  const Params& p = job.params;
  const Long per_outer = p.level > 0 ? chunks_at(&p, p.level) : job.stretches;
  for (Long outer = tasks.begin / per_outer; outer * per_outer < tasks.end; ++outer) {
    const Reducer<T, N, kReduce, kHasTallies> reducer(job, outer);
    const Range<Long> own = {greater<Long>(tasks.begin - outer * per_outer, 0),
                             lesser(tasks.end - outer * per_outer, per_outer)};
    if (p.level > 0) {
      for (Long chunk = own.begin; chunk < own.end; ++chunk) reducer.reduce_chunk(chunk);
      continue;
    }
    Long slot = first_slot(job, own.begin);
    const Long end = first_slot(job, own.end);
    for (Long at = first_at_least(job.keys, 0, p.entries, slot); at < p.entries && job.keys[at] < end;) {
      const Range<Long> members = members_from(job.keys, &p, at);
      if (job.keys[at] > slot) keep_self<T>(*job.problem, outer, {slot, job.keys[at]});
      reducer.reduce_group(job.keys[at], members);
      slot = Long{job.keys[at]} + 1;
      at = members.end;
    }
    if (slot < end) keep_self<T>(*job.problem, outer, {slot, end});
  }
}

template <class T, int N>
void reduce_tasks(const SortGroupsJob& job, Range<Long> tasks) {
  const int reduce = job.params.options.reduce;
  if (is_additive(reduce)) return reduce_tasks<T, N, kSum, false>(job, tasks);
  if (reduce == kProd) return reduce_tasks<T, N, kProd, true>(job, tasks);
  if constexpr (Scalar<T>::kIsFloat) {
    if (reduce == kLogSumExp) return reduce_tasks<T, N, kLogSumExp, false>(job, tasks);
  }
  if (takes_first(reduce)) return reduce_tasks<T, N, kFirstMax, true>(job, tasks);
  job.params.has_record != 0 ? reduce_tasks<T, N, kMax, true>(job, tasks) : reduce_tasks<T, N, kMax, false>(job, tasks);
}

}  // namespace

template <cpu::Isa>
void SortGroupsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  if (!has_vectors)
    return with_any(problem->dtype, [&](auto element) { reduce_tasks<decltype(element), 1>(*this, tasks); });
  with_float_or_int64(problem->dtype, [&](auto element) {
    using T = decltype(element);
    reduce_tasks<T, kLanes<Wide<T>>>(*this, tasks);
  });
}
template void SortGroupsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::scatter::tuned
