#pragma once

#include <cstdint>

#include "transfer/plan.h"
#include "transfer/transfer_request.h"

namespace kvtier::internal {

// Groups the request's layers and picks a path for each group, unless `path` forces one. A pure
// function. The lists are not empty.
Plan MakePlan(const Topology& topology, const TransferRequest& request, const CheckedLists& lists,
              CopyPath path, int64_t stage_bytes);

}  // namespace kvtier::internal
