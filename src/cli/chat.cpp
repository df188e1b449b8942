// The `chat` command, an interactive conversation in the terminal.
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "base/error.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/invocation.h"

namespace shardfit::cli {
namespace {

class Chat {
 public:
  Chat(const Arguments& arguments, const Invocation& invocation)
      : arguments_(arguments), invocation_(invocation) {}

  void clear() { messages_.resize(opening_); }

  void answer(const std::string& question) {
    std::vector<Message> messages = messages_;
    messages.push_back({"user", question});
    make_room(messages);
    Generation generation = model_.generate(Input::messages(messages), arguments_.generation,
                                            arguments_.json ? nullptr : print);
    arguments_.json ? invocation_.print_json(generation) : print("\n");
    messages.push_back({"assistant", std::move(generation.text)});
    messages_ = std::move(messages);
  }

 private:
  // Tries one turn, to report a missing template or a bad flag before the weights are loaded.
  Workload first_turn() const {
    std::vector<Message> trial = messages_;
    trial.push_back({"user", "Hello"});
    Input input = Input::messages(trial);
    return invocation_.files().prepare_generation({&input, 1}, arguments_.generation,
                                                  invocation_.context());
  }

  int64_t length_of(const std::vector<Message>& messages) const {
    return std::ssize(invocation_.files().encode(Input::messages(messages)));
  }

  // Drops old turns if the answer would get neither its maximum length nor a quarter of the
  // context. Dropping a turn invalidates the KV cache after the system message, so half of the
  // history is dropped at once.
  void make_room(std::vector<Message>& messages) const {
    const int64_t context = model_.plan().context;
    const int64_t longest = context - std::min(answer_tokens_, context / 4 + 1);
    if (messages.size() == opening_ + 1 || length_of(messages) <= longest) return;
    std::vector<Message> alone(messages.begin(), messages.begin() + opening_);
    alone.push_back(messages.back());
    const int64_t wanted = (length_of(alone) + longest) / 2;
    while (messages.size() > opening_ + 1 && length_of(messages) > wanted)
      messages.erase(messages.begin() + opening_, messages.begin() + opening_ + 2);
    print_stderr(fmt::format(
        "note: the context of {} tokens is full, so the oldest turns are forgotten\n", context));
  }

  const Arguments& arguments_;
  const Invocation& invocation_;
  std::vector<Message> messages_ = arguments_.system
                                       ? std::vector{Message{"system", *arguments_.system}}
                                       : std::vector<Message>();
  size_t opening_ = messages_.size();
  Workload first_ = first_turn();
  Model model_ = invocation_.load({.least_context = first_.least_context + 1,
                                   .new_tokens = Workload::kEndless,
                                   .has_conversations = true});
  int64_t answer_tokens_ = first_.context.value() - first_.least_context + 1;
};

}  // namespace

void run_chat(const Arguments& arguments) {
  const Invocation invocation(arguments);
  Chat chat(arguments, invocation);
  const bool interactive = ::isatty(STDIN_FILENO) != 0;
  if (interactive) print_stderr("/clear forgets the conversation; /exit or Ctrl-D ends it.\n");
  for (std::string line; print_stderr(interactive ? "> " : ""), std::getline(std::cin, line);) {
    const std::string question(trim(without_byte_order_mark(line)));
    if (question == "/exit") return;
    try {
      if (question == "/clear") {
        chat.clear();
      } else if (!question.empty()) {
        chat.answer(question);
      }
    } catch (const InputError& error) {
      // One bad turn should not cost a person the conversation.
      if (!interactive) throw;
      print_stderr(fmt::format("error: {}\n", error.what()));
    }
  }
  if (interactive) print_stderr("\n");
}

}  // namespace shardfit::cli
