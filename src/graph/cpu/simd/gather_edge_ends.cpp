// The products of the rows at both ends of each edge, with vectors along the rows.
// Owner:      a task owns some edges.
// Repeatable: each lane sums its columns in order, and then the lanes are added in order.
// Cost:       edges go in the order of their targets, so only the sources' rows are sought.
#include "graph/cpu/simd/rows.h"

namespace millpond::graph::tuned {
namespace {

using namespace simd;

template <class T, bool kIsTied>
void multiply_rows(const Problem& problem, Range<Long> positions) {
  using W = Wide<T>;
  constexpr int kWhole = kLanes<W>;
  const Rows<T> rows{problem.params, problem.inputs<T>()};
  const Params& p = rows.p;
  for (Long position = positions.begin; position < positions.end; ++position) {
    rows.fetch_ahead(position);
    const Edge edge = rows.edge_at(position);
    const Long count = edges_into(rows.in.target_starts, edge.target);
    T* result = problem.result<T>() + edge.number * p.at_edges.edge;
    const auto products = [&](auto lanes, Column column) MP_INLINED {
      constexpr int N = lanes();
      const auto whole = load<N>(rows.in.at_neighbours + node_offset(&p, edge.source, column)) *
                         load<N>(rows.in.at_owners + node_offset(&p, edge.target, column));
      return kIsTied ? rows.template shares_if_tied<N>(edge, column, whole) : whole;
    };
    if (p.weighs_columns != 0) {
      across_head<T>(p.depth, [&](auto lanes, Long within) MP_INLINED {
        const Vec<W, lanes()> own = products(lanes, {0, within});
        const Vec<W, lanes()> values[] = {p.reduce == scatter::kMean ? own / static_cast<W>(count) : own};
        store_group<lanes()>(result + within * p.at_edges.weight, p.at_edges.weight, values);
      });
      continue;
    }
    for (Long head = 0; head < p.heads; ++head) {
      Vec<W, kWhole> sums{};
      W sum = 0;
      across_head<T>(p.depth, [&](auto lanes, Long within) MP_INLINED {
        if constexpr (lanes() == 1) {
          sum += products(lanes, {head, within});
        } else {
          sums += products(lanes, {head, within});
        }
      });
      for (int lane = 0; lane < kWhole; lane += 2) sum += sums[lane] + sums[lane + 1];
      store<1>(result + head * p.at_edges.weight, conclude(&p, sum, count));
    }
  }
}

}  // namespace

template <cpu::Isa>
void GatherEdgeEndsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_float(problem->dtype, [&](auto element) {
    using T = decltype(element);
    problem->shares_by_ties() ? multiply_rows<T, true>(*problem, tasks) : multiply_rows<T, false>(*problem, tasks);
  });
}
template void GatherEdgeEndsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::graph::tuned
