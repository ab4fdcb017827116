#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "arguments.h"
#include "kvtier/page_hasher.h"
#include "kvtier/page_index.h"
#include "kvtier/page_store.h"
#include "kvtier/tier_stats.h"

// What the caches' bindings need of the index's and the stores'.
namespace kvtier::python {

// A PageStore, or a URL to open.
std::shared_ptr<PageStore> ReadStore(const char* name, nb::handle store);

// From kvtier.ModelIdentity and kvtier.RequestScope. None is the default one.
ModelIdentity ReadIdentity(nb::handle identity);
RequestScope ReadScope(nb::handle scope);
EvictionPolicy ReadEviction(const std::string& eviction);
std::vector<PageKey> ReadKeys(nb::handle keys);
// From kvtier.GroupKeys.
std::vector<GroupKeys> ReadGroups(nb::handle groups);
// A key, or None.
std::optional<PageKey> ReadParent(nb::handle parent);

nb::bytes ToBytes(const PageKey& key);
nb::list KeyList(const std::vector<PageKey>& keys);
nb::object ToRecord(const PageIndexStats& stats);
nb::object ToRecord(const CacheEvents& feed);

// From a Reservation or a HostReservation.
template <typename Fresh>
nb::object ReservationRecord(const Fresh& fresh) {
  return Record("Reservation", {{"keys", KeyList(fresh.keys)},
                                {"pages", ToList(fresh.pages)},
                                {"positions", ToList(fresh.positions)},
                                {"unplaced", fresh.unplaced},
                                {"evicted", KeyList(fresh.evicted)}});
}

}  // namespace kvtier::python
