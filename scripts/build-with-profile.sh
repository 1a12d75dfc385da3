#!/usr/bin/env bash
# Builds seawall with profile-guided optimisation: once to count which code a mix of calls runs, and
# again to lay that code out for speed. Prints the binary's path. docs/performance.md has the gain.
#
# Needs Python 3.11, openssl and `rustup component add llvm-tools`, or another llvm-profdata of
# rustc's own LLVM version on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

host=$(rustc --print host-tuple)
work=$PWD/target/profiled
binary=$work/$host/release/seawall
# Where rustup puts it.
PATH=$(rustc --print target-libdir)/../bin:$PATH

llvm=$(rustc -vV | sed -n 's/^LLVM version: \([0-9]*\).*/\1/p')
if [[ $(llvm-profdata --version 2>&1) != *"version $llvm."* ]]; then
  echo "There is no llvm-profdata of LLVM $llvm. Run: rustup component add llvm-tools" >&2
  exit 1
fi

# Naming the target keeps the flag from build scripts and macros.
build() {
  CARGO_ENCODED_RUSTFLAGS=$1 cargo build --release --locked --target "$host" --target-dir "$work"
}

build "-Cprofile-generate=$work/counts"
rm -rf "$work/counts"
python3 benches/cost/training.py "$binary" >&2

# Without --sparse, code that the training never ran, such as Redis's, would be compiled for size.
llvm-profdata merge --sparse --output "$work/seawall.profdata" "$work/counts"
build "-Cprofile-use=$work/seawall.profdata"
echo "$binary"
