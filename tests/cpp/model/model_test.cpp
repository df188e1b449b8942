// Tests reading config.json, building the graph and fusing its nodes.

#include <cmath>
#include <random>

#include "support/tiny_model.h"

namespace shardfit {
namespace {

using test::error_of;
using test::TinyModel;
using testing::HasSubstr;

Json json_with(const std::string& changes) {
  Json json = Json::parse(R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 128,
      "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 256})",
                          "");
  const Json changed = Json::parse("{" + changes + "}", "");
  for (const auto& [key, value] : *changed.get_if<Json::Object>()) json.set(key, value);
  return json;
}

ModelConfig config_with(const std::string& changes) {
  const Json json = json_with(changes);
  return read_model_config(JsonField(json, "config.json"));
}

TEST(ModelConfig, NamesAnUnsupportedSetting) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("model_type": "mamba")", "'mamba', which is not a supported family"},
      {R"("model_type": null)", "'model_type' must be a string"},
      {R"("quantization_config": {"quant_method": "hqq"})", "'hqq'"},
      {R"("hidden_act": "gelu")", "'gelu'"},
      {R"("rope_scaling": {"type": "spiral"})", "'spiral'"},
      {R"("rope_parameters": {"rope_type": "spiral"})", "'spiral'"},
      {R"("rope_parameters": {"rope_type": "llama3", "factor": 8})", "low_freq_factor' is missing"},
      {R"("rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "linear", "factor": 2})",
       "is ignored when 'rope_scaling' is set"},
      {R"("rope_theta": 0)", "above zero"},
      {R"("rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2})", "other than 1"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("num_key_value_heads": 3)", "does not divide"},
      {R"("head_dim": 15)", "must be even"},
      {R"("num_hidden_layers": 4097)", "1 to 4096"},
      {R"("vocab_size": 4194305)", "1 to 4194304"},
      {R"("max_position_embeddings": 1e30)", "1 to 16777216"},
      {R"("hidden_size": "64")", "'hidden_size' must be a whole number"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention"])", "1 entries for 4 layers"},
      {R"("model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["linear_attention"])",
       "'linear_attention'"},
  };
  for (const auto& pair : cases) {
    EXPECT_THAT(error_of([&] { config_with(pair.first); }), HasSubstr(pair.second));
  }
}

TEST(ModelConfig, IsRunnableGoesByTheFamilyAndTheWrapper) {
  const auto runnable = [](const std::string& changes) {
    const Json json = json_with(changes);
    return is_runnable(JsonField(json, "config.json"));
  };
  EXPECT_TRUE(runnable(R"("model_type": "mixtral", "hidden_act": "relu")"));
  EXPECT_TRUE(runnable(R"("model_type": "gemma3", "text_config": {})"));
  EXPECT_FALSE(runnable(R"("model_type": "deepseek_v4")"));
  EXPECT_FALSE(runnable(R"("model_type": "llava", "text_config": {"model_type": "cohere2"})"));
  EXPECT_FALSE(runnable(R"("model_type": "paligemma", "text_config": {"model_type": "gemma2"})"));
}

TEST(ModelConfig, ScalingsExtendTheContext) {
  const auto limit = [](const std::string& scaling) {
    return config_with(R"("max_position_embeddings": 100, "rope_scaling": )" + scaling)
        .context_limit;
  };
  EXPECT_EQ(limit("null"), 100);
  EXPECT_EQ(limit(R"({"type": "dynamic", "factor": 2})"), 200);
  EXPECT_EQ(limit(R"({"type": "yarn", "factor": 4, "original_max_position_embeddings": 100})"),
            400);
  EXPECT_EQ(limit(R"({"type": "yarn", "factor": 4, "original_max_position_embeddings": 25})"), 100);
}

TEST(ModelConfig, AnyValueOfAnyKeyIsRefusedOrGivesAValidConfig) {
  const std::vector<std::string> keys = {"head_dim",
                                         "hidden_size",
                                         "num_attention_heads",
                                         "num_key_value_heads",
                                         "rope_theta",
                                         "rope_scaling",
                                         "sliding_window",
                                         "layer_types",
                                         "rms_norm_eps",
                                         "partial_rotary_factor",
                                         "num_local_experts",
                                         "num_experts_per_tok",
                                         "query_pre_attn_scalar"};
  const std::vector<std::string> families = {"mistral", "mixtral", "gpt_oss", "gemma3_text",
                                             "phi3"};
  const std::vector<std::string> values = {"null",
                                           "0",
                                           "-1",
                                           "1",
                                           "2",
                                           "8",
                                           "2.5",
                                           "1e30",
                                           "true",
                                           "\"8\"",
                                           "[]",
                                           "{}",
                                           R"({"type":"yarn","factor":1e-3})"};
  std::mt19937 random(2);
  int accepted = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string changes = R"("model_type": ")" + families[round % families.size()] + '"';
    for (int i = 0; i < 2; ++i)
      changes += ",\"" + keys[random() % keys.size()] + "\":" + values[random() % values.size()];
    try {
      const ModelConfig config = config_with(changes);
      EXPECT_EQ(config.layers[0].query_heads % config.layers[0].kv_heads, 0);
      std::vector<float> angles(config.rotaries.front().width());
      config.rotaries.front().angles(7, 8, angles);
      EXPECT_TRUE(std::isfinite(angles.back())) << changes;
      EXPECT_TRUE(std::isfinite(config.layers[0].attention_scale)) << changes;
      if (config.family == "mixtral" || config.family == "gpt_oss") {
        EXPECT_GE(config.layers[0].experts, config.routing.top_k) << changes;
      }
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), HasSubstr("config.json"));
    }
  }
  EXPECT_GT(accepted, 20);
}

TEST(BuildGraph, NamesATensorThatIsMissingMisshapenOrUnused) {
  const TinyModel model;
  const auto error = [&](const std::string& changes) {
    return error_of([&] { build_graph(config_with(changes), model.checkpoint(), {}); });
  };
  EXPECT_THAT(error(R"("num_hidden_layers": 5)"),
              HasSubstr("lacks the tensor 'model.layers.4.input_layernorm.weight'"));
  EXPECT_THAT(error(R"("num_hidden_layers": 3)"),
              HasSubstr("'model.layers.3.input_layernorm.weight' has no place"));
  EXPECT_THAT(error(R"("intermediate_size": 96)"),
              HasSubstr("gate_proj.weight' has the shape [128, 64], but config.json calls for [96, "
                        "64] (ffn by hidden)"));
}

TEST(BuildGraph, EndsABlockAtItsRouterAndGivesItsExpertsAUnit) {
  const Graph model = TinyModel({.layers = 2, .experts = 4}).fused();
  ASSERT_EQ(model.units.size(), 7);
  EXPECT_TRUE(std::holds_alternative<node::Route>(model.units[1].nodes.back().kind));
  const PlacementUnit& experts = model.units[2];
  EXPECT_EQ(experts.module, "model.layers.0.mlp.experts");
  ASSERT_EQ(experts.nodes.size(), 3);
  EXPECT_TRUE(experts.is_experts());
  for (const ParameterId id : experts.nodes.front().parameters) {
    EXPECT_EQ(model.parameters[id].count(), 4);
  }
}

TEST(Fusion, FusesThreeNodesPerBlockUnlessPreserved) {
  const TinyModel model;
  Graph kept = model.unfused();
  const size_t nodes = kept.units[1].nodes.size();
  kept.add_output("model.layers.0.mlp.up_proj");
  fuse(kept);
  EXPECT_EQ(kept.units[1].nodes.size(), nodes - 2);
  EXPECT_EQ(kept.units[2].nodes.size(), nodes - 3);
}

}  // namespace
}  // namespace shardfit
