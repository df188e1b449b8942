#include "checkpoint/writer/side_files.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/limits.h"
#include "base/strings.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/formats/adapter_files.h"

namespace shardfit {
namespace {

/// Whether a file is a link to a file with a different name.
bool is_renaming_link(const fs::path& file) {
  return fs::exists(file) && fs::canonical(file).filename() != file.filename();
}

/// The hub's cache, DVC and git-annex keep a model's files as links to their hashes.
bool is_content_addressed(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::path& file) {
    const std::string name = file.filename();
    return (is_weight_file(name) || name == kModelConfigFile || name == AdapterConfig::kFile) &&
           is_renaming_link(file);
  });
}

/// Copies some files of one source, each at most once.
class SideFileCopier {
 public:
  SideFileCopier(hub::Source& source, const fs::path& folder) : source_(source), folder_(folder) {}

  void copy_all(std::span<const std::string_view> names) {
    for (const std::string_view name : names) copy(std::string(name));
  }

  /// Copies the matching local files of a subfolder, or of the top level if `subfolder` is empty.
  void copy_matching(const fs::path& subfolder, bool (*matches)(std::string_view)) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(source_.folder() / subfolder, absent)) {
      const std::string name = subfolder / entry.path().filename();
      if (matches(name) && entry.is_regular_file()) copy(name);
    }
  }

  /// Copies the modules that a config's `auto_map` names.
  void copy_auto_map_code(const JsonField& config) {
    if (!config.is<Json::Object>() || !config["auto_map"].is<Json::Object>()) return;
    for (const auto& [key, value] : config["auto_map"].members()) {
      for (const JsonField& entry : one_or_many(value)) {
        // An entry is "module.Class", or "repository--module.Class" for code that lies elsewhere.
        if (entry.is<std::string>() && entry.string().find("--") == std::string::npos)
          copy(std::string(parent_of(entry.string())) + ".py");
      }
    }
  }

  void copy(const std::string& name) {
    if (!seen_.insert(name).second) return;
    const std::optional<fs::path> from = source_.fetch(name, limits::kTokenizerBytes);
    if (!from || !may_follow_link(name)) return;
    copy_model_file(*from, folder_ / name);
    if (name.ends_with(".py")) copy_imports_of(read_file(*from, limits::kTokenizerBytes));
    if (name.ends_with("_config.json")) copy_auto_map_code_in_file(*from);
  }

 private:
  // A link with a standard name could point to any private file.
  bool may_follow_link(const std::string& name) const {
    const fs::path& folder = source_.folder();
    if (!is_renaming_link(folder / name)) return true;
    const bool is_blob = std::ranges::count(fs::canonical(folder / name), fs::path("blobs")) > 0;
    if (is_model_document(name)) return is_blob && is_content_addressed(folder);
    if (source_.commit() || is_content_addressed(folder)) return true;
    fail(
        "{} is a link to {}, which may be no part of the model; replace the link by a copy, or "
        "remove it",
        printable((folder / name).string()), printable(fs::canonical(folder / name).string()));
  }

  void copy_auto_map_code_in_file(const fs::path& file) {
    const std::string text = read_file(file, limits::kTokenizerBytes);
    if (text.find("auto_map") == std::string::npos) return;
    const std::string where = printable(file.string());
    const Json config = Json::parse(text, where);
    copy_auto_map_code(JsonField(config, where));
  }

  // transformers follows "from .module import" and "from . import module".
  void copy_imports_of(const std::string& code) {
    for (const std::string_view line : split(code, '\n')) {
      std::vector<std::string_view> words = split(trim(line), ' ');
      if (words.size() < 4 || words[0] != "from" || !words[1].starts_with('.')) continue;
      if (words[1] == ".") {
        words.erase(words.begin(), words.begin() + 3);
      } else {
        words = {words[1].substr(1)};
      }
      for (std::string_view module : words) {
        if (module.ends_with(',')) module.remove_suffix(1);
        if (!module.empty() && module.find_first_of("./") == std::string_view::npos)
          copy(std::string(module) + ".py");
      }
    }
  }

  hub::Source& source_;
  const fs::path& folder_;
  std::set<std::string> seen_;
};

bool has_own_template(hub::Source& source) {
  if (source.size("chat_template.jinja") || source.size("chat_template.json")) return true;
  const std::optional<fs::path> config =
      source.fetch("tokenizer_config.json", limits::kTokenizerBytes);
  if (!config) return false;
  const Json settings = Json::read(*config, limits::kTokenizerBytes);
  return JsonField(settings, printable(config->string()))["chat_template"].given();
}

}  // namespace

// fs::copy_file would pass on the read-only mode of a cached file, and ignore the umask.
void copy_model_file(const fs::path& from, const fs::path& to) {
  const auto mode = static_cast<unsigned>(fs::status(from).permissions());
  fs::create_directories(to.parent_path());
  if (fs::exists(to)) fs::remove(to);
  File original = File::open_to_read(from);
  File target(to, O_WRONLY | O_CREAT | O_EXCL, (mode & 0666) | 0600);
  std::string buffer(256 * kKiB, '\0');
  while (const size_t count = original.read_some(buffer)) target.write({buffer.data(), count});
  target.sync();
}

void copy_side_files(const ModelSource& model, const fs::path& folder) {
  SideFileCopier copier(model.files(), folder);
  copier.copy_all(kTokenizerFiles);
  copier.copy_all(kSettingsFiles);
  if (model.commit()) copier.copy("LICENSE");
  copier.copy_auto_map_code(model.config());
  copier.copy_matching("", is_side_file);
  copier.copy_matching(kTemplatesFolder, is_model_file);
}

void copy_adapter_side_files(hub::Source& adapter, const fs::path& folder) {
  // A template in a file of its own would win over one in the adapter's tokenizer_config.json.
  if (has_own_template(adapter)) {
    for (const char* name : {"chat_template.jinja", "chat_template.json", kTemplatesFolder})
      fs::remove_all(folder / name);
  }
  SideFileCopier copier(adapter, folder);
  copier.copy_all(kTokenizerFiles);
  copier.copy_matching(kTemplatesFolder, is_model_file);
}

}  // namespace shardfit
