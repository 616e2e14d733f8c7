// Sums and extremes over the edges of each node, with vectors along the rows. The scheme is that of
// portable/products.h.
// Owner:      a task owns a stretch of the nodes, or one chunk that lies within a single node's edges.
// Repeatable: the sort is stable, and each owner combines its edges in sorted order.
// Cost:       a row is read whole for each edge, some edges after it was asked for. The totals stay in the nearest
//             cache, or for the sum of a short row in registers.
#include "graph/cpu/simd/rows.h"
#include "scatter/cpu/simd/partials.h"

namespace millpond::graph::tuned {
namespace {

using namespace simd;

template <class T>
class Reducer : Rows<T> {
 public:
  Reducer(const GatherNeighboursJob& job, char* scratch)
      : Rows<T>{job.params, job.problem->inputs<T>()},
        job_(job),
        values_(reinterpret_cast<W*>(scratch)),
        ties_(values_ + columns()),
        mirror_(scatter::tuned::mirror_for<W>(p.reduce)) {}

  void reduce_chunk(Long chunk) const {
    const Range<Long> members = members_of(in.sorted, &p, chunk);
    if (members.begin == members.end) return;
    reduce(members);
    __builtin_memcpy(chunk_totals(p.level, chunk), values_, totals_length() * sizeof(W));
  }

  void reduce_nodes(Range<Long> nodes) const {
    constexpr int N = kLanes<W>;
    const bool is_scaled_sum = p.heads == 1 && p.weighs_columns == 0 && !scatter::shares_ties(p.reduce);
    if (!is_scaled_sum || p.depth > 8 * N || (p.depth < N && kIsa != cpu::Isa::kBaseline)) {
      for (Long node = nodes.begin; node < nodes.end; ++node) reduce_node(node);
      return;
    }
    if constexpr (kIsa == cpu::Isa::kBaseline) {
      if (p.depth < N) return p.depth == 1 ? sum_short_rows<1, 1>(nodes) : sum_short_rows<1, 3>(nodes);
    }
    if (p.depth <= 2 * N) return sum_short_rows<N, 2>(nodes);
    p.depth <= 4 * N ? sum_short_rows<N, 4>(nodes) : sum_short_rows<N, 8>(nodes);
  }

 private:
  using W = Wide<T>;
  using Rows<T>::p;
  using Rows<T>::in;
  using Rows<T>::columns;

  // Of at most U vectors. Those that would pass the row's end overlap the ones before.
  template <int N, int U>
  __attribute__((noinline)) void sum_short_rows(Range<Long> nodes) const {
    constexpr Long kEdgesAhead = 24;
    const Long depth = p.depth, last = p.entries - 1, longest = Long{1} << p.chunk_bits;
    const unsigned *starts = in.sorted + starts_begin(&p), *neighbours = in.sorted + neighbours_begin(&p);
    const T* const table = in.at_neighbours;
    const bool is_scaled = p.has_weight != 0 || divides_each_term(&p);
    const auto offset = [depth](int u)
                            MP_INLINED { return u < U / 2 ? Long{u} * N : lesser<Long>(Long{u} * N, depth - N); };
    for (Long node = nodes.begin; node < nodes.end; ++node) {
      const Long begin = starts[node], end = starts[node + 1];
      if (end == begin || end - begin >= longest) {
        reduce_node(node);
        continue;
      }
      Vec<W, N> totals[U];
      for (auto& total : totals) total = splat<N>(-W{0});
      const auto add_rows = [&](auto scale_at) MP_INLINED {
        for (Long at = begin; at < end; ++at) {
          const T* later = table + neighbours[lesser(at + kEdgesAhead, last)] * depth;
          for (int column = 0; column < U * N; column += cpu::kCacheLine / sizeof(T))
            __builtin_prefetch(later + column);
          const T* row = table + neighbours[at] * depth;
          const W scale = scale_at(at);
          for (int u = 0; u < U; ++u) totals[u] += scale * load<N>(row + offset(u));
        }
      };
      if (is_scaled) {
        add_rows([&](Long at) MP_INLINED { return share_at(at) * weight_at(at, 0); });
      } else {
        add_rows([](Long /*at*/) MP_INLINED { return W{1}; });
      }
      T* result = job_.problem->result<T>() + node * depth;
      for (int u = 0; u < U; ++u)
        store<N>(result + offset(u), divides_the_total(&p) ? totals[u] / static_cast<W>(end - begin) : totals[u]);
    }
  }

  __attribute__((noinline)) void reduce_node(Long node) const {
    const Range<Long> members = members_of(in.sorted, &p, node);
    const Long count = members.end - members.begin;
    T* result = job_.problem->result<T>() + node * columns();
    reduce(members);
    const auto divisor = static_cast<W>(divides_the_total(&p) ? count : 1);
    const Rank<W> mirror = p.finds_extremes != 0 ? mirror_ : 0;
    across_head<T>(columns(), [&](auto lanes, Long at) MP_INLINED {
      constexpr int N = lanes();
      const auto totals = scatter::tuned::mirrored<N, W>(load<N>(values_ + at), mirror);
      store<N>(result + at, count == 0 ? Vec<W, N>{} : divisor == 1 ? totals : totals / divisor);
      if (p.has_ties != 0)
        store_bits(job_.problem->ties + node * columns() + at, convert<int, N>(load_bits<Vec<Rank<W>, N>>(ties_ + at)));
    });
  }

  [[nodiscard]] MP_FN Long totals_length() const { return (p.finds_extremes != 0 ? 2 : 1) * columns(); }

  [[nodiscard]] MP_FN W* chunk_totals(int level, Long chunk) const {
    return static_cast<W*>(job_.chunks) + (scatter::first_chunk_at(&p, level) + chunk) * totals_length();
  }

  // Calls `visit(lanes, column, its number in the row)`.
  template <class Visit>
  MP_FN void across_row(Visit visit) const {
    for (Long head = 0; head < p.heads; ++head) {
      across_head<T>(p.depth, [&](auto lanes, Long within) MP_INLINED {
        visit(lanes, Column{head, within}, head * p.depth + within);
      });
    }
  }

  // Of values that are mirrored already.
  template <int N>
  MP_FN void join_extremes(Long at, Vec<W, N> values, Vec<Rank<W>, N> ties) const {
    scatter::tuned::Partials<scatter::kMax, W, N> total = {load<N>(values_ + at), Vec<W, N>{},
                                                           load_bits<Vec<Rank<W>, N>>(ties_ + at)};
    total.add({values, Vec<W, N>{}, ties});
    store_bits(values_ + at, total.value);
    store_bits(ties_ + at, total.tally);
  }

  void add_chunk(const W* later) const {
    across_head<T>(columns(), [&](auto lanes, Long at) MP_INLINED {
      constexpr int N = lanes();
      if (p.finds_extremes == 0) return store_bits(values_ + at, load<N>(values_ + at) + load<N>(later + at));
      join_extremes<N>(at, load<N>(later + at), load_bits<Vec<Rank<W>, N>>(later + columns() + at));
    });
  }

  [[nodiscard]] MP_FN W share_at(Long position) const {
    return divides_each_term(&p) ? 1 / static_cast<W>(edges_into(in.target_starts, this->neighbour_at(position))) : 1;
  }

  [[nodiscard]] MP_FN W weight_at(Long position, Long head) const {
    if (p.has_weight == 0) return 1;
    return load<1>(in.at_edges + weight_offset(&p, p.at_edges, in.sorted[numbers_begin(&p) + position], {head, 0}));
  }

  // R edges at a time, to share the loads and stores of the totals.
  template <int R>
  MP_FN void add_scaled_rows(Long position) const {
    const T* rows[R];
    W shares[R];
    for (int r = 0; r < R; ++r) {
      this->fetch_ahead(position + r);
      rows[r] = in.at_neighbours + this->neighbour_at(position + r) * columns();
      shares[r] = share_at(position + r);
    }
    for (Long head = 0; head < p.heads; ++head) {
      W scales[R];
      for (int r = 0; r < R; ++r) scales[r] = shares[r] * weight_at(position + r, head);
      const Long first = head * p.depth;
      W* totals = values_ + first;
      across_head<T>(p.depth, [&](auto lanes, Long at) MP_INLINED {
        constexpr int N = lanes();
        auto total = load<N>(totals + at);
        for (int r = 0; r < R; ++r) total = add_scaled(total, scales[r], load<N>(rows[r] + first + at));
        store_bits(totals + at, total);
      });
    }
  }

  __attribute__((noinline)) void add_by_column(Long position) const {
    this->fetch_ahead(position);
    const Edge edge = this->edge_at(position);
    const T* row = in.at_neighbours + this->neighbour_at(position) * columns();
    if (p.finds_extremes != 0) {
      return across_row([&](auto lanes, Column column, Long at) MP_INLINED {
        constexpr int N = lanes();
        const auto own =
            this->template messages<N>(row + at, p.has_weight != 0, in.at_edges, p.at_edges, edge.number, column);
        join_extremes<N>(at, scatter::tuned::mirrored<N, W>(own, mirror_), splat<N>(Rank<W>{1}));
      });
    }
    const W share = share_at(position);
    across_row([&](auto lanes, Column column, Long at) MP_INLINED {
      constexpr int N = lanes();
      auto terms = load<N>(row + at) *
                   this->template weights<N>(p.has_weight != 0, in.at_edges, p.at_edges, edge.number, column);
      if (scatter::shares_ties(p.reduce)) terms = this->template shares_if_tied<N>(edge, column, terms);
      store_bits(values_ + at, add_scaled(load<N>(values_ + at), share, terms));
    });
  }

  __attribute__((noinline)) void reduce(Range<Long> members) const {
    constexpr int kRowsAtOnce = 4;
    const W none = scatter::no_members<W>(p.finds_extremes != 0 ? scatter::kMax : scatter::kSum).value;
    across_head<T>(columns(), [&](auto lanes, Long at) MP_INLINED {
      store_bits(values_ + at, splat<lanes()>(none));
      if (p.finds_extremes != 0) store_bits(ties_ + at, Vec<W, lanes()>{});
    });
    const bool is_by_column = scatter::shares_ties(p.reduce) || p.weighs_columns != 0;
    for (Long at = members.begin; at < members.end;) {
      const scatter::Stretch stretch = next_stretch(&p, at, members.end);
      const Long end = at + (Long{stretch.count} << (stretch.level * p.chunk_bits));
      if (stretch.level > 0) {
        for (Long chunk = 0; chunk < stretch.count; ++chunk)
          add_chunk(chunk_totals(stretch.level, stretch.first + chunk));
      } else if (is_by_column) {
        for (; at < end; ++at) add_by_column(at);
      } else {
        for (; at + kRowsAtOnce <= end; at += kRowsAtOnce) add_scaled_rows<kRowsAtOnce>(at);
        for (; at < end; ++at) add_scaled_rows<1>(at);
      }
      at = end;
    }
  }

  const GatherNeighboursJob& job_;
  W* const values_;
  W* const ties_;  // Integers of that size.
  const Rank<W> mirror_;
};

// The first node of a stretch. Stretches are equal in edges plus nodes.
Long first_node(const GatherNeighboursJob& job, Long stretch) {
  const Params& p = job.params;
  struct Work {
    const unsigned* starts;
    Long operator[](Long node) const { return starts[node] + node; }
  };
  return first_at_least(Work{job.problem->sorted + starts_begin(&p)}, 0, p.slots,
                        (p.entries + p.slots) * stretch / job.stretches);
}

}  // namespace

template <cpu::Isa>
void GatherNeighboursJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem->dtype, [&](auto element) {
    const Reducer<decltype(element)> reducer(*this, scratch);
    if (params.level > 0) {
      for (Long chunk = tasks.begin; chunk < tasks.end; ++chunk) reducer.reduce_chunk(chunk);
      return;
    }
    reducer.reduce_nodes({first_node(*this, tasks.begin), first_node(*this, tasks.end)});
  });
}
template void GatherNeighboursJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::graph::tuned
