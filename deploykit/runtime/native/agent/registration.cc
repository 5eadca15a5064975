#include "registration.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include <cstdio>

namespace deploykit {
namespace {

constexpr uint32_t kTrackerMagic = 0x2f271;
constexpr uint32_t kMaxAnswerBytes = 1 << 16;
// The tracker's message codes.
constexpr char kPing[] = "[1]", kPut[] = "[3, ", kUpdateInfo[] = "[5, ", kUnclaimedOffers[] = "[7]";
constexpr char kPingWith[] = "[1, ";

std::string Quoted(const std::string& text) { return '"' + text + '"'; }

std::string Advertised(const std::string& listen) {
  // Given null, the tracker takes the address from which it was called.
  return listen == "0.0.0.0" ? "null" : Quoted(listen);
}

int Dial(const std::string& host, const std::string& port) {
  addrinfo wanted = {}, *found;
  wanted.ai_family = AF_INET;
  wanted.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(host.c_str(), port.c_str(), &wanted, &found) != 0) return kNoDescriptor;
  int link = socket(AF_INET, SOCK_STREAM, 0);
  // Linux applies this to connect too.
  timeval patience = {kPeerSeconds, 0};
  setsockopt(link, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  bool connected = connect(link, found->ai_addr, found->ai_addrlen) == 0;
  freeaddrinfo(found);
  if (!connected) close(link);
  return connected ? link : kNoDescriptor;
}

}  // namespace

void Registration::KeepOffered() {
  if (options_.tracker_host.empty()) return;
  if (!taken_ && Ask(kUnclaimedOffers).find(offer_) != std::string::npos) {
    last_seen_free_ = Clock::now();
  }
  bool abandoned = Clock::now() - last_seen_free_ > std::chrono::seconds(kPeerSeconds);
  // Each offer gets a connection of its own, because the tracker forgets nothing until one closes.
  if (!(taken_ || abandoned || link_ < 0) || !Connect()) return;
  last_seen_free_ = Clock::now();
  offer_ = options_.key + ":" + std::to_string(last_seen_free_.time_since_epoch().count());
  taken_ = Ask(kPut + Quoted(options_.key) + ", [" + std::to_string(port_) + ", " + Quoted(offer_) +
               "], " + Advertised(options_.listen) + "]")
               .empty();
}

void Registration::KeepListed() {
  if (!options_.tracker_host.empty() && Ask(kPing).empty()) Connect();
}

bool Registration::Connect() {
  Disconnect();
  link_ = Dial(options_.tracker_host, options_.tracker_port);
  uint32_t magic = 0;
  if (link_ >= 0 && WriteAll(link_, LittleEndian(kTrackerMagic, 4))) {
    ReadWord(link_, &magic, Deadline(kPeerSeconds));
  }
  if (magic != kTrackerMagic) Disconnect();
  if (!options_.tracker_password.empty()) Ask(kPingWith + Quoted(options_.tracker_password) + "]");
  Ask(kUpdateInfo + ("{\"key\": " + Quoted("server:" + options_.key)) + ", \"addr\": [" +
      Advertised(options_.listen) + ", " + std::to_string(port_) + "]}]");
  if (link_ < 0 && !reported_loss_) std::fputs("cannot reach the tracker; trying on\n", stderr);
  reported_loss_ = link_ < 0;
  return link_ >= 0;
}

void Registration::Disconnect() {
  if (link_ < 0) return;
  // A session's process may hold a copy of the descriptor.
  shutdown(link_, SHUT_RDWR);
  close(link_);
  link_ = kNoDescriptor;
}

std::string Registration::Ask(const std::string& message) {
  uint32_t size;
  if (link_ >= 0 && WriteAll(link_, LittleEndian(message.size(), 4) + message) &&
      ReadWord(link_, &size, Deadline(kPeerSeconds)) && size <= kMaxAnswerBytes) {
    std::string answer(size, '\0');
    if (ReadAll(link_, answer.data(), size, Deadline(kPeerSeconds))) return answer;
  }
  Disconnect();
  return "";
}

}  // namespace deploykit
