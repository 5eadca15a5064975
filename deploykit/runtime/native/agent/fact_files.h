// The facts that are the contents of a file. The runner of --aot, which is in C, tells them too.
#pragma once

static const char* const kFactFiles[][2] = {
    {"cpuinfo", "/proc/cpuinfo"},
    {"meminfo", "/proc/meminfo"},
    {"mounts", "/proc/mounts"},
    {"status", "/proc/self/status"},
    {"loadavg", "/proc/loadavg"},
    {"stat", "/proc/stat"},
    {"own_stat", "/proc/self/stat"},
    {"governor", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"},
    {"frequency", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq"},
    {"top_frequency", "/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq"},
    {"temperature", "/sys/class/thermal/thermal_zone0/temp"},
    {"throttles", "/sys/devices/system/cpu/cpu0/thermal_throttle/core_throttle_count"},
};
