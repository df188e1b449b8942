// The nanobind extension behind the Python package. Options arrive as command-line arguments, so
// that Python keywords and flags cannot drift apart. Input rows and results are passed as JSON.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <cstdlib>

#include "base/error.h"
#include "base/limits.h"
#include "base/topology.h"
#include "base/warn_once.h"
#include "cli/failure.h"
#include "cli/invocation.h"
#include "cli/plan_page.h"
#include "cli/plan_view.h"

namespace shardfit::python {
namespace {

namespace nb = nanobind;

/// Command-line arguments, which need not be UTF-8.
struct Command {
  explicit Command(const std::vector<nb::bytes>& given) {
    for (const nb::bytes& arg : given) args.emplace_back(arg.c_str(), arg.size());
  }
  cli::Arguments parse() const { return cli::parse_arguments(args); }

  std::vector<std::string> args;
};

/// One call from Python. Another thread may cancel the call.
struct Call {
  void poll() const {
    if (is_cancelled) throw Error("the call was cancelled");
  }

  std::atomic<bool> is_cancelled = false;
  std::vector<std::string> warnings;
};

/// Returns a reporter that passes warnings to the call in progress, and throws if that call is
/// cancelled.
Reporter reporter_for(Call* const& current) {
  const auto poll = [&current] {
    if (current != nullptr) current->poll();
  };
  Reporter reporter = deduplicate_warnings({[&current](std::string_view text) {
                                              if (current != nullptr)
                                                current->warnings.emplace_back(text);
                                            },
                                            [poll](const Progress& /*progress*/) { poll(); }});
  reporter.poll = poll;
  return reporter;
}

std::string plan_json(Call& call, const Command& command) {
  const cli::Arguments arguments = command.parse();
  Call* const current = &call;
  const cli::Invocation invocation(arguments, reporter_for(current));
  const bool is_whole = arguments.placement.tp == 1 && arguments.placement.pp == 1;
  const Plan plan = invocation.choose_plan({.for_transformers = is_whole});
  if (!plan.fits) throw DoesNotFitError(plan);
  return plan.to_json();
}

/// Returns the workload for prompts that are not known in advance. It is the server's workload
/// without the memory for HTTP.
Workload open_ended_workload(const ModelFiles& files) {
  Workload workload = files.prepare_serving();
  workload.input_bytes = 4 * kMiB;
  return workload;
}

using Logits = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

class LoadedModel {
 public:
  LoadedModel(Call& call, const Command& command)
      : current_(&call),
        arguments_(command.parse()),
        invocation_(arguments_, reporter_for(current_)),
        model_(files(), invocation_.choose_plan(open_ended_workload(files())), arguments_.checks) {
    current_ = nullptr;
  }

  std::string plan() const { return model_.plan().to_json(); }

  std::string generate(Call& call, const std::vector<std::string>& rows, const Command& command,
                       const std::function<void(std::string_view)>& on_text) {
    const InProgress guard(current_, call);
    const GenerationOptions options = command.parse().generation;
    std::vector<Input> inputs;
    inputs.reserve(rows.size());
    for (const std::string& row : rows) inputs.push_back(Input::from_json(row));
    Json::Array results;
    const auto keep = [&](const Generation& done) {
      results.emplace_back(cli::generation_fields(done));
    };
    on_text ? keep(model_.generate(inputs.at(0), options, on_text))
            : model_.generate_each(inputs, options, keep);
    return Json(std::move(results)).dump();
  }

  std::vector<int32_t> encode(Call& call, std::string_view row) {
    const InProgress guard(current_, call);
    return files().encode(Input::from_json(row));
  }

  std::string decode(Call& call, std::string_view row) {
    const InProgress guard(current_, call);
    return files().decode(files().encode(Input::from_json(row)));
  }

  Logits logits(Call& call, std::string_view row) {
    const InProgress guard(current_, call);
    const std::vector<int32_t> tokens = files().encode(Input::from_json(row));
    auto values = std::make_unique<std::vector<float>>();
    model_.logits(tokens, [&](std::span<const float> next) {
      values->reserve(tokens.size() * next.size());
      values->insert(values->end(), next.begin(), next.end());
    });
    const nb::gil_scoped_acquire gil;
    std::vector<float>* kept = values.release();
    const nb::capsule owner(
        kept, [](void* data) noexcept { delete static_cast<std::vector<float>*>(data); });
    return {kept->data(), {tokens.size(), kept->size() / tokens.size()}, owner};
  }

  void unload() { model_.unload(); }

 private:
  class InProgress {
   public:
    InProgress(Call*& current, Call& call) : current_(current) {
      call.poll();
      current_ = &call;
    }
    InProgress(const InProgress&) = delete;
    InProgress& operator=(const InProgress&) = delete;
    ~InProgress() { current_ = nullptr; }

   private:
    Call*& current_;
  };

  const ModelFiles& files() const { return invocation_.files(); }

  Call* current_;
  cli::Arguments arguments_;
  cli::Invocation invocation_;
  Model model_;
};

void raise_failure(const std::exception_ptr& thrown, void* type) {
  const cli::Failure failure = cli::failure_of(thrown);
  const nb::tuple fields = nb::make_tuple(static_cast<int>(failure.status),
                                          nb::bytes(failure.message.data(), failure.message.size()),
                                          failure.result.value_or(Json()).dump());
  PyErr_SetObject(static_cast<PyObject*>(type), fields.ptr());
}

// The system's hwloc plug-ins do not match the copy of hwloc in a wheel, and shardfit does not need
// them.
void read_topology_without_plugins() {
  constexpr const char* kPath = "HWLOC_PLUGINS_PATH";
  if (std::getenv(kPath) != nullptr) return;
  ::setenv(kPath, "", 0);
  usable_cores();
  ::unsetenv(kPath);
}

void define(nb::module_& module) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
  const nb::object failure =
      nb::steal(PyErr_NewException("shardfit._core.Failure", nullptr, nullptr));
  module.attr("Failure") = failure;
  nb::register_exception_translator(raise_failure, failure.ptr());

  nb::class_<Command>(module, "Command").def(nb::init<const std::vector<nb::bytes>&>());
  nb::class_<Call>(module, "Call")
      .def(nb::init<>())
      .def("cancel", [](Call& call) { call.is_cancelled = true; })
      .def_ro("warnings", &Call::warnings);
  nb::class_<LoadedModel>(module, "Model")
      .def(nb::init<Call&, const Command&>(), without_gil)
      .def("plan", &LoadedModel::plan)
      .def("generate", &LoadedModel::generate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           without_gil)
      .def("encode", &LoadedModel::encode, without_gil)
      .def("decode", &LoadedModel::decode, without_gil)
      .def("logits", &LoadedModel::logits, without_gil)
      .def("unload", &LoadedModel::unload, without_gil);
  module.def("plan", plan_json, without_gil);
  module.def("plan_text",
             [](std::string_view plan) { return cli::render_plan(Plan::from_json(plan)); });
  module.def("plan_page",
             [](std::string_view plan) { return cli::render_plan_page(Plan::from_json(plan)); });
  module.def("exported_device_map",
             [](std::string_view plan) { return Plan::from_json(plan).exported_device_map(); });
}

}  // namespace
}  // namespace shardfit::python

// NOLINTNEXTLINE: the macro's names are Python's.
NB_MODULE(_core, module) {
  shardfit::python::read_topology_without_plugins();
  shardfit::python::define(module);
}
