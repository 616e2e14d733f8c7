// How a scatter problem is cut into tasks for each CPU kernel.
#include "runtime/cpu/workers.h"
#include "scatter/cpu/jobs.h"
#include "scatter/launches.h"

namespace millpond::scatter::tuned {
namespace {

// Narrow integers are rare, and their vectors would double the time to build.
bool has_vector_kernels(const Problem& problem) { return is_float(problem.dtype) || problem.dtype == DType::kInt64; }

Long row_cell_bytes(const Problem& problem) { return problem.params.inner * wide_bytes(problem.dtype); }

bool rows_hold_vectors(const Problem& problem) {
  return rows_are_adjacent(problem) && row_cell_bytes(problem) >= cpu::vector_bytes(cpu::Isa::kBaseline) &&
         has_vector_kernels(problem);
}

cpu::Isa isa_for_rows(const Problem& problem) {
  return rows_hold_vectors(problem) ? cpu::isa_within(row_cell_bytes(problem)) : cpu::best_isa();
}

double cycles_for_rows(const Problem& problem, Long rows) {
  return static_cast<double>(rows * problem.params.outer) * (6 + static_cast<double>(problem.params.inner) / 2);
}

void fill_keys(cpu::Launcher& launcher, const Problem& problem, unsigned* keys, unsigned* numbers) {
  const Long entries = problem.params.entries;
  cpu::Workers(2 * static_cast<double>(entries))
      .run(launcher.context(), cpu::best_isa(), SortKeysJob{&problem, keys, numbers, launcher.faults()},
           ceil_div(entries, kKeyBlock));
  launcher.raise_faults();
}

void sort_entries(cpu::Launcher& launcher, const Problem& problem, const SortJob& sort) {
  fill_keys(launcher, problem, sort.keys, sort.numbers);
  launcher.sort(sort);
}

// With no entries, the sorted kernel only copies self.
void run_groups(const Context& context, const Problem& problem, SortGroupsJob job) {
  constexpr double kCyclesPerTask = 20e3;
  const Params& p = job.params;
  const double cycles = cycles_for_rows(problem, p.entries) +
                        (p.in_place != 0 && p.has_record == 0 ? 0 : static_cast<double>(target_count(&p)) / 2);
  job.stretches =
      static_cast<Long>(clamped<double>(cycles / kCyclesPerTask / static_cast<double>(p.outer), 1, 1 << 16));
  cpu::Workers(cycles).run(context, isa_for_rows(problem), job, p.outer * job.stretches);
}

// For the kernels that then add to the output where it lies.
void copy_self(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  if (p.in_place != 0) return;
  const Dims shape{p.outer, p.slots, p.inner};
  const ConstTensorView self{problem.data[kSelf], problem.dtype, shape, {p.self.outer, p.self.row, p.self.inner}};
  if (extent_of(self) == target_count(&p) &&
      same_view(self, {self.data, self.dtype, shape, {p.out.outer, p.out.row, p.out.inner}})) {
    constexpr Long kGrain = 128 << 10;
    return cpu::parallel_for(context, target_count(&p) * static_cast<Long>(size_of(problem.dtype)), kGrain,
                             [&](Long begin, Long end) {
                               std::copy(problem.input<char>(kSelf) + begin, problem.input<char>(kSelf) + end,
                                         problem.written<char>() + begin);
                             });
  }
  SortGroupsJob copy{&problem, p, nullptr, nullptr, nullptr, 1, 1, false};
  copy.params.entries = 0;
  run_groups(context, problem, copy);
}

Long bytes_of(Cell cell, DType dtype) {
  if (cell == Cell::kExtreme) return 2 * wide_bytes(dtype);
  if (cell == Cell::kProduct) return 2 * wide_bytes(dtype) + 8;
  return cell == Cell::kOutput ? 0 : cell == Cell::kShortSum ? 4 : cell == Cell::kSum ? 8 : 16;
}

void run_plan(const Context& context, const Problem& problem) {
  cpu::Launcher launcher(context);
  sort_entries(launcher, problem, carve_plan(launcher, problem));
}

void run_sorted(const Context& context, const Problem& given) {
  constexpr int kChunkBits = 8;
  cpu::Launcher launcher(context);
  const SortedEntries entries(given, kChunkBits);
  const bool has_long_rows = given.params.inner * size_of(given.dtype) >= 512;
  const Long batch = has_long_rows ? 16 : (1 << kChunkBits) - 1;
  SortJob sort;
  SortGroupsJob job{nullptr, entries.params, nullptr, nullptr, nullptr, 1, batch, rows_hold_vectors(given)};
  Params& p = job.params;
  const auto carve = [&](Carver& carver) {
    if (p.has_plan == 0) sort = carve_sort<cpu::Launcher>(carver, p.entries, p.slots);
    job.chunks = carver.take<char>(3 * entries.chunk_count() * p.outer * row_cell_bytes(given));
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    if (p.has_plan == 0) sort_entries(launcher, problem, sort);
    job.problem = &problem;
    job.keys = p.has_plan != 0 ? problem.plan : sort.sorted_keys;
    job.order = p.has_plan != 0 ? problem.plan + p.entries : sort.order;
    for (p.level = 1; p.level <= p.levels; ++p.level) {
      const Long chunks = chunks_at(&p, p.level);
      cpu::Workers(cycles_for_rows(problem, chunks << kChunkBits))
          .run(context, isa_for_rows(problem), job, p.outer * chunks);
    }
    p.level = 0;
    run_groups(context, problem, job);
  });
}

bool short_groups_applies(const Problem& problem) {
  const Params& p = problem.params;
  const int reduce = p.options.reduce;
  return is_float(problem.dtype) && (shares_ties(reduce) || (reduce == kSum && p.options.include_self != 0)) &&
         p.has_record == 0 && p.has_plan == 0 && p.entries > 0;
}

void run_short_groups(const Context& context, const Problem& given) {
  constexpr Long kMembersPerTask = 1 << 13;
  cpu::Launcher launcher(context);
  SortJob sort;
  const auto carve = [&](Carver& carver) {
    sort = carve_sort<cpu::Launcher>(carver, given.params.entries, given.params.slots);
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    const Params& p = problem.params;
    sort_entries(launcher, problem, sort);
    copy_self(context, problem);
    const auto cut = [](Long length, Long members_of_each) {
      return Cut{length, ceil_div(length, ceil_div(kMembersPerTask, members_of_each))};
    };
    // Rows that interleave in memory stay in one task.
    const bool interleave = p.out.row < p.out.inner;
    const SortShortGroupsJob job{&problem,
                                 sort.sorted_keys,
                                 sort.order,
                                 cut(p.outer, p.entries * p.inner),
                                 cut(p.inner, interleave ? lesser<Long>(p.entries, 16) : 1),
                                 interleave ? Cut{p.entries, 1} : cut(p.entries, p.inner + 4)};
    const double cycles = static_cast<double>(p.entries * p.outer) *
                          (10 + static_cast<double>(p.inner) / (rows_are_adjacent(problem) ? 2.0 : 0.5));
    cpu::Workers(cycles).run(context, isa_for_rows(problem), job,
                             job.rows.parts * job.columns.parts * job.entries.parts);
  });
}

bool table_applies(const Problem& problem) {
  const Params& p = problem.params;
  return p.has_plan == 0 && p.outer_walk.rank == 0 && p.entries > 0 && p.slots > 0 &&
         (is_additive(p.options.reduce) || shares_ties(p.options.reduce) || p.options.reduce == kProd);
}

void run_table(const Context& context, const Problem& given) {
  // A copy is worth its clearing and joining if it gets several members for each target, or lets a second thread work.
  // The cuts that share a table cannot show in a sum, so they may follow the number of threads.
  constexpr Long kMembersPerCell = 8;
  constexpr Long kLeastMembers = 1 << 14;
  // A task starts afresh on its columns of each row, so a narrow cut takes twice the work, and wants more threads.
  constexpr Long kWideCut = 64, kNarrowCut = 16;
  const Params& p = given.params;
  const Long members = p.entries * given.lanes();
  const double cycles = 4 * static_cast<double>(members);
  PushTableJob job{nullptr,
                   cell_for(given),
                   {p.entries / p.options.dim_length / p.options.entry_step, 1},
                   {p.options.dim_length, 1},
                   {p.options.entry_step, 1},
                   nullptr,
                   nullptr,
                   0,
                   PushTableJob::Phase::kClear};
  const Long apart = p.outer * job.before.length * greater<Long>(job.after.length / kWideCut, 1);
  const Long repaid =
      greater<Long>(p.entries / (kMembersPerCell * p.slots), apart == 1 && p.entries >= 3 * p.slots ? 2 : 1);
  const Long copies = lesser(lesser(repaid, members / kLeastMembers), cpu::kEnoughTasks / apart);
  job.along.parts = clamped<Long>(copies, 1, job.along.length);
  const Long wanted = ceil_div(cpu::threads_for(cycles), p.outer * job.along.parts);
  job.before.parts = lesser(job.before.length, 8 * wanted);
  const Long least_columns = wanted <= 2 || members < 16 * kLeastMembers ? kWideCut : kNarrowCut;
  job.after.parts = clamped<Long>(job.after.length / least_columns, 1, ceil_div(wanted, job.before.parts));

  const bool has_batches =
      p.outer * job.along.parts * job.after.length == 1 && job.before.length * p.keying.limit == p.slots;
  if (has_batches && job.cell != Cell::kOutput && p.options.dim_length >= kKeyBlock)
    job.own_cells = p.keying.limit * p.inner;

  cpu::Launcher launcher(context);
  const Long targets = target_count(&p);
  const auto carve = [&](Carver& carver) {
    job.tables = carver.take<char>(job.along.parts * targets * bytes_of(job.cell, given.dtype));
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    job.problem = &problem;
    job.faults = launcher.faults();
    const auto run_phase = [&](PushTableJob::Phase phase, double cost, Long tasks) {
      job.phase = phase;
      cpu::Workers(cost).run(context, cpu::best_isa(), job, tasks);
    };
    const auto cells = static_cast<double>(job.along.parts * targets);
    if (job.cell == Cell::kOutput) {
      fill_keys(launcher, problem, nullptr, nullptr);
      copy_self(context, problem);
    } else if (job.own_cells == 0) {
      run_phase(PushTableJob::Phase::kClear, cells, ceil_div(job.along.parts * targets, kKeyBlock));
    }
    run_phase(PushTableJob::Phase::kAdd, cycles, p.outer * job.before.parts * job.along.parts * job.after.parts);
    launcher.raise_faults();
    if (job.cell != Cell::kOutput) run_phase(PushTableJob::Phase::kConclude, 4 * cells, ceil_div(targets, kKeyBlock));
  });
}

void run_rows(const Context& context, const Problem& given) {
  constexpr Long kElementsPerTask = 1 << 14;
  cpu::Launcher launcher(context);
  run_with_stand_ins(launcher, given, [&](const Problem& problem) {
    const Params& p = problem.params;
    const SelectRowsJob job{&problem, clamped<Long>(kElementsPerTask / p.inner, 1, kKeyBlock),
                            rows_hold_vectors(problem), launcher.faults()};
    cpu::Workers(cycles_for_rows(problem, p.entries))
        .run(context, isa_for_rows(problem), job, p.outer * ceil_div(p.entries, job.block));
    launcher.raise_faults();
  });
}

}  // namespace

bool rows_are_adjacent(const Problem& problem) {
  const Params& p = problem.params;
  return problem.operation == Operation::kReduce ? p.src.inner == 1 && p.out.inner == 1 : p.result.inner == 1;
}

Cell cell_for(const Problem& problem) {
  const Params& p = problem.params;
  if (shares_ties(p.options.reduce)) return Cell::kExtreme;
  if (p.options.reduce == kProd) return Cell::kProduct;
  if (p.options.reduce == kMean || p.options.include_self == 0) return Cell::kCountedSum;
  // Where most targets get a term or two, a table would cost more than the sum. 16 bits must round only once.
  constexpr Long kMostTerms = 1 << 21;
  if (p.options.dim_length > kMostTerms) return Cell::kSum;
  if (is_float(problem.dtype) && size_of(problem.dtype) == 2 && p.entries <= 8 * p.slots) return Cell::kShortSum;
  const bool has_sums = problem.dtype == wide_dtype(problem.dtype) && p.out.row == p.inner * p.out.inner;
  return has_sums && p.slots * (wide_bytes(problem.dtype) / 4) >= p.entries ? Cell::kOutput : Cell::kSum;
}

const Kernel<Problem> kSortKeys = {"sort_keys", always, run_plan};
const Kernel<Problem> kSortGroups = {"sort_groups", always, run_sorted};
const Kernel<Problem> kSortShortGroups = {"sort_short_groups", short_groups_applies, run_short_groups};
const Kernel<Problem> kPushTable = {"push_table", table_applies, run_table};
const Kernel<Problem> kSelectRows = {"select_rows", has_vector_kernels, run_rows};

}  // namespace millpond::scatter::tuned
