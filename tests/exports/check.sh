#!/usr/bin/env bash
# check.sh SHARED STATIC HEADERS: checks that the shared library exports all of the public API that
# the static one defines, and nothing but what the folder HEADERS declares.
set -euo pipefail
export LC_ALL=C
shared=$1 static=$2 headers=$3

symbols() { nm --defined-only --extern-only --demangle "$@" | sed -nE 's/^[0-9a-f]+ //p'; }
exported=$(symbols --dynamic "$shared" | cut -c3- | sort -u)
# nm leaves the name inside a kernel's launch stub mangled.
internal='^[^(]*(kvtier::internal::|\(anonymous)|\)::|^__device_stub__ZN6kvtier8internal'
# Users compile their own copies of weak symbols, except that a subclass shares its base's type.
public=$(symbols "$static" | grep -E '^([TDBR] |. (vtable|typeinfo|typeinfo name) for kvtier::)' |
  cut -c3- | grep -Ev "$internal" | sort -u)
declared=$(sed 's|//.*||' "$headers"/*.h | grep -oE '\w+' | sort -u | grep -Evx 'internal|Impl')

wrong=$(
  awk 'NR == FNR { declared[$0]; next }
       { name = $0
         sub(/^(vtable|typeinfo|typeinfo name) for /, "", name)
         sub(/(::operator[^A-Za-z0-9_]|[(<[]).*/, "", name)
         gsub(/~/, "", name)
         count = split(name, words, "::")
         known = words[1] == "kvtier"
         for (i = 2; i <= count; i++) known = known && (words[i] in declared)
         if (!known) print "exported, but not public: " $0 }' <(echo "$declared") - <<<"$exported"
  printf '%s\n' "$public" 'typeinfo for kvtier::PageStore' | sort -u |
    comm -13 <(echo "$exported") - | sed 's/^/neither exported nor internal: /'
)
echo "${wrong:-$(wc -l <<<"$exported") symbols are exported, all public.}"
[[ -z $wrong ]]
