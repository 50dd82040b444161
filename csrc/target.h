// Compiles a stretch of one file for a wider instruction set than the build's, so that no -march is needed.
#pragma once

#define AUDOFORMER_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define AUDOFORMER_BEGIN_TARGET(features) \
  AUDOFORMER_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define AUDOFORMER_END_TARGET AUDOFORMER_PRAGMA(clang attribute pop)
#else
#define AUDOFORMER_BEGIN_TARGET(features) \
  AUDOFORMER_PRAGMA(GCC push_options) AUDOFORMER_PRAGMA(GCC target(features))
#define AUDOFORMER_END_TARGET AUDOFORMER_PRAGMA(GCC pop_options)
#endif
