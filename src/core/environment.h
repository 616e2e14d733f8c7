#pragma once

#include <cstdlib>
#include <string>

namespace millpond {

// Empty if it is not set.
inline std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

// Whether an environment variable is set to something other than "" and "0".
inline bool switch_is_on(const char* variable) {
  const std::string value = environment(variable);
  return !value.empty() && value != "0";
}

}  // namespace millpond
