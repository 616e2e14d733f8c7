// The names that kernels had in earlier releases, to which they still answer in MILLPOND_KERNEL.
#pragma once

#include <string_view>

namespace millpond {

struct FormerName {
  std::string_view family, former, kernel;
};

inline constexpr FormerName kFormerNames[] = {
    {"pool", "any", "gather_any_windows"},
    {"pool", "any_staged", "gather_columns_staged"},
    {"pool", "claims", "atomic_claims"},
    {"pool", "direct", "gather_channels"},
    {"pool", "disjoint", "select_disjoint"},
    {"pool", "lines", "slide_lines"},
    {"pool", "phases", "gather_rows"},
    {"pool", "phases", "push_phased_bricks"},
    {"pool", "runs", "split_runs"},
    {"pool", "separable", "push_lines"},
    {"pool", "separable", "slide_tiles"},
    {"pool", "small", "gather_small_windows"},
    {"pool", "small_staged", "gather_small_windows_staged"},
    {"pool", "staged", "gather_channels_staged"},
    {"pool", "strips", "gather_strips"},
    {"pool", "teams", "select_runs"},
    {"pool", "teams", "split_windows"},
    {"pool", "winners", "push_winners"},
    {"roi", "bins", "gather_bin_maps"},
    {"roi", "planes", "atomic_tiles"},
    {"roi", "sensitive", "gather_staged_maps"},
    {"roi", "staged", "gather_channels_staged"},
    {"roi", "staged", "push_bands_staged"},
    {"roi", "strided", "gather_bins"},
    {"roi", "strided", "gather_channels_strided"},
    {"roi", "strided", "push_bands_strided"},
    {"roi", "tiles", "gather_quads"},
    {"roi", "vectors", "gather_channels"},
    {"scatter", "atomics", "atomic_integers"},
    {"scatter", "bins", "push_bins"},
    {"scatter", "fixed_point", "atomic_fixed_point"},
    {"scatter", "scan", "search_index"},
    {"scatter", "sorted", "sort_groups"},
    {"scatter", "sorted", "sort_keys"},
    {"scatter", "spread", "select_rows"},
    {"scatter", "table", "push_table"},
};

}  // namespace millpond
