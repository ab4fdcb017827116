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
#include "storage/disk/file_size_limit.h"
#include "storage/disk/queue_pool.h"
#include "storage/disk/read_only_store.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kMaxStoreBytes = kGiB * kMiB;

class DiskStore final : public BuiltInStore {
 public:
  DiskStore(DiskStoreOptions options, FileCalls calls)
      : options_(std::move(options)), calls_(std::move(calls)) {}

  absl::Status Open() {
    const NoFileSizeSignal no_signal;
    KVTIER_ASSIGN_OR_RETURN(
        StoreDirectory directory,
        StoreDirectory::Open(options_.directory, {.direct_io = options_.direct_io}, calls_));
    return catalog_.emplace(std::move(directory), options_.bytes).Load();
  }

  std::string name() const override { return "file://" + options_.directory; }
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
    const QueuePool::Lease queue(queues_);
    const auto finish_one = [&] {
      const auto [i, status] = queue->Finish();
      results[i] = ConcludeRead(pages[i], reads[i].page, status);
    };
    for (size_t i = 0; i < reads.size(); ++i) {
      while (!queue->has_room()) finish_one();
      const absl::StatusOr<Page*> page =
          absl::Now() < deadline ? catalog_->Hold(reads[i].key, reads[i].page.size(), stamps[i])
                                 : TooLateForDisk();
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
    const NoFileSizeSignal no_signal;
    catalog_->Discard(page).IgnoreError();  // If its header stays, it is only dropped again.
    Log(LogLevel::kWarning, warning);
    return status.ok() || absl::IsDataLoss(status) ? DamagedPage() : status;
  }

  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    const NoFileSizeSignal no_signal;
    const DiskCatalog::Stamps stamps = catalog_->NewStamps(writes.size());
    std::vector<Page*> pages(writes.size());
    std::vector<uint64_t> checksums(writes.size());
    const QueuePool::Lease queue(queues_);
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
      return TooLateForDisk();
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
    const NoFileSizeSignal no_signal;
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = absl::Now() < deadline ? catalog_->Erase(keys[i]) : TooLateForDisk();
    }
  }

  const DiskStoreOptions options_;
  const FileCalls calls_;
  std::optional<DiskCatalog> catalog_;
  QueuePool queues_{options_.io_uring};
  Mutex claims_mutex_;
  ClaimTable claims_ ABSL_GUARDED_BY(claims_mutex_);
};

absl::StatusOr<std::shared_ptr<PageStore>> OpenWriter(const DiskStoreOptions& options,
                                                      FileCalls calls) {
  auto store = std::make_shared<DiskStore>(options, std::move(calls));
  KVTIER_RETURN_IF_ERROR(store->Open());
  return store;
}

}  // namespace

absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStoreWith(const DiskStoreOptions& options,
                                                             FileCalls calls) {
  if (options.directory.empty() || options.directory.find('\0') != std::string::npos) {
    return InvalidArgument("a disk store's directory must be a path, not empty and without NUL");
  }
  if (!options.read_only || options.bytes != 0) {
    KVTIER_RETURN_IF_ERROR(
        CheckRange("a disk store's size in bytes", options.bytes, kMiB, kMaxStoreBytes));
  }
  // So that it still names the directory after the process has changed its own.
  DiskStoreOptions absolute = options;
  std::error_code error;
  absolute.directory = std::filesystem::absolute(options.directory, error);
  if (error) absolute.directory = options.directory;

  const auto open = options.read_only ? OpenReadOnlyStore : OpenWriter;
  absl::StatusOr<std::shared_ptr<PageStore>> store = open(absolute, std::move(calls));
  if (!store.ok()) {
    return absl::Status(store.status().code(),
                        absl::StrCat("cannot open the disk store ", options.directory, ": ",
                                     store.status().message()));
  }
  if (options.read_only && options.bytes != 0) {
    Log(LogLevel::kWarning, absl::StrCat("the disk store ", options.directory,
                                         " is opened read-only, so its size has no effect"));
  }
  return store;
}

}  // namespace kvtier::internal

namespace kvtier {

absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStore(const DiskStoreOptions& options) {
  return internal::OpenDiskStoreWith(options, {});
}

}  // namespace kvtier
