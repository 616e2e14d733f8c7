// What every Metal entry point starts with. Not yet run on Apple hardware.
// Buffer slots follow argument order. A comment "For: ..." names the element types of the entry point below it; the
// launcher reads it, and instantiates one type at a time with MP_ENTRY.
#ifndef MILLPOND_RUNTIME_METAL_ENTRY_H
#define MILLPOND_RUNTIME_METAL_ENTRY_H

#include <metal_stdlib>
#if __METAL_VERSION__ >= 320  // Before that, PyTorch's compile options alone turn fast math off.
#pragma METAL fp math_mode(safe)
#endif
#pragma METAL fp contract(off)

#include "core/portable/scalar.h"

using namespace millpond;

template <class Params>
struct Launch {
  Long first, count;
  Params params;
};

// The last arguments of an entry point, and its body: one call of a portable kernel per id, and none beyond them.
#define MP_LAUNCH(Params) constant Launch<Params>&launch, uint thread_id [[thread_position_in_grid]]
#define MP_RUN(function, ...) \
  if (thread_id < launch.count) function<T>(__VA_ARGS__, &launch.params, launch.first + thread_id)

// The same for a kernel whose groups each have memory of the type `Shared`. Its count is of whole groups.
#define MP_RUN_GROUP(function, Shared, ...) \
  MP_THREADGROUP(Shared, shared);           \
  MP_RUN(function, __VA_ARGS__, &shared)

#ifndef MP_THREADGROUP
#define MP_THREADGROUP(Type, name) threadgroup Type name
#endif
#ifndef MP_ENTRY
#define MP_ENTRY(name, function, T) template [[host_name(#name)]] kernel decltype(function<T>) function<T>;
#endif

#endif
