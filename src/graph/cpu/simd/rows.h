// The arithmetic of portable/params.h without branches, for N lanes of a row.
#pragma once

#include "graph/cpu/jobs.h"
#include "graph/portable/products.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::graph::tuned {
inline namespace MILLPOND_ISA {

using simd::Vec;

// Calls `visit(lanes, within)` over one head, where `lanes` is an integral constant: whole vectors, and then 1.
template <class T, class Visit>
MP_FN void across_head(Long depth, Visit visit) {
  constexpr int N = simd::kLanes<Wide<T>>;
  Long within = 0;
  for (; within + N <= depth; within += N) visit(std::integral_constant<int, N>{}, within);
#pragma GCC unroll 1
  for (Long left = depth % N; left > 0; --left) visit(std::integral_constant<int, 1>{}, within++);
}

template <class T>
struct Rows {
  using W = Wide<T>;
  const Params p;  // A copy, which no store can alias.
  const Inputs<const T*, const unsigned*> in;

  MP_FN Rows(const Params& params, const Inputs<const T*, const unsigned*>& inputs) : p(params), in(inputs) {}

  [[nodiscard]] MP_FN Long columns() const { return p.heads * p.depth; }

  [[nodiscard]] MP_FN Edge edge_at(Long position) const {
    return edge_between(&p, in.sorted[numbers_begin(&p) + position], in.sorted[position], neighbour_at(position));
  }

  [[nodiscard]] MP_FN Long neighbour_at(Long position) const { return in.sorted[neighbours_begin(&p) + position]; }

  // Asks for what a later edge will read, some lines ahead. The processor follows a long row by itself.
  MP_FN void fetch_ahead(Long position) const {
    constexpr Long kLinesAhead = 48;
    const Long bytes = lesser<Long>(columns() * sizeof(T), 16 * cpu::kCacheLine);
    position = lesser(position + (bytes > 2 * cpu::kCacheLine ? kLinesAhead / 6 : kLinesAhead / 2), p.entries - 1);
    const auto* row = reinterpret_cast<const char*>(in.at_neighbours + neighbour_at(position) * columns());
    for (Long at = 0; at < bytes; at += cpu::kCacheLine) __builtin_prefetch(row + at);
    __builtin_prefetch(row + bytes - 1);
    if (in.at_edges != nullptr)
      __builtin_prefetch(in.at_edges + in.sorted[numbers_begin(&p) + position] * p.at_edges.edge);
  }

  // Ones if there are none.
  template <int N>
  [[nodiscard]] MP_FN Vec<W, N> weights(bool exist, const T* all, EdgeStrides strides, Long edge, Column column) const {
    if (!exist) return simd::splat<N>(W{1});
    return simd::load<N>(all + weight_offset(&p, strides, edge, column), p.weighs_columns != 0 ? strides.weight : 0);
  }

  template <int N>
  [[nodiscard]] MP_FN Vec<W, N> messages(const T* row, bool has_weight, const T* all, EdgeStrides strides, Long edge,
                                         Column column) const {
    if (!has_weight) return simd::load<N>(row);
    T rounded[N];
    simd::store<N>(rounded, simd::load<N>(row) * weights<N>(true, all, strides, edge, column));
    return simd::load<N>(rounded);
  }

  template <int N>
  [[nodiscard]] MP_FN Vec<W, N> shares_if_tied(Edge edge, Column column, Vec<W, N> products) const {
    const Long at = node_offset(&p, edge.target, column);
    const auto extremes = simd::load<N>(in.saved_out + at);
    const auto own = messages<N>(in.saved_x + node_offset(&p, edge.source, column), p.has_saved_weight != 0,
                                 in.saved_weight, p.saved_weight, edge.number, column);
    const auto ties = simd::convert<W, N>(simd::load_bits<Vec<int, N>>(in.saved_ties + at));
    const auto shares = own == extremes ? products / ties : Vec<W, N>{};
    return extremes == extremes ? shares : extremes;  // NOLINT(misc-redundant-expression)
  }
};

}  // namespace MILLPOND_ISA
}  // namespace millpond::graph::tuned
