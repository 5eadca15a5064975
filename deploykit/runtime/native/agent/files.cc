// The file operations from which `deploy` is built. A bare board has no flock, and its mv and ln
// cannot replace a link in one step.
#include <dirent.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <tvm/ffi/reflection/registry.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

#include "formats/hashed_file.h"

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;
using Text = const std::string&;

constexpr size_t kMaxTextBytes = 1 << 24;

int Checked(int result, Text path) {
  const int cause = errno;
  if (result < 0) TVM_FFI_THROW(OSError) << path << ": " << std::strerror(cause);
  return result;
}

struct Descriptor {
  Descriptor(Text path, int flags, int mode = 0)
      : number(Checked(open(path.c_str(), flags | O_CLOEXEC, mode), path)) {}
  ~Descriptor() { close(number); }
  int number;
};

// The lock lasts until this session's process ends, however it does.
bool TryLock(Text path) {
  const int number = Checked(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644), path);
  if (flock(number, LOCK_EX | LOCK_NB) == 0) return true;
  const int cause = errno;
  close(number);
  if ((errno = cause) != EWOULDBLOCK) Checked(-1, path);
  return false;
}

void Append(Text path, int mode, TVMFFIByteArray* bytes) {
  const Descriptor file(path, O_WRONLY | O_CREAT | O_APPEND, mode);
  for (size_t done = 0; done < bytes->size;)
    done += Checked(write(file.number, bytes->data + done, bytes->size - done), path);
}

// Each name ends with a slash.
std::string List(Text path) {
  std::string names;
  if (DIR* folder = opendir(path.c_str())) {
    while (const dirent* entry = readdir(folder)) {
      const std::string name = entry->d_name;
      if (name != "." && name != "..") names += name + "/";
    }
    closedir(folder);
  }
  return names;
}

void RemoveTree(Text path) {
  struct stat status;
  if (lstat(path.c_str(), &status) != 0) return;
  const std::string names = S_ISDIR(status.st_mode) ? List(path) : "";
  for (size_t start = 0, end; (end = names.find('/', start)) != names.npos; start = end + 1) {
    RemoveTree(path + "/" + names.substr(start, end - start));
  }
  Checked(std::remove(path.c_str()), path);
}

// Empty if it is no link.
std::string LinkTarget(Text path) {
  char target[4096];
  return std::string(target, std::max<ssize_t>(0, readlink(path.c_str(), target, sizeof(target))));
}

// Empty if the file cannot be read.
ffi::Bytes ContentOrHash(Text path, bool hash) {
  try {
    HashedFile file(path);
    return hash ? file.Hash() : file.Text(file.left(), kMaxTextBytes);
  } catch (const std::runtime_error&) {
    return std::string();
  }
}

// Runs a program. Gives its wait status on a line, and then what it printed.
void Execute(ffi::PackedArgs call, ffi::Any* result) {
  std::vector<std::string> words;
  std::vector<char*> arguments;
  for (int i = 0; i < call.size(); ++i) words.push_back(call[i].cast<std::string>());
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  int ends[2], status = 0;
  Checked(pipe2(ends, O_CLOEXEC), "a pipe");
  const pid_t child = Checked(fork(), "a new process");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY), 0), dup2(ends[1], 1), dup2(ends[1], 2);
    execvp(arguments[0], arguments.data());
    std::perror(arguments[0]);
    _exit(127);
  }
  close(ends[1]);
  std::string printed;
  char piece[1024];
  for (ssize_t count; (count = read(ends[0], piece, sizeof(piece))) > 0;) {
    if (printed.size() < kMaxTextBytes) printed.append(piece, count);
  }
  close(ends[0]);
  Checked(waitpid(child, &status, 0), words[0]);
  *result = ffi::Bytes(std::to_string(status) + "\n" + printed);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("deploykit.files.try_lock", TryLock)
      .def("deploykit.files.append", Append)
      .def("deploykit.files.list", [](Text path) { return ffi::Bytes(List(path)); })
      .def("deploykit.files.remove", RemoveTree)
      .def("deploykit.files.link_target", [](Text path) { return ffi::Bytes(LinkTarget(path)); })
      .def("deploykit.files.read", ContentOrHash)
      .def("deploykit.files.make_folder",
           [](Text path) {
             if (mkdir(path.c_str(), 0755) != 0 && access(path.c_str(), F_OK) != 0)
               Checked(mkdir(path.c_str(), 0755), path);
           })
      .def("deploykit.files.link",
           [](Text old, Text path) { return link(old.c_str(), path.c_str()) == 0; })
      .def("deploykit.files.symlink",
           [](Text target, Text path) { Checked(symlink(target.c_str(), path.c_str()), path); })
      .def("deploykit.files.rename",
           [](Text old, Text path) { Checked(std::rename(old.c_str(), path.c_str()), path); })
      .def("deploykit.files.sync",
           [](Text path) {
             // Some file systems cannot sync a folder.
             if (fsync(Descriptor(path, O_RDONLY).number) != 0 && errno != EINVAL)
               Checked(-1, path);
           })
      .def_packed("deploykit.files.execute", Execute);
}

}  // namespace
}  // namespace deploykit
