#include "scatter/subscripts.h"

namespace millpond::scatter {

void find_places(const Context& context, const Subscripts& subscripts) { run(context, subscripts); }

void gather_rows(const Context& context, const RowGather& gather) { run(context, gather); }

}  // namespace millpond::scatter
