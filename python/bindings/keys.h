#pragma once

#include <memory>
#include <string>

#include "arguments.h"
#include "kvtier/page_hasher.h"
#include "kvtier/page_index.h"
#include "kvtier/page_store.h"

// What the cache's bindings need of the index's and the stores'.
namespace kvtier::python {

// A PageStore, or a URL to open.
std::shared_ptr<PageStore> ReadStore(const char* name, nb::handle store);

// From kvtier.ModelIdentity and kvtier.RequestScope. None is the default one.
ModelIdentity ReadIdentity(nb::handle identity);
RequestScope ReadScope(nb::handle scope);
EvictionPolicy ReadEviction(const std::string& eviction);
nb::bytes ToBytes(const PageKey& key);

}  // namespace kvtier::python
