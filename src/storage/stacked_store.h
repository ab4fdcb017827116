#pragma once

#include <vector>

#include "kvtier/page_store.h"

namespace kvtier::internal {

// The stores that a stack is made of, however deep, nearest first. Any other store is its own only
// level. They live as long as `store`.
std::vector<PageStore*> LevelsOf(PageStore& store);

}  // namespace kvtier::internal
