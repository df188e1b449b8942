#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace shardfit::text::jinja {

class Dict;
struct Program;
class Sandbox;

// Both throw an InputError that starts "NAME line N:". A program may be rendered by many threads.
std::shared_ptr<const Program> parse(std::string_view source, std::string name);
std::string render(const Program& program, Sandbox& box, const Dict& variables);

}  // namespace shardfit::text::jinja
