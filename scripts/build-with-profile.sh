#!/usr/bin/env bash
# Builds seawall twice: once to count which code the benchmark's scenes run, and again to lay that
# code out for speed. Prints the binary's path. docs/performance.md says what it gains.
#
# Needs what benches/cost needs, and an llvm-profdata of rustc's own LLVM version.
set -euo pipefail
cd "$(dirname "$0")/.."

host=$(rustc --print host-tuple)
work=$PWD/target/profiled
binary=$work/$host/release/seawall
# Where `rustup component add llvm-tools` puts it.
PATH=$(rustc --print target-libdir)/../bin:$PATH
llvm-profdata --version >&2

# Naming the target keeps the flag from build scripts and macros.
build() {
  CARGO_ENCODED_RUSTFLAGS=$1 cargo build --release --locked --target "$host" --target-dir "$work"
}

build "-Cprofile-generate=$work/counts"
rm -rf "$work/counts"
python3 benches/cost chat chat-tls prompt-100kb download streams open-breaker remembered \
  error-flood --binary "$binary" --peers --rounds 1 --seconds 1 >&2

# Without --sparse, code that no scene ran, such as HTTP/2, would be compiled for size.
llvm-profdata merge --sparse --output "$work/seawall.profdata" "$work/counts"
build "-Cprofile-use=$work/seawall.profdata"
echo "$binary"
