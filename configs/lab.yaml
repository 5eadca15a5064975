# A lab of boards. Copy this to deploykit.yaml, in your project's folder or one above it, and use
# the names after --device. Paths are relative to this file.
version: 1
devices:
  # An alias from ~/.ssh/config brings its user, key and ProxyJump.
  pi: ssh://pi

  router:
    address: ssh://root@router.example
    profile: mips
    identity: ~/.ssh/lab_ed25519
    known_hosts: lab_known_hosts
    cache_mb: 8

  # Its SSH server is too old for paramiko, and its /tmp is mounted noexec.
  controller:
    address: ssh://admin@controller.example:2222
    profile: armeb-v5
    system_ssh: true
    folder: /opt/scratch/deploykit

  # Only the big cores.
  gateway:
    address: ssh://root@gateway.example
    profile: aarch64
    launcher: taskset -c 4-7

  # Whichever board of the team's pool is free.
  any-armhf:
    address: tracker://127.0.0.1:9190/armhf
    profile: armhf

# For deploy, which works on all of a group at once.
groups:
  gateways: [gateway, ssh://root@gateway-2.example]
