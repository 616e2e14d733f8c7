// The gradient of max pooling. Each output names its one input, so it is added there, without vectors.
// Owner:      a task owns a block of the input gradient, sums it in a tile, and rounds it once.
// Repeatable: it takes the outputs near the block in row-major order.
// Cost:       a few cycles per output, whatever the window. Those near two blocks are read by both.
#include "pool/cpu/simd/block.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

using Unsigned = unsigned long;  // Wraps, as an index may be anything.

template <class Cell>
struct Sums {
  Cell* cells;
  Cell* elsewhere;  // Takes the gradients that belong to other blocks.
  Unsigned count, width;
  const Unsigned* by_place;  // The offset of each tap from its window's origin.
};

// Output i of the run goes to `base + i * base_step`, plus the offset of its winner.
template <class T, class Position, class Cell>
MP_FN void add_run(Sums<Cell> sums, const T* gradients, Long gradient_step, const Position* positions,
                   Long position_step, Long count, Unsigned base, Unsigned base_step) {
  update_in_batches(
      count,
      [&]() MP_INLINED {
        const Unsigned offset = sizeof(Position) == 1 ? sums.by_place[*positions] : *positions * sums.width;
        Cell* cell = base + offset < sums.count ? sums.cells + (base + offset) : sums.elsewhere;
        positions += position_step, base += base_step;
        return cell;
      },
      [&](Cell* cell) MP_INLINED {
        store<1>(cell, load<1>(cell) + load<1>(gradients));
        gradients += gradient_step;
      });
}

template <class T, class Position, class Cell>
void sum_block(const Params& p, const T* gradients, const Position* positions, Five first, Five size, Neighbours near,
               Sums<Cell> sums) {
  clear(sums.cells, sums.count);
  constexpr bool kHasOrigins = sizeof(Position) == 1;
  const auto origin = [&](Axis<Long> axis, Long output)
                          MP_INLINED { return kHasOrigins ? window_at(p.placement, axis, output).origin : 0; };
  const bool runs_along_row = size.c == 1 && (!kHasOrigins || p.placement == kSliding);
  for (Long z = near.z.begin; z < near.z.end; ++z) {
    for (Long y = near.y.begin; y < near.y.end; ++y) {
      const Long row = flat_index(&p, {0, 0, origin(p.z, z), origin(p.y, y), 0}) - flat_index(&p, first);
      const Five at = {first.n, first.c, z, y, near.x.begin};
      const T* gradient = gradients + offset_of(at, p.output);
      const Position* position = positions + offset_of(at, p.positions);
      if (runs_along_row) {
        add_run(sums, gradient, p.output.x, position, p.positions.x, near.x.end - near.x.begin,
                (row + origin(p.x, near.x.begin)) * sums.width, kHasOrigins ? p.x.stride * sums.width : 0);
        continue;
      }
      for (Long x = near.x.begin; x < near.x.end; ++x, gradient += p.output.x, position += p.positions.x) {
        add_run(sums, gradient, p.output.c, position, p.positions.c, size.c, (row + origin(p.x, x)) * sums.width, 1);
      }
    }
  }
}

// Going row by row, short rows would be all overhead. `origins` has the flat index of each window's origin.
template <class T, class Position, class Cell>
void sum_planes(const Params& p, const T* gradients, const Position* positions, Long planes, const Unsigned* origins,
                Sums<Cell> sums) {
  const Long outputs = output_plane(&p);
  clear(sums.cells, planes * sums.count);
  for (Long plane = 0; plane < planes; ++plane, sums.cells += sums.count) {
    const T* gradient = gradients + plane * p.output.c;
    const Position* position = positions + plane * p.positions.c;
    const Unsigned* origin = origins;
    update_in_batches(
        outputs,
        [&]() MP_INLINED {
          // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): with places, each output has an origin.
          const Unsigned at = sizeof(Position) == 1 ? *origin++ + sums.by_place[*position++] : *position++;
          return at < sums.count ? sums.cells + at : sums.elsewhere;
        },
        [&](Cell* cell) MP_INLINED { store<1>(cell, load<1>(cell) + load<1>(gradient++)); });
  }
}

template <class T, class Position>
void sum_small_planes(const PushWinnersJob& job, const Params& p, Range<Long> tasks, const Unsigned* by_place,
                      char* scratch) {
  const Problem& problem = job.problem;
  Unsigned origins[PushWinnersJob::kMostListed];
  for (Long z = 0, at = 0; p.recorded == kPlaces && z < p.z.outputs; ++z) {
    for (Long y = 0; y < p.y.outputs; ++y) {
      const Long row =
          flat_index(&p, {0, 0, window_at(p.placement, p.z, z).origin, window_at(p.placement, p.y, y).origin, 0});
      for (Long x = 0; x < p.x.outputs; ++x) origins[at++] = row + window_at(p.placement, p.x, x).origin;
    }
  }
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Five first = job.blocks.first_of(task);
    const Long planes = job.blocks.size_from(first).c;
    const auto sum_in = [&](auto* cells) {
      std::remove_pointer_t<decltype(cells)> elsewhere{};
      sum_planes(p, static_cast<const T*>(problem.source) + offset_of(first, p.output),
                 static_cast<const Position*>(problem.positions) + offset_of(first, p.positions), planes, origins,
                 Sums<decltype(elsewhere)>{cells, &elsewhere, Unsigned(input_plane(&p)), 1, by_place});
    };
    if (job.in_place) {
      sum_in(static_cast<T*>(problem.result) + offset_of(first, p.input));
    } else {
      sum_in(reinterpret_cast<Wide<T>*>(scratch));
      store_tile(reinterpret_cast<Wide<T>*>(scratch), 1,
                 {problem.result,
                  problem.dtype,
                  offset_of(first, p.input),
                  {1, 0},
                  {1, 0},
                  {1, 0},
                  {planes * input_plane(&p), 1}});
    }
  }
}

template <class T, class Position>
void sum_blocks(const PushWinnersJob& job, Range<Long> tasks, char* scratch) {
  using W = Wide<T>;
  const Problem& problem = job.problem;
  const Params p = problem.params;
  Unsigned by_place[kPlacesInByte] = {};
  for (Long z = 0, place = 0; p.recorded == kPlaces && z < p.z.taps; ++z) {
    for (Long y = 0; y < p.y.taps; ++y) {
      for (Long x = 0; x < p.x.taps; ++x) {
        const Unsigned row = Unsigned(z * p.z.dilation) * p.y.length + y * p.y.dilation;
        by_place[place++] = (row * p.x.length + x * p.x.dilation) * job.width;
      }
    }
  }
  if (job.has_small_planes) return sum_small_planes<T, Position>(job, p, tasks, by_place, scratch);
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    Five first = job.blocks.first_of(task);
    Five size = job.blocks.size_from(first);
    const Neighbours near = neighbours_of_block(p, first, size);
    const auto sum_in = [&](auto* cells) {
      std::remove_pointer_t<decltype(cells)> elsewhere{};
      sum_block(p, static_cast<const T*>(problem.source), static_cast<const Position*>(problem.positions), first, size,
                near,
                Sums<decltype(elsewhere)>{cells, &elsewhere, Unsigned(pixels_of(size) * job.width), Unsigned(job.width),
                                          by_place});
    };
    const Long end = first.c + size.c;
    for (size.c = lesser(size.c, job.width); first.c < end; first.c += size.c) {
      if (job.in_place) {
        sum_in(static_cast<T*>(problem.result) + offset_of(first, p.input));
      } else {
        sum_in(reinterpret_cast<W*>(scratch));
        store_tile(reinterpret_cast<W*>(scratch), job.width,
                   block_of(problem.result, problem.dtype, p.input, first, size));
      }
    }
  }
}

}  // namespace

template <cpu::Isa>
void PushWinnersJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    (problem.params.recorded == kPlaces ? sum_blocks<T, Byte> : sum_blocks<T, Long>)(*this, tasks, scratch);
  });
}
template void PushWinnersJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
