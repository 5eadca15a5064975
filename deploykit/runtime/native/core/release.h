// The `run` of a deployed release. It tests the release on the device, or runs it on a file.
#pragma once

#include "core/comparison.h"

// In place of a step of the recorded stream.
enum { kRecordedCase = -1 };

// The program defines these three for its model. They do not return from a fault.
void reset_model(void);
// A state that is not given stays as it is. The outputs last until the next run.
TensorList run_model(TensorList inputs);
Limits limits_of(int step, const char* output);

// Returns the program's status.
int run_release(int count, char** words);

// The rest is for those three.

const char* release_folder(void);
// Reads test/NAME.params.
TensorList read_recording(const char* name);
// A stream's tensors are named STEP/NAME. Gives those of one step, under their bare names.
TensorList of_step(TensorList stream, int step);
// Prints "error: SUBJECT: CAUSE", and exits. The subject may be null.
__attribute__((noreturn)) void fail(const char* subject, const char* cause);
