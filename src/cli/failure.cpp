#include "cli/failure.h"

#include <new>

#include "base/faults.h"
#include "cli/commands.h"

namespace shardfit::cli {

Failure failure_of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const DoesNotFitError& error) {
    return {does_not_fit, error.what(), Json::parse(error.plan().to_json(), "the plan")};
  } catch (const ReportedCheckError& error) {
    return {failed_check, error.what()};
  } catch (const CheckError& error) {
    const auto* faulty = dynamic_cast<const FaultError*>(&error);
    return {failed_check, error.what(),
            Json::Object{
                {"ok", false},
                {"error", error.what()},
                {"faults", faulty != nullptr ? faults_json(faulty->faults()) : Json::Array()}}};
  } catch (const InputError& error) {
    return {bad_input, error.what()};
  } catch (const std::bad_alloc&) {
    return {failed, "out of memory; lower --max-memory, --context or --batch"};
  } catch (const std::exception& error) {
    return {failed, error.what()};
  }
}

}  // namespace shardfit::cli
