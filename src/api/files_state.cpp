#include "api/files_state.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/warn_once.h"
#include "distributed/mpi/mpi_transport.h"
#include "model/passes/substitute.h"

namespace shardfit {
namespace {

// The resident code and data of the program and its libraries. TLS adds more for a hub model, and
// MPI for a job. The sizes were measured on Debian 12, and the tests of peak memory check them.
constexpr uint64_t kProgramBytes = 19 * kMiB + 512 * kKiB;
constexpr uint64_t kNetworkBytes = 4 * kMiB;
constexpr uint64_t kMpiBytes = 13 * kMiB;

}  // namespace

ModelFiles::State::State(std::string name, const std::string& revision, const Reporter& reporter,
                         Role role)
    : State(std::make_shared<ModelSource>(std::move(name), revision, reporter), reporter, role) {}

ModelFiles::State::State(std::shared_ptr<const ModelSource> source, Reporter reporter, Role role)
    : reporter_(std::move(reporter)),
      once_reporter_(deduplicate_warnings(reporter_)),
      source_(std::move(source)),
      role_(role),
      encoder_(encoder_sources(nullptr), reporter_) {
  if (role == Role::mtp_head) tokenizer_memory_.emplace();
}

text::PromptEncoderSources ModelFiles::State::encoder_sources(
    std::shared_ptr<hub::Source> adapter) {
  const auto files_of = [](auto source) -> text::FileFinder {
    if (!source) return nullptr;
    return [source](const std::string& file, uint64_t limit) { return source->fetch(file, limit); };
  };
  return {files_of(&source_->files()), files_of(std::move(adapter)),
          [this] { return read_declared_eos(source_->generation_config(), eos_config()); }};
}

text::PromptEncoder& ModelFiles::State::encoder(const std::string& adapter) {
  if (adapter.empty()) return encoder_;
  if (!adapter_encoders_.contains(adapter)) {
    const std::shared_ptr<hub::Source> source = hub::open_source(adapter, "", once_reporter_);
    const auto has = [&](const std::string& file) { return source->size(file).has_value(); };
    std::unique_ptr<text::PromptEncoder> own;
    if (std::ranges::any_of(text::PromptEncoder::file_names(), has)) {
      own = std::make_unique<text::PromptEncoder>(encoder_sources(source), reporter_);
      if (own->has_tokenizer())
        adapter_tokenizer_bytes_ += own->tokenizer().footprint().loaded_bytes;
    }
    adapter_encoders_[adapter] = std::move(own);
  }
  const std::unique_ptr<text::PromptEncoder>& own = adapter_encoders_[adapter];
  return own ? *own : encoder_;
}

const ModelConfig& ModelFiles::State::model_config() {
  if (!model_config_) model_config_ = read_model_config(source_->config());
  return *model_config_;
}

const Checkpoint& ModelFiles::State::checkpoint() {
  // Report an unsupported config before any tensor header is fetched.
  if (!source_->config()["model_type"].given() || is_runnable(source_->config())) model_config();
  return source_->checkpoint();
}

std::string ModelFiles::State::fingerprint() {
  checkpoint();
  return source_->fingerprint();
}

std::string ModelFiles::State::weights_fingerprint() {
  return source_->weights_fingerprint(fetch_weights());
}

std::shared_ptr<const Graph> ModelFiles::State::graph() {
  if (!graph_) {
    Graph built = unfused_graph();
    fuse(built);
    graph_ = std::make_shared<const Graph>(std::move(built));
  }
  return graph_;
}

std::shared_ptr<const Graph> ModelFiles::State::transformed_graph(const LoadSchemes& schemes,
                                                                  bool fake_quantizes,
                                                                  const std::string& adapter) {
  if (!is_runnable(source_->config()) && !generic_graph_)
    generic_graph_ =
        std::make_shared<const GenericGraph>(build_generic_graph(source_->config(), checkpoint()));
  std::shared_ptr<const Graph> stored =
      generic_graph_ ? std::shared_ptr<const Graph>(generic_graph_, &generic_graph_->model)
                     : graph();
  const bool has_rules = stored->config.quantization.method != QuantMethod::none;
  if (!schemes.blocks && !schemes.lm_head && !(fake_quantizes && has_rules) && adapter.empty())
    return stored;
  Graph model = adapter.empty() ? *stored : unfused_graph();
  if (!adapter.empty()) {
    const AdapterFiles files = open_adapter(adapter);
    add_adapter(model, files, once_reporter_);
    warn_about_adapter_base(files, schemes);
    encoder(adapter);  // Load the adapter's tokenizer, so that plans count it.
    fuse(model);
  }
  quantize_on_load(model, schemes, once_reporter_);
  if (fake_quantizes) insert_fake_quant(model);
  return std::make_shared<const Graph>(std::move(model));
}

Graph ModelFiles::State::unfused_graph() {
  // This refuses an unsupported family before any header is fetched.
  const ModelConfig& runnable = model_config();
  if (role_ != Role::mtp_head) return build_graph(runnable, checkpoint(), once_reporter_);
  // The LM head is most of a draft's cost, and 4 bits rarely change its best token.
  Graph head = build_mtp_graph(runnable, checkpoint());
  for (const int unit : {Graph::kEmbedding, head.lm_head()})
    use_substitute(head.parameters[head.units[unit].nodes.front().parameters.front()]);
  return head;
}

AdapterFiles ModelFiles::State::open_adapter(const std::string& name) {
  return AdapterFiles::open(hub::open_source(name, "", once_reporter_), checkpoint().shard_count());
}

void ModelFiles::State::warn_about_adapter_base(const AdapterFiles& adapter,
                                                const LoadSchemes& schemes) {
  const std::string flags = adapter.base.flags();
  if (flags.empty() || schemes.blocks || schemes.lm_head ||
      model_config().quantization.method != QuantMethod::none)
    return;
  once_reporter_.warn(fmt::format(
      "the adapter was trained with {}; pass that to use the base weights it was trained on",
      flags));
}

void ModelFiles::State::check_identity(const Plan& plan) {
  model_config();  // Throws if the model cannot be run.
  if (plan.fingerprint == fingerprint()) return;
  fail("the plan was made for another model, {}; make one for {}", quote(plan.model),
       quote(name()));
}

GenerationSettings ModelFiles::State::generation_defaults(const std::string& adapter) {
  if (!generation_defaults_)
    generation_defaults_ =
        read_generation_defaults(source_->generation_config(), eos_config(), reporter_);
  GenerationSettings defaults = *generation_defaults_;
  defaults.eos = encoder(adapter).stop_tokens();
  return defaults;
}

std::vector<File> ModelFiles::State::fetch_weights() {
  // Before the download, a stored LM head could be compared with the embedding only by samples.
  // Rebuild the graph so that the tie is decided from the local files.
  if (!checkpoint().is_local() && graph()->tied()) graph_.reset();
  return checkpoint().fetch();
}

// The size is exact if the file is local. Planning does not download it, and uses a bound instead.
const text::TokenizerFootprint& ModelFiles::State::tokenizer_memory() {
  constexpr const char* kFile = text::PromptEncoder::kTokenizerFile;
  if (tokenizer_memory_) return *tokenizer_memory_;
  const std::optional<uint64_t> bytes = source_->files().size(kFile);
  tokenizer_memory_ = bytes ? text::tokenizer_footprint(*bytes) : text::TokenizerFootprint{};
  try {
    if (fs::exists(source_->folder() / kFile)) tokenizer_memory_ = encoder_.tokenizer().footprint();
  } catch (const InputError& error) {
    reporter_.warn(error.what());  // A plan and token ids need no tokenizer.
  }
  return *tokenizer_memory_;
}

uint64_t ModelFiles::State::program_bytes() {
  return bare_program_bytes() + tokenizer_memory().loaded_bytes + adapter_tokenizer_bytes_;
}

uint64_t ModelFiles::State::bare_program_bytes() const {
  return kProgramBytes + (source_->commit() ? kNetworkBytes : 0) +
         (mpi::launched_processes() > 1 ? kMpiBytes : 0);
}

void ModelFiles::State::finalize_plan(Plan& plan) {
  plan.model = name();
  plan.commit = source_->commit();
  plan.fingerprint = fingerprint();
  plan.runnable = generic_graph_ == nullptr;
  plan.estimated = generic_graph_ ? generic_graph_->estimated : std::vector<std::string>();
  plan.unknown = generic_graph_ ? generic_graph_->unknown : std::vector<std::string>();

  // The tokenizer is loaded before the weights, so its peak matters only with very small budgets.
  const text::TokenizerFootprint tokenizer = tokenizer_memory();
  const uint64_t transient = tokenizer.loading_bytes - tokenizer.loaded_bytes;
  const uint64_t on_devices = plan.predicted_peak_rss_bytes - plan.host_overhead_bytes;
  const uint64_t excess = transient - std::min(transient, on_devices);
  plan.host_overhead_bytes += excess;
  plan.predicted_peak_rss_bytes += excess;
}

}  // namespace shardfit
