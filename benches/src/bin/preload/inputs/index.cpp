// For the compiler: the standard containers, instantiated a few times over.
#include <algorithm>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

template <typename Key> std::map<Key, std::string> index(std::vector<Key> keys) {
  std::sort(keys.begin(), keys.end());
  std::unordered_map<Key, int> counts;
  for (const Key &key : keys) counts[key]++;
  std::map<Key, std::string> result;
  for (const auto &[key, count] : counts) result.emplace(key, std::to_string(count));
  return result;
}

template std::map<int, std::string> index(std::vector<int>);
template std::map<std::string, std::string> index(std::vector<std::string>);
