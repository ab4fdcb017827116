#!/usr/bin/env bash
# A second process finds the first one's pages in a server. Needs the kvtier command on PATH.
set -euo pipefail
folder=$(mktemp -d /tmp/kvtier.XXXXXX) # A socket's path must be short.
trap 'jobs -p | xargs -r kill; wait; rm -r "$folder"' EXIT

mkfifo "$folder/ready"
kvtier serve --socket "$folder/socket" --size 128MiB --json >"$folder/ready" &
read -r _ <"$folder/ready"

echo "Two processes play the same 100 requests in turn, with one kvtier serve as their store."
for process in First Second; do
  echo "$process process"
  kvtier replay --limit 100 --store "kvtier://$folder/socket" |
    sed -nE 's/^ *(hits|Stored|Checked) +/  \1 /p'
done
