#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "index/surplus_evictor.h"
#include "server/service/account.h"

namespace kvtier::internal {

// Which attachment has used each page since it came. A page is surplus only while one alone has,
// and its device has the page too: another could not read it from there. The tier's lock guards it.
class PageUsers {
 public:
  // The evictor outlives it.
  PageUsers(SurplusEvictor& evictor, int64_t pages) : evictor_(evictor), users_(pages) {}

  // They ignore kNoEntry.
  void Add(const Account& user, absl::Span<const EntryId> entries) {
    for (const EntryId id : entries) {
      if (id == kNoEntry) continue;
      Users& users = users_[id];
      if (users.first == nullptr) users.first = &user;
      if (users.first == &user) continue;
      users.are_several = true;
      evictor_.SetSurplus(id, false);
    }
  }

  void SetOnDevice(const Account& user, absl::Span<const EntryId> entries, bool is_on_device) {
    Add(user, entries);
    for (const EntryId id : entries) {
      if (id != kNoEntry) evictor_.SetSurplus(id, is_on_device && !users_[id].are_several);
    }
  }

  // The entries have left.
  void Forget(absl::Span<const EntryId> entries) {
    for (const EntryId id : entries) users_[id] = {};
  }

  // The attachment has ended, and its device's pages with it.
  void Forget(const Account& user) {
    for (EntryId id = 0; id < std::ssize(users_); ++id) {
      if (users_[id].first != &user) continue;
      users_[id].first = nullptr;
      evictor_.SetSurplus(id, false);
    }
  }

 private:
  struct Users {
    const Account* first = nullptr;
    bool are_several = false;
  };

  SurplusEvictor& evictor_;
  std::vector<Users> users_;
};

}  // namespace kvtier::internal
