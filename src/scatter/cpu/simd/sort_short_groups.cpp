// Sums and extremes in which most targets get one member or none, made in the output itself, whatever its strides.
// Owner:      a task owns some rows of lanes, or a part of a long one, for the groups that start in a stretch of the
//             sorted entries.
// Repeatable: the sort is stable, and each lane adds its members in sorted order.
// Cost:       the sort, and a step for each member. Nothing else is touched, but for a copy of self beforehand.
#include "runtime/cpu/simd/streams.h"
#include "scatter/cpu/jobs.h"
#include "scatter/portable/params.h"

namespace millpond::scatter::tuned {
namespace {

using namespace simd;

template <class T>
struct Row {
  T* out;
  const T* src;
  Long length, out_step, src_step;
};

template <class T>
MP_FN void add_one(Row<T> row, Wide<T> alpha) {
  constexpr int N = kLanes<Wide<T>>;
  Long at = 0;
  if (row.out_step == 1 && row.src_step == 1) {
    for (; at + N <= row.length; at += N) store<N>(row.out + at, load<N>(row.out + at) + alpha * load<N>(row.src + at));
  }
  if (at == row.length) return;
  T* out = row.out + at * row.out_step;
  const T* src = row.src + at * row.src_step;
#pragma GCC unroll 4
  for (; at < row.length; ++at, out += row.out_step, src += row.src_step)
    store<1>(out, load<1>(out) + alpha * load<1>(src));
}

// A group may be long after all, so it is summed in 64 bits.
template <class T>
void add_several(const Params& p, Row<T> row, const unsigned* order, Long count) {
  using W = Wide<T>;
  constexpr Long kAtOnce = 64;
  const double scale = term_scale<W>(p.options);
  for (Long first = 0; first < row.length; first += kAtOnce) {
    const Long lanes = lesser(kAtOnce, row.length - first);
    double sums[kAtOnce];
    for (Long at = 0; at < lanes; ++at) sums[at] = -0.0;
    for (Long member = 0; member < count; ++member) {
      const T* src = row.src + order[member] * p.src.row + first * row.src_step;
      for (Long at = 0; at < lanes; ++at) sums[at] += scale * load<1>(src + at * row.src_step);
    }
    for (Long at = 0; at < lanes; ++at) {
      T* out = row.out + (first + at) * row.out_step;
      store<1>(out, load<1>(out) + static_cast<W>(sums[at]));
    }
  }
}

template <int kReduce, class T>
MP_FN void take_extremes(const Params& p, Row<T> row, const unsigned* order, Long count) {
  for (Long at = 0; at < row.length; ++at, row.out += row.out_step, row.src += row.src_step) {
    Partial<Wide<T>> all = partial_of(kReduce, load<1>(row.src + order[0] * p.src.row), 0);
    for (Long member = 1; member < count; ++member)
      all = combine(kReduce, all, partial_of(kReduce, load<1>(row.src + order[member] * p.src.row), 0));
    store<1>(row.out, conclude(kReduce, p.options, all, count, load<1>(row.out)).value);
  }
}

template <int kReduce, class T>
void reduce_groups(const SortShortGroupsJob& job, Long task) {
  constexpr int kEntriesAhead = 8;
  const Params& p = job.problem->params;
  const Wide<T> alpha = as_wide(p.options.alpha, Wide<T>{});
  const Range<Long> entries = job.entries.part(task % job.entries.parts);
  const Range<Long> columns = job.columns.part(task / job.entries.parts % job.columns.parts);
  const Range<Long> rows = job.rows.part(task / job.entries.parts / job.columns.parts);
  const unsigned* keys = job.keys;
  const unsigned* order = job.order;
  const Long last = p.entries - 1, out_row = p.out.row, src_row = p.src.row;
  Long first = entries.begin;
  while (first > 0 && first < entries.end && keys[first] == keys[first - 1]) ++first;
  // Rows are evenly spaced along the last axis of their walk.
  const Walk& walk = p.outer_walk;
  const Long run = walk.rank > 0 ? walk.shape[walk.rank - 1] : p.outer;
  const Offsets step =
      walk.rank > 0 ? Offsets{walk.from[walk.rank - 1], walk.to[walk.rank - 1]} : Offsets{p.out.outer, p.src.outer};
  Row<T> lanes = {nullptr, nullptr, columns.end - columns.begin, p.out.inner, p.src.inner};
  for (Long outer = rows.begin, left = 0; outer < rows.end; ++outer, --left) {
    if (left > 0) {
      lanes.out += step.from, lanes.src += step.to;
    } else {
      const Offsets walked = walked_offsets(&p, outer);
      lanes.out = job.problem->written<T>() + walked.from + offset_of({outer, 0, columns.begin}, p.out);
      lanes.src = job.problem->input<T>(kSrc) + walked.to + offset_of({outer, 0, columns.begin}, p.src);
      left = run - outer % run;
    }
    for (Long at = first, end = 0; at < entries.end; at = end) {
      const Long ahead = lesser(at + kEntriesAhead, last);
      __builtin_prefetch(lanes.out + keys[ahead] * out_row), __builtin_prefetch(lanes.src + order[ahead] * src_row);
      for (end = at + 1; end <= last && keys[end] == keys[at];) ++end;
      Row<T> row = lanes;
      row.out += keys[at] * out_row;
      if (kReduce != kSum) {
        take_extremes<kReduce>(p, row, order + at, end - at);
      } else if (end > at + 1) {
        add_several(p, row, order + at, end - at);
      } else {
        row.src += order[at] * src_row;
        add_one(row, alpha);
      }
    }
  }
}

}  // namespace

template <cpu::Isa>
void SortShortGroupsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_float(problem->dtype, [&](auto element) {
    using T = decltype(element);
    const int reduce = problem->params.options.reduce;
    const auto run_task = reduce == kSum   ? reduce_groups<kSum, T>
                          : reduce == kMax ? reduce_groups<kMax, T>
                                           : reduce_groups<kMin, T>;
    for (Long task = tasks.begin; task < tasks.end; ++task) run_task(*this, task);
  });
}
template void SortShortGroupsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::scatter::tuned
