#include "json.h"

#include <cstdlib>
#include <stdexcept>

namespace deploykit {
namespace {

constexpr int kMaxDepth = 16;
constexpr size_t kMaxValues = 1 << 21;

void Require(bool holds) {
  if (!holds) throw std::runtime_error("it is not the JSON that deploykit writes");
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  bool AtEnd() {
    while (!rest_.empty() && std::string_view(" \t\r\n").find(rest_[0]) != rest_.npos) Take();
    return rest_.empty();
  }

  Json Value(int depth) {
    Require(!AtEnd() && depth < kMaxDepth && ++values_ < kMaxValues);
    Json value;
    const std::string_view start = rest_;
    value.kind = Take();
    if (value.kind == '[' || value.kind == '{') {
      while (!Accept(value.kind + 2)) {
        Require(value.items.empty() || Accept(','));
        const Json key = value.kind == '{' ? Value(depth + 1) : Json();
        if (value.kind == '{') {
          Require(key.kind == '"' && Accept(':') &&
                  value.positions.emplace(key.text, value.items.size()).second);
        }
        value.items.push_back(Value(depth + 1));
        value.items.back().source_of_key = key.source;
      }
      return value;
    }
    if (value.kind == '"') {
      for (char next; (next = Take()) != '"';)
        value.text += next == '\\' ? Escaped() : std::string(1, next);
    } else {
      while (!rest_.empty() && std::string_view(",]} \t\r\n").find(rest_[0]) == rest_.npos) Take();
    }
    value.source = start.substr(0, start.size() - rest_.size());
    return value;
  }

 private:
  char Take() {
    Require(!rest_.empty());
    const char next = rest_[0];
    rest_.remove_prefix(1);
    return next;
  }

  bool Accept(char wanted) { return !AtEnd() && rest_[0] == wanted && Take(); }

  unsigned long Unit() {
    const char digits[] = {Take(), Take(), Take(), Take(), 0};
    return std::strtoul(digits, nullptr, 16) & 0xffff;
  }

  std::string Escaped() {
    const char letter = Take();
    if (const size_t at = std::string_view("bfnrt").find(letter); at != rest_.npos)
      return {"\b\f\n\r\t"[at]};
    if (letter != 'u') return {letter};
    unsigned long point = Unit();
    if (point >> 10 == 0x36) {
      Require(Take() == '\\' && Take() == 'u');
      point = 0x10000 + ((point & 0x3ff) << 10 | (Unit() & 0x3ff));
    }
    const int more = (point > 0x7f) + (point > 0x7ff) + (point > 0xffff);
    std::string bytes(1, static_cast<char>((more ? 0xff80 >> more : 0) | point >> 6 * more));
    for (int i = more - 1; i >= 0; --i) bytes += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
    return bytes;
  }

  std::string_view rest_;
  size_t values_ = 0;
};

}  // namespace

Json Json::Parse(std::string_view text) {
  Parser parser(text.substr(0, 3) == "\xef\xbb\xbf" ? text.substr(3) : text);
  Json value = parser.Value(0);
  Require(parser.AtEnd());
  return value;
}

const Json& Json::operator[](const std::string& key) const {
  const auto found = positions.find(key);
  if (found == positions.end()) throw std::runtime_error("it has no '" + key + "'");
  return items[found->second];
}

long long Json::Integer() const {
  Require(!source.empty() && source.size() < 19 &&
          source.find_first_not_of("0123456789") == source.npos);
  return std::atoll(source.c_str());
}

std::string Json::Canonical() const {
  if (kind != '[' && kind != '{') return source;
  std::string inside;
  const auto add = [&](const std::string& part) { inside += (inside.empty() ? "" : ", ") + part; };
  if (kind == '[') {
    for (const Json& item : items) add(item.Canonical());
  }
  for (const auto& entry : positions)
    add(items[entry.second].source_of_key + ": " + items[entry.second].Canonical());
  return kind + inside + static_cast<char>(kind + 2);
}

}  // namespace deploykit
