#pragma once

#include "core/crc32.h"
#include "core/system.h"
