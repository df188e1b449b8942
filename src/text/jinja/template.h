// Parses and renders templates in the subset of Jinja2 that chat templates use.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardfit::text::jinja {

class Dict;
struct Program;
class Sandbox;

// Both functions report a template's errors as an InputError that starts with "NAME line N:".
// Several threads may render one program at the same time.
std::shared_ptr<const Program> parse(std::string_view source, std::string name);
std::string render(const Program& program, Sandbox& sandbox, const Dict& variables);

}  // namespace shardfit::text::jinja
