#!/usr/bin/env bash
# check.sh SHARED STATIC HEADERS: checks that the shared library exports all of the public API that
# the static one defines, and nothing but what the folder HEADERS declares.
set -euo pipefail
export LC_ALL=C
shared=$1 static=$2 headers=$3

symbols() { nm --defined-only --extern-only --demangle "$@" | sed -nE 's/^[0-9a-f]+ //p'; }
exported=$(symbols --dynamic "$shared" | cut -c3- | sort -u)
# Users compile their own copies of weak symbols, except that a subclass shares its base's type.
public=$(symbols "$static" | grep -E '^([TDBR] |. (vtable|typeinfo|typeinfo name) for kvtier::)' |
  cut -c3- | grep -Ev '^[^(]*(kvtier::internal::|::Impl\b|\(anonymous)|\)::' | sort -u)
declared=$(sed 's|//.*||' "$headers"/*.h | grep -oE '\w+' | sort -u | grep -Evx 'internal|Impl')

status=0
while read -r symbol; do
  name=$(sed -E 's/^(vtable|typeinfo|typeinfo name) for //; s/(::operator\b|[(<[]).*//' <<<"$symbol")
  if [[ $name != kvtier && $name != kvtier::* ]] ||
    grep -qvxFf <(echo "$declared") <(grep -oE '\w+' <<<"$name"); then
    echo "exported, but not public: $symbol"
    status=1
  fi
done <<<"$exported"

while read -r symbol; do
  echo "not exported, and not in kvtier::internal: $symbol"
  status=1
done < <(comm -13 <(echo "$exported") <(printf '%s\n' "$public" 'typeinfo for kvtier::PageStore' | sort -u))

((status != 0)) || echo "$(wc -l <<<"$exported") symbols are exported, all public."
exit $status
