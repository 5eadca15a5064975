"""Search-free CPU schedules. Each rewrites a fused kernel's plain loops, given only the Cpu."""
