// Translates regexes from Oniguruma's syntax, which `tokenizers` uses, to PCRE2's.

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/error.h"
#include "text/bpe/pattern.h"
#include "text/bpe/unicode.h"

namespace shardfit::text::bpe {
namespace {

// "Members" are what stands between the brackets of a character class.
constexpr std::string_view kSpaceMembers =
    R"(\t-\r \x{85}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000})";

template <typename Wanted>
std::string recent_members(Wanted wanted) {
  std::string members;
  for (const RecentCharacters& range : recent_characters()) {
    if (!wanted(range)) continue;
    members += fmt::format(R"(\x{{{:x}}}-\x{{{:x}}})", uint32_t{range.first}, uint32_t{range.last});
  }
  return members;
}

std::string category_members(std::string_view category) {
  return fmt::format(R"(\p{{{}}})", category) +
         recent_members([&](auto& range) { return range.category.starts_with(category); });
}

// Without `sc:`, PCRE2 would add the characters that a script shares with others.
std::string script_members(std::string_view script) {
  return fmt::format(R"(\p{{sc:{}}})", script) +
         recent_members([&](auto& range) { return script == "Han" && range.first >= 0x20000; });
}

std::string word_members(bool in_class) {
  // Outside a class, Oniguruma also counts Latin-1's superscripts and fractions.
  return category_members("L") + category_members("M") + category_members("Nd") +
         R"(\p{Nl}\p{Pc}\x{24b6}-\x{24e9}\x{1f130}-\x{1f149}\x{1f150}-\x{1f169}\x{1f170}-\x{1f189})" +
         (in_class ? "" : R"(\xb2\xb3\xb9\xbc-\xbe)");
}

class Translator {
 public:
  explicit Translator(std::string_view source) : rest_(source) {}

  std::string translate() {
    // `(?i)` is allowed only at the start. Elsewhere, Oniguruma would group the alternatives that
    // follow it.
    if (take("(?i)")) output_ = "(?i)";
    while (!rest_.empty()) in_class_ ? class_member() : element();
    return std::move(output_);
  }

 private:
  [[noreturn]] static void reject_unsupported(std::string_view construct) {
    fail("uses {}, which is not supported", quote(construct));
  }

  bool take(std::string_view prefix) { return consume(rest_, prefix); }

  std::string_view take_bytes(size_t count) {
    const std::string_view taken = rest_.substr(0, character_start(rest_, count));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_braced() {
    const size_t close = rest_.find('}');
    if (!rest_.starts_with('{') || close == std::string_view::npos) reject_unsupported(rest_);
    return take_bytes(close + 1).substr(1, close - 1);
  }

  void element() {
    if (rest_[0] == '{' && counted_repeat()) return;
    if (rest_[0] == ')' && !groups_.empty()) {
      atom_ = groups_.back();
      groups_.pop_back();
    } else if (!contains("*+?", rest_.substr(0, 1))) {
      atom_ = output_.size();
    }
    if (rest_[0] == '(') {
      open_group();
    } else if (take("\\")) {
      escape();
    } else if (take("[")) {
      output_ += take("^") ? "[^" : "[";
      if (take("]")) output_ += "\\]";
      in_class_ = true;
    } else {
      output_ += take("{") ? "\\{" : take_character(rest_);
    }
  }

  void open_group() {
    groups_.push_back(output_.size());
    for (const std::string_view same : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (!take(same)) continue;
      output_ += same;
      return;
    }
    if (rest_.starts_with("(?") || rest_.starts_with("(*")) reject_unsupported(take_bytes(4));
    take("(");
    output_ += "(?:";
  }

  bool counted_repeat() {
    const size_t close = rest_.find_first_not_of("0123456789,", 1);
    if (close == std::string_view::npos || rest_[close] != '}') return false;
    const std::string_view counts = rest_.substr(1, close - 1);
    const auto commas = std::count(counts.begin(), counts.end(), ',');
    if (counts.empty() || counts == "," || commas > 1) return false;
    take_bytes(close + 1);
    output_ += fmt::format("{{{}{}}}", counts[0] == ',' ? "0" : "", counts);
    // Oniguruma reads these as a second quantifier, but PCRE2 would read them as possessive or
    // lazy.
    if (rest_.starts_with('+') || (commas == 0 && rest_.starts_with('?'))) {
      output_.insert(atom_, "(?:");
      output_ += ')';
    }
    return true;
  }

  void class_member() {
    if (rest_[0] == '[') reject_unsupported("[ inside a class");
    if (rest_.starts_with("&&")) reject_unsupported("&&");
    if (take("\\")) return escape();
    in_class_ = rest_[0] != ']';
    output_ += take_character(rest_);
  }

  void escape() {
    const std::string_view name = take_character(rest_);
    const char letter = name.size() == 1 ? name[0] : '\0';
    const bool negated = letter >= 'A' && letter <= 'Z';
    switch (negated ? letter - 'A' + 'a' : letter) {
      case 's':
        if (negated && in_class_) return add(R"(\P{White_Space})");
        return add_set(kSpaceMembers, negated, name);
      case 'd':
        return property("Nd", negated);
      case 'w':
        return add_set(word_members(in_class_), negated, name);
      case 'h':
        return add_set("0-9A-Fa-f", negated, name);
      case 'p': {
        const std::string_view braced = take_braced();
        const bool caret = braced.starts_with('^');
        return property(braced.substr(caret ? 1 : 0), negated != caret);
      }
      case 'b':
        if (in_class_) break;
        return add(fmt::format(fmt::runtime(negated ? "(?:(?<={0})(?={0})|(?<!{0})(?!{0}))"
                                                    : "(?:(?<={0})(?!{0})|(?<!{0})(?={0}))"),
                               "[" + word_members(false) + "]"));
      default:
        break;
    }
    if (letter == 'u') return add(fmt::format(R"(\x{{{}}})", take_bytes(4)));
    if (letter == 'v') return add(R"(\x0b)");
    // From \x80 on, Oniguruma means one byte and PCRE2 a character.
    const bool same_code =
        letter == 'x' && !rest_.empty() && (rest_[0] == '{' || (rest_[0] >= '0' && rest_[0] < '8'));
    const bool same = same_code || std::isalnum(static_cast<unsigned char>(letter)) == 0 ||
                      std::string_view("tnrfaeAzZ").find(letter) != std::string_view::npos;
    if (!same) reject_unsupported(fmt::format("\\{}", name));
    add(fmt::format("\\{}", name));
    if (letter == 'x' && rest_[0] == '{') add(fmt::format("{{{}}}", take_braced()));
  }

  void property(std::string_view name, bool negated) {
    const bool category = name.size() == 1 || name.size() == 2;
    if (negated && in_class_) return add(fmt::format("\\P{{{}{}}}", category ? "" : "sc:", name));
    add_set(category ? category_members(name) : script_members(name), negated, name);
  }

  void add_set(std::string_view members, bool negated, std::string_view name) {
    if (in_class_ && negated) reject_unsupported(fmt::format("\\{} inside a class", name));
    if (!in_class_) return add(fmt::format("[{}{}]", negated ? "^" : "", members));
    if (rest_.starts_with('-') && !rest_.starts_with("-]"))
      reject_unsupported("a range that starts at a set");
    add(members);
    if (take("-")) add("\\-");
  }

  void add(std::string_view text) { output_ += text; }

  std::string_view rest_;
  std::string output_;
  bool in_class_ = false;
  size_t atom_ = 0;             // Output offset of the atom to which a quantifier would apply.
  std::vector<size_t> groups_;  // Output offsets of the open groups.
};

}  // namespace

std::string translate_oniguruma(std::string_view source) {
  return Translator(source).translate();
}

}  // namespace shardfit::text::bpe
