#!/usr/bin/env bash
# run.sh [--no-valkey] RELEASE_FOLDER COMMAND...
# Runs one of a release's programs with what it expects: an empty folder in SCRATCH, a server that
# holds the release's values in OPEN_SERVER, and one that asks for a password in LOCKED_SERVER.
set -euo pipefail

server=$(command -v valkey-server || command -v redis-server || true)
client=$(command -v valkey-cli || command -v redis-cli || true)
if [[ $1 == --no-valkey ]]; then
  server=
  shift
fi
release=$1
shift

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait; rm -rf "$work"' EXIT
export SCRATCH=$work/scratch
mkdir "$SCRATCH"
unset OPEN_SERVER LOCKED_SERVER

# Starts a server with these flags on loopback, and sets `port`. Its own log says that it has the
# port, so nothing connects to another program's.
start_server() {
  local log
  for _ in {1..20}; do
    port=$((20000 + RANDOM % 10000))
    log=$(mktemp -p "$work")
    "$server" --bind 127.0.0.1 --port "$port" --dir "$work" --save "" "$@" >"$log" &
    while kill -0 $! 2>/dev/null; do
      if grep -qi 'ready to accept connections' "$log"; then return; fi
      sleep 0.02
    done
  done
  cat "$log" >&2
  return 1
}

if [[ -n $server && -n $client ]]; then
  start_server
  "$client" -h 127.0.0.1 -p "$port" --pipe <"$release/data/valkey.resp" >/dev/null
  export OPEN_SERVER=127.0.0.1:$port
  start_server --user default on '>secret' '~*' +@all --user engine on '>p@ss/word' '~*' +@all
  export LOCKED_SERVER=127.0.0.1:$port
else
  echo "Valkey is left out: it needs hiredis, and valkey-server or redis-server with its client."
fi
"$@"
