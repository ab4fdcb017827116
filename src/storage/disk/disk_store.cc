#include "storage/disk/disk_store.h"

#include <filesystem>
#include <optional>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/mutex.h"
#include "core/status.h"
#include "storage/built_in_store.h"
#include "storage/disk/claim_table.h"
#include "storage/disk/disk_catalog.h"
#include "storage/disk/page_queue.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kMaxStoreBytes = kGiB * kMiB;

absl::Status TooLate() {
  return absl::DeadlineExceededError("the deadline passed before the disk store reached this key");
}

std::string UrlOf(const std::string& directory) {
  std::error_code error;
  const std::string path = std::filesystem::absolute(directory, error);
  return "file://" + (error ? directory : path);
}

class DiskStore final : public BuiltInStore {
 public:
  DiskStore(DiskStoreOptions options, FileCalls calls)
      : options_(std::move(options)), calls_(std::move(calls)) {}

  absl::Status Open() {
    KVTIER_ASSIGN_OR_RETURN(StoreDirectory directory,
                            StoreDirectory::Open(options_.directory, options_.direct_io, calls_));
    return catalog_.emplace(std::move(directory), options_.bytes).Load();
  }

  std::string name() const override { return name_; }
  bool read_only() const override { return false; }

  std::vector<absl::Status> Claim(absl::Span<const std::string_view> keys, absl::Duration lease,
                                  absl::Time deadline) override {
    // Held over the look-up, or a page could be written and unclaimed just after it.
    const MutexLock lock(claims_mutex_);
    std::vector<absl::Status> results = Contains(keys, deadline);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (absl::IsNotFound(results[i]) && !claims_.TryClaim(keys[i], lease)) {
        results[i] = ClaimedPage();
      }
    }
    return results;
  }

  void Unclaim(absl::Span<const std::string_view> keys, absl::Time /*deadline*/) override {
    const MutexLock lock(claims_mutex_);
    for (const std::string_view key : keys) claims_.Unclaim(key);
  }

 private:
  using Page = DiskCatalog::Page;

  // A queue for the length of one call. However that ends, no page stays with the kernel.
  class Lease {
   public:
    explicit Lease(DiskStore& store) : store_(store) {
      const MutexLock lock(store_.queues_mutex_);
      if (store_.idle_queues_.empty()) {
        queue_ = std::make_unique<PageQueue>(store_.options_.io_uring);
      } else {
        queue_ = std::move(store_.idle_queues_.back());
        store_.idle_queues_.pop_back();
      }
    }
    ~Lease() {
      while (!queue_->empty()) queue_->Finish();
      if (queue_->is_spent()) return;
      const MutexLock lock(store_.queues_mutex_);
      store_.idle_queues_.push_back(std::move(queue_));
    }
    PageQueue* operator->() const { return queue_.get(); }

   private:
    DiskStore& store_;
    std::unique_ptr<PageQueue> queue_;
  };

  void DoContains(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
                  absl::Span<absl::Status> results) override {
    const DiskCatalog::Stamps stamps = catalog_->NewStamps(keys.size());
    const absl::Status absent = AbsentPage();
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = catalog_->Contains(keys[i], stamps[i]) ? absl::OkStatus() : absent;
    }
  }

  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    const DiskCatalog::Stamps stamps = catalog_->NewStamps(reads.size());
    std::vector<Page*> pages(reads.size());
    const Lease queue(*this);
    const auto finish_one = [&] {
      const auto [i, status] = queue->Finish();
      results[i] = ConcludeRead(pages[i], reads[i].page, status);
    };
    for (size_t i = 0; i < reads.size(); ++i) {
      while (!queue->has_room()) finish_one();
      const absl::StatusOr<Page*> page =
          absl::Now() < deadline ? catalog_->Hold(reads[i].key, reads[i].page.size(), stamps[i])
                                 : TooLate();
      if (!page.ok()) {
        results[i] = page.status();
        continue;
      }
      pages[i] = *page;
      queue->Start({i, /*write=*/false, &pages[i]->segment(), pages[i]->cell(), reads[i].page});
    }
    while (!queue->empty()) finish_one();
  }

  absl::Status ConcludeRead(Page* page, Bytes bytes, const absl::Status& status) {
    if (status.ok() && Checksum(bytes) == page->checksum()) {
      catalog_->Release(page);
      return absl::OkStatus();
    }
    const std::string warning = absl::StrCat(
        "dropped page ", page->cell(), " of ", options_.directory, "/", page->segment().name(),
        ": ", status.ok() ? "its checksum is wrong" : status.message());
    catalog_->Discard(page).IgnoreError();  // If its header stays, it is only dropped again.
    Log(LogLevel::kWarning, warning);
    return status.ok() || absl::IsDataLoss(status) ? DamagedPage() : status;
  }

  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    const DiskCatalog::Stamps stamps = catalog_->NewStamps(writes.size());
    std::vector<Page*> pages(writes.size());
    std::vector<uint64_t> checksums(writes.size());
    const Lease queue(*this);
    const auto finish_one = [&] {
      const auto [i, status] = queue->Finish();
      results[i] = status.ok() ? catalog_->Publish(pages[i], checksums[i]) : status;
      if (!status.ok()) catalog_->Release(pages[i]);
    };
    const auto reserve = [&](size_t i) -> absl::StatusOr<Page*> {
      while (absl::Now() < deadline) {
        // Only a call that holds no pages may wait for others to release theirs.
        const absl::Time wait_until = queue->empty() ? deadline : absl::InfinitePast();
        KVTIER_ASSIGN_OR_RETURN(Page * page, catalog_->Reserve(writes[i].key, writes[i].page.size(),
                                                               stamps, i, wait_until));
        if (page != nullptr) return page;
        if (!queue->empty()) finish_one();
      }
      return TooLate();
    };
    for (size_t i = 0; i < writes.size(); ++i) {
      while (!queue->has_room()) finish_one();
      const absl::StatusOr<Page*> page = reserve(i);
      if (!page.ok()) {
        results[i] = page.status();
        continue;
      }
      pages[i] = *page;
      const Bytes bytes = writes[i].page;
      queue->Start({i, /*write=*/true, &pages[i]->segment(), pages[i]->cell(),
                    absl::MakeSpan(const_cast<std::byte*>(bytes.data()), bytes.size())});
      checksums[i] = Checksum(bytes);
    }
    while (!queue->empty()) finish_one();
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override {
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = absl::Now() < deadline ? catalog_->Erase(keys[i]) : TooLate();
    }
  }

  const DiskStoreOptions options_;
  const std::string name_ = UrlOf(options_.directory);
  const FileCalls calls_;
  std::optional<DiskCatalog> catalog_;
  Mutex queues_mutex_;
  std::vector<std::unique_ptr<PageQueue>> idle_queues_ ABSL_GUARDED_BY(queues_mutex_);
  Mutex claims_mutex_;
  ClaimTable claims_ ABSL_GUARDED_BY(claims_mutex_);
};

}  // namespace

absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStoreWith(const DiskStoreOptions& options,
                                                             FileCalls calls) {
  if (options.directory.empty() || options.directory.find('\0') != std::string::npos) {
    return InvalidArgument("a disk store's directory must be a path, not empty and without NUL");
  }
  KVTIER_RETURN_IF_ERROR(
      CheckRange("a disk store's size in bytes", options.bytes, kMiB, kMaxStoreBytes));
  auto store = std::make_shared<DiskStore>(options, std::move(calls));
  if (const absl::Status status = store->Open(); !status.ok()) {
    return absl::Status(status.code(), absl::StrCat("cannot open the disk store ",
                                                    options.directory, ": ", status.message()));
  }
  return store;
}

}  // namespace kvtier::internal

namespace kvtier {

absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStore(const DiskStoreOptions& options) {
  return internal::OpenDiskStoreWith(options, {});
}

}  // namespace kvtier
