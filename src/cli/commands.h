// The entry point of each subcommand.
#pragma once

#include "cli/arguments.h"

namespace shardfit::cli {

/// Thrown when a check has failed and the command has already printed the result.
class ReportedCheckError : public CheckError {
 public:
  using CheckError::CheckError;
};

void run_plan(const Arguments& arguments);
void run_download(const Arguments& arguments);
void run_generate(const Arguments& arguments);
void run_chat(const Arguments& arguments);
void run_serve(const Arguments& arguments);
void run_tokenize(const Arguments& arguments);
void run_logits(const Arguments& arguments);
void run_eval(const Arguments& arguments);
void run_bench(const Arguments& arguments);
void run_verify(const Arguments& arguments);
void run_doctor(const Arguments& arguments);
void run_inspect(const Arguments& arguments);
void run_compress(const Arguments& arguments);
void run_finetune(const Arguments& arguments);
/// Runs `finetune` on a rank other than 0.
void follow_finetune(const Arguments& arguments);
void run_merge(const Arguments& arguments);

}  // namespace shardfit::cli
