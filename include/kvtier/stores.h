#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvtier/page_store.h"

// The built-in stores; docs/storage.md is their manual. These functions may be called from any
// thread, and block. The stores do their work on the threads that call them, and close when their
// last owner lets go. A forked child must not call its parent's stores.
namespace kvtier {

// Opens "file:///DIR?size=20GiB" or "redis://[user:password@]HOST[:PORT][/DATABASE][?OPTIONS]".
// With "rediss://" it uses TLS. No error repeats a password. "kvtier:///PATH" is the server that
// runs on that socket, with its memory and its own stores.
//
// That last URL takes no option, and its pages are copied. Opening fails without a server, and
// later calls get Unavailable until one is back. The first Get or Put of a page size asks for a
// pool, and gets ResourceExhausted if there is no room. A page that an engine keeps in use for a
// second cannot be replaced or erased: Aborted.
absl::StatusOr<std::shared_ptr<PageStore>> OpenStore(std::string_view url);

struct DiskStoreOptions {
  // Created if it is missing. Otherwise it must be empty or a store.
  std::string directory{};
  // The most that the store's files take, index included. At least 1 MiB.
  int64_t bytes = 0;
  // Used for pages of 64 KiB or more at 4 KiB-aligned addresses, where the system allows. Linux
  // leaves direct I/O on private memory undefined while another thread forks. HostPool::Create is
  // safe; give other memory MAP_SHARED or MADV_DONTFORK, or turn this off.
  bool direct_io = true;
  bool io_uring = true;
  // Changes nothing in the directory, which must exist and may be open elsewhere. Put and Erase get
  // FailedPrecondition. It needs no `bytes`.
  bool read_only = false;
};

// A store in a local directory, which evicts the least recently used page. A directory that has
// another writer, is of an unknown version or holds something else gets FailedPrecondition and is
// left untouched. A call starts nothing after its deadline, but waits for what the disk has begun.
absl::StatusOr<std::shared_ptr<PageStore>> OpenDiskStore(const DiskStoreOptions& options);

struct ValkeyStoreOptions {
  // "HOST:PORT" of one server, or of one or more nodes of a cluster.
  std::vector<std::string> servers{};
  // An empty user is the server's default one.
  std::string user{};
  std::string password{};
  int database = 0;
  // Starts the name of every key on the server.
  std::string prefix = "kvtier:";
  // How long a page lives after it was last put.
  absl::Duration expiry = absl::InfiniteDuration();
  // How many connections one call uses to each server.
  int connections = 4;
  // A server that stays silent this long counts as down.
  absl::Duration timeout = absl::Seconds(2);
  // In place of `password`: a file that holds it, or the name of an environment variable that does.
  std::string password_file{};
  std::string password_env{};
  // The server's certificate is always verified. The options below need this one.
  bool tls = false;
  // The authorities to trust, as PEM. Empty for the system's.
  std::string ca_file{};
  // The client's certificate and its key, as PEM. Without `key_file`, `cert_file` holds both.
  std::string cert_file{};
  std::string key_file{};
  // What every server's certificate must name. Empty for the host in that server's address.
  std::string server_name{};
};

// A store on a Valkey or Redis server, cluster or proxy. Opening fails over a refused user,
// database or certificate, but not if a server is down: calls then get Unavailable until it is
// back. Unimplemented in a library built without hiredis, or for `tls` in one built without TLS.
absl::StatusOr<std::shared_ptr<PageStore>> OpenValkeyStore(const ValkeyStoreOptions& options);

// One store that shares `stores`, nearest first. Contains and Get try them in turn, and Get copies
// what it finds to the nearer ones. Put writes to all, and succeeds if any took the page. Erase
// must succeed in all. They share a call's deadline. A store that fails a Put may later serve the
// key's old page, so give different bytes different keys.
//
// A KvCache calls each store by itself, and writes to each what that one lacks. For that it must be
// given the stack: put a wrapper of your own around each store, not around the stack.
absl::StatusOr<std::shared_ptr<PageStore>> StackStores(
    std::vector<std::shared_ptr<PageStore>> stores);

}  // namespace kvtier
