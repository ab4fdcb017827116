#!/usr/bin/env bash
# check-unchanged.sh RELEASE_FOLDER: fails if a file there was changed, added or removed.
set -euo pipefail
cd "$1"

if ! find . -type f ! -name SHA256SUMS | LC_ALL=C sort | xargs sha256sum | diff SHA256SUMS -; then
  echo "A release's files never change. Restore them, and mend the library instead." >&2
  exit 1
fi
