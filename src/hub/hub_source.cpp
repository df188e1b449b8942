// The `Source` of a repository on the Hugging Face Hub, and `open_source`, which chooses it.

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/limits.h"
#include "base/strings.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "hub/download.h"
#include "hub/names.h"
#include "hub/source.h"

namespace shardfit::hub {
namespace {

using RetryPolicy = Client::RetryPolicy;

class HubSource final : public Source {
 public:
  HubSource(std::string repo, const std::string& revision, Reporter reporter)
      : repo_(std::move(repo)),
        reporter_(std::move(reporter)),
        settings_(Settings::from_environment()),
        cache_(settings_.cache, repo_),
        commit_(resolve(revision)),
        file_sizes_(cache_.cached_file_sizes(commit_)) {
    folder_ = cache_.snapshot_path(commit_);
  }

  std::optional<std::string> commit() const override { return commit_; }

  std::optional<uint64_t> size(const std::string& file) override {
    if (is_cached(file)) return Source::size(file);
    if (file_sizes_ && file_sizes_->contains(file)) return file_sizes_->at(file);
    const RemoteFile* remote = open_remote(file);
    if (remote == nullptr) return std::nullopt;
    return remote->size;
  }

  std::optional<fs::path> fetch(const std::string& file, uint64_t limit) override {
    if (!is_cached(file)) {
      if (!should_request(file)) return std::nullopt;
      remotes_.erase(file);
      const FileMetadata info =
          file == probed_file_ ? probed_ : client().get_metadata(commit_, file);
      if (!exists_or_mark_missing(file, info)) return std::nullopt;
      download(client(), cache_, file, info, limit, reporter_);
    }
    return Source::fetch(file, limit);
  }

  std::string read(const std::string& file, uint64_t offset, uint64_t bytes) override {
    if (is_cached(file)) return Source::read(file, offset, bytes);
    const RemoteFile* remote = open_remote(file);
    if (remote == nullptr) fail("{} has no {}: {}", repo_, quote(file), missing_file_hint());
    if (offset >= remote->size) return "";
    const uint64_t end = offset + std::min(bytes, remote->size - offset);
    std::string text;
    if (offset < remote->prefix.size()) text = remote->prefix.substr(offset, end - offset);
    if (offset + text.size() == end) return text;

    // A model's shards have headers of similar length, so request a longer prefix next time.
    if (!text.empty()) prefix_bytes_ = std::max(prefix_bytes_, std::min(end + end / 4, 256 * kKiB));
    client().get(commit_, file, offset + text.size(), end, append_to(text));
    if (offset + text.size() < end) {
      fail<IoError>("{} of {} ends before the {} bytes that {} announced; try again later",
                    quote(file), repo_, remote->size, client().origin());
    }
    return text;
  }

  void prefetch_headers(const std::vector<std::string>& files,
                        const HeaderEnd& header_end) override {
    constexpr size_t kConnections = 16;
    std::vector<std::string> wanted;
    for (const std::string& file : files) {
      if (!is_cached(file) && !remotes_.contains(file) && should_request(file))
        wanted.push_back(file);
    }
    if (wanted.size() < 2) return;  // A new connection costs more than one request.

    std::vector<std::optional<RemoteFile>> found(wanted.size());
    std::atomic<size_t> next = 0;
    const auto work = [&](const std::unique_ptr<Client>& worker_client) {
      for (size_t i = next++; i < wanted.size(); i = next++) {
        found[i] = try_fetch_header(*worker_client, wanted[i], header_end);
        if (!found[i]) next = wanted.size();  // Later serial requests retry or report it.
      }
    };
    std::vector<std::future<void>> workers;
    while (workers.size() < std::min(kConnections, wanted.size())) {
      workers.push_back(std::async(work, std::make_unique<Client>(settings_, repo_, Reporter())));
    }
    for (std::future<void>& worker : workers) worker.get();
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (found[i]) remotes_[wanted[i]] = std::move(*found[i]);
    }
  }

  std::string missing_file_hint() const override {
    if (!offline_reason_.empty())
      return fmt::format("it is not in the cache, and {}", offline_reason_);
    const fs::path markers = cache_.no_exist_folder(commit_, server());
    std::error_code unknown;
    if (!fs::exists(markers, unknown)) {
      return fmt::format("commit {} lacks it; check the id and the revision", commit_);
    }
    return fmt::format(
        "the server has none at commit {}; check the id and the revision, or delete "
        "{} to ask it again",
        commit_, printable(markers.string()));
  }

 private:
  /// A file that is not cached. Its first bytes come with its size, in one request.
  struct RemoteFile {
    uint64_t size = 0;
    std::string prefix;
  };

  static Client::Receiver append_to(std::string& text) {
    return [&text](std::string_view bytes, std::optional<uint64_t>) { text += bytes; };
  }

  /// Creates the client on first use, so that a cached run initializes neither libcurl nor TLS.
  Client& client() {
    if (!client_) client_ = std::make_unique<Client>(settings_, repo_, reporter_);
    return *client_;
  }

  std::string server() const { return Url::parse(settings_.endpoint).value_or(Url{}).origin; }

  std::string resolve(const std::string& revision) {
    const std::optional<std::string> cached = cache_.cached_commit(revision);
    if (settings_.offline) {
      offline_reason_ = fmt::format("{} forbids downloads; unset it, or download the model first",
                                    *settings_.offline);
      if (cached) return *cached;
      fail("{} is neither a folder here nor a hub model with revision {} in the cache {}, and {}",
           quote(repo_), quote(revision), printable(settings_.cache.string()), offline_reason_);
    }
    if (!cached) return request_commit(revision, cached, RetryPolicy::with_backoff);
    if (*cached == revision) return revision;
    try {
      return request_commit(revision, cached, RetryPolicy::single_attempt);
    } catch (const RevisionNotFoundError&) {
      throw;
    } catch (const Error& error) {
      offline_reason_ = error.what();
    }
    may_reconnect_ = true;
    reporter_.warn(
        fmt::format("using the cached commit {} of {}: {}", *cached, repo_, offline_reason_));
    return *cached;
  }

  /// Mirrors have no API, so the commit is read from the metadata of a file that every model or
  /// tokenizer has.
  std::string request_commit(const std::string& revision, const std::optional<std::string>& cached,
                             RetryPolicy policy) {
    std::array<std::string, 2> files = {"config.json", "tokenizer.json"};
    if (cached && is_file(cache_.snapshot_path(*cached) / files[1])) std::swap(files[0], files[1]);
    for (const std::string& file : files) {
      FileMetadata info = client().get_metadata(revision, file, policy);
      if (info.commit.empty()) continue;
      cache_.save_ref(revision, info.commit);
      probed_file_ = file;
      probed_ = std::move(info);
      return probed_.commit;
    }
    client().fail_repo_not_found(
        fmt::format("no config.json or tokenizer.json at {}", quote(revision)));
  }

  /// If the hub failed at startup, tries it once more when a needed file is not cached.
  bool is_online() {
    if (std::exchange(may_reconnect_, false)) {
      try {
        request_commit(commit_, commit_, RetryPolicy::single_attempt);
        offline_reason_.clear();
      } catch (const Error& error) {
        offline_reason_ = error.what();
      }
    }
    return offline_reason_.empty();
  }

  bool is_cached(const std::string& file) const {
    check_file_name(file, repo_);
    return is_file(folder() / file);
  }

  /// Whether to request a file that is not cached. If not, the file counts as missing.
  bool should_request(const std::string& file) {
    if (file_sizes_) {
      if (!file_sizes_->contains(file)) return false;
      if (is_online()) return true;
      const std::string message =
          fmt::format("{} has {}, but {}", repo_, quote(file), missing_file_hint());
      if (settings_.offline) throw InputError(message);
      throw IoError(message);
    }
    return !settings_.offline && !is_file(cache_.no_exist_folder(commit_) / file) &&
           !is_file(cache_.no_exist_folder(commit_, server()) / file) && is_online();
  }

  bool exists_or_mark_missing(const std::string& file, const FileMetadata& info) const {
    if (info.state == FileMetadata::State::present) return true;
    const bool certain = info.state == FileMetadata::State::entry_not_found;
    Cache::mark_missing(cache_.no_exist_folder(commit_, certain ? "" : server()) / file);
    return false;
  }

  const RemoteFile* open_remote(const std::string& file) {
    if (const auto known = remotes_.find(file); known != remotes_.end()) return &known->second;
    if (!should_request(file)) return nullptr;
    std::string prefix;
    FileMetadata info = client().get(commit_, file, 0, prefix_bytes_, append_to(prefix));
    if (!exists_or_mark_missing(file, info)) return nullptr;
    if (!info.size) info = client().get_metadata(commit_, file);
    if (!info.size) {
      fail<IoError>(
          "{} does not tell the size of {}; download the model first, or try another "
          "HF_ENDPOINT",
          client().origin(), quote(file));
    }
    return &(remotes_[file] = {*info.size, std::move(prefix)});
  }

  std::optional<RemoteFile> try_fetch_header(Client& worker_client, const std::string& file,
                                             const HeaderEnd& header_end) const {
    constexpr uint64_t kMaxPrefetchBytes = 2 * kMiB;
    std::string prefix;
    const auto get_up_to = [&](uint64_t end) {
      return worker_client.get(commit_, file, prefix.size(), end, append_to(prefix),
                               RetryPolicy::single_attempt);
    };
    try {
      const FileMetadata info = get_up_to(prefix_bytes_);
      if (info.state != FileMetadata::State::present || !info.size) return std::nullopt;
      const uint64_t end = std::min({header_end(prefix), *info.size, kMaxPrefetchBytes});
      if (end > prefix.size()) get_up_to(end);
      return RemoteFile{*info.size, std::move(prefix)};
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  std::string repo_;
  Reporter reporter_;
  Settings settings_;
  Cache cache_;
  std::unique_ptr<Client> client_;
  std::string offline_reason_;  // Why the hub is not used, with advice. Empty while online.
  bool may_reconnect_ = false;
  std::string probed_file_;
  FileMetadata probed_;
  std::string commit_;  // Its initializer uses all the members above.
  std::optional<FileSizes> file_sizes_;
  std::map<std::string, RemoteFile> remotes_;
  uint64_t prefix_bytes_ = 32 * kKiB;
};

}  // namespace

std::unique_ptr<Source> open_source(const std::string& model, const std::string& revision,
                                    const Reporter& reporter) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) {
    if (!revision.empty()) {
      reporter.warn(fmt::format("{} is a folder, so the revision is ignored", quote(model)));
    }
    return std::make_unique<Source>(model);
  }
  if (fs::exists(status)) {
    const fs::path folder = fs::path(model).parent_path();
    fail("{} is a file; give the model's folder, such as {}", quote(model),
         quote(folder.empty() ? "." : folder.string()));
  }
  if (!is_repo_id(model)) {
    fail(
        "{} is neither a folder ({}) nor a hub id, which has the form OWNER/NAME; check the "
        "spelling",
        quote(model), error.message());
  }
  if (!revision.empty() && !is_safe_relative_path(revision)) {
    fail("the revision {} is not the name of a branch, tag or commit", quote(revision));
  }
  return std::make_unique<HubSource>(model, revision.empty() ? "main" : revision, reporter);
}

}  // namespace shardfit::hub
