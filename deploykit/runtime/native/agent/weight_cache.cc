#include "weight_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>

extern "C" {
#include "core/crc32.h"
}

namespace deploykit {
namespace {

constexpr char kSuffix[] = ".weights";
constexpr char kDraftSuffix[] = ".weights-part";

char draft_path[PATH_MAX];

struct File {
  std::string path;
  uint64_t size;
};

// Least recently used first.
std::multimap<time_t, File> List(const std::string& folder, std::string_view suffix) {
  std::multimap<time_t, File> files;
  if (DIR* entries = opendir(folder.c_str())) {
    while (dirent* entry = readdir(entries)) {
      std::string path = folder + "/" + entry->d_name;
      struct stat status;
      if (path.size() > suffix.size() && path.substr(path.size() - suffix.size()) == suffix &&
          stat(path.c_str(), &status) == 0) {
        files.emplace(status.st_mtime, File{path, static_cast<uint64_t>(status.st_size)});
      }
    }
    closedir(entries);
  }
  return files;
}

// The cache takes at most a quarter of its disk, and always leaves a tenth of that free.
bool MakeRoom(const std::string& folder, uint64_t limit, uint64_t size) {
  struct statvfs disk;
  if (statvfs(folder.c_str(), &disk) != 0) return false;
  limit = std::min(limit, uint64_t{disk.f_blocks} * disk.f_frsize / 4);
  uint64_t free = uint64_t{disk.f_bavail} * disk.f_frsize, used = 0;
  auto files = List(folder, kSuffix);
  for (const auto& [time, file] : files) used += file.size;
  if (size > limit || size + limit / 10 > free + used) return false;
  for (const auto& [time, file] : files) {
    if (used + size <= limit && size + limit / 10 <= free) break;
    unlink(file.path.c_str());
    used -= file.size;
    free += file.size;
  }
  return true;
}

}  // namespace

WeightBlock::WeightBlock(const std::string& folder, uint64_t limit, const std::string& name,
                         uint64_t size, uint32_t checksum)
    : path_(folder + "/" + name + kSuffix), size_(size), checksum_(checksum) {
  if (name.empty() || name.size() > 64 || name.find_first_not_of("0123456789abcdef") != name.npos) {
    throw std::runtime_error("the name of the weights is not a hash");
  }
  if (size == 0 || size > SIZE_MAX / 2)
    throw std::runtime_error("the weights cannot fit in memory");
  if (!folder.empty() && (complete_ = MapCached())) return;
  RemoveAbandonedDrafts(folder);
  if (!folder.empty() && MakeRoom(folder, limit, size)) {
    std::snprintf(draft_path, sizeof(draft_path), "%s/%d%s", folder.c_str(), getpid(),
                  kDraftSuffix);
    draft_ = open(draft_path, O_RDWR | O_CREAT | O_EXCL, 0600);
    flock(draft_, LOCK_EX);
  }
  if (draft_ < 0) MoveToMemory();
}

WeightBlock::~WeightBlock() {
  DropDraft();
  if (data_) munmap(data_, size_);
}

void WeightBlock::Append(std::string_view bytes) {
  if (complete_ || bytes.size() > size_ - received_)
    throw std::runtime_error("too many weights arrived");
  if (draft_ >= 0 &&
      write(draft_, bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size())) {
    MoveToMemory();
  }
  if (draft_ < 0) bytes.copy(data_ + received_, bytes.size());
  received_ += bytes.size();
  received_checksum_ = update_crc32(received_checksum_, bytes.data(), bytes.size());
  if (received_ == size_) Finish();
}

bool WeightBlock::IsPageable() const {
  constexpr uint32_t kTmpfs = 0x01021994, kRamfs = 0x858458f6;
  struct statfs disk;
  if (draft_ < 0 || fstatfs(draft_, &disk) != 0) return false;
  const uint32_t kind = disk.f_type;
  return kind != kTmpfs && kind != kRamfs;
}

// Checked at every use, because flash decays and a power cut leaves holes.
bool WeightBlock::MapCached() {
  int file = open(path_.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return false;
  // In a shared folder such as /tmp, another user can forge a file with the right checksum.
  struct stat status;
  bool whole = fstat(file, &status) == 0 && status.st_uid == geteuid() &&
               static_cast<uint64_t>(status.st_size) == size_ && MapFile(file) &&
               update_crc32(0, data_, size_) == checksum_;
  if (whole) futimens(file, nullptr);
  close(file);
  if (whole) return true;
  if (data_) munmap(data_, size_);
  data_ = nullptr;
  unlink(path_.c_str());
  return false;
}

bool WeightBlock::MapFile(int file) {
  void* start = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
  if (start != MAP_FAILED) data_ = static_cast<char*>(start);
  return data_ != nullptr;
}

// For when there is no cache, or its disk has filled up.
void WeightBlock::MoveToMemory() {
  void* start = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    throw std::runtime_error("the device has no memory for " + std::to_string(size_) +
                             " bytes of weights");
  }
  data_ = static_cast<char*>(start);
  madvise(data_, size_, MADV_HUGEPAGE);
  bool recovered =
      draft_ < 0 || pread(draft_, data_, received_, 0) == static_cast<ssize_t>(received_);
  DropDraft();
  if (!recovered) throw std::runtime_error("the disk lost the weights that were written to it");
}

void WeightBlock::Finish() {
  if (received_checksum_ != checksum_)
    throw std::runtime_error("the weights were damaged on their way");
  if (draft_ >= 0 && !MapFile(draft_)) MoveToMemory();
  if (draft_ >= 0) rename(draft_path, path_.c_str());
  DropDraft();
  complete_ = true;
}

void WeightBlock::DropDraft() {
  if (draft_ < 0) return;
  RemoveOwnDraft();
  close(draft_);
  draft_ = -1;
}

void RemoveOwnDraft() { unlink(draft_path); }

void RemoveAbandonedDrafts(const std::string& folder) {
  for (const auto& [time, draft] : List(folder, kDraftSuffix)) {
    int file = open(draft.path.c_str(), O_RDONLY | O_NONBLOCK);
    if (flock(file, LOCK_EX | LOCK_NB) == 0) unlink(draft.path.c_str());
    close(file);
  }
}

}  // namespace deploykit
