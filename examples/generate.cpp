// Answers a question within 128 MiB: example_generate MODEL QUESTION

#include <iostream>

#include "shardfit/shardfit.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw shardfit::InputError("usage: example_generate MODEL QUESTION");

  const shardfit::ModelFiles files(argv[1]);
  shardfit::Model model(files,
                        {.max_memory = {{"cpu", shardfit::parse_size("128MiB")}}, .context = 256});
  model.generate(shardfit::Input::prompt(argv[2]), {.max_new_tokens = 32},
                 [](std::string_view text) { std::cout << text << std::flush; });
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
