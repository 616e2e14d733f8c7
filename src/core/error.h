// Inside the library a refusal is an exception; the public functions turn it into a Status.
#pragma once

#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "core/portable/dialect.h"
#include "millpond/status.h"
#include "millpond/tensor.h"

namespace millpond {

struct Error : std::runtime_error {
  Error(StatusCode code, const std::string& message) : std::runtime_error(message), code(code) {}
  StatusCode code;
};

std::ostream& operator<<(std::ostream& stream, const Dims& dims);
std::ostream& operator<<(std::ostream& stream, DType dtype);

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(StatusCode code, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(code, message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(StatusCode::kInvalidArgument, parts...);
}

std::string describe(const Fault& fault);

}  // namespace millpond
