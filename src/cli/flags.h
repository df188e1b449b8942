// Declares typed command-line flags on top of CLI11.
#pragma once

#include <CLI/CLI.hpp>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "shardfit/size.h"

namespace shardfit::cli {

template <typename Number>
Number parse_number(std::string_view flag, std::string_view given) {
  const std::string_view text = trim(given);
  Number value{};
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ec == std::errc() && parsed.ptr == text.data() + text.size()) return value;
  fail("{}: {} is not {}", flag, quote(given),
       parsed.ec == std::errc::result_out_of_range ? "within the limits of a number"
       : std::is_unsigned_v<Number>                ? "a whole number from 0 up"
       : std::is_integral_v<Number>                ? "a whole number"
                                                   : "a number");
}

inline uint64_t parse_size_of(std::string_view flag, std::string_view given) {
  try {
    return parse_size(given);
  } catch (const InputError& error) {
    fail("{}: {}", flag, error.what());
  }
}

/// Unwraps `std::optional<T>` to `T`, and leaves other types unchanged.
template <typename Target>
using ValueOf = typename decltype(std::optional(std::declval<Target>()))::value_type;

/// Declares one command's flags. This class parses numbers itself, because CLI11 would read 010 as
/// octal and an empty value as zero.
class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  void group(const std::string& title) { app_.option_defaults()->group(title); }

  CLI::Option* value(const std::string& name, const char* type, const std::string& help,
                     const std::function<void(const std::string&)>& take) {
    return app_.add_option_function<std::string>(name, take, help)->type_name(type);
  }
  template <typename Target>
  CLI::Option* text(const std::string& name, const char* type, Target& target,
                    const std::string& help) {
    return value(name, type, help, [&target](const std::string& given) { target = given; });
  }
  /// Like `text`, but rejects an empty value, because an empty `target` means that the flag was not
  /// given.
  CLI::Option* name(const std::string& flag, const char* type, std::string& target,
                    const std::string& help) {
    return value(flag, type, help, [flag, &target](const std::string& given) {
      if (given.empty()) fail("{} is '', but must name something; --help says what", flag);
      target = given;
    });
  }
  template <typename Target>
  CLI::Option* size(const std::string& flag, Target& target, const std::string& help) {
    return value(flag, "SIZE", help, [flag, &target](const std::string& given) {
      target = parse_size_of(flag, given);
    });
  }
  CLI::Option* texts(const std::string& name, const char* type, std::vector<std::string>& target,
                     const std::string& help) {
    return value(name, type, help, [](const std::string&) {})
        ->each([&target](const std::string& given) { target.push_back(given); })
        ->take_all();
  }
  /// Calls `take` for each entry of a comma-separated list.
  CLI::Option* list(const std::string& name, const std::string& help,
                    const std::function<void(std::string_view)>& take) {
    return value(name, "LIST", help, [take](const std::string& given) {
      std::ranges::for_each(split(given, ','), take);
    });
  }
  template <typename Target, typename Number = ValueOf<Target>>
  CLI::Option* number(const std::string& name, Target& target, const std::string& help) {
    return value(
        name, std::is_integral_v<Number> ? "N" : "X", help,
        [name, &target](const std::string& given) { target = parse_number<Number>(name, given); });
  }
  /// `choices` names the values of `target`'s enum, in their order.
  template <typename Target>
  CLI::Option* choice(const std::string& name, const std::vector<std::string>& choices,
                      Target& target, const std::string& help) {
    return value(name, join(choices, "|").c_str(), help,
                 [name, choices, &target](const std::string& given) {
                   const auto found = std::ranges::find(choices, ascii_lower(given));
                   if (found == choices.end())
                     fail("{}: {} is not one of {}", name, quote(given), join(choices, ", "));
                   target = static_cast<ValueOf<Target>>(found - choices.begin());
                 });
  }
  CLI::Option* flag(const std::string& name, bool& target, const std::string& help) {
    return app_.add_flag(name, target, help);
  }

 private:
  CLI::App& app_;
};

}  // namespace shardfit::cli
