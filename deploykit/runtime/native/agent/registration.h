// Keeps the agent in a tracker's pool, through restarts of the tracker and clients that never come.
#pragma once

#include <string>

#include "options.h"
#include "wire.h"

namespace deploykit {

// Does nothing if the options name no tracker.
class Registration {
 public:
  Registration(const Options& options, int port) : options_(options), port_(port) {}

  // What the next client must show.
  const std::string& key() const { return options_.tracker_host.empty() ? options_.key : offer_; }

  // Call one of these often: the first while free, the second while in a session.
  void KeepOffered();
  void KeepListed();
  void MarkTaken() { taken_ = true; }

 private:
  bool Connect();
  void Disconnect();
  // The tracker's answer, or nothing if the link has failed.
  std::string Ask(const std::string& message);

  const Options& options_;
  int port_;
  int link_ = kNoDescriptor;
  std::string offer_ = " ";  // No greeting matches a space.
  bool taken_ = true;
  bool reported_loss_ = false;
  Clock::time_point last_seen_free_;
};

}  // namespace deploykit
