#include "hub/hub_source.h"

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
#include "hub/folder_source.h"
#include "hub/names.h"

namespace shardfit::hub {
namespace {

using Patience = Client::Patience;

class HubSource final : public Source {
 public:
  HubSource(std::string repo, const std::string& revision, Reporter reporter)
      : repo_(std::move(repo)),
        reporter_(std::move(reporter)),
        settings_(Settings::from_environment()),
        cache_(settings_.cache, repo_),
        commit_(resolve(revision)),
        snapshot_(cache_.snapshot(commit_)),
        listing_(cache_.listing(commit_)) {}

  const fs::path& folder() const override { return snapshot_.folder(); }
  std::optional<std::string> commit() const override { return commit_; }

  std::optional<uint64_t> size(const std::string& file) override {
    if (is_cached(file)) return snapshot_.size(file);
    if (listing_ && listing_->contains(file)) return listing_->at(file);
    const Remote* remote = open_remote(file);
    if (remote == nullptr) return std::nullopt;
    return remote->size;
  }

  std::optional<fs::path> fetch(const std::string& file, uint64_t limit) override {
    if (!is_cached(file)) {
      if (!should_ask(file)) return std::nullopt;
      remotes_.erase(file);
      const FileInfo info = file == probed_file_ ? probed_ : client().describe(commit_, file);
      if (!exists(file, info)) return std::nullopt;
      download(client(), cache_, file, info, limit, reporter_);
    }
    return snapshot_.fetch(file, limit);
  }

  std::string read(const std::string& file, uint64_t offset, uint64_t bytes) override {
    if (is_cached(file)) return snapshot_.read(file, offset, bytes);
    const Remote* remote = open_remote(file);
    if (remote == nullptr) fail("{} has no {}: {}", repo_, quote(file), absence_hint());
    if (offset >= remote->size) return "";
    const uint64_t end = offset + std::min(bytes, remote->size - offset);
    std::string text;
    if (offset < remote->start.size()) text = remote->start.substr(offset, end - offset);
    if (offset + text.size() == end) return text;

    // A model's shards have headers of similar length, so request a longer prefix next time.
    if (!text.empty()) start_bytes_ = std::max(start_bytes_, std::min(end + end / 4, 256 * kKiB));
    client().get(commit_, file, offset + text.size(), end, append_to(text));
    if (offset + text.size() < end) {
      fail<IoError>("{} of {} ends before the {} bytes that {} announced; try again later",
                    quote(file), repo_, remote->size, client().origin());
    }
    return text;
  }

  void read_ahead(const std::vector<std::string>& files, const HeaderEnd& end_of) override {
    constexpr size_t kConnections = 16;
    std::vector<std::string> wanted;
    for (const std::string& file : files) {
      if (!is_cached(file) && !remotes_.contains(file) && should_ask(file)) wanted.push_back(file);
    }
    if (wanted.size() < 2) return;  // A new connection costs more than one request.

    std::vector<std::optional<Remote>> found(wanted.size());
    std::atomic<size_t> next = 0;
    const auto work = [&](const std::unique_ptr<Client>& own) {
      for (size_t i = next++; i < wanted.size(); i = next++) {
        found[i] = try_header(*own, wanted[i], end_of);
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

  std::string absence_hint() const override {
    if (!outage_.empty()) return fmt::format("it is not in the cache, and {}", outage_);
    const fs::path notes = cache_.absences(commit_, server());
    std::error_code unknown;
    if (!fs::exists(notes, unknown)) {
      return fmt::format("commit {} lacks it; check the id and the revision", commit_);
    }
    return fmt::format(
        "the server has none at commit {}; check the id and the revision, or delete "
        "{} to ask it again",
        commit_, printable(notes.string()));
  }

 private:
  /// A file that is not cached. Its first bytes come with its size, in one request.
  struct Remote {
    uint64_t size = 0;
    std::string start;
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
    const std::optional<std::string> cached = cache_.commit_of(revision);
    if (settings_.offline) {
      outage_ = fmt::format("{} forbids downloads; unset it, or download the model first",
                            *settings_.offline);
      if (cached) return *cached;
      fail("{} is neither a folder here nor a hub model with revision {} in the cache {}, and {}",
           quote(repo_), quote(revision), printable(settings_.cache.string()), outage_);
    }
    if (!cached) return ask_commit(revision, cached, Patience::full);
    if (*cached == revision) return revision;
    try {
      return ask_commit(revision, cached, Patience::brief);
    } catch (const RevisionError&) {
      throw;
    } catch (const Error& error) {
      outage_ = error.what();
    }
    may_recover_ = true;
    reporter_.warn(fmt::format("using the cached commit {} of {}: {}", *cached, repo_, outage_));
    return *cached;
  }

  /// Mirrors have no API, so the commit is read from the metadata of a file that every model or
  /// tokenizer has.
  std::string ask_commit(const std::string& revision, const std::optional<std::string>& cached,
                         Patience patience) {
    std::array<std::string, 2> files = {"config.json", "tokenizer.json"};
    if (cached && is_file(cache_.snapshot(*cached) / files[1])) std::swap(files[0], files[1]);
    for (const std::string& file : files) {
      FileInfo info = client().describe(revision, file, patience);
      if (info.commit.empty()) continue;
      cache_.note_commit(revision, info.commit);
      probed_file_ = file;
      probed_ = std::move(info);
      return probed_.commit;
    }
    client().reject_repo(fmt::format("no config.json or tokenizer.json at {}", quote(revision)));
  }

  /// If the hub failed at startup, tries it once more when a needed file is not cached.
  bool is_online() {
    if (std::exchange(may_recover_, false)) {
      try {
        ask_commit(commit_, commit_, Patience::brief);
        outage_.clear();
      } catch (const Error& error) {
        outage_ = error.what();
      }
    }
    return outage_.empty();
  }

  bool is_cached(const std::string& file) const {
    check_file_name(file, repo_);
    return is_file(folder() / file);
  }

  /// Whether to request a file that is not cached. If not, the file counts as missing.
  bool should_ask(const std::string& file) {
    if (listing_) {
      if (!listing_->contains(file)) return false;
      if (is_online()) return true;
      const std::string message =
          fmt::format("{} has {}, but {}", repo_, quote(file), absence_hint());
      if (settings_.offline) throw InputError(message);
      throw IoError(message);
    }
    return !settings_.offline && !is_file(cache_.absences(commit_) / file) &&
           !is_file(cache_.absences(commit_, server()) / file) && is_online();
  }

  bool exists(const std::string& file, const FileInfo& info) const {
    if (info.state == FileInfo::State::present) return true;
    const bool certain = info.state == FileInfo::State::absent;
    Cache::note_absence(cache_.absences(commit_, certain ? "" : server()) / file);
    return false;
  }

  const Remote* open_remote(const std::string& file) {
    if (const auto known = remotes_.find(file); known != remotes_.end()) return &known->second;
    if (!should_ask(file)) return nullptr;
    std::string start;
    FileInfo info = client().get(commit_, file, 0, start_bytes_, append_to(start));
    if (!exists(file, info)) return nullptr;
    if (!info.size) info = client().describe(commit_, file);
    if (!info.size) {
      fail<IoError>(
          "{} does not tell the size of {}; download the model first, or try another "
          "HF_ENDPOINT",
          client().origin(), quote(file));
    }
    return &(remotes_[file] = {*info.size, std::move(start)});
  }

  std::optional<Remote> try_header(Client& own, const std::string& file,
                                   const HeaderEnd& end_of) const {
    constexpr uint64_t kLongestKept = 2 * kMiB;
    std::string start;
    const auto get_up_to = [&](uint64_t end) {
      return own.get(commit_, file, start.size(), end, append_to(start), Patience::brief);
    };
    try {
      const FileInfo info = get_up_to(start_bytes_);
      if (info.state != FileInfo::State::present || !info.size) return std::nullopt;
      const uint64_t end = std::min({end_of(start), *info.size, kLongestKept});
      if (end > start.size()) get_up_to(end);
      return Remote{*info.size, std::move(start)};
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  std::string repo_;
  Reporter reporter_;
  Settings settings_;
  Cache cache_;
  std::unique_ptr<Client> client_;
  std::string outage_;  // Why the hub is not used, with advice. Empty while online.
  bool may_recover_ = false;
  std::string probed_file_;
  FileInfo probed_;
  std::string commit_;  // Its initializer uses all the members above.
  FolderSource snapshot_;
  std::optional<Listing> listing_;
  std::map<std::string, Remote> remotes_;
  uint64_t start_bytes_ = 32 * kKiB;
};

}  // namespace

std::unique_ptr<Source> open_hub_source(const std::string& repo, const std::string& revision,
                                        const Reporter& reporter) {
  return std::make_unique<HubSource>(repo, revision, reporter);
}

}  // namespace shardfit::hub
