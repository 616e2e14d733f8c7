// The portable kernels' launches for graphs, on any back end. Tuned kernels go through the same levels.
#pragma once

#include "graph/portable/products.h"
#include "graph/problem.h"
#include "runtime/sharing.h"
#include "runtime/sorting.h"

namespace millpond::graph {

MP_KERNEL(Keys, graph_keys);
MP_KERNEL(Neighbours, graph_neighbours);
MP_KERNEL(ToNodes, graph_to_nodes);
MP_GROUP_KERNEL(ToEdges, graph_to_edges, Meeting<Wide<T>>);

template <class Launcher>
void run_sort(const Context& context, const SortProblem& problem) {
  Launcher launcher(context);
  const SortParams& p = problem.params;
  SortJob sort;
  carve_workspace(
      context, [&](Carver& carver) { sort = carve_sort<Launcher>(carver, p.entries, p.owner.nodes, problem.sorted); });
  const auto* neighbours32 = typed<int>(problem.neighbours);
  const auto* neighbours64 = typed<Long>(problem.neighbours);
  const auto fill = [&](unsigned* keys, unsigned* numbers) {
    return deferred<Keys>(p.entries, p, typed<int>(problem.owners), typed<Long>(problem.owners), neighbours32,
                          neighbours64, keys, numbers, launcher.faults());
  };
  sort_between(launcher, sort, fill,
               deferred<Neighbours>(greater(p.entries, p.owner.nodes + 1), p, neighbours32, neighbours64,
                                    problem.earlier_numbers, problem.sorted));
}

// Calls `launch(owners)` with `p` at each level of chunks, and last at that of the nodes.
template <class Launch>
void for_each_level(Params& p, Launch&& launch) {
  for (p.level = 1; p.level <= p.levels; ++p.level) launch(scatter::chunks_at(&p, p.level));
  p.level = 0;
  launch(p.slots);
}

template <class T, class Launcher>
void launch_to_nodes(Launcher& launcher, const Problem& given) {
  constexpr int kChunkBits = 8;
  Params p = given.params;
  const Long chunk_count = scatter::plan_chunks(&p, kChunkBits);
  scatter::Partial<Wide<T>>* chunks = nullptr;
  const auto carve = [&](Carver& carver) {
    chunks = carver.take<scatter::Partial<Wide<T>>>(chunk_count * given.columns());
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    const auto in = problem.inputs<T>();
    for_each_level(p, [&](Long owners) {
      launcher.template launch<ToNodes, T>(owners * problem.columns(), p, in.at_neighbours, in.at_edges, in.sorted,
                                           in.target_starts, in.saved_x, in.saved_weight, in.saved_out, in.saved_ties,
                                           chunks, problem.result<T>(), problem.ties);
    });
  });
}

template <class T, class Launcher>
void launch_to_edges(Launcher& launcher, const Problem& given) {
  const Params& p = given.params;
  SharedLaunch<ToEdges, T, Launcher> shared(
      {p.entries * weights_per_edge(&p), 1, {p.weighs_columns != 0 ? 1 : p.depth, 1, 1}, false});
  const auto carve = [&](Carver& carver) { shared.carve(carver); };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    const auto in = problem.inputs<T>();
    shared.run(launcher, p, in.at_neighbours, in.at_owners, in.sorted, in.saved_x, in.saved_weight, in.saved_out,
               in.saved_ties, problem.result<T>());
  });
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    problem.to == kEdges ? launch_to_edges<T>(launcher, problem) : launch_to_nodes<T>(launcher, problem);
  });
}

}  // namespace millpond::graph
