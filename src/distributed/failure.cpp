#include "distributed/failure.h"

#include "base/error.h"
#include "base/faults.h"
#include "base/strings.h"

namespace shardfit {

Failure Failure::of(const std::exception_ptr& error, int rank) {
  const auto named = [&](std::string_view what) { return fmt::format("rank {}: {}", rank, what); };
  try {
    std::rethrow_exception(error);
  } catch (const FaultError& fault) {
    return {Kind::check, named(fault.what()), fault.faults()};
  } catch (const CheckError& check) {
    return {Kind::check, named(check.what())};
  } catch (const IoError& io) {
    return {Kind::io, named(io.what())};
  } catch (const InputError& input) {
    return {Kind::input, named(input.what())};
  } catch (const std::bad_alloc&) {
    return {Kind::io, named("out of memory")};
  } catch (const std::exception& other) {
    return {Kind::other, named(other.what())};
  } catch (...) {
    return {Kind::other, named("its call was cancelled")};
  }
}

Failure Failure::from_text(std::string_view text) {
  const Json document = Json::parse(text, "a rank's error");
  const JsonField root(document, "a rank's error");
  return {static_cast<Kind>(root["kind"].integer(0, static_cast<int>(Kind::check))),
          root["message"].string(), read_faults(root["faults"])};
}

std::string Failure::to_text() const {
  constexpr size_t kMaxMessageLength = 2000;
  return Json(Json::Object{{"kind", static_cast<int>(kind)},
                           {"message", excerpt(message, kMaxMessageLength)},
                           {"faults", faults_json(faults)}})
      .dump();
}

void Failure::rethrow() const {
  if (!faults.empty()) throw_fault_error(message, faults);
  if (kind == Kind::check) throw CheckError(message);
  if (kind == Kind::io) throw IoError(message);
  if (kind == Kind::input) throw InputError(message);
  throw Error(message);
}

}  // namespace shardfit
