// Reads a manifest. Unlike TVM's parser it limits nesting, and keeps each value's own text, from
// which the manifest's checksum is computed.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace deploykit {

// Everything here throws std::runtime_error on what is not as expected.
struct Json {
  static Json Parse(std::string_view text);

  const Json& operator[](const std::string& key) const;
  long long Integer() const;
  // As Python's json.dumps writes it with sort_keys, if that wrote the text.
  std::string Canonical() const;

  char kind = 0;  // Its first character.
  std::string source, source_of_key, text;
  std::vector<Json> items;
  std::map<std::string, size_t> positions;
};

}  // namespace deploykit
